"""TIFF: one page, a stack of slices, or a microscope's stack with channels and a voxel size."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import tifffile

from segloader._core.atomic import drafted
from segloader.errors import DataError
from segloader.images.formats.itk_files import write_by_itk
from segloader.images.formats.picture import as_picture, with_print_size
from segloader.images.formats.tiff_descriptions import (
    Stack,
    imagej_fields,
    is_ome,
    stack_of,
    whole,
)
from segloader.images.formats.tiff_pages import pages_of, verify
from segloader.images.formats.tiff_pixels import pixels_of_pages, pixels_of_run
from segloader.images.formats.tiff_side_files import side_spacing
from segloader.images.geometry import sizes
from segloader.images.grid import Grid, Triple
from segloader.images.scan import Scan, Source
from segloader.images.time_series import doubt_time

_JPEG = (6, 7)


def read(source: Source) -> Scan:
    with open(source.path, "rb") as file:
        pages = pages_of(source, file)
        first, count = pages[0], len(pages)
        fields = imagej_fields(first.description)
        if count == 1:
            count = max(whole(source, fields, "images", 1), 1)
        source.check_size(count * first.imagelength * first.imagewidth * first.samplesperpixel)
        verify(source, pages)
        if source.is_label and first.compression in _JPEG:
            source.doubt(
                "has JPEG compression, which changes class numbers. Save labels losslessly."
            )
        if first.tags.valueof("Orientation", 1) != 1:
            source.doubt("is stored turned or mirrored. Check that image and label line up.")
        if count > len(pages):
            scan = pixels_of_run(source, first, count)
        else:
            # To a microscope's programs, a palette only shows the intensities that it indexes.
            measured = bool(fields) or is_ome(first.description)
            scan = pixels_of_pages(source, pages, indices=source.is_label or measured)
        has_alpha = len(scan.voxels) in (2, 4) and "ExtraSamples" in first.tags
        scan = as_picture(scan, has_alpha=has_alpha)
        scan = replace(scan, lossy=first.compression in _JPEG)
        stack = stack_of(source, first, count)
    scan = _arranged(source, scan, stack.pages)
    if (spacing := _spacing(source, stack, scan.grid.shape[0])) is None:
        return with_print_size(scan)
    scan = replace(scan, grid=Grid(scan.grid.shape, spacing), has_spacing=True)
    _compare(source, scan.grid)
    return scan


def write(image: sitk.Image, path: Path, ending: str) -> None:
    """ITK drops the step between slices, so a stack that has one is written as ImageJ's."""
    if image.GetDimension() != 3 or image.GetDepth() == 1 or image.GetSpacing()[2] == 1:
        write_by_itk(image, path, ending, partial(_is_whole, max(image.GetDepth(), 1)))
        return
    x, y, z = (step / 10 for step in image.GetSpacing())  # centimetres, which ITK reads too
    tags = {"resolution": (1 / x, 1 / y), "resolutionunit": "CENTIMETER"}
    _write_imagej(sitk.GetArrayViewFromImage(image), path, {"unit": "cm", "spacing": z}, tags)


def write_array(
    values: np.ndarray, grid: Grid, path: Path, like: Path | None = None, *, ndim: int = 3
) -> None:
    """Write (z, y, x) values on a grid. `like` is the TIFF file that the grid came from.

    If that is calibrated, its resolution tags are kept as they are, and the voxel size is stated
    in its way. ITK, which reads only the tags, and Fiji then both lay the two on one another.
    """
    if like is None or (found := _calibration(like, grid)) is None:
        write(grid.to_image(values, ndim), path, ".tif")
        return
    tags, fields = found
    if fields:
        _write_imagej(values, path, fields, tags)
        return
    described: dict[str, Any] = {"axes": "ZYX"}
    for axis, step in zip("ZYX", grid.spacing, strict=True):
        described[f"PhysicalSize{axis}"] = step * 1000  # OME's default unit is the micrometre
    _write(values, path, ome=True, metadata=described, **tags)


