"""Routines that bring patches into the form that Keras takes.

A large result is written past the CPU's caches, which saves reading its memory first.
"""

from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.jobs import routine
from segloader._kernels.pointwise.intensities import (
    PIECE,
    SPAN,
    TABLE,
    TONE,
    apply_tone,
    is_pending,
    tabulate,
)
from segloader._kernels.simd import (
    LANES,
    address_of,
    end_streams,
    fill_bytes,
    floats,
    interleaved,
    minimum,
    pointer_at,
    prefetch,
    put,
    scratch,
    shifted,
    store,
    stream,
    whole,
)

MOST_MEMBERS = 32
_LARGE = 1 << 17  # floats
_AHEAD = 512
MOST_TONES = 4
_TABLES, _PIECES = MOST_TONES * TABLE, MOST_TONES * PIECE


class Planes(NamedTuple):
    planes: int
    channels: int
    size: int  # of each
    tones: int  # for up to `MOST_TONES` channels; or the address 0
    out: int


class Encoding(NamedTuple):
    classes: int
    itemsize: int
    size: int
    table: int  # float32 rows of `width`, with a vector to spare after them
    width: int
    out: int


class Values(NamedTuple):
    classes: int
    itemsize: int
    size: int
    table: int  # int32 or float32
    out: int
    out_size: int


class Memberships(NamedTuple):
    """Up to four columns of 0 and 1, for classes in bytes. Each has a bit for each of its classes.

    The last of `MOST_MEMBERS` bits stands for all higher classes too.
    """

    classes: int
    size: int
    width: int
    first: int
    second: int
    third: int
    fourth: int
    out: int


@inlined
def _put_all(target: Any, at: int, vectors: Any, streams: bool) -> None:
    for k in range(len(vectors)):
        if streams:
            stream(target, at + k * LANES, vectors[k])
        else:
            put(target, at + k * LANES, vectors[k])


@inlined
def _interleave(pieces: Any, channels: int, count: int, target: Any, streams: bool) -> None:
    """`count` voxels from each of these addresses."""
    one, two = pointer_at(pieces[0], np.float32), pointer_at(pieces[1], np.float32)
    three, four = pointer_at(pieces[2], np.float32), pointer_at(pieces[3], np.float32)
    for i in range(0, count & -LANES, LANES):
        for c in range(channels):
            prefetch(pointer_at(pieces[c], np.float32), i + _AHEAD)
        a, b = whole(one, i), whole(two, i)
        if channels == 2:
            _put_all(target, 2 * i, interleaved((a, b)), streams)
        elif channels == 3:
            _put_all(target, 3 * i, interleaved((a, b, whole(three, i))), streams)
        else:
            _put_all(target, 4 * i, interleaved((a, b, whole(three, i), whole(four, i))), streams)
    for n in range((count & -LANES) * channels, count * channels):
        target[n] = pointer_at(pieces[n % channels], np.float32)[n // channels]


@routine(Planes)
def finish_channels(given: Any, _: Any) -> None:
    """Apply their tones, and put them last. Pieces stay in the first-level cache."""
    job = given[0]
    channels, size = job.channels, job.size
    source, target = pointer_at(job.planes, np.float32), pointer_at(job.out, np.float32)
    if not job.tones:
        for start in range(0, size, 512):  # a block whose output stays in the first-level cache
            for c in range(channels):
                for i in range(start, min(start + 512, size)):
                    target[i * channels + c] = source[c * size + i]
        return
    tones, tables = pointer_at(job.tones, np.float32), scratch(np.float32, _TABLES)
    toned, pieces = scratch(np.float32, _PIECES), scratch(np.int64, MOST_TONES)
    for c in range(channels):
        if tones[c * TONE + SPAN]:
            tabulate(shifted(tones, c * TONE), shifted(tables, c * TABLE))
    streams = job.out % 64 == 0 and channels * size >= _LARGE
    step = PIECE if channels > 1 or tones[SPAN] else size
    for start in range(0, size, step):
        count, out = min(size - start, step), shifted(target, start * channels)
        for c in range(channels):
            piece, tone = shifted(source, c * size + start), shifted(tones, c * TONE)
            if is_pending(tone):
                into = shifted(toned, c * PIECE) if channels > 1 else out
                apply_tone(tone, shifted(tables, c * TABLE), piece, into, count)
                piece = into
            pieces[c] = address_of(piece, 0)
        if channels > 1:
            _interleave(pieces, channels, count, out, streams)
    end_streams()
    fill_bytes(job.tones, 0, 4 * TONE * channels)


@routine(Encoding)
def encode_rows(given: Any, _: Any) -> None:
    """Copy each voxel's row in whole vectors; the next voxel overwrites what went too far."""
    job = given[0]
    narrow, broad = pointer_at(job.classes, np.uint8), pointer_at(job.classes, np.int32)
    table, target = pointer_at(job.table, np.float32), pointer_at(job.out, np.float32)
    width, end = job.width, job.size * job.width
    for i in range(job.size):
        row = (narrow[i] if job.itemsize == 1 else broad[i]) * width
        for j in range(0, width, LANES):
            store(target, i * width + j, whole(table, row + j), end - i * width - j)


@inlined
def _is_member(classes: Any, members: int) -> Any:
    return floats((members >> classes) & 1)


@routine(Memberships)
def encode_memberships(given: Any, _: Any) -> None:
    job = given[0]
    source, target = pointer_at(job.classes, np.uint8), pointer_at(job.out, np.float32)
    width, done = job.width, job.size & -LANES
    members = job.first, job.second, job.third, job.fourth
    streams = job.out % 64 == 0 and job.size * width >= _LARGE
    for i in range(0, done, LANES):
        classes = minimum(whole(source, i), MOST_MEMBERS - 1)
        a, b = _is_member(classes, members[0]), _is_member(classes, members[1])
        c, d = _is_member(classes, members[2]), _is_member(classes, members[3])
        if width == 1:
            _put_all(target, i, (a,), streams)
        elif width == 2:
            _put_all(target, 2 * i, interleaved((a, b)), streams)
        elif width == 3:
            _put_all(target, 3 * i, interleaved((a, b, c)), streams)
        else:
            _put_all(target, 4 * i, interleaved((a, b, c, d)), streams)
    end_streams()
    for i in range(done, job.size):
        for j in range(width):
            target[i * width + j] = (members[j] >> min(source[i], MOST_MEMBERS - 1)) & 1


@routine(Values)
def look_up_values(given: Any, _: Any) -> None:
    job = given[0]
    narrow, broad = pointer_at(job.classes, np.uint8), pointer_at(job.classes, np.int32)
    table = pointer_at(job.table, np.int32)
    for i in range(job.size):
        value = table[narrow[i] if job.itemsize == 1 else broad[i]]
        if job.out_size == 1:
            pointer_at(job.out, np.uint8)[i] = value
        else:
            pointer_at(job.out, np.int32)[i] = value
