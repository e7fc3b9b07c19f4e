"""TIFF: one page, a stack of slices, or a microscope's stack with channels and a voxel size.

tifffile's series say what the pages are, from ImageJ's, OME's or its own description. It would read
a file that was cut short as a shorter one, so the pages are verified here.
"""

import io
import json
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from PIL import Image
from tifffile import PHOTOMETRIC, TIFF, TiffFile, TiffPage

from segloader._core.files import drafted, settled_stamp
from segloader.errors import DataError
from segloader.images.formats import picture
from segloader.images.geometry import is_length, millimetres, sizes
from segloader.images.grid import Grid, Triple
from segloader.images.scan import DamageError, Scan, Source, parsing, warn_of_time
from segloader.images.voxel_blocks import read_voxels

if TYPE_CHECKING:
    import SimpleITK as sitk

_ONE_STACK = "Open it in Fiji, and save one image of it as a TIFF."
# For these kinds, tifffile would infer pages that it has not seen, or look into other files.
_PLAINLY: dict[str, Any] = dict.fromkeys(
    ("is_lsm", "is_ndpi", "is_scanimage", "is_mmstack", "is_ndtiff"), False
)
JPEG = (6, 7)  # compressions
_MOST_PLANES = 1 << 24
_SIDE_FILE_LIMIT = 1 << 20  # bytes; a larger file is about something else
_RESOLUTION_UNITS = {2: 25.4, 3: 10.0}  # in mm


def read(source: Source) -> Scan:
    with opened(source.path) as tiff:
        pages = _pages(source, tiff)
        order = _order(source, tiff, pages)
        scan = _coloured(source, tiff, pages, _pixels(source, pages, order.size))
        scan = _arranged(source, scan, order)
        scan = with_spacing(source, tiff, pages[0], scan, has_z=order.shape[2] > 1)
        return picture.with_orientation(source, scan, pages[0].tags.valueof("Orientation"))


@contextmanager
def opened(path: Path) -> Iterator[TiffFile]:
    with path.open("rb") as file:
        with parsing():
            tiff = TiffFile(file, **_PLAINLY)
        with tiff:
            yield tiff


def is_one_page(path: Path) -> bool:
    with suppress(DamageError, OSError), opened(path) as tiff, parsing():
        return not tiff.pages.is_multipage and (tiff.imagej_metadata or {}).get("images", 1) == 1
    return False


