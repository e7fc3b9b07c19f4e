"""MetaImage: .mha, and .mhd with its voxels in another file.

SimpleITK reads the geometry and the voxel type. The voxels are read here, because it ignores
a failed checksum.
"""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from segloader.images.geometry import placed
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Source, doubt_time, parsing
from segloader.images.voxel_blocks import GZIP, read_voxels, rescaled, unpacks_to
from segloader.images.writing import byte_count, reader_of, write_by_itk

_HEADER_LIMIT = 1 << 20
_RESCALING = {"ElementToIntensityFunctionSlope": 1, "ElementToIntensityFunctionOffset": 0}
# Fields of numbers, and the power of NDims that gives their count. SimpleITK reads on into the
# next line when numbers are lacking, or stops at a decimal comma.
_NUMBERS = {
    **dict.fromkeys(
        ["DimSize", "ElementSpacing", "ElementSize", "Offset", "Position", "Origin"], 1
    ),
    **dict.fromkeys(["TransformMatrix", "Rotation", "Orientation"], 2),
    **dict.fromkeys(
        ["ElementNumberOfChannels", "HeaderSize", "CompressedDataSize", *_RESCALING], 0
    ),
}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?0?\d{1,2})?", re.ASCII)


def read(source: Source) -> Scan:
    fields, start = _fields(source)
    _check(source, fields)
    with parsing(), reader_of(source.path, "MetaImageIO") as reader:
        size, components = reader.GetSize(), reader.GetNumberOfComponents()
        dtype = sitk.GetArrayViewFromImage(sitk.Image(1, 1, reader.GetPixelID())).dtype
        grid = Grid.of(reader)
    if list(size) != [float(n) for n in fields["DimSize"].split()] or components < 1:
        raise source.damaged("its header gives an impossible size")
    if _is_true(fields.get("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", ""))):
        dtype = dtype.newbyteorder(">")

    path, name = source.path, fields["ElementDataFile"]
    if name.upper() != "LOCAL":
        path, start = source.companion(name), 0
    skip = int(float(fields.get("HeaderSize", "0")))
    if skip > 0:  # counted from the start of the file
        start, skip = skip, 0
    encoding = "raw"
    if _is_true(fields.get("CompressedData", "")):
        with open(path, "rb") as file:
            file.seek(start)
            encoding, skip = "gzip" if file.read(2) == GZIP else "zlib", 0
    count = math.prod(size) * components
    voxels = read_voxels(source, path, count, dtype, start=start, skip=skip, encoding=encoding)
    slope, offset = (float(fields.get(key, str(n)).split()[0]) for key, n in _RESCALING.items())
    voxels = rescaled(source, voxels, slope or 1.0, offset)  # which SimpleITK ignores
    voxels = np.moveaxis(voxels.reshape(-1, *grid.shape, components), -1, 1)
    if min(voxels.shape[:2]) > 1:
        raise source.error("has both a fourth axis and channels. Save it with only one of them.")
    doubt_time(source, len(voxels), stated=False)
    scan = placed(source, voxels.reshape(-1, *grid.shape), grid.affine_xyz, len(size))
    return replace(scan, has_spacing="ElementSpacing" in fields or "ElementSize" in fields)


def write(image: sitk.Image, path: Path, ending: str) -> None:
    def is_whole(draft: Path) -> bool:
        return unpacks_to(draft, _fields(Source(draft))[1], "zlib", byte_count(image))

    write_by_itk(image, path, ending, is_whole, compress=True)


def _fields(source: Source) -> tuple[dict[str, str], int]:
    """The header's `key = value` lines, of which ElementDataFile is the last, and its length."""
    fields: dict[str, str] = {}
    with open(source.path, "rb") as file:
        while file.tell() < _HEADER_LIMIT and (line := file.readline(_HEADER_LIMIT)):
            key, equals, value = line.decode(errors="surrogateescape").partition("=")
            key = key.strip()
            if (key and not (equals and key.isprintable())) or (equals and not key):
                raise source.damaged("its header has a line that is not `key = value`")
            if len(key) > 250:
                raise source.damaged("its header has an overlong key")
            if key in ("NDims", *_NUMBERS) and (key in fields or not {key, *fields} >= {"NDims"}):
                raise source.damaged(f"its header has {key} twice, or before NDims")
            fields[key] = value.strip()
            if key == "ElementDataFile":
                return fields, file.tell()
    raise source.error("ends before its header does (no ElementDataFile). Copy the file again.")


def _check(source: Source, fields: dict[str, str]) -> None:
    for key in ("NDims", "DimSize", "ElementType"):
        if key not in fields:
            raise source.damaged(f"its header lacks {key}")
    if fields["NDims"] not in ("2", "3", "4"):
        raise source.error(f"has {fields['NDims'][:20]} dimensions. Save it with 2, 3 or 4.")
    for key, power in _NUMBERS.items():
        numbers = fields.get(key, "").split()
        count = int(fields["NDims"]) ** power
        if key in fields and (len(numbers) < count or not all(map(_NUMBER.fullmatch, numbers))):
            raise source.damaged(f"its header's {key} is not {count} numbers")
    counts = [*fields["DimSize"].split(), fields.get("ElementNumberOfChannels", "1")]
    if not all(n.isdigit() and 0 < int(n) < 2**31 for n in counts):
        raise source.damaged("its header gives an impossible size")
    if any(float(step) == 0 for step in fields.get("ElementSpacing", "").split()[:3]):
        raise source.error("has a spacing of zero. Repair its header.")
    if not _is_true(fields.get("BinaryData", "True")):
        raise source.error("holds its voxels as text. Save it as an ordinary binary .mha.")
    if re.match(r"LIST\b|.*%\d*d", fields["ElementDataFile"]):
        raise source.error("keeps each slice in a file of its own. Save it as one .mha.")


def _is_true(text: str) -> bool:
    return text[:1] in ("T", "t", "1")
