"""What the samplers share, and reading rows of a scan as normalised floats."""

from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.jobs import routine
from segloader._kernels.simd import (
    LANES,
    floats,
    fma,
    maximum,
    minimum,
    pointer_at,
    prefetch,
    put,
    reverse,
    scratch_like,
    select,
    shifted,
    store,
    whole,
)


@inlined
def curve_at(numbers: Any, clips: bool, moves_zero: bool) -> Any:
    """A curve as vectors. The flags say whether it clips, and whether it moves 0."""
    shift, scale, low, high, zero = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    return (
        (floats(shift), floats(scale), floats(low), floats(high), floats(zero)),
        clips,
        moves_zero,
    )


@inlined
def limited(value: Any, curve: Any) -> Any:
    """The part of a curve that must act before voxels are blended."""
    (_, _, low, high, zero), clips, moves_zero = curve
    result = minimum(maximum(value, low), high) if clips else value
    return select(value == 0, zero, result) if moves_zero else result


@inlined
def scaled(value: Any, curve: Any) -> Any:
    """The rest of it."""
    return (value - curve[0][0]) * curve[0][1]


@inlined
def between(a: Any, b: Any, share: Any) -> Any:
    return fma(b - a, share, a)


@inlined
def flush_with_end(start: int, size: int) -> int:
    """Where a vector begins. The last one overlaps its neighbour, as part vectors are slow."""
    return max(min(start, size - LANES), 0)


@inlined
def padded(size: int) -> int:
    """Rounded up to whole vectors."""
    return (size + LANES - 1) & -LANES


@inlined
def rounding_up(size: int, run: float) -> float:
    """A half and float32's error in a position, so that exact halves always round up."""
    return 0.5 + min(2.0**-22 * (size + abs(run)), 0.005)


@inlined
def spline_weights(t: Any) -> Any:
    """Of the four coefficients round a position that lies `t` past the second."""
    s = 1 - t
    inner = t * t * (t * 0.5 - 1) + 2 / 3, s * s * (s * 0.5 - 1) + 2 / 3
    return s * s * s * (1 / 6), inner[0], inner[1], t * t * t * (1 / 6)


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
