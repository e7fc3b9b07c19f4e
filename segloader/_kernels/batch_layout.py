"""Routines that bring patches into the form that Keras takes.

A large result is written past the CPU's caches, which saves reading its memory first.
"""

from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined, kernel
from segloader._kernels.routines import routine
from segloader._kernels.simd import (
    LANES,
    copy_quad,
    end_streams,
    interleaved,
    pointer,
    pointer_at,
    prefetch,
    put,
    shifted,
    store,
    stream,
    whole,
)

_LARGE = 1 << 18  # floats
_RUN = 2 * LANES  # voxels that are encoded at a time
_AHEAD = 512


class Planes(NamedTuple):
    planes: int
    channels: int
    size: int  # of each
    out: int


class Encoding(NamedTuple):
    classes: int
    itemsize: int
    size: int
    table: int  # float32 rows of `width`, with a vector to spare after them
    width: int
    out: int
    room: int


def room_for_encoding(width: int) -> int:
    return 4 * (_RUN * width + LANES)


@inlined
def _put_all(target: Any, at: int, vectors: Any, streams: bool) -> None:
    for k in range(len(vectors)):
        if streams:
            stream(target, at + k * LANES, vectors[k])
        else:
            put(target, at + k * LANES, vectors[k])


@routine(Planes)
def interleave_channels(given: Any, _: Any) -> None:
    job = given[0]
    channels, size = job.channels, job.size
    source, target = pointer_at(job.planes, np.float32), pointer_at(job.out, np.float32)
    streams = job.out % 64 == 0 and channels * size >= _LARGE
    done = size & -LANES if 2 <= channels <= 4 else 0
    for i in range(0, done, LANES):
        for c in range(channels):
            prefetch(source, c * size + i + _AHEAD)
        a, b = whole(source, i), whole(source, size + i)
        if channels == 2:
            _put_all(target, 2 * i, interleaved((a, b)), streams)
        elif channels == 3:
            _put_all(target, 3 * i, interleaved((a, b, whole(source, 2 * size + i))), streams)
        else:
            four = a, b, whole(source, 2 * size + i), whole(source, 3 * size + i)
            _put_all(target, 4 * i, interleaved(four), streams)
    end_streams()
    for start in range(done, size, 512):  # a block whose output stays in the first-level cache
        for c in range(channels):
            for i in range(start, min(start + 512, size)):
                target[i * channels + c] = source[c * size + i]


@routine(Encoding)
def encode_rows(given: Any, _: Any) -> None:
    """Copy each voxel's row in whole vectors; the next voxel overwrites what went too far."""
    job = given[0]
    narrow, broad = pointer_at(job.classes, np.uint8), pointer_at(job.classes, np.int32)
    table, run = pointer_at(job.table, np.float32), pointer_at(job.room, np.float32)
    width, streams = job.width, job.out % 64 == 0 and job.size * job.width >= _LARGE
    for start in range(0, job.size, _RUN):
        count = min(job.size - start, _RUN)
        if width <= 4 and job.itemsize == 1 and count == _RUN:
            for i in range(_RUN):
                copy_quad(run, i * width, table, narrow[start + i] * width)
        else:
            for i in range(count):
                row = (narrow[start + i] if job.itemsize == 1 else broad[start + i]) * width
                for j in range(0, width, LANES):
                    put(run, i * width + j, whole(table, row + j))
        target = shifted(pointer_at(job.out, np.float32), start * width)
        for j in range(0, count * width, LANES):
            if streams and count == _RUN:
                stream(target, j, whole(run, j))
            else:
                store(target, j, whole(run, j), count * width - j)
    end_streams()


@kernel
def look_up_values(classes: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    numbers, values, target = pointer(classes), pointer(table), pointer(out)
    for i in range(classes.size):
        target[i] = values[numbers[i]]
