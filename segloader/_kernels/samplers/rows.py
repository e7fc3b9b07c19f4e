"""Rows of a scan as normalised floats: all that the aligned samplers need to know of its type."""

from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.routines import routine
from segloader._kernels.samplers.common import between, curve_at, limited, scaled
from segloader._kernels.simd import (
    LANES,
    floats,
    pointer_at,
    prefetch,
    put,
    reverse,
    scratch_like,
    shifted,
    store,
    whole,
)

ROWS_AHEAD = 6  # that are worth prefetching


class Rows(NamedTuple):
    """Row r blends those that start at the voxels `starts[2 * r]` and `starts[2 * r + 1]`."""

    starts: int  # int64
    shares: int  # float32, of each second row; the address 0 is for the first rows alone
    height: int
    width: int
    step: int  # from one voxel of a row to the next
    out: int
    out_stride: int
    curve: int
    ahead: int  # how many voxels on lie the rows that will be read next


@inlined
def _read_row(a: Any, b: Any, share: float, target: Any, job: Any, curve: Any) -> None:
    """Of at least a vector's width: forwards, or backwards with no blend."""
    last, ahead = job.width - LANES, job.ahead
    if share != 0:
        for start in range(0, job.width, LANES):
            x = min(start, last)
            prefetch(a, x + ahead)
            prefetch(b, x + ahead)
            p, q = limited(floats(whole(a, x)), curve), limited(floats(whole(b, x)), curve)
            put(target, x, scaled(between(p, q, share), curve))
    elif job.step == 1:
        for start in range(0, job.width, LANES):
            x = min(start, last)
            prefetch(a, x + ahead)
            put(target, x, scaled(limited(floats(whole(a, x)), curve), curve))
    else:
        for start in range(0, job.width, LANES):
            x = min(start, last)
            prefetch(a, ahead - x)
            value = reverse(floats(whole(a, -x - (LANES - 1))))
            put(target, x, scaled(limited(value, curve), curve))


@routine(Rows)
def read_rows(given: Any, source: Any) -> None:
    job = given[0]
    starts, shares = pointer_at(job.starts, np.int64), pointer_at(job.shares, np.float32)
    numbers, width, step = pointer_at(job.curve, np.float64), job.width, job.step
    low, high = numbers[2], numbers[3]
    clips, moves_zero = low > -np.inf or high < np.inf, numbers[4] != min(max(0.0, low), high)
    plain, clipping = curve_at(numbers, False, False), curve_at(numbers, True, False)
    curve = curve_at(numbers, True, True)  # with constant flags, each has loops without branches
    is_plain = not (clips or moves_zero)
    one, two = scratch_like(source, LANES), scratch_like(source, LANES)
    last = width - LANES
    for r in range(job.height):
        a, b = shifted(source, starts[2 * r]), shifted(source, starts[2 * r + 1])
        target = shifted(pointer_at(job.out, np.float32), r * job.out_stride)
        share = shares[r] if job.shares else np.float32(0)
        prefetch(a, (width - 1) * step + job.ahead)
        prefetch(b, (width - 1) * step + job.ahead)
        if last >= 0 and (step == 1 or (step == -1 and share == 0)):
            if is_plain:
                _read_row(a, b, share, target, job, plain)
            elif moves_zero:
                _read_row(a, b, share, target, job, curve)
            else:
                _read_row(a, b, share, target, job, clipping)
        else:
            for x in range(0, width, LANES):
                for k in range(LANES):
                    along = min(x + k, width - 1) * step
                    one[k], two[k] = a[along], b[along]
                p, q = limited(floats(whole(one, 0)), curve), limited(floats(whole(two, 0)), curve)
                store(target, x, scaled(between(p, q, share) if share else p, curve), width - x)
