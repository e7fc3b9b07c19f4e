"""PNG, JPEG, GIF and BMP.

Pillow verifies the file and decodes it, because SimpleITK turns a palette's indices into colours
and fills a truncated JPEG with grey. imagecodecs reads 16-bit colour, which Pillow cuts to 8 bits.
"""

import io
import itertools
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin

from segloader._core.files import drafted
from segloader.images.grid import Grid
from segloader.images.scan import DamageError, Scan, Segment, Source, parsing

if TYPE_CHECKING:
    import SimpleITK as sitk

_EXIF_ORIENTATION = 274
_MOST_DOTS = 10_000  # to the inch; more is a microscope's scale, not a printer's
_JFIF_UNITS = {1: 25.4, 2: 10.0}  # in mm
_STRETCHED = {"L;2": 85, "L;4": 17}  # Pillow spreads these over 0..255
_MOST_PIXELS = {"PNG": 8 * 1032, "GIF": 4096, "BMP": 4096}  # for each byte of the file
# By a file's first byte. Not Image.open, which has a process-wide size limit of its own.
_OPENERS: dict[bytes, Any] = {
    b"\x89": PngImagePlugin.PngImageFile,
    b"\xff": JpegImagePlugin.JpegImageFile,
    b"G": GifImagePlugin.GifImageFile,
    b"B": BmpImagePlugin.BmpImageFile,
}
_SWAPS, _FLIPS_Y, _FLIPS_X = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)  # EXIF orientations
_MARKER = re.compile(rb"(?<!\xff)\xff++[^\0]")
_FILLER = bytes(range(0x21, 0xE1, 3))
_ZEROS = bytes(256)  # longer than any block's data
_RESTARTS, _TABLES, _SCAN, _END = range(0xD0, 0xD8), 0xC4, 0xDA, 0xD9
_HUFFMAN, _PROGRESSIVE = range(0xC0, 0xC4), 0xC2
_FRAMES = (*_HUFFMAN, 0xC9, 0xCA, 0xCB, 0xF7)  # then arithmetic coding, and JPEG-LS
_SHORT = "its JPEG data is too short for the pixels that its header claims"


def read(source: Source) -> Scan:
    data = source.path.read_bytes()
    with parsing():
        picture = _opened(data)
        source.check_size(picture.width * picture.height * len(picture.getbands()))
        if picture.width * picture.height > _MOST_PIXELS.get(picture.format, 1 << 20) * len(data):
            raise DamageError("it is too short for the pixels that its header claims")
        if getattr(picture, "is_animated", False):
            raise source.error(f"is an animated {picture.format}. Save its frames as a volume.")
        _opened(data).verify()
        stored = picture.tile[0][3] if picture.format == "PNG" else ""
        if picture.format == "JPEG":
            pixels = whole_jpeg(data, lambda data: _pixels(_opened(data)))
        elif stored in ("LA;16B", "RGB;16B", "RGBA;16B"):
            pixels = imagecodecs.png_decode(data)[..., : len(stored.partition(";")[0])]
        else:
            pixels = _pixels(picture) // _STRETCHED.get(stored, 1)
        palette = np.array(picture.getpalette() or () if picture.mode == "P" else (), np.uint8)
    voxels = np.moveaxis(pixels.reshape(1, picture.height, picture.width, -1), -1, 0)
    white = 255 // _STRETCHED.get(stored, 1) if voxels.itemsize == 1 else 65535
    scan = as_picture(voxels, has_alpha=picture.mode in ("RGBA", "LA"))
    scan = replace(scan, lossy=picture.format == "JPEG", white=1 if picture.mode == "1" else white)
    if picture.mode == "P":
        colours = np.pad(palette[:768], (0, 768 - len(palette[:768]))).reshape(256, 3)
        # GIF and BMP can hold grey only as a palette, whose order is the encoder's choice.
        if picture.format != "PNG" and not np.ptp(colours, axis=1).any():
            scan = scan.holding(colours[:, 0][scan.voxels])
            colours = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
        scan = with_palette(source, scan, colours)
        source.check_size(scan.voxels.size)
    if unit := _JFIF_UNITS.get(picture.info.get("jfif_unit")):
        x, y = (unit / dots if dots else 1.0 for dots in picture.info["jfif_density"])
        scan = with_print_size(scan, y, x)
    elif picture.format == "PNG" and (scale := _png_scale(data)):
        scan = replace(scan, grid=Grid(scan.grid.shape, (1, *scale)), has_spacing=True)
    try:
        orientation = picture.getexif().get(_EXIF_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):  # viewers, too, show such a picture as stored
        return scan
    return with_orientation(source, scan, orientation)


