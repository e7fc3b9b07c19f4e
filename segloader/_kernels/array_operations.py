"""The array steps' operations on NumPy arrays, as vectorised kernels that release the GIL."""

import math

import numpy as np

from segloader._kernels.compiling import kernel
from segloader._kernels.simd import (
    LANES,
    any_lane,
    exp2,
    floats,
    floor,
    fma,
    greatest,
    lane_numbers,
    least,
    load,
    log2,
    maximum,
    minimum,
    normal_pair,
    pick,
    pointer,
    prefetch,
    scratch,
    select,
    sqrt,
    store,
    total,
    uniforms,
)
from segloader._kernels.taps import Taps

FEW_PHOTONS = 32  # below this mean, counts are drawn exactly; above it, from a corrected normal
_AHEAD, _BLOCK = 1024, 256  # elements
_LOG2_E = 1 / math.log(2)


def like(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values` as float32, where `x` lives."""
    return np.ascontiguousarray(values, np.float32)


def clear(x: np.ndarray) -> None:
    x[...] = 0


@kernel
def extremes(x: np.ndarray) -> tuple[float, float]:
    data, size = pointer(x), x.size
    low = high = other_low = other_high = floats(data[0])
    whole = size - size % (2 * LANES)
    for i in range(0, whole, 2 * LANES):
        a, b = load(data, i, LANES), load(data, i + LANES, LANES)
        low, high = minimum(a, low), maximum(a, high)
        other_low, other_high = minimum(b, other_low), maximum(b, other_high)
    lowest, highest = least(minimum(low, other_low)), greatest(maximum(high, other_high))
    for i in range(whole, size):
        lowest, highest = min(lowest, data[i]), max(highest, data[i])
    return lowest, highest


@kernel
def moments(x: np.ndarray) -> tuple[float, float]:
    """Mean and standard deviation. Short float32 sums about a nearby value add up in float64."""
    data, size = pointer(x), x.size
    origin = np.float64(data[size // 2])
    first = second = 0.0
    for start in range(0, size, 1024):
        near, count = data[start], min(1024, size - start)
        sums = squares = floats(0)
        for i in range(0, count, LANES):
            value = select(lane_numbers() < count - i, load(data, start + i, count - i) - near, 0)
            sums, squares = sums + value, fma(value, value, squares)
        offset, block = near - origin, np.float64(total(sums))
        first += block + count * offset
        second += total(squares) + offset * (2 * block + count * offset)
    mean = first / size
    return origin + mean, math.sqrt(max(second / size - mean * mean, 0.0))


@kernel
def rescale(
    x: np.ndarray, origin: float, scale: float, shift: float, low: float, high: float
) -> None:
    """(x - origin) * scale + shift, clipped."""
    data, size = pointer(x), x.size
    for i in range(0, size, LANES):
        value = fma(load(data, i, size - i) - origin, scale, shift)
        store(data, i, minimum(maximum(value, low), high), size - i)


@kernel
def apply_gamma(x: np.ndarray, gamma: float, invert: bool) -> None:
    gamma_between(x, gamma, invert, *extremes(x))


@kernel
def gamma_between(x: np.ndarray, gamma: float, invert: bool, low: float, high: float) -> None:
    """From the end backwards: that is the part which the pass before left in the CPU's cache.

    A block's logarithms come before its powers, since a CPU overlaps short chains of steps better.
    """
    data, size = pointer(x), x.size
    if not high - low > 1e-20:
        return
    origin, span = (high, low - high) if invert else (low, high - low)
    logs = scratch(np.float32, _BLOCK)
    for start in range((size - 1) // _BLOCK * _BLOCK, -1, -_BLOCK):
        count = min(_BLOCK, size - start)
        for i in range(0, count, LANES):
            share = (load(data, start + i, count - i) - origin) * (1 / span)
            store(logs, i, select(share > 0, log2(share) * gamma, -np.inf), LANES)
        for i in range(0, count, LANES):
            prefetch(data, start + i - _AHEAD)
            log = load(logs, i, LANES)
            powered = select(log > -np.inf, exp2(log), 0)
            store(data, start + i, fma(powered, span, origin), count - i)


@kernel
def amplify(x: np.ndarray, origin: float, log_gain: np.ndarray) -> None:
    data, gain, size = pointer(x), pointer(log_gain), x.size
    for i in range(0, size, LANES):
        factor = exp2(load(gain, i, size - i) * _LOG2_E)
        store(data, i, fma(load(data, i, size - i) - origin, factor, origin), size - i)


@kernel
def add_noise(x: np.ndarray, sigma: float, seed: int) -> tuple[float, float]:
    """Also gives the new `extremes`, which saves a gamma that follows a pass."""
    data, size = pointer(x), x.size
    low, high = floats(np.inf), floats(-np.inf)
    for start in range(0, size, 2 * LANES):
        normals = normal_pair(start, seed)
        for half in range(2):
            i = start + half * LANES
            prefetch(data, i + _AHEAD)
            value = fma(normals[half], sigma, load(data, i, size - i))
            store(data, i, value, size - i)
            if size - i < LANES:
                value = select(lane_numbers() < size - i, value, data[0])
            low, high = minimum(value, low), maximum(value, high)
    return least(low), greatest(high)


@kernel
def add_rician_noise(x: np.ndarray, origin: float, sigma: float, seed: int) -> None:
    data, size = pointer(x), x.size
    for i in range(0, size, LANES):
        first, second = normal_pair(2 * i, seed)
        real, imaginary = fma(first, sigma, load(data, i, size - i) - origin), second * sigma
        store(data, i, sqrt(fma(real, real, imaginary * imaginary)) + origin, size - i)


@kernel
def count_photons(x: np.ndarray, origin: float, gain: float, seed: int) -> None:
    """Replace x by origin + Poisson((x - origin) * gain) / gain."""
    data, size = pointer(x), x.size
    for i in range(0, size, LANES):
        mean = maximum((load(data, i, size - i) - origin) * gain, 0)
        z = normal_pair(2 * i, seed)[0]
        many = maximum(floor(mean + sqrt(mean) * z + (z * z - 1) * (1 / 6) + 0.5), 0)
        # Exactly: take terms off a uniform variate until it is used up, or they no longer count.
        term, few, k = exp2(mean * -_LOG2_E), floats(0), 0
        rest = select(mean < FEW_PHOTONS, uniforms(2 * i, seed) - term, 0)
        going = rest > 0
        while any_lane(going):
            k += 1
            few = select(going, few + 1, few)
            term = select(going, term * mean * (1 / k), 0)
            rest -= term
            going &= (rest > 0) & ((term > 1e-7) | (mean > k))
        store(data, i, fma(select(mean < FEW_PHOTONS, few, many), 1 / gain, origin), size - i)


def mix(x: np.ndarray, z: Taps, y: Taps, along_x: Taps) -> np.ndarray:
    """Apply a linear map along each axis, giving a new array."""
    taps = [
        np.ascontiguousarray(part, dtype)
        for axis in (z, y, along_x)
        for part, dtype in zip(axis, (np.int32, np.float32), strict=True)
    ]
    out = np.empty([index.shape[1] for index in taps[::2]], np.float32)
    plane, row = np.empty(x.shape[1:], np.float32), np.empty(x.shape[2], np.float32)
    filter_separably(x, out, plane, row, np.empty(out.shape[2], np.bool_), *taps)
    return out


@kernel
def _blend(
    source: np.ndarray, out: np.ndarray, index: np.ndarray, weight: np.ndarray, i: int
) -> None:
    """out = the sum over t of weight[t, i] * source[index[t, i]]."""
    data, target, size = pointer(source), pointer(out), out.size
    for j in range(0, size, 2 * LANES):
        a = b = floats(0)
        for t in range(index.shape[0]):
            start = index[t, i] * size + j
            a = fma(load(data, start, size - j), weight[t, i], a)
            b = fma(load(data, start + LANES, size - j - LANES), weight[t, i], b)
        store(target, j, a, size - j)
        store(target, j + LANES, b, size - j - LANES)


@kernel
def filter_separably(
    x: np.ndarray,
    out: np.ndarray,
    plane: np.ndarray,
    row: np.ndarray,
    in_step: np.ndarray,
    iz: np.ndarray,
    wz: np.ndarray,
    iy: np.ndarray,
    wy: np.ndarray,
    ix: np.ndarray,
    wx: np.ndarray,
) -> None:
    """One plane and then one row at a time, so that partial results stay in the CPU's caches."""
    depth, height, width = out.shape
    taps, target, line, weights = ix.shape[0], pointer(out), pointer(row), pointer(wx)
    in_step[:] = True  # whether a vector's taps each read consecutive elements
    for t in range(taps):
        for i in range(width):
            in_step[i - i % LANES] &= ix[t, i] - ix[t, i - i % LANES] == i % LANES
    for z in range(depth):
        _blend(x, plane, iz, wz, z)
        for y in range(height):
            _blend(plane, row, iy, wy, y)
            start = (z * height + y) * width
            for i in range(0, width, LANES):
                left, value = width - i, floats(0)
                for t in range(taps):
                    if in_step[i]:
                        picked = load(line, ix[t, i], left)
                    else:
                        picked = pick(line, load(pointer(ix), t * width + i, left))
                    value = fma(picked, load(weights, t * width + i, left), value)
                store(target, start + i, value, left)
