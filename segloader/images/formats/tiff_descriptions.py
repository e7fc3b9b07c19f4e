"""What ImageJ, OME and tifffile write into a TIFF's description: its axes and its voxel size."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from segloader.images.grid import Triple
from segloader.images.scan import Source
from segloader.images.units import millimetres

_ONE_STACK = "Open it in Fiji, and save one image of it as a TIFF."


@dataclass(frozen=True)
class Stack:
    """`pages` holds the number of the page for each (time, channel, z). `spacing` is in mm."""

    pages: np.ndarray
    spacing: Triple | None = None


def stack_of(source: Source, first: tifffile.TiffPage, count: int) -> Stack:
    """The meaning of a file's `count` pages. They are slices unless the first says otherwise."""
    text = first.description
    if fields := imagej_fields(text):
        return Stack(_imagej_pages(source, fields, count), _imagej_spacing(source, fields, first))
    if is_ome(text):
        return _ome(source, text, first.samplesperpixel, count)
    return Stack(_shaped_pages(source, text, count))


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


def _arranged(axes: str, sizes: dict[str, int]) -> np.ndarray:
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
    return _arranged(axes, sizes)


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


def _ome(source: Source, text: str, samples: int, count: int) -> Stack:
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
        return Stack(_slices(count))
    here = {id(one): _entries(source, root, one) for one in images}
    images = [one for one in images if here[id(one)]] or images
    if len(images) > 1 and count > 1:
        raise source.error(f"holds {len(images)} separate images. {_ONE_STACK}")
    pixels = images[0]
    pages = _ome_pages(source, pixels.attrib, here[id(pixels)] or [{}], samples, count)
    return Stack(pages, _ome_spacing(source, pixels.attrib, pages.shape[2]))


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
        return _arranged("".join(axis for axis in "TCZ" if axis not in order) + order, sizes)
    if len(leading) > 1:
        source.doubt(
            f"was saved from an array of shape {tuple(shape[:9])} without naming its axes, so all "
            f"{count} pages are taken as slices. Save it with their names, as in "
            'tifffile.imwrite(..., metadata={"axes": "ZCYX"}).'
        )
    return _slices(count)
