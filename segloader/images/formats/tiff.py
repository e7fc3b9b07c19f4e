"""TIFF: one page, a stack of slices, or a microscope's stack with channels and a voxel size."""

import json
import math
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import SimpleITK as sitk
import tifffile

from segloader._core.files import drafted, settled_stamp
from segloader.errors import DataError
from segloader.images.formats.itk_files import write_by_itk
from segloader.images.formats.picture import as_picture, with_print_size
from segloader.images.formats.tiff_pages import (
    bits_of,
    pages_of,
    pixels_of_pages,
    pixels_of_run,
    verify,
)
from segloader.images.geometry import millimetres, sizes
from segloader.images.grid import Grid, Triple
from segloader.images.scan import Scan, Source, doubt_time

_ONE_STACK = "Open it in Fiji, and save one image of it as a TIFF."


@dataclass(frozen=True)
class _Layout:
    """`pages` holds the number of the page for each (time, channel, z). `spacing` is in mm."""

    pages: np.ndarray
    spacing: Triple | None = None


def stack_of(source: Source, first: tifffile.TiffPage, count: int) -> _Layout:
    """The meaning of a file's `count` pages. They are slices unless the first says otherwise."""
    text = first.description
    if fields := imagej_fields(text):
        return _Layout(_imagej_pages(source, fields, count), _imagej_spacing(source, fields, first))
    if is_ome(text):
        return _ome(source, text, first.samplesperpixel, count)
    return _Layout(_shaped_pages(source, text, count))


def imagej_fields(text: str) -> dict[str, str]:
    if not text.startswith(("ImageJ=", "SCIFIO=")):
        return {}
    return {key: value.strip() for key, value in re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE)}


def is_ome(text: str) -> bool:
    return text.lstrip().startswith("<") and re.search(r"<(\w{1,20}:)?OME[\s>]", text) is not None


def whole(source: Source, fields: dict[str, str], key: str, default: int) -> int:
    text = fields.get(key, str(default))
    if not re.fullmatch(r"\d{1,9}", text, re.ASCII):
        raise source.damaged(f"its description gives {key} as {text[:20]!r}")
    return int(text)


def _slices(count: int) -> np.ndarray:
    return np.arange(count).reshape(1, 1, count)


def _page_numbers(axes: str, sizes: dict[str, int]) -> np.ndarray:
    """Page numbers, where `axes` has T, C and Z from the slowest to the fastest."""
    pages = np.arange(math.prod(sizes.values())).reshape([sizes[axis] for axis in axes])
    return pages.transpose([axes.index(axis) for axis in "TCZ"])


def _length(source: Source, name: str, value: object, unit: str) -> float:
    try:
        length = abs(float(str(value))) * millimetres(source, unit)
    except ValueError:
        length = math.nan
    if 1e-9 < length < 1e9:
        return length
    source.doubt(f"gives its {name} as {str(value)[:20]!r}; 1 {unit} is assumed. Set its size.")
    return millimetres(source, unit)


def _imagej_pages(source: Source, fields: dict[str, str], count: int) -> np.ndarray:
    if (images := whole(source, fields, "images", count)) != count:
        raise source.damaged(f"it claims {images} pages and has {count}")
    keys = {"T": "frames", "C": "channels", "Z": "slices"}
    sizes = {axis: max(whole(source, fields, key, 1), 1) for axis, key in keys.items()}
    if count == 1 or sizes["T"] == sizes["C"] == 1:
        return _slices(count)
    if "slices" not in fields:
        sizes["Z"] = max(count // (sizes["T"] * sizes["C"]), 1)
    axes = fields.get("order", "czt").upper().removeprefix("XY")[::-1]
    if math.prod(sizes.values()) != count or sorted(axes) != sorted(keys):
        raise source.error(
            f"is a hyperstack whose channels, slices and frames do not make its {count} pages. "
            "Set them in Fiji (Image > Properties), and save it again."
        )
    return _page_numbers(axes, sizes)


def _imagej_spacing(source: Source, fields: dict[str, str], page: Any) -> Triple | None:
    """The resolution tags count pixels to the description's unit. A step of 1 is left out."""

    def unit_of(key: str) -> str:
        text = fields.get(key, fields.get("unit", ""))
        return re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), text)

    unit = unit_of("unit")
    unitless = unit.lower() in ("", "pixel", "pixels", "px")
    if unit.lower().startswith("inch") and "spacing" not in fields:  # a print size
        return None
    if unitless and page.tags.valueof("ResolutionUnit", 1) != 1:
        return None
    steps = [_length(source, "slice spacing", fields.get("spacing", 1), unit_of("zunit"))]
    for tag, key in (("YResolution", "yunit"), ("XResolution", "unit")):
        match page.tags.valueof(tag, (1, 1)):
            case (int(pixels), int(units)) if pixels:
                steps.append(_length(source, "pixel size", units / pixels, unit_of(key)))
            case _:
                steps.append(_length(source, "pixel size", 0, unit_of(key)))
    z, y, x = steps
    if unitless:
        if "spacing" not in fields or (z, y, x) == (1, 1, 1):
            return None
        source.doubt(
            "gives a voxel size without a unit, which is taken as millimetres. Set its unit in "
            "Fiji (Image > Properties), and save it again."
        )
    return z, y, x