def _opened(data: bytes) -> Any:
    return _OPENERS[data[:1]](io.BytesIO(data))


def _pixels(picture: Any) -> np.ndarray:
    pixels = np.asarray(picture.convert("RGB") if picture.mode == "CMYK" else picture)
    return (pixels.view(np.uint8) != 0).view(np.uint8) if picture.mode == "1" else pixels


def _png_scale(data: bytes) -> tuple[float, float] | None:
    """A pixel's size (y, x) by the sCAL chunk, in which ITK writes millimetres."""
    start = data.find(b"sCAL", 0, data.find(b"IDAT"))
    chunk = data[start + 5 : start + 4 + int.from_bytes(data[start - 4 : start])]
    with suppress(ValueError):
        x, y = map(float, chunk.split(b"\0") if start > 0 else ())
        if (y, x) != (1, 1) and 1e-9 < y < 1e9 and 1e-9 < x < 1e9:
            return y, x
    return None


def jpeg_layout(data: bytes) -> tuple[int, ...]:
    """The frame marker, bits, rows, columns and samples that a JPEG or JPEG-LS stream declares."""
    at = 2
    while (found := _MARKER.search(data, at)) and (at := found.end()) + 8 <= len(data):
        length, *rest = struct.unpack_from(">HBHHB", data, at)
        if data[at - 1] in _FRAMES:
            return data[at - 1], *rest
        at += length
    raise DamageError("its JPEG data has no header")


def whole_jpeg(data: bytes, decode: Callable[[bytes], np.ndarray]) -> np.ndarray:
    """The pixels that `decode` gives, if a stream in a file, TIFF or DICOM holds all of them.

    Where the data runs out, libjpeg fills the rest with grey, and neither Pillow nor imagecodecs
    reports it. So the stream is decoded a second time, with filler after each run of data. A whole
    stream never reaches the filler, and gives the same pixels.
    """
    kind, _, rows, columns, samples = jpeg_layout(data)
    if kind not in _HUFFMAN:  # arithmetic coding may end early, and JPEG-LS checks itself
        return decode(data)
    if rows * columns > 64 * 8 * len(data):  # a block of 64 pixels takes at least a bit
        raise DamageError(_SHORT)
    filled = _with_filler(data, samples, progressive=kind == _PROGRESSIVE)
    pixels = decode(data)
    if not np.array_equal(pixels, decode(filled)):
        raise DamageError(_SHORT)
    return pixels


def _with_filler(data: bytes, samples: int, *, progressive: bool) -> bytes:
    """The stream with filler wherever a decoder could run out. No scan or restart may be lost."""
    parts, done, at = [], 0, 2
    complete: set[tuple[int, int]] = set()  # the components' coefficients that have all their bits
    zero_means: dict[int, int] = {}  # for each Huffman table, the symbol whose code is all zeros
    while (found := _MARKER.search(data, at)) and (marker := found[0][-1]) != _END:
        at = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        tables = data[found.end() + 2 : at] if marker == _TABLES else b""
        while len(tables) > 17:
            zero_means[tables[0]], tables = tables[17], tables[17 + sum(tables[1:17]) :]
        if marker != _SCAN or len(header := data[found.end() + 3 : at]) < 5:
            continue
        first, last, shift = header[-3:] if progressive else (0, 63, 0)
        if not shift & 15:
            complete.update(itertools.product(header[:-3:2], range(first, last + 1)))
        # A run of zeros is a flat area if zero means "end of block", and otherwise lost data.
        is_lost = not progressive and zero_means.get(0x10 | header[1] & 15)
        zeros = _ZEROS[:8] + _FILLER if is_lost else _ZEROS
        for restart in itertools.cycle(_RESTARTS):
            found = _MARKER.search(data, at)
            # A download that broke off may leave zeros in place of the rest.
            end = found.start() if found else len(data.rstrip(b"\0\xff"))
            parts += [data[done:at], data[at:end].replace(_ZEROS, zeros), _FILLER]
            done = at = end
            if not found or found[0][-1] not in _RESTARTS:
                parts += [bytes([0xFF, restart]), _FILLER]
                break
            if found[0][-1] != restart:
                raise DamageError(_SHORT)
            at = found.end()
    if len(complete) < 64 * samples:
        raise DamageError(_SHORT)
    return b"".join([*parts, data[done:]])


def as_picture(voxels: np.ndarray, *, has_alpha: bool) -> Scan:
    """A scan with no place in space, and without an alpha channel that says nothing."""
    if has_alpha and voxels[-1].min() == voxels[-1].max():
        voxels = voxels[:-1]
    ndim = 2 if voxels.shape[1] == 1 else 3
    return Scan(voxels, Grid(voxels.shape[1:]), ndim, placed=False, has_spacing=False)