def _arranged(source: Source, scan: Scan, pages: np.ndarray) -> Scan:
    """The scan with its pages, numbered by (time, channel, z), sorted into channels and slices."""
    frames, channels, slices = pages.shape
    if min(frames, channels, slices) > 1:
        raise source.error(
            f"is a hyperstack of {frames} time frames, each of {channels} channels and {slices} "
            "slices. Save each frame as a file of its own."
        )
    if slices == 1 < frames:
        pages = pages.T
        if not source.is_label:
            source.doubt(
                f"is a time series, whose {frames} frames become slices. To segment each frame "
                "alone, use 2D patches. If they are slices, save it with them named so."
            )
    else:
        doubt_time(source, frames)
    pages = pages.reshape(-1, pages.shape[2])
    in_order = (pages.ravel() == np.arange(pages.size)).all()
    if in_order and len(pages) == 1:
        return scan
    shape = pages.shape[1], *scan.grid.shape[1:]
    voxels = scan.voxels if in_order else scan.voxels[:, pages.ravel()]
    voxels = voxels.reshape(-1, len(pages), *shape).swapaxes(0, 1).reshape(-1, *shape)
    grid = Grid(shape, scan.grid.spacing)
    return replace(scan, voxels=voxels, grid=grid, ndim=2 if shape[0] == 1 else 3)


def _spacing(source: Source, stack: Stack, slices: int) -> Triple | None:
    """The voxel size by a side file, or else by the tags. What is no depth has a step of 1."""
    tagged = stack.spacing
    if tagged is not None and stack.pages.shape[2] == 1:
        tagged = 1.0, *tagged[1:]
    if (found := side_spacing(source, slices)) is None:
        return tagged
    (z, y, x), path = found
    spacing = z if slices > 1 else 1.0, y, x
    if tagged is not None and not np.allclose(tagged, spacing, rtol=0.01, atol=0):
        source.doubt(
            f"has a spacing of {sizes(spacing)} mm by {path.name}, which is used, but "
            f"{sizes(tagged)} mm by its tags. Make them equal, or remove that file."
        )
    return spacing


def _compare(source: Source, grid: Grid) -> None:
    """A label takes its image's spacing. If both state one, they should agree."""
    onto = source.onto
    if onto is None or onto.dots_per_inch or onto.grid.shape != grid.shape:
        return
    ours, theirs = (one.spacing[grid.shape[0] == 1 :] for one in (grid, onto.grid))
    if set(ours) != {1} and set(theirs) != {1} and not np.allclose(ours, theirs, 0.01, 0):
        source.doubt(
            f"has a spacing of {sizes(ours)} mm, but is given that of {source.onto_name}, "
            f"{sizes(theirs)} mm. Check that they belong together."
        )


def _is_whole(count: int, draft: Path) -> bool:
    with open(draft, "rb") as file:
        try:
            verify(Source(draft), pages := pages_of(Source(draft), file))
        except DataError:
            return False
    return len(pages) == count


def _calibration(path: Path, grid: Grid) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """If a TIFF's calibration gave the grid: its resolution tags, and ImageJ's fields for it."""
    source = Source(path)
    with open(path, "rb") as file:
        if file.read(2) not in (b"II", b"MM"):  # its ending misleads
            return None
        file.seek(0)
        pages = pages_of(source, file)
        first, tags = pages[0], {}
        fields = imagej_fields(first.description)
        stack = stack_of(source, first, whole(source, fields, "images", len(pages)))
        x, y = (first.tags.valueof(name) for name in ("XResolution", "YResolution"))
        if all(isinstance(one, tuple) and len(one) == 2 and min(one) > 0 for one in (x, y)):
            tags = {"resolution": (x, y), "resolutionunit": first.resolutionunit}
    if _spacing(source, stack, grid.shape[0]) != grid.spacing:
        return None
    by_tags = stack.spacing is not None and stack.spacing[1:] == grid.spacing[1:]
    keys: list[str] = ["unit", "yunit", "zunit", "spacing"] if by_tags else []
    return tags, {key: fields[key] for key in keys if key in fields}


def _write_imagej(
    stack: np.ndarray, path: Path, fields: dict[str, Any], tags: dict[str, Any]
) -> None:
    lines = {"ImageJ": "1.11a", "images": len(stack), "slices": len(stack), **fields}
    text = "".join(f"{key}={value}\n" for key, value in lines.items())
    escaped = "".join(c if c.isascii() else f"\\u{ord(c):04X}" for c in text)
    _write(stack, path, description=escaped, metadata=None, ome=False, **tags)


def _write(stack: np.ndarray, path: Path, **how: Any) -> None:
    is_colour = stack.shape[3:] in ((3,), (4,))
    with drafted(path) as draft:
        tifffile.imwrite(
            draft,
            stack,
            photometric="rgb" if is_colour else "minisblack",
            planarconfig="contig" if stack.ndim == 4 else None,
            **how,
        )
        if not _is_whole(len(stack), draft):
            raise OSError(f"cannot write all of {path}: the disk may be full. Free some space.")
