"""NRRD: .nrrd, Slicer's .seg.nrrd, and .nhdr with its voxels in another file.

SimpleITK is not used for reading: it ignores units and a failed checksum, and reads no bzip2.
"""

import io
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import nrrd
import numpy as np

from segloader.images.formats import slicer
from segloader.images.formats.nrrd_header import (
    Header,
    affine_of,
    entry,
    header_if_nrrd,
    read_header,
    space_axes,
)
from segloader.images.formats.nrrd_writer import write_nrrd
from segloader.images.geometry import placed, sizes
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Source
from segloader.images.time_series import doubt_time
from segloader.images.voxel_blocks import read_voxels, unpacks_to

if TYPE_CHECKING:
    import SimpleITK as sitk

_TEXT = ("ascii", "text", "txt")
_ENCODINGS = {"raw": "raw", "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}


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
        _doubt_time(source, header, axis)
    by_slicer = any(key.startswith(("Segment0_", "Segmentation_")) for key in header)
    cropped = by_slicer or source.path.name.lower().endswith(".seg.nrrd")
    scan = replace(scan, cropped=cropped)
    return slicer.with_segments(scan, header, source) if source.is_label else scan


def write(image: "sitk.Image", path: Path, ending: str) -> None:
    from segloader.images.formats.itk_files import (  # not needed for reading
        byte_count,
        write_by_itk,
    )

    def is_whole(draft: Path) -> bool:
        with open(draft, "rb") as file:
            while file.readline().strip():
                pass
            return unpacks_to(draft, file.tell(), "gzip", byte_count(image))

    write_by_itk(image, path, ending, is_whole, compress=True)


def write_array(
    values: np.ndarray, grid: Grid, path: Path, like: Path | None = None, *, ndim: int | None = None
) -> None:
    """Write (z, y, x) values on a grid, as .nhdr if `path` ends so, and else as .nrrd.

    `like` is the file that the grid came from. If it is a NRRD, its space and units are kept.
    `ndim` is 2 or 3, and by default that of `like`.
    """
    if ndim is None:
        ndim = 2 if _is_flat(grid, like) else 3
    write_nrrd(values[None], grid, path, like, ndim=ndim)


def _is_flat(grid: Grid, like: Path | None) -> bool:
    if grid.shape[0] > 1 or grid.direction[0][0] != 1 or grid.origin[0]:
        return False
    header = header_if_nrrd(like)
    return header is not None and len(space_axes(header)) == 2


def _doubt_time(source: Source, header: Header, axis: int) -> None:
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
        doubt_time(source, int(header["sizes"][axis]), stated=stated)


def _dtype(source: Source, header: Header) -> np.dtype:
    """The voxel type, as pynrrd gives it for an array of no voxels."""
    if header["type"] == "block":
        raise source.error("holds voxels of type block. Save it as integers or floats.")
    empty = {"type": header["type"], "dimension": 1, "sizes": np.array([0]), "encoding": "raw"}
    if header["encoding"].lower() in _TEXT:
        empty["endian"] = "little"
    elif "endian" in header:
        empty["endian"] = header["endian"]
    return nrrd.read_data(empty, io.BytesIO()).dtype


def _voxels(source: Source, header: Header, start: int, count: int) -> np.ndarray:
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
            try:
                return np.fromiter(map(float if dtype.kind == "f" else int, words), dtype.name)
            except (ValueError, OverflowError) as error:
                raise source.damaged(error) from None
    if (encoding := _ENCODINGS.get(header["encoding"].lower())) is None:
        raise source.error(f"has the encoding {header['encoding']!r}. Save it as raw or gzip.")
    return read_voxels(source, path, count, dtype, start=start, skip=skip, encoding=encoding)
