"""Listing and verifying a TIFF's pages, as SimpleITK reads a truncated stack as a shorter one."""

import math
import struct
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import tifffile
from isal import isal_zlib

from segloader.images.scan import Source
from segloader.images.voxel_blocks import overlong, surplus_limit

DEFLATE = (8, 32946)
_CUT_SHORT = "ends before its last page does. Copy the file again."


def pages_of(source: Source, file: BinaryIO) -> list[tifffile.TiffPage]:
    """The pages of an open file, which are all of one size and type."""
    # For these kinds of TIFF, tifffile would infer pages that it has not seen.
    plainly = dict.fromkeys(("is_lsm", "is_ndpi", "is_scanimage"), False)
    try:
        pages = _listed(source, tifffile.TiffFile(file, **plainly))  # type: ignore[arg-type]
    except (tifffile.TiffFileError, struct.error):
        raise source.error(f"is damaged, or {_CUT_SHORT}") from None
    if len(set(map(_kind, pages))) > 1:
        raise source.error("has pages of different sizes or types. Save one image or stack.")
    return pages


def _listed(source: Source, tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    """All but thumbnails. At a page that is cut off, tifffile would only log it and stop."""
    pages: dict[int, tifffile.TiffPage] = {}
    following = None
    for page in (one.aspage() for one in tiff.pages):
        pages[page.offset] = page
        if (following := _following(source, tiff, page)) in pages:
            raise source.damaged("its pages form a loop")
    if following != 0:
        raise source.error(_CUT_SHORT)
    for page in pages.values():
        size = page.imagewidth, page.imagelength, page.samplesperpixel, page.imagedepth
        others = page.tags.valueof("NewSubfileType", 0), page.tilewidth, page.tilelength
        if not (_are_counts(size, 1) and _are_counts([*others, page.compression], 0)):
            raise source.damaged("a page has an impossible size or kind")
    kept = [page for page in pages.values() if not page.tags.valueof("NewSubfileType", 0) & 1]
    if not kept:
        raise source.damaged("it has no page")
    return kept


def _following(source: Source, tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> int:
    """Where the next page is said to start, or 0, once this page's tags are known to be whole."""
    file, form = tiff.filehandle, tiff.tiff
    file.seek(page.offset)
    (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
    entries = file.read(count * form.tagsize)
    (following,) = struct.unpack(form.offsetformat, file.read(form.offsetsize))
    if count != len(page.tags):  # tifffile drops those of unknown type, and those cut off
        layout = f"{form.byteorder}HH{form.offsetformat[1:]}{form.offsetsize}s"
        for _, kind, values, place in struct.iter_unpack(layout, entries):
            size = values * struct.calcsize(tifffile.TIFF.DATA_FORMATS.get(kind, ""))
            (start,) = struct.unpack(form.offsetformat, place)
            if size > form.offsetsize and start + size > file.size:
                raise source.error(_CUT_SHORT)
    return following


def _are_counts(values: Iterable[object], least: int) -> bool:
    """A damaged tag may hold a text or a tuple in place of a number."""
    return all(isinstance(value, int | np.integer) and value >= least for value in values)


def _kind(page: tifffile.TiffPage) -> tuple[object, ...]:
    size = page.imagewidth, page.imagelength, page.samplesperpixel
    return *size, page.bitspersample, page.sampleformat, page.photometric


def bits_of(page: tifffile.TiffPage) -> int:
    return int(np.ravel(page.bitspersample)[0])


def verify(source: Source, pages: list[tifffile.TiffPage]) -> None:
    """Check that every page's pixels are there, and their checksums if they have any."""
    first = pages[0]
    file = first.parent.filehandle
    # The last strip or tile may be padded to the size of the others.
    chunk = min(math.prod(first.chunks), max(math.prod(first.shape), 1 << 22))
    need = len(pages) * math.prod(first.chunked) * chunk * -(-bits_of(first) // 8)
    left = need + surplus_limit(need)
    for page in pages:
        if "StripByteCounts" not in page.tags and "TileByteCounts" not in page.tags:
            raise source.damaged("a page does not say how long its pixels are")
        places = [*page.dataoffsets, *page.databytecounts]
        if not places or len(places) != 2 * len(page.dataoffsets) or not _are_counts(places, 0):
            raise source.damaged("a page does not say where its pixels are")
        parts = list(zip(page.dataoffsets, page.databytecounts, strict=True))
        bits = page.imagewidth * page.imagelength * bits_of(page)
        too_few = page.compression == 1 and sum(page.databytecounts) * 8 < bits
        if max(map(sum, parts)) > file.size or too_few:
            raise source.error("ends before its pixels do. Copy the file again.")
        for offset, count in parts if page.compression in DEFLATE else ():
            file.seek(offset)
            inflater, data = isal_zlib.decompressobj(), file.read(count)
            while not inflater.eof:  # libtiff stops short of the checksum
                if not (size := len(inflater.decompress(data, 1 << 20))) and not inflater.eof:
                    raise source.damaged("a strip of its pixels ends early")
                if (left := left - size) < 0:
                    raise overlong(source, need)
                data = inflater.unconsumed_tail
