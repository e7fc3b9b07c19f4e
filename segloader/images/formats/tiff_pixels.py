"""Decoding a TIFF's pages, as slices.

SimpleITK reads the plain layouts. It turns the others (tiles, planes, palettes, odd depths) into
8-bit colour without an error, so those go to Pillow. tifffile takes what both lack, unless that
needs imagecodecs, as LZW and JPEG do.
"""

import numpy as np
import tifffile
from PIL import TiffImagePlugin as tags

from segloader.images.formats.itk_files import reader_of
from segloader.images.formats.picture import palette_segments, pixels_of
from segloader.images.formats.tiff_pages import DEFLATE, bits_of
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Segment, Source
from segloader.images.voxel_blocks import read_voxels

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
