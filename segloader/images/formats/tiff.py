"""TIFF, of one page or a stack of them.

Pillow walks the pages first, because SimpleITK reads a truncated stack as a shorter one. Then
SimpleITK reads the plain layouts. It turns the others (tiles, planes, palettes, odd depths) into
8-bit colour without an error, so those go to Pillow.
"""

import io
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib
from PIL import TiffImagePlugin as tags

from segloader.errors import DataError
from segloader.images.formats.picture import as_picture, pixels_of
from segloader.images.grid import Grid
from segloader.images.itk_files import reader_of, write_by_itk
from segloader.images.scan import Scan, Source

_WHITE_IS_ZERO, _GREY, _RGB = 0, 1, 2
_JPEG, _DEFLATE = (6, 7), (8, 32946)
_SUBFILE_TYPE, _ORIENTATION = 254, 274
_ALIKE = (
    tags.IMAGEWIDTH,
    tags.IMAGELENGTH,
    tags.BITSPERSAMPLE,
    tags.SAMPLESPERPIXEL,
    tags.SAMPLEFORMAT,
    tags.PHOTOMETRIC_INTERPRETATION,
)


def read(source: Source) -> Scan:
    pages = _pages(source)
    first = pages[0]
    if any(page.get(tag) != first.get(tag) for page in pages for tag in _ALIKE):
        raise source.error("has pages of different sizes or types. Save one image or stack.")
    shape = len(pages), first[tags.IMAGELENGTH], first[tags.IMAGEWIDTH]
    samples = first.get(tags.SAMPLESPERPIXEL, 1)
    source.check_size(math.prod(shape) * samples)
    _check_description(source, str(first.get(tags.IMAGEDESCRIPTION, "")), len(pages))
    _verify(source, pages)
    if source.is_label and first.get(tags.COMPRESSION) in _JPEG:
        source.doubt("has JPEG compression, which changes class numbers. Save labels losslessly.")
    if first.get(_ORIENTATION, 1) != 1:
        source.doubt("is stored turned or mirrored. Check that image and label line up.")
    bits = first.get(tags.BITSPERSAMPLE, (1,))[0]
    colour = first.get(tags.PHOTOMETRIC_INTERPRETATION, _GREY)
    planar = samples > 1 and first.get(tags.PLANAR_CONFIGURATION, 1) != 1
    plain = colour in ((_WHITE_IS_ZERO, _GREY) if samples == 1 else (_RGB,)) and bits in (8, 16, 32)
    if planar or not plain or tags.TILEOFFSETS in first:
        if bits > (32 if samples == 1 else 8) or (planar and samples != 3):
            raise _unread(source, samples, bits)
        scan = _by_pillow(source, len(pages), samples, bits)
    else:
        with reader_of(source.path, "TIFFImageIO") as reader:
            scan = Scan.of(reader.Execute())
    if scan.grid.shape != shape:
        raise source.damaged(f"it has {len(pages)} pages, but reads as {scan.grid.shape}")
    return as_picture(scan, has_alpha=len(scan.voxels) in (2, 4) and tags.EXTRASAMPLES in first)


def write(image: sitk.Image, path: Path, ending: str) -> None:
    write_by_itk(image, path, ending)


