"""A NRRD file's header, which pynrrd parses, and the geometry in it."""

import math
import os
import re
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from segloader.images.grid import Grid
from segloader.images.scan import Source
from segloader.images.units import millimetres

Header = dict[str, Any]

_HEADER_LIMIT = 1 << 24
_FOR_EACH_AXIS = ("space directions", "kinds", "spacings", "axis mins")
_LPS = "left-posterior-superior"
_TO_LPS = {
    **dict.fromkeys(["ras", "right-anterior-superior"], (-1, -1, 1)),
    **dict.fromkeys(["las", "left-anterior-superior"], (1, -1, 1)),
    **dict.fromkeys(["lps", "left-posterior-superior"], (1, 1, 1)),
    **dict.fromkeys(["", "scanner-xyz", "3d-right-handed", "3d-left-handed"], (1, 1, 1)),
}


def read_header(source: Source) -> tuple[Header, int]:
    """The fields, and the byte at which they end."""
    lines = []
    with open(source.path, "rb") as file:
        while file.tell() < _HEADER_LIMIT and (line := file.readline(_HEADER_LIMIT).strip()):
            lines.append(os.fsdecode(line))  # given bytes, pynrrd would make "µm" into "m"
        start = file.tell()
    header: Header = nrrd.read_header(lines)
    for spelling in ("data file", "line skip", "byte skip"):
        if spelling.replace(" ", "") in header:
            header[spelling] = header[spelling.replace(" ", "")]
    for key in ("type", "dimension", "sizes", "encoding"):
        if key not in header:
            raise source.damaged(f"its header is cut short or lacks {key}")
    rank = header["dimension"]
    if len(header["sizes"]) != rank or min(header["sizes"], default=0) < 1:
        raise source.damaged(f"its header gives the sizes {header['sizes'].tolist()}")
    for key in _FOR_EACH_AXIS:
        if key in header and len(header[key]) < rank:
            raise source.damaged(f"its header does not give {key} for each axis")
    if len(header.get("space directions", ())) > rank:
        raise source.damaged("its header gives more space directions than axes")
    return header, start


def header_if_nrrd(path: Path | None) -> Header | None:
    if path is None or not path.is_file():
        return None
    with open(path, "rb") as file:
        return read_header(Source(path))[0] if file.read(7) == b"NRRD000" else None


def entry(header: Header, field: str, axis: int) -> str:
    """What a field of words says of one axis, if anything."""
    entries = header.get(field, ())
    return entries[axis] if axis < len(entries) else ""


def space_axes(header: Header) -> list[int]:
    """Which of the file's axes run through space."""
    if "space directions" in header:
        steps = header["space directions"]
        axes = [i for i, s in enumerate(steps) if s is not None and not np.isnan(s).all()]
    else:
        kinds = header.get("kinds", ["domain"] * header["dimension"])
        axes = [i for i, kind in enumerate(kinds) if kind in ("domain", "space", "???", "none")]
    if len(axes) > 3:  # which is not in space? If the header does not say, the last is time.
        kinds, steps = header.get("kinds"), header.get("spacings")
        named = [i for i in axes if kinds is not None and kinds[i] in ("domain", "space")]
        spaced = [i for i in axes if steps is not None and not math.isnan(steps[i])]
        axes = next((found for found in (named, spaced) if len(found) == 3), axes)
    return axes[:3]


def affine_of(source: Source, header: Header, space: list[int]) -> np.ndarray:
    """Index (x, y, z, 1) to LPS, in millimetres."""
    affine, n = np.eye(4), len(space)
    if "space directions" not in header:
        for i, axis in enumerate(space):
            step = header["spacings"][axis] if "spacings" in header else math.nan
            unit = millimetres(source, entry(header, "units", axis))
            affine[i, i] = 1.0 if math.isnan(step) else step * unit
            if "axis mins" in header and not math.isnan(header["axis mins"][axis]):
                node = entry(header, "centerings", axis) == "node"
                affine[i, 3] = header["axis mins"][axis] * unit + (0 if node else affine[i, i] / 2)
        if n == 3:
            source.doubt(
                "has no space directions, so its orientation is unknown and LPS is assumed. "
                "Check left and right."
            )
        return affine
    steps = np.array([header["space directions"][axis][:3] for axis in space]).T
    world = len(steps)
    if any(len(header.get(key, steps)) < world for key in ("space origin", "space units")):
        raise source.damaged("its space origin or units are cut short")
    affine[:world, :n] = steps
    if "space origin" in header:
        affine[:world, 3] = np.nan_to_num(header["space origin"][:world], posinf=np.inf)
    if (name := _space(header)) not in _TO_LPS:
        raise source.damaged(f"its space, {name!r}, is unknown")
    units = [millimetres(source, unit) for unit in header.get("space units", [""] * world)[:world]]
    affine[:world] *= np.multiply(units, _TO_LPS[name][:world])[:, None]
    if n == 2:
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / np.linalg.norm(normal)
    return affine


def geometry_fields(grid: Grid, ndim: int, like: Path | None, *, layered: bool) -> dict[str, str]:
    """The fields that state a grid, in the space and units of the file `like` if that is NRRD.

    ITK ignores units, so only a file in its scan's own units lies on that scan there.
    """
    space, units = _space_and_units(like)
    units = [*units, *units[-1:] * 3][:ndim]
    signs = _TO_LPS[space][:ndim] if ndim == 3 else (1, 1)
    factors = [millimetres(Source(Path()), unit) for unit in units or ["mm"] * ndim]
    xyz = [2, 1, 0][:ndim]
    affine = grid.affine[xyz][:, [*xyz, 3]] / np.multiply(signs, factors)[:, None] + 0.0
    *steps, origin = (f"({','.join(map(repr, column))})" for column in affine.T.tolist())
    fields = {"space": space} if ndim == 3 else {"space dimension": "2"}
    fields["space directions"] = " ".join(["none"] * layered + steps)
    fields["kinds"] = " ".join(["list"] * layered + ["domain"] * ndim)
    fields["space origin"] = origin
    if any(units):
        fields["space units"] = " ".join(f'"{unit}"' for unit in units)
    return fields


def _space(header: Header) -> str:
    return re.sub(r"-time$|(?<=^[rl][ap]s)t$", "", header.get("space", "").lower())


def _space_and_units(path: Path | None) -> tuple[str, list[str]]:
    if (header := header_if_nrrd(path)) is None:
        return _LPS, []
    if "space directions" in header:
        return _space(header) or _LPS, list(header.get("space units", ()))
    return _LPS, [entry(header, "units", axis) for axis in space_axes(header)]
