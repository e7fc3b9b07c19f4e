"""MetaImage: .mha, and .mhd with its voxels in another file.

SimpleITK is not used for reading: it ignores a failed checksum and the intensities' rescaling, and
reads on into the next line where numbers are lacking.
"""

import math
import re
from dataclasses import replace

import numpy as np

from segloader.images.geometry import millimetres, placed
from segloader.images.scan import DamageError, Scan, Source, warn_of_time
from segloader.images.voxel_blocks import GZIP, read_voxels, rescaled

_HEADER_LIMIT = 1 << 20
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?0?\d{1,2})?", re.ASCII)
_ONCE = ("NDims", "DimSize", "ElementType", "ElementSpacing", "Offset", "TransformMatrix")
_BYTES = {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8}
_TYPES = {"MET_FLOAT": "f4", "MET_DOUBLE": "f8"}
_TYPES |= {f"MET_{name}": f"i{size}" for name, size in _BYTES.items()}
_TYPES |= {f"MET_U{name}": f"u{size}" for name, size in _BYTES.items()}


def read(source: Source) -> Scan:
    fields, start = _fields(source)
    _check(source, fields)
    ndim, dtype = int(fields["NDims"]), np.dtype(_TYPES[fields["ElementType"]])
    sizes = _numbers(fields, [0] * ndim, "DimSize")
    sizes += _numbers(fields, [1], "ElementNumberOfChannels")
    if not all(n.is_integer() and 0 < n < 2**31 for n in sizes):
        raise DamageError("its header gives an impossible size")
    *size, components = map(int, sizes)
    x, y, z, frames = [*size, 1, 1][:4]
    if min(frames, components) > 1:
        raise source.error("has both a fourth axis and channels. Save it with only one of them.")
    if _is_true(fields.get("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", ""))):
        dtype = dtype.newbyteorder(">")

    path, name = source.path, fields["ElementDataFile"]
    if name.upper() != "LOCAL":
        path, start = source.companion(name), 0
    encoding, skip = "raw", int(min(*_numbers(fields, [0], "HeaderSize"), 2**62))
    if skip > 0:  # counted from the start of the file
        start, skip = skip, 0
    if _is_true(fields.get("CompressedData", "")):
        with open(path, "rb") as file:
            file.seek(start)
            encoding, skip = "gzip" if file.read(2) == GZIP else "zlib", 0
    count = math.prod(size) * components
    voxels = read_voxels(source, path, count, dtype, start=start, skip=skip, encoding=encoding)
    [slope] = _numbers(fields, [1], "ElementToIntensityFunctionSlope")
    [offset] = _numbers(fields, [0], "ElementToIntensityFunctionOffset")
    voxels = rescaled(source, voxels, slope or 1.0, offset).reshape(frames, z, y, x, components)
    warn_of_time(source, frames, stated=False)
    voxels = np.moveaxis(voxels, -1, 1).reshape(-1, z, y, x)
    scan = placed(source, voxels, _affine(fields, ndim), ndim)
    return replace(scan, has_spacing="ElementSpacing" in fields or "ElementSize" in fields)


def _affine(fields: dict[str, str], ndim: int) -> np.ndarray:
    """Each row of the header's matrix is the direction of one axis."""
    spacing = _numbers(fields, [1] * ndim, "ElementSpacing", "ElementSize")
    affine, n, identity = np.eye(4), min(ndim, 3), np.eye(ndim).ravel().tolist()
    rows = _numbers(fields, identity, "TransformMatrix", "Rotation", "Orientation")
    affine[:n, :n] = (np.reshape(rows, (ndim, ndim)).T * spacing)[:n, :n]
    affine[:n, 3] = _numbers(fields, [0] * ndim, "Origin", "Offset", "Position")[:n]
    return affine


def _numbers(fields: dict[str, str], default: list[float], *keys: str) -> list[float]:
    """The numbers of the first of `keys` that the header has: as many as `default` has."""
    key = next((key for key in keys if key in fields), None)
    words = fields[key].split()[: len(default)] if key else list(map(str, default))
    if len(words) < len(default) or not all(map(_NUMBER.fullmatch, words)):
        raise DamageError(f"its header's {key} is not {len(default)} numbers")
    return list(map(float, words))


def _fields(source: Source) -> tuple[dict[str, str], int]:
    """The header's `key = value` lines, of which ElementDataFile is the last, and its length."""
    fields: dict[str, str] = {}
    with open(source.path, "rb") as file:
        while file.tell() < _HEADER_LIMIT and (line := file.readline(_HEADER_LIMIT)):
            key, equals, value = line.decode(errors="surrogateescape").partition("=")
            key = key.strip()
            if (key and not (equals and key.isprintable())) or (equals and not key):
                raise DamageError("its header has a line that is not `key = value`")
            if key and fields.setdefault(key, value.strip()) != value.strip() and key in _ONCE:
                raise DamageError(f"its header has {key} twice")
            if key == "ElementDataFile":
                return fields, file.tell()
    raise source.error("ends before its header does (no ElementDataFile). Copy the file again.")


def _check(source: Source, fields: dict[str, str]) -> None:
    fields["ElementType"] = fields.get("ElementType", "").removesuffix("_ARRAY")
    if fields.get("NDims") not in ("2", "3", "4"):
        raise source.error("does not have 2, 3 or 4 dimensions, by NDims. Repair its header.")
    if fields["ElementType"] not in _TYPES:
        raise DamageError("its header has no known ElementType")
    if millimetres(source, fields.get("DistanceUnits", "").strip("?")) != 1:
        raise source.error(
            "has DistanceUnits, which other programs ignore. Save it in millimetres."
        )
    if not _is_true(fields.get("BinaryData", "True")):
        raise source.error("holds its voxels as text. Save it as an ordinary binary .mha.")
    if re.match(r"LIST\b|.*%\d*d", fields["ElementDataFile"]):
        raise source.error("keeps each slice in a file of its own. Save it as one .mha.")


def _is_true(text: str) -> bool:
    return text[:1] in ("T", "t", "1")