def _ome(source: Source, text: str, samples: int, count: int) -> _Layout:
    if "<!ENTITY" in text:
        raise source.damaged("its OME description declares entities")
    try:
        root = ElementTree.fromstring(text.strip())
    except ElementTree.ParseError:
        root = ElementTree.Element("OME")
    if not (images := root.findall("{*}Image/{*}Pixels")):
        source.doubt(
            "has an OME description that is broken, or lies in another file. So its voxel size is "
            f"unknown, and its pages are taken as slices. {_ONE_STACK}"
        )
        return _Layout(_slices(count))
    here = {id(one): _entries(source, root, one) for one in images}
    images = [one for one in images if here[id(one)]] or images
    if len(images) > 1 and count > 1:
        raise source.error(f"holds {len(images)} separate images. {_ONE_STACK}")
    pixels = images[0]
    pages = _ome_pages(source, pixels.attrib, here[id(pixels)] or [{}], samples, count)
    return _Layout(pages, _ome_spacing(source, pixels.attrib, pages.shape[2]))


def _entries(source: Source, root: Any, pixels: Any) -> list[dict[str, str]]:
    """An image's TiffData entries that speak of this file, as a set may span several."""
    entries = [(one.attrib, one.find("{*}UUID")) for one in pixels.findall("{*}TiffData")]
    return [
        entry
        for entry, file in entries
        if file is None
        or (file.text or "").strip() == root.get("UUID")
        or ("UUID" not in root.attrib and file.get("FileName") == source.path.name)
    ]


