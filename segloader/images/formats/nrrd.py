"""NRRD: .nrrd, 3D Slicer's .seg.nrrd, and .nhdr with its voxels in another file.

pynrrd parses the header. SimpleITK is not used for reading: it ignores units and a failed checksum,
and reads no bzip2. Neither writes units, layers and names outside ASCII.

Slicer gives each segment keys such as `Segment0_Name`. Since 4.11 segments share a layer unless
they overlap, and state their layer and value. Before that, each had a layer to itself.
"""

import io
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from segloader._core.files import drafted
from segloader._core.palette import completed
from segloader.images.geometry import millimetres, placed, sizes
from segloader.images.grid import Grid
from segloader.images.scan import Colour, Scan, Segment, Source, parsing, warn_of_time
from segloader.images.voxel_blocks import gzipping, read_voxels

Header = dict[str, Any]

_HEADER_LIMIT = 1 << 24
_FOR_EACH_AXIS = ("space directions", "kinds", "spacings", "axis mins")
_TEXT = ("ascii", "text", "txt")
_ENCODINGS = {"raw": "raw", "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}
_TYPES = {"bool": "uint8", "float32": "float", "float64": "double"}  # integers keep NumPy's names
_KEY = re.compile(r"Segment(\d{1,9})_(Name|ID|LabelValue|Layer|Color)", re.ASCII)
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
    with source.path.open("rb") as file:
        while file.tell() < _HEADER_LIMIT and (line := file.readline(_HEADER_LIMIT).strip()):
            lines.append(os.fsdecode(line))  # given bytes, pynrrd would make "µm" into "m"
        start = file.tell()
    with parsing():
        header: Header = nrrd.read_header(lines)
    spellings = {"datafile": "data file", "lineskip": "line skip", "byteskip": "byte skip"}
    header |= {usual: header[other] for other, usual in spellings.items() if other in header}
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
    with path.open("rb") as file:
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
            source.warn(
                "has no space directions, so its orientation is unknown. It is read as it is "
                "stored, like a NumPy array. If left and right matter, give it directions."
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


def _geometry_fields(grid: Grid, ndim: int, like: Path | None, *, layered: bool) -> dict[str, str]:
    """The fields that state a grid, in the space and units of the file `like` if that is NRRD.

    ITK ignores units, so only a file in its scan's own units lies on that scan there.
    """
    header = header_if_nrrd(like) or {}
    space = (_space(header) if "space directions" in header else "") or _LPS
    units = _units(header, space_axes(header)) if header else []
    units = [*units, *units[-1:] * 3][:ndim]
    signs = _TO_LPS[space][:ndim] if ndim == 3 else (1, 1)
    factors = [millimetres(Source(Path()), unit) for unit in units or ["mm"] * ndim]
    affine = grid.affine_xyz[:ndim, [*range(ndim), 3]] / np.multiply(signs, factors)[:, None] + 0.0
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


def _units(header: Header, space: list[int]) -> list[str]:
    if "space directions" in header:
        return list(header.get("space units", ()))
    return [entry(header, "units", axis) for axis in space]


def read(source: Source) -> Scan:
    header, start = read_header(source)
    shape = [int(n) for n in header["sizes"]]
    space = space_axes(header)
    others = [axis for axis in range(len(shape)) if axis not in space]
    if len(space) not in (2, 3) or sum(shape[axis] > 1 for axis in others) > 1:
        raise source.error(
            f"has the shape {sizes(shape)}, with {len(space)} of its axes in space. Save it with "
            "two or three, and at most one axis of channels."
        )
    affine = affine_of(source, header, space)
    voxels = _voxels(source, header, start, math.prod(shape)).reshape(shape, order="F")
    size = [*(shape[axis] for axis in space), 1]
    voxels = voxels.transpose(*others, *space[::-1]).reshape(-1, *size[2::-1])
    scan = placed(source, voxels, affine, len(space))
    for axis in others:
        _warn_of_time(source, header, axis)
    by_slicer = any(key.startswith(("Segment0_", "Segmentation_")) for key in header)
    cropped = by_slicer or source.path.name.lower().endswith(".seg.nrrd")
    stated = "space directions" in header or np.isfinite(header.get("spacings", np.nan)).any()
    in_pixels = any(u.lower().startswith(("pixel", "px", "voxel")) for u in _units(header, space))
    scan = replace(scan, cropped=cropped, has_spacing=bool(stated) and not in_pixels)
    scan = replace(scan, has_orientation="space directions" in header or len(space) == 2)
    return _with_segments(scan, header, source) if source.is_label else scan


def _warn_of_time(source: Source, header: Header, axis: int) -> None:
    kind, label, unit = (entry(header, f, axis).lower() for f in ("kinds", "labels", "units"))
    stated = (
        kind == "time"
        or label in ("time", "frame")  # as in Slicer's sequences
        or unit in ("s", "ms", "sec", "msec", "min")
        or "time" in header.get("MultiVolume.FrameIdentifyingDICOMTagName", "").lower()
    )
    if kind in ("", "domain", "???", "none"):
        stated |= bool(re.search(r"-time$|^[rl][ap]st$", header.get("space", "").lower()))
    if stated or kind in ("", "domain", "list", "???", "none"):
        warn_of_time(source, int(header["sizes"][axis]), stated=stated)


def _voxels(source: Source, header: Header, start: int, count: int) -> np.ndarray:
    if header["type"] == "block":
        raise source.error("holds voxels of type block. Save it as integers or floats.")
    path, is_text = source.path, header["encoding"].lower() in _TEXT
    empty = {"dimension": 1, "sizes": np.array([0]), "encoding": "raw", "type": header["type"]}
    if is_text or "endian" in header:
        empty["endian"] = "little" if is_text else header["endian"]
    with parsing():  # pynrrd gives the voxel type only with an array
        dtype = nrrd.read_data(empty, io.BytesIO()).dtype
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
        if is_text:
            source.check_size(count)
            words = file.read()[max(skip, 0) :].replace(b",", b" ").split()
            if len(words) != count:
                raise source.damaged(f"it holds {len(words):,} values, not {count:,}")
            with parsing():
                return np.fromiter(map(float if dtype.kind == "f" else int, words), dtype.name)
    if (encoding := _ENCODINGS.get(header["encoding"].lower())) is None:
        raise source.error(f"has the encoding {header['encoding']!r}. Save it as raw or gzip.")
    return read_voxels(source, path, count, dtype, start=start, skip=skip, encoding=encoding)


def write_array(
    values: np.ndarray,
    grid: Grid,
    path: Path,
    like: Path | None = None,
    *,
    ndim: int = 3,
    keys: Mapping[str, str] | None = None,
) -> None:
    """Write (z, y, x) or (layers, z, y, x) values, as .nhdr if `path` ends so, and else as .nrrd.

    `like` is the file that the grid came from. If it is a NRRD, its space and units are kept.
    `keys` are NRRD's `key:=value` pairs.
    """
    if (layers := values[None] if values.ndim == 3 else values).shape[1:] != grid.shape:
        raise ValueError(f"an array of {layers.shape[1:]} does not fit a grid of {grid.shape}")
    layered, detached = len(layers) > 1, path.suffix.lower() == ".nhdr"
    raw, sizes = path.stem + ".raw", [len(layers)] * layered + list(grid.shape[::-1][:ndim])
    fields = {
        "type": _TYPES.get(layers.dtype.name, layers.dtype.name),
        "dimension": str(len(sizes)),
        "sizes": " ".join(map(str, sizes)),
        **_geometry_fields(grid, ndim, like, layered=layered),
        "endian": "little",
        "encoding": "raw" if detached else "gzip",
    }
    if detached:
        fields["data file"] = raw
    lines = ["NRRD0004", *(f"{field}: {value}" for field, value in fields.items())]
    for key, value in (keys or {}).items():
        lines.append(key + ":=" + value.replace("\\", "\\\\").replace("\n", "\\n"))
    with drafted(path) as draft, open(draft, "wb") as file:
        file.write(os.fsencode("\n".join(lines) + ("\n" if detached else "\n\n")))
        with open(draft.with_name(raw), "wb") if detached else gzipping(file) as stream:
            for plane in np.moveaxis(layers, 0, -1):
                stream.write(plane.astype(layers.dtype.newbyteorder("<"), copy=False).tobytes())


def write_segmentation(
    values: np.ndarray,
    grid: Grid,
    segments: Sequence[Segment],
    path: Path,
    like: Path | None = None,
) -> None:
    """Write integers as Slicer's .seg.nrrd; see `write_array`. A segment of value 0 is left out."""
    keys = {
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    listed = [one for one in segments if one.value]
    colours = completed([one.colour for one in listed])
    for number, (one, colour) in enumerate(zip(listed, colours, strict=True)):
        described = {
            "ID": f"Segment_{number + 1}",
            "Name": one.name or f"Segment_{one.value}",
            "NameAutoGenerated": "0",
            "Color": " ".join(f"{part / 255:.6g}" for part in colour),
            "ColorAutoGenerated": "0",
            "LabelValue": str(one.value),
            "Layer": str(one.layer),
            "Extent": " ".join(f"0 {size - 1}" for size in grid.shape[::-1]),
            "Tags": "Segmentation.Status:inprogress|",
        }
        keys |= {f"Segment{number}_{key}": text for key, text in described.items()}
    write_array(values, grid, path, like, keys=keys)


def _with_segments(scan: Scan, header: Mapping[str, str], source: Source) -> Scan:
    """The label with the segments that its header lists, if it lists any."""
    found: dict[int, dict[str, str]] = {}
    for key, text in header.items():
        if match := _KEY.fullmatch(key):
            found.setdefault(int(match[1]), {})[match[2]] = text
    listed = [found[number] for number in sorted(found)]
    layers = len(scan.voxels)
    if layers == 1 < len(listed) and not all("LabelValue" in keys for keys in listed):
        raise source.error(
            "names several segments without saying which value each has. Save it again with a "
            "recent Slicer; or, if its values are your classes, pass reader=SimpleITK.ReadImage."
        )
    places: dict[tuple[int, int], Segment] = {}
    for position, keys in enumerate(listed):
        name = _unescaped(keys.get("Name", "")) or None
        title = f"segment {name or position!r}"
        with parsing():
            layer = int(keys.get("Layer", position if layers > 1 else 0))
            value = int(np.int64(keys.get("LabelValue", 1)))
        if not 0 <= layer < layers:
            raise source.damaged(f"its {title} is in layer {layer}, but it has {layers}")
        voxels = scan.voxels[layer]
        if "LabelValue" not in keys and (marked := voxels[voxels != 0]).size:
            if not (marked.min() == marked.max() and np.isfinite(marked[0])):
                cause = f"holds several values in the layer of its {title}"
                raise source.error(f"{cause}. Save it again with a recent Slicer.")
            value = round(float(marked[0]))  # in a layer of its own, any value but 0 marks it
        one = Segment(value, name, _colour(keys.get("Color", "")), layer)
        other = places.setdefault((layer, value), one)
        if other.name != name and (voxels == value).any():
            raise source.error(
                f"gives the value {value} in layer {layer} to both {other.name!r} and {name!r}. "
                "Delete the wrong one in Slicer, and save it again."
            )
    return replace(scan, segments=tuple(places.values()))


def _colour(text: str) -> Colour | None:
    try:
        red, green, blue = (round(255 * min(max(float(part), 0), 1)) for part in text.split())
    except ValueError:
        return None
    return red, green, blue


def _unescaped(text: str) -> str:
    """NRRD escapes backslashes and line ends. Slicer on Windows once wrote names in Latin-1."""
    stored = text.encode(errors="surrogateescape")
    try:
        text = stored.decode()
    except UnicodeDecodeError:
        text = stored.decode("latin-1")
    return re.sub(r"\\([n\\])", lambda match: "\n" if match[1] == "n" else "\\", text)
