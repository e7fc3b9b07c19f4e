"""Maps of a patch's intensities, and the statistics that they go by.

The routines change no voxel themselves. They write a channel's *tone*: a clipped straight line,
(x - origin) * scale + shift from low to high, and then a power. `batch_layout.finish_channels`
applies it and clears it. A job whose `tone` is an address leaves that to the patch's last pass, so
several steps can share it. The bits are the same either way.

A power is looked up in a table of 128 chords for each octave, which is good to 2e-5 of the range.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined, kernel
from segloader._kernels.jobs import call_with, routine
from segloader._kernels.simd import (
    LANES,
    QUAD,
    address_of,
    chord_quad,
    exp2,
    fill_bytes,
    floats,
    fma,
    greatest,
    interleaved,
    lane_numbers,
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
    store,
    total,
    whole,
)

_BLOCK = 512  # elements
_AHEAD = 2048
_LOG2_E = 1 / math.log(2)

TONE = 16
"""float32 numbers, of which the first five are the line. All are 0 if there is nothing to apply."""
_HAS_LINE, _ORIGIN, SPAN, _POWER, _SQUARINGS = range(5, 10)
_STRAIGHT = 0.0, 1.0, 0.0, -math.inf, math.inf
_CHORDS, _OCTAVES = 128, 32  # the first are a float32's seven highest bits
_LEAST, _FIRST_CHORD = 2.0**-_OCTAVES, (127 - _OCTAVES) * _CHORDS
_NODES = _CHORDS + LANES
TABLE = 2 * _CHORDS * _OCTAVES + LANES  # floats
PIECE = 16 * LANES
_LAG = 2 * LANES  # from finding a share to looking it up, so that the CPU overlaps the two


class RescaleJob(NamedTuple):
    x: int
    size: int
    finisher: int  # the address of `finish_channels`
    origin: float
    scale: float
    shift: float
    low: float
    high: float
    tone: int = 0


class ContrastJob(NamedTuple):
    x: int
    size: int
    finisher: int
    factor: float
    tone: int = 0


class GammaJob(NamedTuple):
    x: int
    size: int
    finisher: int
    gamma: float
    invert: int
    keep_stats: int
    tone: int = 0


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
def _line_of(tone: Any) -> Any:
    return floats(tone[0]), floats(tone[1]), floats(tone[2]), floats(tone[3]), floats(tone[4])


@inlined
def _along(value: Any, line: Any) -> Any:
    return minimum(maximum(fma(value - line[0], line[1], line[2]), line[3]), line[4])


@inlined
def _set_line(tone: Any, line: Any) -> None:
    for k in range(5):
        tone[k] = line[k]
    tone[_HAS_LINE] = 1


@inlined
def is_pending(tone: Any) -> bool:
    return tone[_HAS_LINE] != 0


@inlined
def tabulate(tone: Any, table: Any) -> None:
    """An intercept and a slope for each chord of the tone's power, from `_LEAST` up to 1."""
    nodes, factors = scratch(np.float32, _NODES), log2_factors(tone[_POWER])
    top = shifted(table, 2 * _CHORDS * (_OCTAVES - 1))
    for k in range(0, _NODES, LANES):
        x = floats(lane_numbers() + (k + _CHORDS)) * (0.5 / _CHORDS)
        put(nodes, k, exp2(scaled_log2(*log2_parts(x), factors)))
    for k in range(0, _CHORDS, LANES):
        rise = whole(nodes, k + 1) - whole(nodes, k)
        intercept = whole(nodes, k) - rise * floats(lane_numbers() + (k + _CHORDS))
        first, second = interleaved((intercept, rise * (2 * _CHORDS)))
        put(top, 2 * k, first)
        put(top, 2 * k + LANES, second)
    lower = select((lane_numbers() & 1) == 0, floats(nodes[0]), 2 * nodes[0])  # by an octave
    for k in range(2 * _CHORDS * (_OCTAVES - 1) - LANES, -1, -LANES):
        put(table, k, whole(table, k + 2 * _CHORDS) * lower)
    table[0] = table[1] = top[2 * _CHORDS + 1] = 0
    top[2 * _CHORDS] = 1