class _Whole(io.FileIO):
    """A file whose short reads are errors. Pillow would only warn, and go on."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and self.tell() + size > os.fstat(self.fileno()).st_size:
            raise EOFError
        return super().read(size)


def _pages(source: Source) -> list[Any]:
    pages, seen = [], set()
    try:
        with _Whole(source.path) as file:
            head = file.read(8)
            head += file.read(8) if b"+" in head[2:4] else b""
            offset = tags.ImageFileDirectory_v2(head).next
            while offset:
                if offset in seen:
                    raise source.damaged("its pages form a loop")
                seen.add(offset)
                page = tags.ImageFileDirectory_v2(head)
                file.seek(offset)
                page.load(file)
                offset = page.next
                if not page.get(_SUBFILE_TYPE, 0) & 1:  # not a thumbnail
                    pages.append(page)
    except EOFError:
        raise source.error("ends before its last page does. Copy the file again.") from None
    if not pages:
        raise source.damaged("it has no page")
    return pages


def _check_description(source: Source, text: str, pages: int) -> None:
    """Microscopy programs store channels and times as further pages, and say so only here."""
    if text.startswith("ImageJ="):
        found = {key: int(n) for key, n in re.findall(r"^(\w+)=(\d+)$", text, re.MULTILINE)}
        if found.get("images", pages) != pages:
            raise source.damaged(f"it claims {found['images']} pages and has {pages}")
        mixed = (
            found.get("channels", 1) > 1 or min(found.get("slices", 1), found.get("frames", 1)) > 1
        )
    else:
        depth = re.search(r'<OME.*?\bSizeZ="(\d+)"', text, re.DOTALL)
        mixed = depth is not None and int(depth[1]) != pages
    if mixed and pages > 1:
        raise source.error(
            "is a hyperstack, whose pages mix slices with channels or times. "
            "Save each channel as a stack of its own."
        )


def _verify(source: Source, pages: list[Any]) -> None:
    size = source.path.stat().st_size
    with open(source.path, "rb") as file:
        for page in pages:
            offsets = page.get(tags.STRIPOFFSETS) or page[tags.TILEOFFSETS]
            counts = page.get(tags.STRIPBYTECOUNTS) or page[tags.TILEBYTECOUNTS]
            bits = page[tags.IMAGEWIDTH] * page[tags.IMAGELENGTH]
            bits *= page.get(tags.BITSPERSAMPLE, (1,))[0]
            raw = page.get(tags.COMPRESSION, 1) == 1
            parts = list(zip(offsets, counts, strict=True))
            if max(map(sum, parts)) > size or (raw and sum(counts) * 8 < bits):
                raise source.error("ends before its pixels do. Copy the file again.")
            for offset, count in parts if page.get(tags.COMPRESSION) in _DEFLATE else ():
                file.seek(offset)
                inflater, data = isal_zlib.decompressobj(), file.read(count)
                while not inflater.eof:  # libtiff stops short of the checksum
                    if not inflater.decompress(data, 1 << 20) and not inflater.eof:
                        raise source.damaged("a strip of its pixels ends early")
                    data = inflater.unconsumed_tail


def _unread(source: Source, samples: int, bits: int) -> DataError:
    return source.error(
        f"is a kind of TIFF that is not read ({samples} × {bits} bits a pixel, in this layout). "
        "Save it as plain grey or RGB of up to 32 bits, without tiles, or as NRRD."
    )


def _by_pillow(source: Source, pages: int, samples: int, bits: int) -> Scan:
    try:
        picture = tags.TiffImageFile(source.path)
    except SyntaxError:  # Pillow's word for a pixel type that it lacks
        raise _unread(source, samples, bits) from None
    planes = []
    with picture:
        if len(picture.getbands()) != samples:
            raise _unread(source, samples, bits)
        kind = picture.tag_v2.get(tags.SAMPLEFORMAT, (1,))[0]
        if kind != 1 and picture.tag_v2.prefix == b"MM" and picture.info["compression"] != "raw":
            raise _unread(source, samples, bits)  # Pillow would swap the bytes twice
        for page in range(pages):
            picture.seek(page)
            pixels = pixels_of(picture, source)
            if picture.mode == "L" and bits < 8:
                pixels = pixels // (255 // (2**bits - 1))
            if bits <= 8 and picture.tag_v2.get(tags.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
                pixels = 2**bits - 1 - pixels  # back to the stored values
            if pixels.dtype.kind in "iu":
                pixels = pixels.astype(f"{'i' if kind == 2 else 'u'}{pixels.itemsize}")
            planes.append(pixels)
        per_inch = picture.info.get("dpi") if tags.X_RESOLUTION in picture.tag_v2 else None
    spacing = [25.4 / float(n) if n > 0 else 1.0 for n in per_inch or (0, 0)]
    voxels = np.stack(planes)
    grid = Grid(voxels.shape[:3], (1.0, *spacing[::-1]))
    voxels = np.moveaxis(voxels.reshape(*grid.shape, -1), -1, 0)
    return Scan(voxels, grid, 2 if pages == 1 else 3)
