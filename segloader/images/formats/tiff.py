"""TIFF, of one page or a stack of them.

tifffile lists the pages first, because SimpleITK reads a truncated stack as a shorter one. It does
not decode them, as it needs imagecodecs for LZW, JPEG and more. SimpleITK reads the plain layouts.
It turns the others (tiles, planes, palettes, odd depths) into 8-bit colour without an error, so
those go to Pillow.
"""

import math
import re
import struct
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import tifffile
from isal import isal_zlib
from PIL import TiffImagePlugin as tags

from segloader.errors import DataError
from segloader.images.formats.picture import as_picture, palette_segments, pixels_of
from segloader.images.grid import Grid
from segloader.images.itk_files import reader_of, write_by_itk
from segloader.images.scan import Scan, Segment, Source

_WHITE_IS_ZERO, _GREY, _RGB = 0, 1, 2
_JPEG, _DEFLATE = (6, 7), (8, 32946)
_CUT_SHORT = "ends before its last page does. Copy the file again."


def read(source: Source) -> Scan:
    # For these kinds of TIFF, tifffile would infer pages that it has not seen.
    plainly = dict.fromkeys(("is_lsm", "is_ndpi", "is_scanimage"), False)
    with open(source.path, "rb") as file:
        try:
            tiff = tifffile.TiffFile(file, **plainly)  # type: ignore[arg-type]
            pages = _pages(source, tiff)
        except (tifffile.TiffFileError, struct.error):
            raise source.error(f"is damaged, or {_CUT_SHORT}") from None
        first = pages[0]
        if len(set(map(_kind, pages))) > 1:
            raise source.error("has pages of different sizes or types. Save one image or stack.")
        shape, samples = (len(pages), first.imagelength, first.imagewidth), first.samplesperpixel
        source.check_size(math.prod(shape) * samples)
        _check_description(source, first.description, len(pages))
        _verify(source, tiff, pages)
        if source.is_label and first.compression in _JPEG:
            source.doubt(
                "has JPEG compression, which changes class numbers. Save labels losslessly."
            )
        if first.tags.valueof("Orientation", 1) != 1:
            source.doubt("is stored turned or mirrored. Check that image and label line up.")
        bits, colour = _bits(first), first.tags.valueof("PhotometricInterpretation", _GREY)
    planar = samples > 1 and first.planarconfig != 1
    plain = colour in ((_WHITE_IS_ZERO, _GREY) if samples == 1 else (_RGB,)) and bits in (8, 16, 32)
    if planar or not plain or "TileOffsets" in first.tags:
        if bits > (32 if samples == 1 else 8) or (planar and samples != 3):
            raise _unread(source, samples, bits)
        scan = _by_pillow(source, len(pages), samples, bits)
    else:
        with reader_of(source.path, "TIFFImageIO") as reader:
            scan = Scan.of(reader.Execute())
    if scan.grid.shape != shape:
        raise source.damaged(f"it has {len(pages)} pages, but reads as {scan.grid.shape}")
    return as_picture(scan, has_alpha=len(scan.voxels) in (2, 4) and "ExtraSamples" in first.tags)


def write(image: sitk.Image, path: Path, ending: str) -> None:
    write_by_itk(image, path, ending)


def _pages(source: Source, tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    """All but thumbnails. At a page that is cut off, tifffile would only log it and stop."""
    pages: dict[int, tifffile.TiffPage] = {}
    following = None
    for page in (one.aspage() for one in tiff.pages):
        pages[page.offset] = page
        if (following := _following(source, tiff, page)) in pages:
            raise source.damaged("its pages form a loop")
    if following != 0:
        raise source.error(_CUT_SHORT)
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
        for _, kind, values, place in struct.iter_unpack(form.tagheaderformat, entries):
            size = values * struct.calcsize(tifffile.TIFF.DATA_FORMATS.get(kind, ""))
            (start,) = struct.unpack(form.offsetformat, place)
            if size > form.offsetsize and start + size > file.size:
                raise source.error(_CUT_SHORT)
    return following


def _kind(page: tifffile.TiffPage) -> tuple[object, ...]:
    size = page.imagewidth, page.imagelength, page.samplesperpixel
    return *size, page.bitspersample, page.sampleformat, page.photometric


def _bits(page: tifffile.TiffPage) -> int:
    return int(np.ravel(page.bitspersample)[0])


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


def _verify(source: Source, tiff: tifffile.TiffFile, pages: list[tifffile.TiffPage]) -> None:
    file = tiff.filehandle
    for page in pages:
        if "StripByteCounts" not in page.tags and "TileByteCounts" not in page.tags:
            raise source.damaged("a page does not say how long its pixels are")
        parts = list(zip(page.dataoffsets, page.databytecounts, strict=True))
        bits = page.imagewidth * page.imagelength * _bits(page)
        too_few = page.compression == 1 and sum(page.databytecounts) * 8 < bits
        if max(map(sum, parts)) > file.size or too_few:
            raise source.error("ends before its pixels do. Copy the file again.")
        for offset, count in parts if page.compression in _DEFLATE else ():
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
    segments: set[Segment] = set()
    with picture:
        if len(picture.getbands()) != samples:
            raise _unread(source, samples, bits)
        kind = picture.tag_v2.get(tags.SAMPLEFORMAT, (1,))[0]
        if kind != 1 and picture.tag_v2.prefix == b"MM" and picture.info["compression"] != "raw":
            raise _unread(source, samples, bits)  # Pillow would swap the bytes twice
        for page in range(pages):
            picture.seek(page)
            pixels = pixels_of(picture, source)
            segments.update(palette_segments(picture, source))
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
    if len({one.value for one in segments}) < len(segments):
        source.doubt(
            "has pages whose palettes give one index different colours. The indices are taken as "
            "the classes; if the colours are, save it with one palette."
        )
        segments.clear()
    in_order = tuple(sorted(segments, key=lambda one: one.value))
    return Scan(voxels, grid, 2 if pages == 1 else 3, segments=in_order)