def _order(source: Source, tiff: TiffFile, pages: list[TiffPage]) -> np.ndarray:
    """The number of the plane for each (time, channel, z). Undescribed pages are slices."""
    first, slices = pages[0], np.arange(len(pages)).reshape(1, 1, -1)
    if tiff.is_ome and len(pages) == 1:
        return slices
    claimed = re.findall(r'\bSize[ZCT]="(\d{1,99})"', first.description)[:3]
    with parsing():
        if math.prod(map(int, claimed)) > _MOST_PLANES:
            raise DamageError("its OME description gives impossible axes")
        found = [one for one in tiff.series if not one.keyframe.is_reduced]
        found = [one for one in found if any(_offset_in(tiff, page) for page in one)] or found
        series, imagej = found[0], tiff.imagej_metadata or {}
        count = max(series.size // first.size, 1)
    if len(found) > 1 and (tiff.is_ome or (tiff.is_shaped and set(series.axes) & set("TC"))):
        raise source.error(f"holds {len(found)} separate images. {_ONE_STACK}")
    is_described = "<OME" in first.description or imagej.get("channels", 1) != 1
    if series.kind in ("generic", "uniform") or len(found) > 1:
        if imagej.get("images", len(pages)) != len(pages):
            raise DamageError(f"it claims {imagej['images']} pages and has {len(pages)}")
        if len(pages) > 1 and (is_described or imagej.get("frames", 1) != 1):
            raise source.error(f"is a hyperstack whose description is broken. {_ONE_STACK}")
        return slices
    rank = next((n for n in range(series.ndim) if math.prod(series.shape[:n]) == count), 0)
    axes = {axis: n for axis, n in enumerate(series.shape[:rank]) if n > 1}
    names = [series.axes[axis] for axis in axes]
    if len(names) == 1 and names[0] not in "TC":
        names = ["Z"]
    if len(set(names) & set("TCZ")) < len(names) or count > 1 > rank:
        raise source.error(
            f"holds an array of shape {series.shape} without naming its axes as time, channels "
            'and slices. Save it with them, as in tifffile.imwrite(..., metadata={"axes": "ZCYX"}).'
        )
    numbers = np.arange(min(count, _MOST_PLANES))
    if series.kind == "ome":  # whose planes may come in any order, or lie in other files
        known = {page.offset: number for number, page in enumerate(pages)}
        numbers = np.array([known.get(_offset_in(tiff, page), -1) for page in series])
    missing = [name for name in "TCZ" if name not in names]
    if numbers.size == count:
        numbers = numbers.reshape([1] * len(missing) + list(axes.values()))
        numbers = numbers.transpose([(missing + names).index(name) for name in "TCZ"])
        numbers = numbers[(numbers >= 0).any(axis=(1, 2))][:, (numbers >= 0).any(axis=(0, 2))]
        is_run = len(pages) == 1 and first.is_final and first.shaped[0] == 1
        if is_run or sorted(numbers.ravel().tolist()) == slices.ravel().tolist():
            return numbers
    if names == ["Z"] and count == len(pages):  # as when it names a file that was renamed
        return slices
    raise source.error(
        f"has {len(pages)} pages, which do not make whole stacks of the hyperstack "
        f"{sizes(series.shape)} ({series.axes}) that it describes. {_ONE_STACK}"
    )


def _offset_in(tiff: TiffFile, page: Any) -> int:
    """Where a series' page starts; 0 if it is missing, or in another file."""
    return page.offset if page is not None and page.parent is tiff else 0


def _coloured(source: Source, tiff: TiffFile, pages: list[TiffPage], voxels: np.ndarray) -> Scan:
    """The planes as slices, in grey or RGB."""
    first, kind = pages[0], pages[0].photometric
    is_flat, is_jpeg = voxels.shape[1] == 1, any(page.compression in JPEG for page in pages)
    white = 2 ** int(np.max(first.bitspersample)) - 1 if voxels.dtype.kind == "u" else 0
    scan = picture.as_picture(voxels, has_alpha=len(voxels) in (2, 4) and bool(first.extrasamples))
    scan = replace(scan, lossy=is_jpeg, white=white if is_flat else 0)
    mode = {(5, 4): "CMYK", (6, 3): None if is_jpeg else "YCbCr"}.get((kind, len(voxels)))
    if mode and white == 255:
        size, data = (voxels[0, ..., 0].size, voxels.shape[3]), np.moveaxis(voxels, 0, -1).tobytes()
        colours = np.asarray(Image.frombytes(mode, size[::-1], data).convert("RGB"))
        return scan.holding(np.moveaxis(colours, -1, 0).reshape(3, *voxels.shape[1:]))
    if kind in range(3) or (kind == PHOTOMETRIC.YCBCR and is_jpeg):
        return scan
    if kind != PHOTOMETRIC.PALETTE:
        raise source.error("has colours of a kind that is not read. Save it as grey or RGB.")
    if (tiff.is_imagej or tiff.is_ome) and not source.is_label:  # it only shows the intensities
        return scan
    with parsing():
        palettes = np.array([page.colormap for page in pages], np.uint16).reshape(len(pages), 3, -1)
        used = palettes[:, :, np.unique(voxels)]
    if (used != used[0]).any():
        raise source.error("has pages whose palettes differ. Save it with one palette, or as RGB.")
    return picture.with_palette(source, scan, (palettes[0].T >> 8).astype(np.uint8))


def _arranged(source: Source, scan: Scan, order: np.ndarray) -> Scan:
    """The scan with its planes sorted into channels and slices."""
    frames, channels, slices = order.shape
    if min(frames, channels, slices) > 1:
        raise source.error(
            f"is a hyperstack of {frames} time frames, each of {channels} channels and {slices} "
            "slices. Save each frame as a file of its own."
        )
    if slices > 1 or frames == 1:
        warn_of_time(source, frames)
    elif not source.is_label:
        source.warn(
            f"is a time series, whose {frames} frames become slices. To segment each frame "
            "alone, use 2D patches. If they are slices, save it with them named so."
        )
    order = order.T if slices == 1 < frames else order
    order = order.reshape(-1, order.shape[2])
    in_order = (order.ravel() == np.arange(order.size)).all()
    if in_order and len(order) == 1:
        return scan
    shape = order.shape[1], *scan.grid.shape[1:]
    voxels = scan.voxels if in_order else scan.voxels[:, order.ravel()]
    voxels = voxels.reshape(-1, len(order), *shape).swapaxes(0, 1).reshape(-1, *shape)
    grid, ndim = Grid(shape, scan.grid.spacing), 2 if shape[0] == 1 else 3
    return replace(scan, voxels=voxels, grid=grid, ndim=ndim, calibrated=True)


def with_spacing(
    source: Source, tiff: TiffFile, page: TiffPage, scan: Scan, *, has_z: bool
) -> Scan:
    """The scan with the voxel size of its side file, its description, or else the page's tags."""
    scan = picture.with_print_size(scan, *_pixel_size(page))
    if source.is_label and source.onto:  # it takes its image's spacing
        return scan
    side, fields = _side_spacing(source, scan.grid.shape[0]), _imagej_fields(tiff)
    spacing = side or _imagej_spacing(source, tiff, fields) or _ome_spacing(source, tiff)
    if spacing is None:
        return scan
    if not has_z and not (side and scan.grid.shape[0] > 1):
        spacing = 1.0, *spacing[1:]
    if not all(1e-9 < step < 1e9 for step in spacing):
        raise source.error(
            f"gives its voxel size as {sizes(spacing)} mm (z, y, x), which is incomplete. Set it "
            f"in Fiji (Image > Properties), or in a file {source.path.stem}.json beside it, like "
            '{"spacing": [0.002, 0.0005, 0.0005]}.'
        )
    grid, has_unit = Grid(scan.grid.shape, spacing), bool(side) or is_length(fields.get("x", "mm"))
    return replace(scan, grid=grid, has_spacing=has_unit, dots_per_inch=None, calibrated=True)


def _units_a_pixel(page: TiffPage) -> tuple[float, float]:
    """Along y and x, by the resolution tags; NaN for one that is damaged."""
    tags = (page.tags.valueof(name, (1, 1)) for name in ("YResolution", "XResolution"))
    y, x = (t[1] / t[0] if type(t) is tuple and len(t) == 2 and t[0] else math.nan for t in tags)
    return y, x


def _pixel_size(page: TiffPage) -> tuple[float, float]:
    """In mm, along y and x, if the resolution tags have a unit of their own; else 1."""
    unit = _RESOLUTION_UNITS.get(page.resolutionunit) if "XResolution" in page.tags else None
    y, x = _units_a_pixel(page)
    return (y * unit, x * unit) if unit else (1.0, 1.0)


def _imagej_fields(tiff: TiffFile) -> dict[str, Any]:
    """ImageJ's description, with the unit of each axis under "z", "y" and "x"."""
    with parsing():
        fields = dict(tiff.imagej_metadata or {})
    for axis in "zyx" if fields else "":
        unit = str(fields.get(f"{axis}unit", fields.get("unit", "")))
        fields[axis] = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda code: chr(int(code[1], 16)), unit)
    return fields


