"""Listing, verifying and decoding a TIFF's pages."""

import math
import struct
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import tifffile
from isal import isal_zlib
from PIL import TiffImagePlugin as tags

from segloader.images.formats.itk_files import reader_of
from segloader.images.formats.picture import palette_segments, pixels_of
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Segment, Source
from segloader.images.voxel_blocks import overlong, read_voxels, surplus_limit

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


_WHITE_IS_ZERO, _GREY, _RGB = 0, 1, 2


def pixels_of_pages(source: Source, pages: list[tifffile.TiffPage], *, indices: bool) -> Scan:
    """`indices` asks for a palette's indices in place of its colours."""
    first = pages[0]
    samples, bits = first.samplesperpixel, bits_of(first)
    colour = first.tags.valueof("PhotometricInterpretation", _GREY)
    planar = samples > 1 and first.planarconfig != 1
    plain = colour in ((_WHITE_IS_ZERO, _GREY) if samples == 1 else (_RGB,)) and bits in (8, 16, 32)
    scan = None
    if plain and not planar and "TileOffsets" not in first.tags:
        with reader_of(source.path, "TIFFImageIO") as reader:
            scan = Scan.of(reader.Execute())
    elif not planar or samples == 3:
        scan = _by_pillow(source, len(pages), samples, bits, indices)
    if scan is None and colour in (_WHITE_IS_ZERO, _GREY, _RGB) and all(map(_is_simple, pages)):
        scan = _by_tifffile(pages)
    if scan is None:
        raise source.error(
            f"is a kind of TIFF that is not read ({samples} × {bits} bits a pixel, in this "
            "layout). Save it as plain grey or RGB, without compression, or as NRRD."
        )
    if scan.grid.shape != (len(pages), first.imagelength, first.imagewidth):
        raise source.damaged(f"it has {len(pages)} pages, but reads as {scan.grid.shape}")
    return scan


def pixels_of_run(source: Source, first: tifffile.TiffPage, count: int) -> Scan:
    """ImageJ lists only the first page of a stack past 4 GB, and lets the others follow it."""
    if not (first.is_final and _is_simple(first) and first.shaped[0] == 1):
        raise source.damaged(f"it claims {count} pages and has 1")
    shape = count, first.imagelength, first.imagewidth
    dtype, start = np.dtype(first.dtype).newbyteorder(first.parent.byteorder), first.dataoffsets[0]
    flat = read_voxels(source, source.path, count * first.size, dtype, skip=start, footer=True)
    return Scan(np.moveaxis(flat.reshape(*shape, -1), -1, 0), Grid(shape))


def _is_simple(page: tifffile.TiffPage) -> bool:
    return (
        page.compression in (1, *DEFLATE)
        and page.predictor in (1, 2)
        and page.imagedepth == 1
        and page.dtype is not None
        and page.dtype.kind in "iuf"
        and page.dtype.itemsize * 8 == page.bitspersample
    )


def _by_tifffile(pages: list[tifffile.TiffPage]) -> Scan:
    first = pages[0]
    shape = len(pages), first.imagelength, first.imagewidth
    dtype = np.float32 if first.dtype == np.float16 else first.dtype
    voxels = np.empty((first.samplesperpixel, *shape), dtype)
    for z, page in enumerate(pages):
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, y, x, samples)
        voxels[:, z] = np.moveaxis(planes, -1, 1).reshape(-1, *shape[1:])
    return Scan(voxels, Grid(shape), 2 if len(pages) == 1 else 3)


def _by_pillow(source: Source, pages: int, samples: int, bits: int, indices: bool) -> Scan | None:
    if bits > (32 if samples == 1 else 8):
        return None
    try:
        picture = tags.TiffImageFile(source.path)
    except SyntaxError:  # Pillow's word for a pixel type that it lacks
        return None
    planes = []
    segments: set[Segment] = set()
    with picture:
        if len(picture.getbands()) != samples:
            return None
        kind = picture.tag_v2.get(tags.SAMPLEFORMAT, (1,))[0]
        if kind != 1 and picture.tag_v2.prefix == b"MM" and picture.info["compression"] != "raw":
            return None  # Pillow would swap the bytes twice
        for page in range(pages):
            picture.seek(page)
            pixels = pixels_of(picture, indices=indices)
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