def with_palette(source: Source, scan: Scan, colours: np.ndarray) -> Scan:
    """A label keeps its indices, and lists their colours. An image takes the greys or colours."""
    indices = scan.voxels[0]
    if not source.is_label:
        columns = colours.T if np.ptp(colours, axis=1).any() else colours.T[:1]
        return scan.holding(columns[:, indices])
    used = np.flatnonzero(np.bincount(indices.ravel())).tolist()
    listed = zip(used, colours[used].tolist(), strict=True)
    return replace(scan, segments=tuple(Segment(n, colour=(r, g, b)) for n, (r, g, b) in listed))


def with_print_size(scan: Scan, y: float, x: float) -> Scan:
    """The scan with a pixel size in mm that comes from its dots per inch, as in SimpleITK."""
    if np.allclose((y, x), 1) or not (1e-9 < y < 1e9 and 1e-9 < x < 1e9):
        return scan
    dots, grid = round(25.4 / x, 3), Grid(scan.grid.shape, (1, y, x))
    if dots > _MOST_DOTS:
        return replace(scan, grid=grid, has_spacing=True)
    return replace(scan, grid=grid, dots_per_inch=dots)


def with_orientation(source: Source, scan: Scan, orientation: Any) -> Scan:
    """Note how viewers turn the picture. A label is read in the way that fits its image."""
    if not isinstance(orientation, int) or not 2 <= orientation <= 8:
        return scan
    as_viewed, onto = partial(_viewed, orientation), source.onto
    if not source.is_label or onto is None or getattr(onto.as_viewed, "args", 0) == as_viewed.args:
        return replace(scan, as_viewed=as_viewed)
    if (viewed := as_viewed(scan)).grid.shape == scan.grid.shape:
        raise source.error(
            f"has an orientation tag that {source.onto_name} lacks, so it is unclear how the two "
            "line up. Save both upright, as Pillow's ImageOps.exif_transpose gives them."
        )
    return viewed if viewed.grid.shape == onto.grid.shape else scan


def _viewed(orientation: int, scan: Scan) -> Scan:
    voxels, (dz, dy, dx) = scan.voxels, scan.grid.spacing
    if orientation in _SWAPS:
        voxels, dy, dx = voxels.swapaxes(2, 3), dx, dy
    voxels = np.flip(voxels, (2,) * (orientation in _FLIPS_Y) + (3,) * (orientation in _FLIPS_X))
    return replace(scan, voxels=voxels, grid=Grid(voxels.shape[1:], (dz, dy, dx)), as_viewed=None)


def write(image: "sitk.Image", path: Path, ending: str) -> None:
    import SimpleITK as sitk

    from segloader.images.formats.itk_writer import write_by_itk

    if image.GetSize()[2:] == (1,):
        image = image[:, :, 0]
    types = ("uint8", "uint16") if ending == ".png" else ("uint8",)
    dtype = sitk.GetArrayViewFromImage(image).dtype.name
    if image.GetDimension() != 2 or dtype not in types:
        raise ValueError(
            f"cannot write {path}: {ending} holds a 2D image of {' or '.join(types)}, not a "
            f"{image.GetDimension()}D one of {dtype}. Use .nii.gz."
        )
    if ending == ".png":
        return write_by_itk(image, path, ending)
    # Not by ITK's JPEG writer, which ends the whole process if the disk is full.
    pixels, spacing = sitk.GetArrayFromImage(image), np.array(image.GetSpacing())
    if (count := pixels[0, 0].size) not in (1, 3):
        raise ValueError(f"cannot write {path}: JPEG holds 1 or 3 channels, not {count}. Use .png.")
    picture = Image.fromarray(pixels)
    picture.save(encoded := io.BytesIO(), "JPEG", quality=95, subsampling=0, progressive=True)
    # JFIF counts whole dots to the inch (unit 1) or to the centimetre (2); Pillow writes only 1.
    exact = {unit: length / spacing for unit, length in _JFIF_UNITS.items()}
    dots = {unit: np.clip(np.rint(exact[unit]), 1, 2**16 - 1).astype(int) for unit in exact}
    unit = min(exact, key=lambda unit: np.abs(dots[unit] / exact[unit] - 1).sum())
    struct.pack_into(">BHH", encoded.getbuffer(), 13, unit, *dots[unit])
    with drafted(path) as draft:
        draft.write_bytes(encoded.getvalue())