def _imagej_spacing(source: Source, tiff: TiffFile, fields: dict[str, Any]) -> Triple | None:
    """The resolution tags count pixels to the description's unit. A step of 1 is left out."""
    page, has_unit = tiff.pages.first, is_length(fields.get("x", ""))
    if "spacing" not in fields and (not has_unit or fields["x"].lower().startswith("inch")):
        return None  # at most a print size
    if not has_unit and page.tags.valueof("ResolutionUnit", 1) != 1:
        return None
    steps = _number(fields.get("spacing", 1)), *_units_a_pixel(page)
    z, y, x = (n * millimetres(source, fields[axis]) for n, axis in zip(steps, "zyx", strict=True))
    return z, y, x


def _ome_spacing(source: Source, tiff: TiffFile) -> Triple | None:
    try:
        images = ElementTree.fromstring((tiff.ome_metadata or "").strip()).findall("{*}Image")
    except ElementTree.ParseError:
        return None
    images.sort(key=lambda image: tiff.filename not in ElementTree.tostring(image, "unicode"))
    stated = next((pixels.attrib for image in images for pixels in image.findall("{*}Pixels")), {})
    if not any(f"PhysicalSize{axis}" in stated for axis in "ZYX"):
        return None
    z, y, x = (
        _number(stated.get(key)) * millimetres(source, stated.get(f"{key}Unit", "µm"))
        for key in ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX")
    )
    return z, y if "PhysicalSizeY" in stated else x, x


def _number(text: object) -> float:
    try:
        return abs(float(str(text)))
    except ValueError:
        return math.nan


