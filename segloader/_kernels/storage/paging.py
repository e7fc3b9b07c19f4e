"""Asking the system for the pages of a mapped scan that a patch is about to read."""

import ctypes
import mmap
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from segloader._kernels.compiling import inlined, intrinsic, kernel

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_LONGEST = 2**20  # bytes of a run; Linux drops what exceeds the disk's largest request


def will_need(runs: np.ndarray) -> None:
    """Have runs of addresses read in the background. One call without the GIL asks for all."""
    _advise_each(runs, _madvise_address(), mmap.MADV_WILLNEED)


@cache
def _madvise_address() -> int:
    return ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0


@intrinsic
def _madvise(_: Any, function: Any, start: Any, size: Any, advice: Any) -> Any:
    """The function's address is an argument, since machine code outlives the process."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_I32, [_I64, _I64, _I32]).as_pointer()
        arguments = [args[1], args[2], builder.trunc(args[3], _I32)]
        return builder.call(builder.inttoptr(args[0], kind), arguments)

    return types.int32(types.int64, types.int64, types.int64, types.int64), lower


@kernel
def _advise_each(runs: np.ndarray, function: int, advice: int) -> None:
    for k in range(len(runs)):
        _madvise(function, runs[k, 0], runs[k, 1] - runs[k, 0], advice)


@inlined
def _half_width(edges: np.ndarray, reach: Any, along_z: float, along_y: float) -> float:
    """Half the patch's extent, with its reach, along a direction in the scan's (z, y) plane."""
    half = abs(along_z) * reach[0] + abs(along_y) * reach[1]
    for axis in range(3):
        half += abs(along_z * edges[0, axis] + along_y * edges[1, axis]) / 2
    return half


@inlined
def _within(low: float, high: float, size: int) -> Any:
    """The first and last index between two bounds. Beyond the scan, its edge is read."""
    last = size - 1.0
    return int(np.ceil(min(max(low, 0.0), last))), int(min(max(high, 0.0), last))


@kernel
def page_runs(
    volumes: np.ndarray,
    extent: tuple[int, int, int],
    centre: tuple[float, float, float],
    edges: np.ndarray,
    reach: tuple[float, float, float],
    page: int,
    gap: int,
) -> np.ndarray:
    """The pages that hold all voxels within `reach` of a patch, as rows of a start and a stop.

    `volumes` has an address and an item size for each array of the shape `extent`. The patch is
    a box about `centre`, whose three edges are the columns of `edges`. Seen along x it is a
    hexagon, which says which rows of each slice are read. Runs up to `gap` bytes apart are joined.
    """
    nz, ny, nx = extent
    half_z, half_y = _half_width(edges, reach, 1.0, 0.0), _half_width(edges, reach, 0.0, 1.0)
    half_x = (abs(edges[2, 0]) + abs(edges[2, 1]) + abs(edges[2, 2])) / 2 + reach[2]
    z0, z1 = _within(centre[0] - half_z, centre[0] + half_z, nz)
    y0, y1 = _within(centre[1] - half_y, centre[1] + half_y, ny)
    x0, x1 = _within(centre[2] - half_x, centre[2] + half_x, nx)
    runs, count = np.empty((len(volumes) * (z1 - z0 + 1) * (y1 - y0 + 1), 2), np.int64), 0
    for volume in range(len(volumes)):
        address, size = volumes[volume, 0], volumes[volume, 1]
        for z in range(z0, z1 + 1):
            low, high = -half_y, half_y
            for axis in range(3 if 0 < z < nz - 1 else 0):
                a, b = edges[0, axis], edges[1, axis]
                if abs(a) > 1e-6:  # two of the hexagon's sides run along this edge
                    middle, half = (z - centre[0]) * b / a, _half_width(edges, reach, b / a, -1.0)
                    low, high = max(low, middle - half), min(high, middle + half)
            first, last = _within(centre[1] + low, centre[1] + high, ny)
            for y in range(max(first, y0), min(last, y1) + 1):
                row = address + (z * ny + y) * nx * size
                start, stop = (row + x0 * size) & -page, (row + (x1 + 1) * size + page - 1) & -page
                if (
                    count
                    and runs[count - 1, 0] <= start <= runs[count - 1, 1] + gap
                    and stop - runs[count - 1, 0] <= _LONGEST
                ):
                    runs[count - 1, 1] = max(stop, runs[count - 1, 1])
                else:
                    runs[count, 0], runs[count, 1] = start, stop
                    count += 1
    return runs[:count]
