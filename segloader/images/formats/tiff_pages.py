"""Listing, verifying and decoding a TIFF's pages. tifffile would read a cut file in silence."""

import math
import struct
from collections.abc import Iterable
from functools import partial

import numpy as np
from tifffile import TIFF, TiffFile, TiffPage

from segloader.images.formats import jpeg
from segloader.images.scan import DamageError, Source, parsing
from segloader.images.voxel_blocks import read_voxels

JPEG = (6, 7)  # compressions


def pages_of(source: Source, tiff: TiffFile) -> list[TiffPage]:
    """All but thumbnails. They are of one size and type, and all their pixels are in the file."""
    found: dict[int, TiffPage] = {}
    following = None
    with parsing():
        for page in (one.aspage() for one in tiff.pages):
            found[page.offset] = page
            if (following := _following(tiff, page)) in found:
                raise DamageError("its pages form a loop")
        pages = [page for page in found.values() if not page.is_reduced]
    if following != 0 or not pages:
        raise source.error("ends before its last page does. Copy the file again.")
    for page in pages:
        _verify(source, page)
    if len({(one.shape, one.bitspersample, one.dtype, one.photometric) for one in pages}) > 1:
        raise source.error("has pages of different sizes or types. Save one image or stack.")
    return pages


def _following(tiff: TiffFile, page: TiffPage) -> int:
    """Where the next page is said to start, or 0, once this page's tags are known to be whole."""
    file, form = tiff.filehandle, tiff.tiff
    file.seek(page.offset)
    (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
    entries = file.read(count * form.tagsize)
    (following,) = struct.unpack(form.offsetformat, file.read(form.offsetsize))
    if count != len(page.tags):  # tifffile drops those of unknown type, and those cut off
        layout = f"{form.byteorder}HH{form.offsetformat[1:]}{form.offsetsize}s"
        for _, kind, values, place in struct.iter_unpack(layout, entries):
            size = values * struct.calcsize(TIFF.DATA_FORMATS.get(kind, ""))
            (start,) = struct.unpack(form.offsetformat, place)
            if size > form.offsetsize and start + size > file.size:
                raise DamageError
    return following


def _are_counts(values: Iterable[object], least: int) -> bool:
    """A damaged tag may hold a text or a tuple in place of a number."""
    return all(isinstance(value, int | np.integer) and value >= least for value in values)


def _verify(source: Source, page: TiffPage) -> None:
    """tifffile would fill a strip or tile that is missing with zeros."""
    with parsing():
        if not _are_counts([*page.shaped, *page.chunks], 1) or page.dtype is None:
            raise DamageError("a page has an impossible size or type")
        source.check_size(max(page.size, math.prod(page.chunks)))
        starts, lengths = page.dataoffsets, page.databytecounts
        is_stated = "StripByteCounts" in page.tags or "TileByteCounts" in page.tags
        is_whole = len(starts) == len(lengths) >= math.prod(page.chunked)
        if not (is_stated and is_whole and _are_counts([*starts, *lengths], 1)):
            raise DamageError("a page does not say where all its pixels are")
        bits = page.imagewidth * page.imagelength * np.min(page.bitspersample).item()
        too_few = page.compression == 1 and sum(lengths) * 8 < bits
        if (
            too_few
            or max(map(sum, zip(starts, lengths, strict=True))) > page.parent.filehandle.size
        ):
            raise DamageError


def pixels_of(source: Source, pages: list[TiffPage], count: int) -> np.ndarray:
    """The stored values (samples, planes, y, x) of `count` planes.

    ImageJ lists only the first page of a stack past 4 GB, and lets the other planes follow it.
    """
    first = pages[0]
    dtype, shape = np.dtype(first.dtype), (count, first.imagelength, first.imagewidth)
    source.check_size(count * first.size)
    if dtype.kind not in "biuf" or first.imagedepth > 1:
        raise source.error("is a kind of TIFF that is not read. Save it as plain grey or RGB.")
    if count > len(pages):
        dtype, start = dtype.newbyteorder(first.parent.byteorder), first.dataoffsets[0]
        flat = read_voxels(source, source.path, count * first.size, dtype, skip=start, footer=True)
        return np.moveaxis(flat.reshape(*shape, -1), -1, 0)
    wider = {"bool": np.uint8, "float16": np.float32}.get(dtype.name, dtype)
    voxels = np.empty((first.samplesperpixel, *shape), wider)
    with parsing():
        for z, page in enumerate(pages):
            if page.compression in JPEG:
                _verify_jpeg(page)
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, y, x, samples)
            voxels[:, z] = np.moveaxis(planes, -1, 1).reshape(-1, *shape[1:])
    return voxels


def _verify_jpeg(page: TiffPage) -> None:
    def decode(index: int, data: bytes) -> np.ndarray:
        return np.asarray(page.decode(data, index, jpegtables=page.jpegtables)[0])

    file = page.parent.filehandle
    for index, (start, length) in enumerate(
        zip(page.dataoffsets, page.databytecounts, strict=True)
    ):
        file.seek(start)
        jpeg.decoded_whole(file.read(length), partial(decode, index))
