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
        low, high, count, mean, scatter = _float_sums(flat, flat.view(np.int32))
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
def _float_sums(flat: np.ndarray, bits: np.ndarray) -> tuple:
    """The range; and the count, mean and squared deviations of the non-zero values."""
    low = high = flat[0]
    count, mean, scatter = 0, 0.0, 0.0
    ends = np.empty(2, np.int32)
    values = ends.view(np.float32)
    for start in range(0, flat.size, _BLOCK):
        block, words = flat[start : start + _BLOCK], bits[start : start + _BLOCK]
        least = most = _ordered(words[0])
        found = np.int32(0)
        for i in range(words.size):  # a minimum of integers vectorises; one of floats does not
            key = _ordered(words[i])
            least, most = min(least, key), max(most, key)
            found = np.int32(found + np.int32(block[i] != 0))
        ends[0], ends[1] = _ordered(least), _ordered(most)
        low, high = min(low, values[0]), max(high, values[1])
        if not found:
            continue
        # Measured from one of the values, the squares cancel by at most the block's size.
        shift = values[1] if values[1] != 0 else values[0]
        summed = squares = 0.0
        for i in range(block.size):
            deviation = np.float64(block[i] if block[i] != 0 else shift) - np.float64(shift)
            summed += deviation
            squares += deviation * deviation
        centre = np.float64(shift) + summed / found
        share = found / (count + found)
        scatter += max(squares - summed * summed / found, 0.0)
        scatter += (centre - mean) ** 2 * count * share
        mean += (centre - mean) * share
        count += int(found)
    return low, high, count, mean, scatter


@numba.njit(inline="always")
def _ordered(word: np.int32) -> np.int32:
    """Between a float32's bits and an integer that sorts as the float does, either way."""
    return np.int32(word ^ ((word >> 31) & 0x7FFFFFFF))
