"""The recursive filter that turns voxels into cubic B-spline coefficients.

It runs up an axis and back down (Unser, Aldroubi and Eden, 1991), and mirrors about both ends.
"""

import math
from typing import Any

from segloader._kernels.compiling import inlined
from segloader._kernels.simd import LANES, floats, fma, put, whole

MARGIN = 12
"""Voxels beyond which a value's weight in a cubic B-spline is below float32 rounding."""

_POLE = math.sqrt(3) - 2
# Into a stretch of zeros the filter would decay to denormal floats, which some CPUs are very slow
# with. So a trace is added to each voxel, and rounded away at the end.
_TRACE, _ROUND = 2.0**-100, 2.0**-70


@inlined
def rising(before: Any, voxel: Any) -> Any:
    return fma(before, _POLE, fma(voxel, -6 * _POLE, _TRACE))


@inlined
def turning(before: Any, last: Any) -> Any:
    return fma(before, _POLE, last) * (1 / (1 - _POLE**2))


@inlined
def falling(after: Any, risen: Any) -> Any:
    return fma(after, _POLE, risen)


@inlined
def without_trace(value: Any) -> Any:
    return (value + _ROUND) - _ROUND


@inlined
def mirrored(index: int, size: int) -> int:
    if 0 <= index < size:
        return index
    index = abs(index) % max(2 * size - 2, 1)
    return min(index, max(2 * size - 2 - index, 0))


@inlined
def _first(data: Any, count: int, stride: int, x: int) -> Any:
    state = floats(0)
    for k in range(MARGIN, -1, -1):
        state = rising(state, whole(data, mirrored(k, count) * stride + x))
    return state


@inlined
def prefilter(data: Any, count: int, stride: int, width: int) -> None:
    """Across `count` rows of whole vectors, in place."""
    if count == 1:
        return
    last = (count - 1) * stride
    for x in range(0, width, LANES):
        put(data, x, _first(data, count, stride, x))
    for at in range(stride, last + 1, stride):
        for x in range(at, at + width, LANES):
            put(data, x, rising(whole(data, x - stride), whole(data, x)))
    for x in range(last, last + width, LANES):
        put(data, x, turning(whole(data, x - stride), whole(data, x)))
    for at in range(last - stride, -1, -stride):
        for x in range(at, at + width, LANES):
            put(data, x, falling(whole(data, x + stride), whole(data, x)))


@inlined
def prefilter_columns(data: Any, count: int) -> None:
    """The same across single vectors, with its state in registers."""
    if count == 1:
        return
    state, last = _first(data, count, LANES, 0), (count - 1) * LANES
    put(data, 0, state)
    for at in range(LANES, last + 1, LANES):
        state = rising(state, whole(data, at))
        put(data, at, state)
    state = turning(whole(data, last - LANES), state)
    put(data, last, state)
    for at in range(last - LANES, -1, -LANES):
        state = falling(state, whole(data, at))
        put(data, at, state)
