"""Logarithms, powers and normal variates on vectors, good to a few units of float32 rounding."""

import math
from typing import Any

from segloader._kernels.compiling import inlined
from segloader._kernels.simd.vector import (
    LANES,
    floats,
    fma,
    lane_numbers,
    maximum,
    minimum,
    recast,
    sqrt,
)

_LN2 = math.log(2)
_ROOT_HALF_BITS = 0x3F3504F3  # float32 bits of the square root of 1/2

# Highest power first. The first two have the least greatest error: 3e-8, and 9e-8 of the result.
_LOG = 0.5989753485500702, 0.9614707661777415, 2.885391289603009  # log2((1+s)/(1-s))/s, in s²
_EXP = (
    0.001326474226366,
    0.009671517975545,
    0.055507337565169,
    0.240222420045869,
    0.693146977559231,
    1.0,
)
LEAST_POWER = -100  # far from subnormal numbers, which are slow
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's lowest bits
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(4, -1, -1))
_COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(5, -1, -1))

# The counter hash: 2^32 / golden ratio, then the multipliers of Chris Wellons's "lowbias32".
STRIDE, MIX_1, MIX_2 = 0x9E3779B1, 0x7FEB352D, 0x846CA68B


@inlined
def _polynomial(x: Any, coefficients: Any) -> Any:
    value = floats(coefficients[0])
    for k in range(1, len(coefficients)):
        value = fma(value, x, coefficients[k])
    return value


@inlined
def log2_parts(x: Any) -> Any:
    """The first half of a logarithm, for x >= 0. Zero comes to -127."""
    exponent = (recast(x) - _ROOT_HALF_BITS) & -(1 << 23)
    mantissa = recast(recast(x) - exponent)
    return floats(exponent), (mantissa - 1) / (mantissa + 1)


@inlined
def log2_factors(scale: float) -> Any:
    return scale * 2.0**-23, (scale * _LOG[0], scale * _LOG[1], scale * _LOG[2])


@inlined
def scaled_log2(exponent: Any, s: Any, factors: Any) -> Any:
    """The second half, times the scale of its `log2_factors`."""
    return fma(_polynomial(s * s, factors[1]), s, exponent * factors[0])


@inlined
def exp2(x: Any) -> Any:
    return small_exp2(minimum(maximum(x, LEAST_POWER), 100))


@inlined
def small_exp2(x: Any) -> Any:
    """For x from `LEAST_POWER` to 100."""
    rounded = x + _ROUNDER
    return recast(recast(_polynomial(x - (rounded - _ROUNDER), _EXP)) + (recast(rounded) << 23))


@inlined
def _random_bits(start: int, seed: int) -> Any:
    x = lane_numbers() * STRIDE + (start * STRIDE + seed)
    x = ((x ^ (x >> 16)) * MIX_1) ^ (seed >> 32)
    x = (x ^ (x >> 15)) * MIX_2
    return x ^ (x >> 16)


@inlined
def _unit(bits: Any) -> Any:
    return fma(floats(bits >> 1), 2.0**-31, 2.0**-32)


@inlined
def uniforms(start: int, seed: int) -> Any:
    """Uniform variates in (0, 1], number `start` on. They share their bits with `normal_pair`."""
    return _unit(_random_bits(start, seed))


@inlined
def normal_pair(start: int, seed: int) -> Any:
    """Standard normal variates number `start` to `start + 2 * LANES` of a seed, by Box-Muller.

    `start` is a multiple of `2 * LANES`. Counting, not state, makes them the same on any device.
    """
    first, second = pair_bits(start, seed)
    return on_circle(pair_radius(first), first, second)


@inlined
def pair_bits(start: int, seed: int) -> Any:
    """The first of `normal_pair`'s three parts, for loops that do them apart."""
    return _random_bits(start, seed), _random_bits(start + LANES, seed)


@inlined
def pair_radius(first: Any) -> Any:
    return sqrt(scaled_log2(*log2_parts(_unit(first)), log2_factors(-2 * _LN2)))


@inlined
def on_circle(radius: Any, first: Any, second: Any) -> Any:
    angle = floats(second) * (math.pi * 2.0**-32)  # half a turn; a spare bit picks which half
    square = angle * angle
    cosine = recast(recast(_polynomial(square, _COS)) ^ (first << 31))
    return radius * cosine, radius * angle * _polynomial(square, _SIN)