def _side_spacing(source: Source, slices: int) -> Triple | None:
    """By nnU-Net's side file: `case.json` for `case_0000.tif` or `case.tif`.

    The cache is told to watch for it, so that one which appears later is noticed.
    """
    stems = [source.path.stem]
    if not source.is_label and re.fullmatch(r".+_\d{4}", stems[0], re.DOTALL):
        stems.insert(0, stems[0][:-5])
    for path in (source.path.with_name(stem + ".json") for stem in stems):
        source.companions[str(path)] = settled_stamp(path)
        if not path.is_file() or path.stat().st_size > _SIDE_FILE_LIMIT:
            continue
        try:
            contents = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            contents = {"spacing": "not valid JSON"}
        if not isinstance(contents, dict) or "spacing" not in contents:
            continue
        steps, lengths = contents["spacing"], (3,) if slices > 1 else (2, 3)
        is_list = isinstance(steps, list) and len(steps) in lengths
        if not is_list or not all(type(n) in (int, float) and 1e-9 < n < 1e9 for n in steps):
            raise source.error(
                f"has the side file {path.name}, whose spacing is {str(steps)[:60]}. Make it like "
                '{"spacing": [2.0, 0.5, 0.5]}, in (z, y, x) order, or remove it.'
            )
        z, y, x = map(float, [1, *steps][-3:])
        return z, y, x
    return None


def write(image: "sitk.Image", path: Path, ending: str) -> None:
    import SimpleITK as sitk

    if image.GetDimension() > 3:
        raise ValueError(f"cannot write {path}: TIFF holds a 2D or 3D image. Use .nii.gz.")
    grid, values = Grid.of(image), sitk.GetArrayViewFromImage(image)
    write_array(values if image.GetDimension() == 3 else values[None], grid, path)


def write_array(values: np.ndarray, grid: Grid, path: Path, like: Path | None = None) -> None:
    """Write (z, y, x) or (z, y, x, c) values. `like` is the file that the grid came from.

    If that is a TIFF, its resolution tags are kept as they are, and the voxel size is stated in
    its way. ITK, which reads only the tags, and Fiji then both lay the two on one another.
    """
    how = (like and _calibration_of(like, grid)) or _calibration(grid)
    if "ome" in how:  # whose default unit is the micrometre
        steps = zip("ZYX", grid.spacing, strict=True)
        how["metadata"] = {f"PhysicalSize{axis}": 1000 * step for axis, step in steps}
        how["metadata"]["axes"] = "ZYXS"[: values.ndim]
    elif fields := how.pop("fields", None):
        lines = {"ImageJ": "1.11a", "images": len(values), "slices": len(values), **fields}
        text = "".join(f"{key}={value}\n" for key, value in lines.items())
        how["description"] = "".join(c if c.isascii() else f"\\u{ord(c):04X}" for c in text)
    how["photometric"] = "rgb" if values.shape[3:] in ((3,), (4,)) else "minisblack"
    how["planarconfig"] = "contig" if values.ndim == 4 else None
    how = {"metadata": None, "ome": False, **how}
    tifffile.imwrite(encoded := io.BytesIO(), values, **how)
    with drafted(path) as draft:  # tifffile does not report every failed write
        draft.write_bytes(encoded.getbuffer())


def _calibration(grid: Grid) -> dict[str, Any]:
    """tifffile's arguments that state a spacing, with ImageJ's under "fields"."""
    z, y, x = grid.spacing
    how: dict[str, Any] = {"resolution": (10 / x, 10 / y), "resolutionunit": "CENTIMETER"}
    if grid.shape[0] > 1 and z != 1:
        return how | {"fields": {"unit": "cm", "spacing": z / 10}}
    return how if (y, x) != (1, 1) else {}


def _calibration_of(path: Path, grid: Grid) -> dict[str, Any] | None:
    """As `_calibration`, with a TIFF's own resolution tags. What they do not give, OME's do."""
    with suppress(DamageError, DataError), opened(path) as tiff:  # its ending may mislead
        first, how, fields = tiff.pages.first, dict[str, Any](), _imagej_fields(tiff)
        if "XResolution" in first.tags and min(_units_a_pixel(first)) > 0:
            resolution = first.tags.valueof("XResolution"), first.tags.valueof("YResolution")
            how = {"resolution": resolution, "resolutionunit": first.resolutionunit}
        by_fields, axes = _imagej_spacing(Source(path), tiff, fields), slice(grid.shape[0] == 1, 3)
        stated = by_fields or (1, *_pixel_size(first))
        if not np.allclose(stated[axes], grid.spacing[axes], atol=0):
            return how | {"ome": True}
        keys = ("unit", "yunit", "zunit", "spacing") if by_fields else ()
        return how | {"fields": {key: fields[key] for key in keys if key in fields}}
    return None


