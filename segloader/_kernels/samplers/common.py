"""Pieces that the samplers share."""

from typing import Any

from segloader._kernels.compiling import inlined
from segloader._kernels.simd import LANES, floats, fma, maximum, minimum, select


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
