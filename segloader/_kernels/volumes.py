"""Single passes over a whole scan as it is decoded: flips, moments and a label's runs."""

import math
from functools import partial

import numba
import numpy as np

from segloader._kernels.compiling import kernel


@kernel
def flip_in_place(volume: np.ndarray, flip_z: bool, flip_y: bool, flip_x: bool) -> None:
    depth, height, width = volume.shape
    spare, theirs = np.empty(width, volume.dtype), np.empty(width, volume.dtype)
    for z in range(depth):
        other_z = depth - 1 - z if flip_z else z
        for y in range(height):
            other_y = height - 1 - y if flip_y else y
            if (z, y) <= (other_z, other_y):
                _copy(volume[z, y], spare, flip_x)
                if flip_x:  # a reversed copy within one array is several times slower
                    _copy(volume[other_z, other_y], theirs, True)
                    _copy(theirs, volume[z, y], False)
                elif (z, y) != (other_z, other_y):
                    _copy(volume[other_z, other_y], volume[z, y], False)
                _copy(spare, volume[other_z, other_y], False)


@numba.njit(inline="always")
def _copy(source: np.ndarray, target: np.ndarray, reverse: bool) -> None:
    size = np.uint64(source.size)  # unsigned indices need no wrap-around, so the loops vectorise
    if reverse:
        for i in range(size):
            target[i] = source[size - np.uint64(1) - i]
    else:
        for i in range(size):
            target[i] = source[i]


_BLOCK = 4096


Moments = tuple[float, float, float, float, float, float]


def moments(channel: np.ndarray) -> Moments:
    """Minimum, maximum, mean, SD, and the mean and SD of the non-zero voxels (0 if none)."""
    tally = Tally()
    tally.add(channel)
    return tally.moments()


class Tally:
    """The moments of a channel that arrives in slabs of whole slices, however it is cut."""

    def __init__(self) -> None:
        self._size = self._count = self._total = self._squares = 0
        self._low, self._high = math.inf, -math.inf
        self._mean = self._scatter = 0.0

    def add(self, slab: np.ndarray) -> None:
        slices = slab.reshape(-1, math.prod(slab.shape[-2:]))
        slices.flags.writeable = False  # one compiled signature for each type
        if slab.dtype.kind == "f":
            low, high, self._count, self._mean, self._scatter = _float_sums(
                slices, slices.view(np.int32), self._count, self._mean, self._scatter
            )
        else:
            low, high, count, total, upper, lower = map(int, _integer_sums(slices.reshape(-1)))
            self._count += count
            self._total += total
            self._squares += (upper << 16) + lower
            self._mean = self._total / max(self._count, 1)
            self._scatter = (self._squares * self._count - self._total**2) / max(self._count, 1)
        self._size += slab.size
        self._low, self._high = min(self._low, float(low)), max(self._high, float(high))

    def moments(self) -> Moments:
        """As the function. The means are not finite if a voxel is not."""
        size, count, mean = self._size, self._count, self._mean
        with_zeros = self._scatter + mean**2 * count * (size - count) / size
        return (
            self._low,
            self._high,
            mean * (count / size),
            math.sqrt(with_zeros / size),
            mean,
            math.sqrt(self._scatter / max(count, 1)),
        )


@kernel
def _integer_sums(flat: np.ndarray) -> tuple:
    """Exact sums; that of the squares in two parts, since it can outgrow 64 bits."""
    low = high = flat[0]
    count = total = upper = lower = 0
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        zeros, summed, wrapped, tops = np.int16(0), np.int32(0), np.uint32(0), np.uint32(0)
        for i in range(block.size):  # the narrower the sums, the more lanes a vector has
            low, high = min(low, block[i]), max(high, block[i])
            zeros = np.int16(zeros + np.int16(block[i] == 0))
        for i in range(block.size):
            value = np.int32(block[i])
            square = np.uint32(value * value)
            summed, wrapped = np.int32(summed + value), np.uint32(wrapped + square)
            tops = np.uint32(tops + (square >> np.uint32(16)))
        count += block.size - int(zeros)
        total += int(summed)
        upper += int(np.int64(tops))
        lower += int(np.int64(np.uint32(wrapped - (tops << np.uint32(16)))))
    return low, high, count, total, upper, lower


@partial(kernel, fastmath={"reassoc"})
def _float_sums(
    slices: np.ndarray, bits: np.ndarray, count: int, mean: float, scatter: float
) -> tuple:
    """The range; and the non-zero values' count, mean and squared deviations, carried on."""
    low = high = slices[0, 0]
    blocks = (slices.shape[1] + _BLOCK - 1) // _BLOCK  # in a slice
    ends = np.empty(2, np.int32)
    values = ends.view(np.float32)
    for index in range(len(slices) * blocks):
        z, start = index // blocks, index % blocks * _BLOCK
        block, words = slices[z][start : start + _BLOCK], bits[z][start : start + _BLOCK]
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


_CHUNK = 1 << 20
_COMPARED = 64  # bytes that are compared at once


def run_starts(flat: np.ndarray) -> np.ndarray:
    """The indices at which a contiguous array of integers differs from the value before, and 0."""
    data = flat.view(np.uint8)
    found, starts = np.empty(min(data.size, _CHUNK), np.int64), [np.zeros(1, np.int64)]
    for start in range(flat.itemsize, data.size, _CHUNK):
        now = data[start : start + _CHUNK]
        before = data[start - flat.itemsize :][: now.size]
        now.flags.writeable = before.flags.writeable = False  # one compiled signature
        changes = (found[: _differences(now, before, found)] + start) // flat.itemsize
        starts.append(changes[np.diff(changes, prepend=0) != 0] if flat.itemsize > 1 else changes)
    return np.concatenate(starts)


@kernel
def _differences(now: np.ndarray, before: np.ndarray, found: np.ndarray) -> int:
    count = 0
    for start in range(0, now.size, _COMPARED):
        first, end = np.uint64(start), np.uint64(min(start + _COMPARED, now.size))
        if end - first == _COMPARED:
            differs = np.uint8(0)
            for i in range(_COMPARED):
                differs = np.uint8(
                    differs | (now[first + np.uint64(i)] ^ before[first + np.uint64(i)])
                )
            if not differs:
                continue
        for j in range(first, end):
            found[count] = j
            count += now[j] != before[j]
    return count
