"""Where a label's runs of equal voxels start, in one compiled pass."""

import numpy as np

from segloader._kernels.compiling import kernel

_CHUNK = 1 << 20
_BLOCK = 64  # bytes that are compared at once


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
    for start in range(0, now.size, _BLOCK):
        first, end = np.uint64(start), np.uint64(min(start + _BLOCK, now.size))
        if end - first == _BLOCK:
            differs = np.uint8(0)
            for i in range(_BLOCK):
                differs = np.uint8(
                    differs | (now[first + np.uint64(i)] ^ before[first + np.uint64(i)])
                )
            if not differs:
                continue
        for j in range(first, end):
            found[count] = j
            count += now[j] != before[j]
    return count
