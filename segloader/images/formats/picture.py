"""PNG, JPEG, GIF and BMP.

Pillow verifies the file and decodes it, because SimpleITK turns a palette's indices into
colours and fills a truncated JPEG with grey. SimpleITK gives the spacing of PNG and JPEG,
and reads 16-bit colour, which Pillow cuts to 8 bits.
"""

import io
import struct
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from PIL import BmpImagePlugin, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin

from segloader._core.files import drafted
from segloader.images.formats.itk_files import reader_of, write_by_itk
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Segment, Source

_PNG_END = b"IEND\xaeB`\x82"
_EXIF_ORIENTATION = 274
_MOST_DOTS = 10_000  # to the inch; more is a microscope's scale, not a printer's
_STRETCHED = {"L;2": 85, "L;4": 17}  # Pillow spreads these over 0..255
# By a file's first byte. Not Image.open, which has a process-wide size limit of its own.
_OPENERS: dict[bytes, Any] = {
    b"\x89": PngImagePlugin.PngImageFile,
    b"\xff": JpegImagePlugin.JpegImageFile,
    b"G": GifImagePlugin.GifImageFile,
    b"B": BmpImagePlugin.BmpImageFile,
}
# For each EXIF orientation: whether rows become columns, and then whether y and x are reversed.
_TURNS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def read(source: Source) -> Scan:
    with open(source.path, "rb") as file:
        opener = _OPENERS[file.read(1)]
        file.seek(0)
        picture = opener(file)
        source.check_size(picture.width * picture.height * len(picture.getbands()))
        if picture.format == "PNG":
            _verify_png(source, picture, file.tell())
            file.seek(0)
            picture = opener(file)
        elif picture.format == "GIF":
            _verify_gif(source, picture)
        elif picture.format == "BMP":
            _verify_bmp(source, picture)
        stored = picture.tile[0][3] if picture.format == "PNG" else ""
        pixels = pixels_of(picture, indices=source.is_label) // _STRETCHED.get(stored, 1)
        orientation = _orientation(picture)
    source.check_size(pixels.size)
    if stored == "LA;16B":
        raise source.error("is 16-bit grey with alpha, which is not read. Save it without alpha.")
    shape = 1, picture.height, picture.width
    voxels = np.moveaxis(pixels.reshape(*shape, -1), -1, 0)
    scan = Scan(voxels, Grid(shape), 2, segments=palette_segments(picture, source))
    see_through = picture.mode in ("1", "L", "I", "I;16") and "transparency" in picture.info
    if picture.format in ("GIF", "BMP"):
        scan = _greys_for_indices(scan, picture)
    elif stored != "LA" and not see_through:  # SimpleITK cannot open grey with alpha
        with reader_of(source.path, f"{picture.format}ImageIO") as reader:
            deep = stored in ("RGB;16B", "RGBA;16B")
            scan = Scan.of(reader.Execute()) if deep else replace(scan, grid=Grid.of(reader))
    scan = as_picture(scan, has_alpha=picture.mode in ("RGBA", "LA"))
    white = 255 // _STRETCHED.get(stored, 1) if scan.voxels.itemsize == 1 else 65535
    scan = replace(scan, white=1 if picture.mode == "1" else white)
    if picture.format == "JPEG":
        scan = replace(with_print_size(scan), lossy=True)
    if orientation in _TURNS:
        scan = replace(scan, as_viewed=partial(_viewed, *_TURNS[orientation]))
        if source.is_label:
            source.doubt(
                "has an EXIF orientation, which is ignored, while viewers turn the picture. "
                "Check that image and label line up."
            )
    return scan


def write(image: sitk.Image, path: Path, ending: str) -> None:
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
        write_by_itk(image, path, ending, lambda draft: draft.read_bytes().endswith(_PNG_END))
    else:
        _write_jpeg(image, path)


def _write_jpeg(image: sitk.Image, path: Path) -> None:
    """Not by ITK's writer, which ends the whole process if the disk is full."""
    if (count := image.GetNumberOfComponentsPerPixel()) not in (1, 3):
        raise ValueError(f"cannot write {path}: JPEG holds 1 or 3 channels, not {count}. Use .png.")
    picture = Image.fromarray(sitk.GetArrayFromImage(image))
    picture.save(encoded := io.BytesIO(), "JPEG", quality=95, subsampling=0, progressive=True)
    # JFIF counts whole dots to the inch (unit 1) or to the centimetre (2); Pillow writes only 1.
    spacing = np.array(image.GetSpacing())
    exact = {1: 25.4 / spacing, 2: 10 / spacing}
    dots = {unit: np.clip(np.rint(exact[unit]), 1, 2**16 - 1).astype(int) for unit in exact}
    unit = min(exact, key=lambda unit: np.abs(dots[unit] / exact[unit] - 1).sum())
    struct.pack_into(">BHH", encoded.getbuffer(), 13, unit, *dots[unit])
    with drafted(path) as draft:
        draft.write_bytes(encoded.getvalue())