def _ome_pages(
    source: Source, pixels: dict[str, str], entries: list[dict[str, str]], samples: int, count: int
) -> np.ndarray:
    if count == 1:
        return _slices(1)
    sizes = {axis: whole(source, pixels, f"Size{axis}", 1) for axis in "TCZ"}
    sizes["C"] = -(-sizes["C"] // samples)
    axes = pixels.get("DimensionOrder", "XYZCT").removeprefix("XY")[::-1]
    total = math.prod(sizes.values())
    if sorted(axes) != sorted(sizes) or not 0 < total < 2**40:
        raise source.damaged("its OME description gives impossible axes")
    planes = np.full(count, -1)  # each page's place among all the image's planes
    for entry in entries[:count]:
        place, page = 0, whole(source, entry, "IFD", 0)
        for axis in axes:
            place = place * sizes[axis] + whole(source, entry, f"First{axis}", 0)
        default = whole(source, entry, "NumPlanes", 1 if "IFD" in entry else count)
        run = planes[page : page + whole(source, entry, "PlaneCount", default)]
        run[:] = min(place, total) + np.arange(len(run))
    if planes.min() >= 0 and planes.max() < total:
        indices = dict(zip(axes, np.unravel_index(planes, [sizes[a] for a in axes]), strict=True))
        starts = [indices[axis] - indices[axis].min() for axis in "TCZ"]
        shape = [int(start.max()) + 1 for start in starts]
        if math.prod(shape) == count == len(set(planes.tolist())) and shape[2] == sizes["Z"]:
            pages = np.empty(shape, np.intp)
            pages[tuple(starts)] = np.arange(count)
            return pages
    if total == sizes["Z"] == count:
        return _slices(count)
    raise source.error(
        f"has {count} pages, which do not make whole stacks of the {sizes['Z']} slices, "
        f"{sizes['C']} channels and {sizes['T']} times in its OME description. {_ONE_STACK}"
    )


def _ome_spacing(source: Source, pixels: dict[str, str], depth: int) -> Triple | None:
    stated = {
        axis: _length(
            source,
            f"PhysicalSize{axis}",
            pixels[f"PhysicalSize{axis}"],
            pixels.get(f"PhysicalSize{axis}Unit", "µm"),
        )
        for axis in ("ZYX" if depth > 1 else "YX")
        if f"PhysicalSize{axis}" in pixels
    }
    if not stated:
        return None
    step = stated.get("X", stated.get("Y", stated.get("Z", 1.0)))
    if len(stated) < (3 if depth > 1 else 2):
        source.doubt(
            f"gives its voxel size only along {' and '.join(stated).lower()}, so {step:.4g} mm is "
            "assumed for the rest. Set it in Fiji (Image > Properties), and save it again."
        )
    return stated.get("Z", step), stated.get("Y", step), stated.get("X", step)


def _shaped_pages(source: Source, text: str, count: int) -> np.ndarray:
    """tifffile notes an array's shape, and its axes if it was told them."""
    try:
        noted = json.loads(text) if text.startswith('{"') and count > 1 else {}
    except (ValueError, RecursionError):
        noted = {}
    shape, axes = noted.get("shape"), str(noted.get("axes", "")).upper()
    if not isinstance(shape, list) or not all(type(n) is int and n > 0 for n in shape[:9]):
        return _slices(count)
    rank = next((n for n in range(min(len(shape), 9)) if math.prod(shape[:n]) == count), 0)
    named = axes if len(axes) == len(shape) else "?" * rank
    leading = [(axis, n) for axis, n in zip(named, shape[:rank], strict=False) if n > 1]
    order = "".join(axis for axis, _ in leading)
    if leading and len(set(order) & set("TCZ")) == len(order):
        sizes = dict.fromkeys("TCZ", 1) | dict(leading)
        return _page_numbers("".join(axis for axis in "TCZ" if axis not in order) + order, sizes)
    if len(leading) > 1:
        source.doubt(
            f"was saved from an array of shape {tuple(shape[:9])} without naming its axes, so all "
            f"{count} pages are taken as slices. Save it with their names, as in "
            'tifffile.imwrite(..., metadata={"axes": "ZCYX"}).'
        )
    return _slices(count)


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
        scan = replace(
            scan,
            lossy=first.compression in _JPEG,
            white=2 ** bits_of(first) - 1 if count == 1 and first.sampleformat == 1 else 0,
        )
        stack = stack_of(source, first, count)
    scan = _arranged(source, scan, stack.pages)
    if (spacing := _spacing(source, stack, scan.grid.shape[0])) is None:
        return with_print_size(scan)
    scan = replace(scan, grid=Grid(scan.grid.shape, spacing), has_spacing=True, calibrated=True)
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
    return replace(scan, voxels=voxels, grid=grid, ndim=2 if shape[0] == 1 else 3, calibrated=True)


def _spacing(source: Source, stack: _Layout, slices: int) -> Triple | None:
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


_LIMIT = 1 << 20  # bytes; a larger file is about something else


def side_spacing(source: Source, slices: int) -> tuple[Triple, Path] | None:
    """The spacing, (z, y, x), and the file that gives it. One that appears later is noticed."""
    stems = [source.path.stem]
    if not source.is_label and re.fullmatch(r".+_\d{4}", stems[0], re.DOTALL):
        stems.insert(0, stems[0][:-5])
    for path in (source.path.with_name(stem + ".json") for stem in stems):
        source.companions[str(path)] = settled_stamp(path)
        if path.is_file() and (spacing := _side_spacing(source, path, slices)) is not None:
            return spacing, path
    return None


def _side_spacing(source: Source, path: Path, slices: int) -> Triple | None:
    advice = 'Make it like {"spacing": [2.0, 0.5, 0.5]}, in (z, y, x) order, or remove it.'
    if path.stat().st_size > _LIMIT:
        return None
    data = path.read_bytes()
    try:
        contents = json.loads(data)
    except (ValueError, RecursionError):
        cause = f"has the side file {path.name}, which is not valid JSON. {advice}"
        if b"spacing" in data:
            raise source.error(cause) from None
        source.doubt(cause)
        return None
    if not isinstance(contents, dict) or "spacing" not in contents:
        return None
    steps = contents["spacing"]
    if (
        not isinstance(steps, list)
        or len(steps) not in ((3,) if slices > 1 else (2, 3))
        or not all(type(step) in (int, float) and 1e-9 < step < 1e9 for step in steps)
    ):
        raise source.error(
            f"has the side file {path.name}, whose spacing is {str(steps)[:60]}. {advice}"
        )
    z, y, x = map(float, [1, *steps][-3:])
    return z, y, x
