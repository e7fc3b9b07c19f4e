"""A channel's range, mean and standard deviation, in one compiled pass."""

import math

import numba
import numpy as np

_BLOCK = 4096


def moments(channel: np.ndarray) -> tuple[float, float, float, float, float, float]:
    """Minimum, maximum, mean, SD, and the mean and SD of the non-zero voxels (0 if none)."""
    flat = channel.reshape(-1).view()
    flat.flags.writeable = False  # one compiled signature for each type
    size = flat.size
    if flat.dtype.kind == "f":
        low, high = flat.min(), flat.max()
        count, mean, scatter = _float_sums(flat)
    else:
        low, high, count, total, upper, lower = map(int, _integer_sums(flat))
        mean = total / max(count, 1)
        scatter = (((upper << 32) + lower) * count - total**2) / max(count, 1)
    with_zeros = scatter + mean**2 * count * (size - count) / size
    return (
        float(low),
        float(high),
        mean * (count / size),
        math.sqrt(with_zeros / size),
        mean,
        math.sqrt(scatter / max(count, 1)),
    )


@numba.njit(nogil=True, cache=True)
def _integer_sums(flat: np.ndarray) -> tuple:
    """Exact sums; that of the squares in two parts, since it can outgrow 64 bits."""
    low = high = flat[0]
    count = total = upper = lower = 0
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        found, summed, squares = np.int32(0), np.int32(0), np.int64(0)
        for i in range(block.size):
            low, high = min(low, block[i]), max(high, block[i])
            value = np.int32(block[i])
            found = np.int32(found + np.int32(value != 0))
            summed = np.int32(summed + value)
            squares += np.int64(np.uint32(value * value))
        count += int(found)
        total += int(summed)
        upper += int(squares >> 32)
        lower += int(squares & 0xFFFFFFFF)
    return low, high, count, total, upper, lower


@numba.njit(nogil=True, cache=True, fastmath={"reassoc"})
def _float_sums(flat: np.ndarray) -> tuple[int, float, float]:
    """Count, mean and squared deviations of the non-zero values, merged block by block."""
    count, mean, scatter = 0, 0.0, 0.0
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        found, summed, squares = 0, 0.0, 0.0
        for i in range(block.size):
            found += block[i] != 0
            summed += np.float64(block[i])
        if not found:
            continue
        centre = summed / found
        for i in range(block.size):
            deviation = np.float64(block[i]) - centre if block[i] != 0 else 0.0
            squares += deviation * deviation
        share = found / (count + found)
        scatter += squares + (centre - mean) ** 2 * count * share
        mean += (centre - mean) * share
        count += found
    return count, mean, scatter