def pixels_of(picture: Any, *, indices: bool) -> np.ndarray:
    """A palette gives its indices if they are asked for, and else its greys or colours."""
    pixels = np.asarray(picture.convert("RGB") if picture.mode == "CMYK" else picture)
    if picture.mode == "1":
        return (pixels.view(np.uint8) != 0).view(np.uint8)
    if picture.mode == "P" and not indices:
        palette = _palette(picture)
        return palette[:, 0][pixels] if (palette == palette[:, :1]).all() else palette[pixels]
    return pixels


def palette_segments(picture: Any, source: Source) -> tuple[Segment, ...]:
    """For a label with a palette, the colour of each index in use."""
    if picture.mode != "P" or not source.is_label:
        return ()
    used = np.flatnonzero(picture.histogram()).tolist()
    colours = _palette(picture)[used].tolist()
    return tuple(Segment(i, colour=(r, g, b)) for i, (r, g, b) in zip(used, colours, strict=True))


def with_print_size(scan: Scan) -> Scan:
    """Note that a picture's spacing, if it has one, comes from its dots per inch."""
    if scan.grid.spacing[1:] == (1, 1) or scan.grid.spacing[2] < 25.4 / _MOST_DOTS:
        return scan
    return replace(scan, dots_per_inch=round(25.4 / scan.grid.spacing[2], 3), has_spacing=False)


def as_picture(scan: Scan, *, has_alpha: bool) -> Scan:
    """Mark the scan as having no place in space, and drop an alpha channel that says nothing."""
    voxels, grid = scan.voxels, scan.grid
    if has_alpha and voxels[-1].min() == voxels[-1].max():
        voxels = voxels[:-1]
    if not all(1e-9 < step < 1e9 for step in grid.spacing):
        grid = Grid(grid.shape)
    has_spacing = grid.spacing != (1, 1, 1)
    return replace(scan, voxels=voxels, grid=grid, placed=False, has_spacing=has_spacing)


def _palette(picture: Any) -> np.ndarray:
    """All 256 colours; those that the file leaves out are black."""
    listed = np.array(picture.getpalette() or (), np.uint8).reshape(-1, 3)[:256]
    return np.pad(listed, [(0, 256 - len(listed)), (0, 0)])


def _verify_png(source: Source, picture: Any, start: int) -> None:
    if picture.width * picture.height > 8 * 1032 * (source.path.stat().st_size - start):
        raise source.error("is too short for the pixels that its header claims. Copy it again.")
    if picture.n_frames > 1:
        raise source.error("is an animated PNG. Save its frames as a volume.")
    picture.verify()


def _verify_gif(source: Source, picture: Any) -> None:
    if picture.width * picture.height > 4096 * source.path.stat().st_size:  # LZW's best is less
        raise source.error("is too short for the pixels that its header claims. Copy it again.")
    if picture.is_animated:
        raise source.error("is an animated GIF. Save its frames as a volume.")


def _verify_bmp(source: Source, picture: Any) -> None:
    codec, _, start, _ = picture.tile[0]
    if codec == "raw" and picture.width * picture.height > 8 * (source.path.stat().st_size - start):
        raise source.error("is too short for the pixels that its header claims. Copy it again.")


def _greys_for_indices(scan: Scan, picture: Any) -> Scan:
    """GIF and BMP can hold grey only as a palette, whose order is the encoder's choice."""
    if not scan.segments or np.ptp(palette := _palette(picture), axis=1).any():
        return scan
    greys = sorted({int(palette[one.value, 0]) for one in scan.segments})
    segments = tuple(Segment(grey, colour=(grey, grey, grey)) for grey in greys)
    return replace(scan, voxels=palette[:, 0][scan.voxels], segments=segments)


def _orientation(picture: Any) -> Any:
    try:
        return picture.getexif().get(_EXIF_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):  # viewers, too, show such a picture as stored
        return None


def _viewed(swap: bool, flip_y: bool, flip_x: bool, scan: Scan) -> Scan:
    voxels, (_, dy, dx) = scan.voxels, scan.grid.spacing
    if swap:
        voxels, dy, dx = voxels.swapaxes(2, 3), dx, dy
    voxels = voxels[:, :, :: -1 if flip_y else 1, :: -1 if flip_x else 1]
    return replace(scan, voxels=voxels, grid=Grid(voxels.shape[1:], (1, dy, dx)), as_viewed=None)
