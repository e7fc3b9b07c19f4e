"""PNG and JPEG.

Pillow verifies the file and decodes it, because SimpleITK turns a palette's indices into
colours and fills a truncated JPEG with grey. SimpleITK gives the spacing, and reads 16-bit
colour, which Pillow cuts to 8 bits.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from PIL import JpegImagePlugin, PngImagePlugin

from segloader.images.grid import Grid
from segloader.images.itk_files import reader_of, write_by_itk
from segloader.images.scan import Scan, Source

_EXIF_ORIENTATION = 274
_STRETCHED = {"L;2": 85, "L;4": 17}  # Pillow spreads these over 0..255


def read(source: Source) -> Scan:
    with open(source.path, "rb") as file:
        is_png = file.read(1) == b"\x89"
        # Not Image.open, which has a process-wide size limit of its own.
        kind: Any = PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile
        file.seek(0)
        picture = kind(file)
        source.check_size(picture.width * picture.height * len(picture.getbands()))
        if is_png:
            _verify_png(source, picture, file.tell())
            file.seek(0)
            picture = kind(file)
        stored = picture.tile[0][3] if is_png else ""
        pixels = pixels_of(picture, source) // _STRETCHED.get(stored, 1)
        if not is_png:
            _doubt_jpeg(source, picture)
    grid = Grid((1, picture.height, picture.width))
    if stored == "LA;16B":
        raise source.error("is 16-bit grey with alpha, which is not read. Save it without alpha.")
    see_through = picture.mode in ("1", "L", "I", "I;16") and "transparency" in picture.info
    if stored != "LA" and not see_through:  # SimpleITK cannot open grey with alpha
        with reader_of(source.path, "PNGImageIO" if is_png else "JPEGImageIO") as reader:
            if stored in ("RGB;16B", "RGBA;16B"):
                return as_picture(Scan.of(reader.Execute()), has_alpha="A" in stored)
            grid = Grid.of(reader)
    voxels = np.moveaxis(pixels.reshape(*grid.shape, -1), -1, 0)
    return as_picture(Scan(voxels, grid, 2), has_alpha=picture.mode in ("RGBA", "LA"))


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
    write_by_itk(image, path, ending)


def pixels_of(picture: Any, source: Source) -> np.ndarray:
    """A palette gives a label's indices, and an image's greys or colours."""
    pixels = np.asarray(picture.convert("RGB") if picture.mode == "CMYK" else picture)
    if picture.mode == "1":
        return (pixels.view(np.uint8) != 0).view(np.uint8)
    if picture.mode == "P" and not source.is_label:
        palette = np.array(picture.getpalette(), np.uint8).reshape(-1, 3)
        return palette[:, 0][pixels] if (palette == palette[:, :1]).all() else palette[pixels]
    return pixels


def as_picture(scan: Scan, *, has_alpha: bool) -> Scan:
    """Mark the scan as having no place in space, and drop an alpha channel that says nothing."""
    voxels, grid = scan.voxels, scan.grid
    if has_alpha and voxels[-1].min() == voxels[-1].max():
        voxels = voxels[:-1]
    if not all(1e-9 < step < 1e9 for step in grid.spacing):
        grid = Grid(grid.shape)
    return replace(scan, voxels=voxels, grid=grid, placed=False)


def _verify_png(source: Source, picture: Any, start: int) -> None:
    if picture.width * picture.height > 8 * 1032 * (source.path.stat().st_size - start):
        raise source.error("is too short for the pixels that its header claims. Copy it again.")
    if picture.n_frames > 1:
        raise source.error("is an animated PNG. Save its frames as a volume.")
    picture.verify()


def _doubt_jpeg(source: Source, picture: Any) -> None:
    if source.is_label:
        source.doubt("is a JPEG, whose compression changes class numbers. Save labels as PNG.")
    if picture.getexif().get(_EXIF_ORIENTATION, 1) not in (0, 1):
        source.doubt(
            "has an EXIF orientation, which is ignored, while viewers turn the picture. "
            "Check that image and label line up."
        )
