"""NRRD: .nrrd, Slicer's .seg.nrrd, and .nhdr with its voxels in another file.

pynrrd parses the header. SimpleITK is not used: it ignores units and a failed checksum, and
reads no bzip2.
"""

import io
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nrrd
import numpy as np

from segloader.images.geometry import placed, sizes
from segloader.images.scan import Scan, Source
from segloader.images.voxel_blocks import read_voxels

if TYPE_CHECKING:
    import SimpleITK as sitk

_TEXT = ("ascii", "text", "txt")
_HEADER_LIMIT = 1 << 24
_ENCODINGS = {"raw": "raw", "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}
_TO_LPS = {
    **dict.fromkeys(["ras", "right-anterior-superior"], (-1, -1, 1)),
    **dict.fromkeys(["las", "left-anterior-superior"], (1, -1, 1)),
    **dict.fromkeys(["lps", "left-posterior-superior"], (1, 1, 1)),
    **dict.fromkeys(["", "scanner-xyz", "3d-right-handed", "3d-left-handed"], (1, 1, 1)),
}
_MILLIMETRES = {
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-6),
    **dict.fromkeys(["um", "µm", "μm", "micron", "micrometer", "micrometre"], 1e-3),
    **dict.fromkeys(["mm", "millimeter", "millimetre", "", "pixel", "px"], 1.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
}


def read(source: Source) -> Scan:
    header, start = _header(source)
    shape = [int(n) for n in header["sizes"]]
    if len(shape) != header["dimension"] or min(shape) < 1:
        raise source.damaged(f"its header gives the sizes {shape}")
    space = _space_axes(header, shape)
    others = [axis for axis in range(len(shape)) if axis not in space]
    if len(space) not in (2, 3) or sum(shape[axis] > 1 for axis in others) > 1:
        raise source.error(
            f"has the shape {sizes(shape)}, with {len(space)} of its axes in space. Save it with "
            "two or three, and at most one axis of channels."
        )
    affine = _affine(source, header, space)
    voxels = _voxels(source, header, start, math.prod(shape)).reshape(shape, order="F")
    size = [*(shape[axis] for axis in space), 1]
    voxels = voxels.transpose(*others, *space[::-1]).reshape(-1, *size[2::-1])
    scan = placed(source, voxels, affine, len(space))
    by_slicer = any(key.startswith(("Segment0_", "Segmentation_")) for key in header)
    cropped = by_slicer or source.path.name.lower().endswith(".seg.nrrd")
    return Scan(scan.voxels, scan.grid, scan.ndim, cropped=cropped)


def write(image: "sitk.Image", path: Path, ending: str) -> None:
    from segloader.images.itk_files import write_by_itk  # reading does without SimpleITK

    write_by_itk(image, path, ending, compress=ending == ".nrrd")


def _header(source: Source) -> tuple[dict[str, Any], int]:
    lines = []
    with open(source.path, "rb") as file:
        while file.tell() < _HEADER_LIMIT and (line := file.readline(_HEADER_LIMIT).strip()):
            lines.append(os.fsdecode(line))  # given bytes, pynrrd would make "µm" into "m"
        start = file.tell()
    header: dict[str, Any] = nrrd.read_header(lines)
    for spelling in ("data file", "line skip", "byte skip"):
        if spelling.replace(" ", "") in header:
            header[spelling] = header[spelling.replace(" ", "")]
    for key in ("type", "dimension", "sizes", "encoding"):
        if key not in header:
            raise source.damaged(f"its header is cut short or lacks {key}")
    return header, start


def _space_axes(header: dict[str, Any], shape: list[int]) -> list[int]:
    if "space directions" in header:
        steps = header["space directions"]
        if len(steps) != len(shape):
            raise ValueError("its header does not give a direction for each axis")
        axes = [i for i, s in enumerate(steps) if s is not None and not np.isnan(s).all()]
    else:
        kinds = header.get("kinds", ["domain"] * len(shape))
        axes = [i for i, kind in enumerate(kinds) if kind in ("domain", "space", "???", "none")]
    if len(axes) > 3:  # which is not in space? If the header does not say, the last is time.
        kinds, steps = header.get("kinds"), header.get("spacings")
        named = [i for i in axes if kinds is not None and kinds[i] in ("domain", "space")]
        spaced = [i for i in axes if steps is not None and not math.isnan(steps[i])]
        axes = next((found for found in (named, spaced) if len(found) == 3), axes)
    return axes[:3]


def _affine(source: Source, header: dict[str, Any], space: list[int]) -> np.ndarray:
    affine, n = np.eye(4), len(space)
    if "space directions" not in header:
        for i, axis in enumerate(space):
            step = header["spacings"][axis] if "spacings" in header else math.nan
            unit = _unit(source, header["units"][axis]) if "units" in header else 1.0
            affine[i, i] = 1.0 if math.isnan(step) else step * unit
            if "axis mins" in header and not math.isnan(header["axis mins"][axis]):
                node = "centerings" in header and header["centerings"][axis] == "node"
                affine[i, 3] = header["axis mins"][axis] * unit + (0 if node else affine[i, i] / 2)
        if n == 3:
            source.doubt(
                "has no space directions, so its orientation is unknown and LPS is assumed. "
                "Check left and right."
            )
        return affine
    steps = np.array([header["space directions"][axis][:3] for axis in space]).T
    world = len(steps)
    affine[:world, :n] = steps
    if "space origin" in header:
        affine[:world, 3] = np.nan_to_num(header["space origin"][:world], posinf=np.inf)
    name = re.sub(r"-time$|(?<=^[rl][ap]s)t$", "", header.get("space", "").lower())
    if name not in _TO_LPS:
        raise source.damaged(f"its space, {name!r}, is unknown")
    units = [_unit(source, unit) for unit in header.get("space units", [""] * world)[:world]]
    affine[:world] *= np.multiply(units, _TO_LPS[name][:world])[:, None]
    if n == 2:
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / np.linalg.norm(normal)
    return affine


def _unit(source: Source, unit: str) -> float:
    name = unit.strip().lower().removesuffix("s")
    if name not in _MILLIMETRES:
        source.doubt(f"gives lengths in the unknown unit {unit!r}; they are taken as millimetres.")
    return _MILLIMETRES.get(name, 1.0)


def _dtype(source: Source, header: dict[str, Any]) -> np.dtype:
    """The voxel type, as pynrrd gives it for an array of no voxels."""
    if header["type"] == "block":
        raise source.error("holds voxels of type block. Save it as integers or floats.")
    empty = {"type": header["type"], "dimension": 1, "sizes": np.array([0]), "encoding": "raw"}
    if header["encoding"].lower() in _TEXT:
        empty["endian"] = "little"
    elif "endian" in header:
        empty["endian"] = header["endian"]
    return nrrd.read_data(empty, io.BytesIO()).dtype


def _voxels(source: Source, header: dict[str, Any], start: int, count: int) -> np.ndarray:
    path, dtype = source.path, _dtype(source, header)
    if "data file" in header:
        if re.match(r"LIST\b|.*%\d*d", header["data file"]):
            raise source.error("keeps each slice in a file of its own. Save it as one .nrrd.")
        path, start = source.companion(header["data file"]), 0
    with open(path, "rb") as file:
        file.seek(start)
        for _ in range(header.get("line skip", 0)):
            if not file.readline():
                break
        start, skip = file.tell(), header.get("byte skip", 0)
        if skip < -1:
            raise source.damaged(f"its byte skip is {skip}")
        if header["encoding"].lower() in _TEXT:
            source.check_size(count)
            words = file.read()[max(skip, 0) :].replace(b",", b" ").split()
            if len(words) != count:
                raise source.damaged(f"it holds {len(words):,} values, not {count:,}")
            return np.array(words).astype(dtype.newbyteorder("="))
    if (encoding := _ENCODINGS.get(header["encoding"].lower())) is None:
        raise source.error(f"has the encoding {header['encoding']!r}. Save it as raw or gzip.")
    return read_voxels(source, path, count, dtype, start=start, skip=skip, encoding=encoding)
