"""Maps of a patch's intensities, and the statistics that they go by.

Each routine ends with a clipped straight line: (x - origin) * scale + shift, from low to high. If
its `line` is an address, it writes those five numbers there, as float32, for a later pass to apply.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined, kernel
from segloader._kernels.jobs import routine
from segloader._kernels.simd import (
    LANES,
    LEAST_POWER,
    exp2,
    floats,
    fma,
    greatest,
    least,
    load,
    log2_factors,
    log2_parts,
    maximum,
    minimum,
    pointer,
    pointer_at,
    prefetch,
    put,
    scaled_log2,
    scratch,
    select,
    shifted,
    small_exp2,
    store,
    total,
    whole,
)

_BLOCK = 512  # elements
_AHEAD = 2048
_LOG2_E = 1 / math.log(2)


class RescaleJob(NamedTuple):
    x: int
    size: int
    origin: float
    scale: float
    shift: float
    low: float
    high: float
    line: int = 0


class ContrastJob(NamedTuple):
    x: int
    size: int
    factor: float
    line: int = 0


class GammaJob(NamedTuple):
    x: int
    size: int
    gamma: float
    invert: int
    keep_stats: int
    line: int = 0


@inlined
def _block(data: Any, start: int, size: int, spare: Any) -> Any:
    """Its elements and their count. A short one is copied, and filled up with its first."""
    block, count = shifted(data, start), min(_BLOCK, size - start)
    if count == _BLOCK:
        return block, count
    for i in range(_BLOCK):
        spare[i] = block[i if i < count else 0]
    return spare, count


@inlined
def _tally(sums: Any, block: Any, count: int) -> Any:
    """Short float32 sums about a block's first value add up in float64, about the very first."""
    near, first, second = block[0], floats(0), floats(0)
    for i in range(0, _BLOCK, 2 * LANES):
        a, b = whole(block, i) - near, whole(block, i + LANES) - near
        first, second = first + (a + b), second + fma(a, a, b * b)
    seen, origin, linear, squares = sums
    origin = origin if seen else np.float64(near)
    offset, summed = near - origin, np.float64(total(first))
    squares += total(second) + offset * (2 * summed + count * offset)
    return seen + count, origin, linear + summed + count * offset, squares


@inlined
def _moments(sums: Any) -> Any:
    seen, origin, linear, squares = sums
    mean = linear / seen
    return origin + mean, math.sqrt(max(squares / seen - mean * mean, 0.0))


@inlined
def _measure(data: Any, size: int, with_moments: bool) -> Any:
    """The lowest and highest value, and the mean and standard deviation or else NaN."""
    low = high = floats(data[0])
    sums, spare = (0, 0.0, 0.0, 0.0), scratch(np.float32, _BLOCK)
    for start in range(0, size, _BLOCK):
        block, count = _block(data, start, size, spare)
        for i in range(0, _BLOCK, 2 * LANES):
            prefetch(block, i + _AHEAD)
            prefetch(block, i + _AHEAD + LANES)
            a, b = whole(block, i), whole(block, i + LANES)
            low, high = minimum(minimum(a, b), low), maximum(maximum(a, b), high)
        if with_moments:
            sums = _tally(sums, block, count)
    return least(low), greatest(high), _moments(sums)


@inlined
def along(value: Any, line: Any) -> Any:
    return minimum(maximum(fma(value - line[0], line[1], line[2]), line[3]), line[4])


@inlined
def _end_with(job: Any, line: Any) -> None:
    data, size = pointer_at(job.x, np.float32), job.size
    if job.line:
        for k in range(5):
            pointer_at(job.line, np.float32)[k] = line[k]
        return
    for i in range(0, size, LANES):
        prefetch(data, i + _AHEAD)
        store(data, i, along(load(data, i, size - i), line), size - i)


@kernel
def extremes(x: np.ndarray) -> tuple[float, float]:
    return _measure(pointer(x), x.size, False)[:2]


@routine(RescaleJob)
def rescale(given: Any, _: Any) -> None:
    job = given[0]
    _end_with(job, (job.origin, job.scale, job.shift, job.low, job.high))


@routine(ContrastJob)
def stretch(given: Any, _: Any) -> None:
    job = given[0]
    data = pointer_at(job.x, np.float32)
    low, high, (mean, _) = _measure(data, job.size, True)
    _end_with(job, (mean, job.factor, mean, np.float64(low), np.float64(high)))


@routine(GammaJob)
def apply_gamma(given: Any, _: Any) -> None:
    """From the end backwards: that is the part which the pass before left in the CPU's cache.

    A block goes through three loops, since a CPU overlaps short chains of steps better.
    """
    job = given[0]
    data, size = pointer_at(job.x, np.float32), job.size
    low, high, (mean, std) = _measure(data, size, job.keep_stats != 0)
    if not high - low > 1e-20:
        return
    origin, span = (high, low - high) if job.invert else (low, high - low)
    logs, spare, sums = scratch(np.float32, _BLOCK), scratch(np.float32, _BLOCK), (0, 0.0, 0.0, 0.0)
    exponents, factors = scratch(np.float32, _BLOCK), log2_factors(job.gamma)
    for start in range((size - 1) // _BLOCK * _BLOCK, -1, -_BLOCK):
        block, count = _block(data, start, size, spare)
        for i in range(0, _BLOCK, LANES):
            exponent, rest = log2_parts((whole(block, i) - origin) * (1 / span))
            put(exponents, i, exponent)
            put(logs, i, rest)
        for i in range(0, _BLOCK, LANES):
            log = scaled_log2(whole(exponents, i), whole(logs, i), factors)
            put(logs, i, maximum(log, LEAST_POWER))
        for i in range(0, _BLOCK, LANES):
            prefetch(block, i - _AHEAD)
            powered = select(whole(block, i) == origin, 0, small_exp2(whole(logs, i)))
            put(block, i, fma(powered, span, origin))
        if job.keep_stats:
            sums = _tally(sums, block, count)
        for i in range(count if count < _BLOCK else 0):
            data[start + i] = block[i]
    new_mean, new_std = _moments(sums)
    if new_std > 0:
        _end_with(job, (new_mean, std / new_std, mean, -np.inf, np.inf))


@kernel
def amplify(x: np.ndarray, origin: float, log_gain: np.ndarray) -> None:
    data, gain, size = pointer(x), pointer(log_gain), x.size
    for i in range(0, size, LANES):
        factor = exp2(load(gain, i, size - i) * _LOG2_E)
        store(data, i, fma(load(data, i, size - i) - origin, factor, origin), size - i)


@kernel
def map_histogram(values: np.ndarray, knots: np.ndarray, levels: np.ndarray) -> None:
    """`numpy.interp`, in place, as a sum of ramps."""
    data, size = pointer(values), values.size
    slopes = (levels[1:] - levels[:-1]) / np.maximum(knots[1:] - knots[:-1], 1e-30)
    for i in range(0, size, LANES):
        value, mapped = load(data, i, size - i), floats(levels[0])
        for k in range(len(slopes)):
            ramp = minimum(maximum(value, knots[k]), knots[k + 1]) - knots[k]
            mapped = fma(ramp, slopes[k], mapped)
        store(data, i, mapped, size - i)
