"""Lossless compression of voxels in bricks, which unpack several times faster than LZ4.

A brick is `ROWS` rows of one vector each: some rows of each of a few slices. Rows go back and forth
from slice to slice, so each lies beside the last, and is stored as its difference from that one.
A lane holds one, two or four voxels, and lanes are subtracted whole, which adding undoes exactly.
Each column of voxels has its own stream of bits, in which a row takes as many as its largest
difference needs. Floats count as their bits, unless all are whole numbers.

A brick's int32 words are a checksum (two) and a lane of its first voxel. Unless all voxels equal
that, there follow its kind, a byte with each row's width in bits, and the streams. Bytes that take
less room as runs, as labels do, have instead a value and a length for each run of each row.
"""

from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined, kernel
from segloader._kernels.simd import (
    LANES,
    address_of,
    floats,
    ints,
    maximum,
    minimum,
    pointer,
    pointer_at,
    put,
    scratch,
    shifted,
    whole,
)

ROWS, ROW_BYTES = 64, 4 * LANES
_WORDS = ROWS * LANES
_BITS, _WHOLE_FLOATS, _RUNS = range(3)  # the kinds
_FIRST, _KIND, _WIDTHS, _STREAMS = 2, 3, 4, 4 + ROWS // 4  # where each begins
MOST_WORDS = _STREAMS + _WORDS
SPARE_WORDS = 2 * LANES  # after the last brick, which are read and written but mean nothing


@inlined
def _row(count: int, height: int) -> int:
    """Which row comes at that count, if a slice has `height` of them, a power of two."""
    return count ^ (height - 1) if count & height else count


@inlined
def _masks(masks: Any, bits: int) -> Any:
    """Fill two tables for voxels of so many bits: each one's lowest k bits, and their highest."""
    ones, halves = (2**32 - 1) // ((1 << bits) - 1), shifted(masks, 33)
    for k in range(bits + 1):
        masks[k], halves[k] = ones * ((1 << k) - 1), ones * (1 << k >> 1)
    return masks, halves


@inlined
def _as(words: Any, dtype: Any) -> Any:
    return pointer_at(address_of(words, 0), dtype)


@inlined
def _copy(target: int, source: int, length: int) -> None:
    for k in range(length if length < ROW_BYTES else 0):
        pointer_at(target, np.uint8)[k] = pointer_at(source, np.uint8)[k]
    for start in range(0, 0 if length < ROW_BYTES else length, ROW_BYTES):
        k = min(start, length - ROW_BYTES)
        put(pointer_at(target + k, np.int32), 0, whole(pointer_at(source + k, np.int32), 0))


@inlined
def _checksum(brick: Any, size: int, number: int, keys: Any) -> Any:
    """Keys are odd, so no change to one word goes unseen. It also depends on the brick's place."""
    words, total = _as(brick, np.uint32), np.uint64((number + 1) << 20 | size)
    for k in range(_FIRST, size):
        total += np.uint64(words[k]) * np.uint64(keys[k])
    return np.int32(total), np.int32(total >> np.uint64(32))


@inlined
def _make_whole(values: Any, spare: Any) -> bool:
    """Turn the bits of floats into integers, if those give the same bits back."""
    given, changes = _as(values, np.float32), 0
    for k in range(0, _WORDS, LANES):
        rounded = floats(ints(minimum(maximum(whole(given, k), -(2**24)), 2**24)))
        put(_as(spare, np.float32), k, rounded)
    for k in range(_WORDS):
        changes |= values[k] ^ spare[k]
    for k in range(0, 0 if changes else _WORDS, LANES):
        put(values, k, ints(whole(given, k)))
    return not changes


@inlined
def _pack_brick(values: Any, bits: int, tables: Any, spare: Any, brick: Any) -> int:
    """Write all but the checksum. Returns the brick's size."""
    (masks, halves), changes = tables, 0
    for k in range(_WORDS):
        changes |= values[k] ^ brick[_FIRST]
    if not changes:
        return _KIND
    brick[_KIND] = _BITS
    if bits == 32 and _make_whole(values, spare):
        brick[_FIRST], brick[_KIND] = values[0], _WHOLE_FLOATS
    widths, streams = _as(shifted(brick, _WIDTHS), np.uint8), shifted(brick, _STREAMS)
    last, at, used = ints(brick[_FIRST]), 0, 0
    put(streams, 0, ints(0))
    for r in range(ROWS):
        difference, last = whole(values, r * LANES) - last, whole(values, r * LANES)
        signed = (difference + halves[bits]) ^ halves[bits]  # each voxel's, without carries
        put(spare, 0, signed ^ (signed << 1))
        needed = 0
        for k in range(LANES):
            needed |= _as(spare, np.uint32)[k]
        needed |= needed >> 16 if bits < 32 else 0
        needed = (needed | needed >> bits) & (1 << bits) - 1
        widths[r] = width = max((np.float64(needed).view(np.int64) >> 52) - 1022, 0)  # its length
        code = difference + halves[width]
        put(streams, at, whole(streams, at) | ((code & masks[bits - used]) << used))
        put(streams, at + LANES, (code >> ((bits - used) & 31)) & masks[used])
        at, used = at + LANES * (used + width >= bits), (used + width) & (bits - 1)  # type: ignore[operator]
    size = _STREAMS + at + LANES * (used > 0)
    return _as_runs(_as(values, np.uint8), brick, size) if bits == 8 else size