@inlined
def apply_tone(tone: Any, table: Any, source: Any, target: Any, count: int) -> None:
    """With a power, to at most a `PIECE` of voxels."""
    line, origin, span = _line_of(tone), tone[_ORIGIN], tone[SPAN]
    if span == 0:
        for i in range(0, count, LANES):
            prefetch(source, i + _AHEAD)
            store(target, i, _along(load(source, i, count - i), line), count - i)
        return
    shares, inverse = scratch(np.float32, PIECE), np.float32(1) / span
    chords, into = shifted(table, -2 * _FIRST_CHORD), shares if count % LANES else target
    squarings = int(tone[_SQUARINGS])
    for i in range(0, count + _LAG, LANES):
        if i < count:
            prefetch(source, i + _AHEAD)
            share = (fma(load(source, i, count - i), line[1], line[2]) - origin) * inverse
            share = minimum(maximum(share, _LEAST), 1)
            for _ in range(squarings):
                share = maximum(share * share, _LEAST)
            put(shares, i, share)
        if i >= _LAG:
            for k in range(i - _LAG, i - _LAG + LANES, QUAD):
                chord_quad(chords, shifted(shares, k), shifted(into, k), span, origin)
    for i in range(count if count % LANES else 0):
        target[i] = shares[i]


@inlined
def _tone_of(job: Any, own: Any) -> Any:
    fill_bytes(address_of(own, 0), 0, 4 * TONE)
    return pointer_at(job.tone, np.float32) if job.tone else own


@inlined
def _finish(job: Any, tone: Any, now: bool) -> None:
    if now and is_pending(tone):
        call_with(job.finisher, (job.x, 1, job.size, address_of(tone, 0), job.x), 0)


@kernel
def extremes(x: np.ndarray) -> tuple[float, float]:
    return _measure(pointer(x), x.size, False)[:2]


@routine(RescaleJob)
def rescale(given: Any, _: Any) -> None:
    job, tone = given[0], _tone_of(given[0], scratch(np.float32, TONE))
    _finish(job, tone, True)
    _set_line(tone, (job.origin, job.scale, job.shift, job.low, job.high))
    _finish(job, tone, not job.tone)


@routine(ContrastJob)
def stretch(given: Any, _: Any) -> None:
    job, tone = given[0], _tone_of(given[0], scratch(np.float32, TONE))
    _finish(job, tone, True)
    low, high, (mean, _) = _measure(pointer_at(job.x, np.float32), job.size, True)
    _set_line(tone, (mean, job.factor, mean, np.float64(low), np.float64(high)))
    _finish(job, tone, not job.tone)


@routine(GammaJob)
def apply_gamma(given: Any, _: Any) -> None:
    """A scale and shift can go on waiting, since they take the extremes to the new ones."""
    job, tone = given[0], _tone_of(given[0], scratch(np.float32, TONE))
    keeps_stats, before = job.keep_stats != 0, (0.0, 0.0)
    is_plain = tone[0] == 0 and tone[3] == -np.inf and tone[4] == np.inf
    _finish(job, tone, keeps_stats or tone[SPAN] != 0 or not is_plain)
    for is_after in range(1 + keeps_stats):
        low, high, (mean, std) = _measure(pointer_at(job.x, np.float32), job.size, keeps_stats)
        if is_after:
            if std > 0:
                _set_line(tone, (mean, before[1] / std, before[0], -np.inf, np.inf))
            break
        if not is_pending(tone):
            _set_line(tone, _STRAIGHT)
        ends = _along(select(lane_numbers() == 0, floats(low), high), _line_of(tone))
        low, high, before = least(ends), greatest(ends), (mean, std)
        if not high - low > 1e-20:
            break
        tone[_ORIGIN], tone[SPAN] = (high, low - high) if job.invert else (low, high - low)
        power = job.gamma
        while power > 2:  # chords follow a steeper curve less well
            power /= 2
            tone[_SQUARINGS] += 1
        tone[_POWER] = power
        _finish(job, tone, keeps_stats)
    _finish(job, tone, not job.tone)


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