def _pages(source: Source, tiff: TiffFile) -> list[TiffPage]:
    """All but thumbnails. They are of one size and type, and all their pixels are in the file."""
    found: dict[int, TiffPage] = {}
    following = None
    with parsing():
        for page in (one.aspage() for one in tiff.pages):
            found[page.offset] = page
            if (following := _following(tiff, page)) in found:
                raise DamageError("its pages form a loop")
        pages = [page for page in found.values() if not page.is_reduced]
    if following != 0 or not pages:
        raise source.error("ends before its last page does. Copy the file again.")
    for page in pages:
        _verify(source, page)
    if len({(one.shape, one.bitspersample, one.dtype, one.photometric) for one in pages}) > 1:
        raise source.error("has pages of different sizes or types. Save one image or stack.")
    return pages


def _following(tiff: TiffFile, page: TiffPage) -> int:
    """Where the next page is said to start, or 0, once this page's tags are known to be whole."""
    file, form = tiff.filehandle, tiff.tiff
    file.seek(page.offset)
    (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
    entries = file.read(count * form.tagsize)
    (following,) = struct.unpack(form.offsetformat, file.read(form.offsetsize))
    if count != len(page.tags):  # tifffile drops those of unknown type, and those cut off
        layout = f"{form.byteorder}HH{form.offsetformat[1:]}{form.offsetsize}s"
        for _, kind, values, place in struct.iter_unpack(layout, entries):
            size = values * struct.calcsize(TIFF.DATA_FORMATS.get(kind, ""))
            (start,) = struct.unpack(form.offsetformat, place)
            if size > form.offsetsize and start + size > file.size:
                raise DamageError
    return following


def _verify(source: Source, page: TiffPage) -> None:
    """tifffile would fill a strip or tile that is missing with zeros."""
    with parsing():
        if min(*page.shaped, *page.chunks) < 1 or page.dtype is None:
            raise DamageError("a page has an impossible size or type")
        source.check_size(max(page.size, math.prod(page.chunks)))
        starts, lengths = page.dataoffsets, page.databytecounts
        is_stated = "StripByteCounts" in page.tags or "TileByteCounts" in page.tags
        is_whole = len(starts) == len(lengths) >= math.prod(page.chunked)
        if not (is_stated and is_whole and min(*starts, *lengths) > 0):
            raise DamageError("a page does not say where all its pixels are")
        bits = page.imagewidth * page.imagelength * np.min(page.bitspersample).item()
        end = max(map(sum, zip(starts, lengths, strict=True)))
        if (page.compression == 1 and sum(lengths) * 8 < bits) or end > page.parent.filehandle.size:
            raise DamageError


def _pixels(source: Source, pages: list[TiffPage], count: int) -> np.ndarray:
    """The stored values (samples, planes, y, x) of `count` planes.

    ImageJ lists only the first page of a stack past 4 GB, and lets the other planes follow it.
    """
    first = pages[0]
    dtype, shape = np.dtype(first.dtype), (count, first.imagelength, first.imagewidth)
    source.check_size(count * first.size)
    if dtype.kind not in "biuf" or first.imagedepth > 1:
        raise source.error("is a kind of TIFF that is not read. Save it as plain grey or RGB.")
    if count > len(pages):
        dtype, start = dtype.newbyteorder(first.parent.byteorder), first.dataoffsets[0]
        flat = read_voxels(source, source.path, count * first.size, dtype, skip=start, footer=True)
        return np.moveaxis(flat.reshape(*shape, -1), -1, 0)
    wider = {"bool": np.uint8, "float16": np.float32}.get(dtype.name, dtype)
    voxels = np.empty((first.samplesperpixel, *shape), wider)
    with parsing():
        for z, page in enumerate(pages):
            if page.compression in JPEG:
                _verify_jpeg(page)
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, y, x, samples)
            voxels[:, z] = np.moveaxis(planes, -1, 1).reshape(-1, *shape[1:])
    return voxels


def _verify_jpeg(page: TiffPage) -> None:
    def decode(index: int, data: bytes) -> np.ndarray:
        return np.asarray(page.decode(data, index, jpegtables=page.jpegtables)[0])

    segments: Any = page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts)
    for data, index in segments:
        picture.whole_jpeg(data or b"", partial(decode, index))