@inlined
def _as_runs(voxels: Any, brick: Any, size: int) -> int:
    """Write a brick of that size again as runs, if that saves a quarter. Returns its size."""
    count = ROWS
    for k in range(1, ROWS * ROW_BYTES):
        count += voxels[k] != voxels[k - 1]
    if _WIDTHS + count // 2 > size * 3 // 4:
        return size
    runs, count, start = _as(shifted(brick, _WIDTHS), np.uint16), 0, 0
    for stop in range(1, ROWS * ROW_BYTES + 1):
        if stop % ROW_BYTES == 0 or voxels[stop] != voxels[start]:
            runs[count], count, start = (stop - start) << 8 | voxels[start], count + 1, stop
    brick[_KIND], runs[count] = _RUNS, 0
    return _WIDTHS + (count + 1) // 2


@kernel
def pack(
    source: int,
    itemsize: int,
    shape: tuple[int, int, int, int],
    channel_stride: int,
    height: int,
    number: int,
    keys: np.ndarray,
    words: np.ndarray,
    sizes: np.ndarray,
) -> int:
    """Pack one layer of bricks, the first of which has that `number`. Returns the words used.

    They go by y, x and channel, so that a patch reads long runs from the disk.
    """
    values, spare = scratch(np.int32, _WORDS), scratch(np.int32, _WORDS)
    (channels, nz, ny, _), line, used, count = shape, shape[3] * itemsize, 0, 0
    tables = _masks(scratch(np.int32, 66), 8 * itemsize)
    for top in range(0, ny, height):
        for place in range((line + ROW_BYTES - 1) // ROW_BYTES * channels):
            brick, left = shifted(pointer(words), used), place // channels * ROW_BYTES
            corner = source + place % channels * channel_stride + top * line + left
            for k in range(4):
                _as(brick, np.uint8)[4 * _FIRST + k] = pointer_at(corner, np.uint8)[k % itemsize]
            for r in range(ROWS):  # beyond the volume, rows repeat and columns hold the first voxel
                z, y = divmod(_row(r, height), height)
                row = corner + (min(z, nz - 1) * ny + min(y, ny - 1 - top)) * line
                put(values, r * LANES, ints(brick[_FIRST]))
                _copy(address_of(values, r * LANES), row, min(line - left, ROW_BYTES))
            sizes[count] = size = _pack_brick(values, 8 * itemsize, tables, spare, brick)
            brick[0], brick[1] = _checksum(brick, size, number + count, pointer(keys))
            used, count = used + size, count + 1
    return used


@inlined
def _unpack_runs(brick: Any, places: Any, target: Any) -> None:
    """Each run is written a whole vector long, so this spoils the next brick's place."""
    runs, count = _as(shifted(brick, _WIDTHS), np.uint16), 0
    for r in range(ROWS):
        row, x = address_of(target, places[r]), 0
        while x < ROW_BYTES:
            put(pointer_at(row + x, np.int32), 0, ints((runs[count] & 255) * 0x01010101))
            x, count = x + (runs[count] >> 8), count + 1


@inlined
def _unpack_brick(brick: Any, bits: int, tables: Any, places: Any, target: Any) -> None:
    widths, streams = _as(shifted(brick, _WIDTHS), np.uint8), shifted(brick, _STREAMS)
    (masks, halves), row, at, used = tables, ints(brick[_FIRST]), 0, 0
    for r in range(ROWS):
        width, left = np.int64(widths[r]), bits - used
        low, high = whole(streams, at) >> used, whole(streams, at + LANES) << (left & 31)
        row += ((high ^ ((low ^ high) & masks[left])) & masks[width]) - halves[width]
        put(target, places[r], row)
        at, used = at + LANES * (width >= left), (used + width) & (bits - 1)  # type: ignore[assignment]
    for r in range(ROWS if brick[_KIND] == _WHOLE_FLOATS else 0):
        put(_as(target, np.float32), places[r], floats(whole(target, places[r])))


@kernel
def unpack(
    words: np.ndarray,
    starts: np.ndarray,
    keys: np.ndarray,
    bands: np.ndarray,
    channels: int,
    height: int,
    out: int,
    itemsize: int,
    shape: tuple[int, int, int],
    room: np.ndarray,
) -> bool:
    """Unpack bricks into a box, or return False at the first that is damaged.

    A band is bricks side by side: the first's number, their count, their channel, and the z, y and
    x at which they begin in the box. `room` holds the `ROWS` of the longest band, and a brick more.
    """
    (nz, ny, nx), pitch, places = shape, room.shape[1], scratch(np.int64, ROWS)
    tables = _masks(scratch(np.int32, 66), 8 * itemsize)
    for r in range(ROWS):
        places[r] = _row(r, height) * pitch
    for first, count, channel, front, top, left in bands:
        for k in range(count):
            number = first + k * channels
            start, stop = starts[number], starts[number + 1]
            size, brick = stop - start, shifted(pointer(words), start)
            is_inside = 0 <= start < stop <= len(words) - SPARE_WORDS
            if not (is_inside and _KIND <= size <= MOST_WORDS):
                return False
            if (brick[0], brick[1]) != _checksum(brick, size, number, pointer(keys)):
                return False
            target = shifted(pointer(room), k * LANES)
            if size == _KIND:
                for r in range(ROWS):
                    put(target, r * pitch, ints(brick[_FIRST]))
            elif brick[_KIND] == _RUNS:
                _unpack_runs(brick, places, target)
            else:
                _unpack_brick(brick, 8 * itemsize, tables, places, target)
        x = max(left, 0)
        length = min(left * itemsize + count * ROW_BYTES, nx * itemsize) - x * itemsize
        for z in range(max(front, 0), min(front + ROWS // height, nz)):
            for y in range(max(top, 0), min(top + height, ny)):
                row = address_of(pointer(room), ((z - front) * height + y - top) * pitch)
                voxel = ((channel * nz + z) * ny + y) * nx + x
                _copy(out + voxel * itemsize, row + (x - left) * itemsize, length)
    return True
