"""Dividing a volume's blocks among shards, and into sweeps that fit in memory.

Boxes are arrays (boxes, 2, 3) of starts and stops. The windows on a cut are run for both sides.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from segloader.inference.predict.stitching import Layout, reach_of

MEMORY = 2**30  # bytes for one sweep
_SLICES = 2**21  # pixels of a slice, up to which a large array's chunks stay decoded for the next


def share_of(boxes: np.ndarray, rank: int, count: int) -> np.ndarray:
    """A shard's boxes, which lie together. Integers alone decide, so all machines agree."""
    if count == 1 or len(boxes) == 1:
        return boxes[:0] if rank else boxes
    half, axis = count // 2, np.ptp(boxes[:, 0], axis=0).argmax()
    before, after = _cut(boxes, int(axis), half, count)
    if rank < half:
        return share_of(before, rank, half)
    return share_of(after, rank - half, count - half)


def sweeps_of(boxes: np.ndarray, layouts: Sequence[Layout], channels: int) -> Iterator[np.ndarray]:
    """Groups of boxes, from the cuts that repeat the fewest windows for the memory they save.

    `layouts` has one for each member of an ensemble.
    """

    def cost(*groups: np.ndarray) -> tuple[int, float]:
        each = [_cost(one, group, channels, len(layouts)) for one in layouts for group in groups]
        return sum(windows for windows, _ in each), max(size for _, size in each)

    windows, size = cost(boxes)
    cuts = []
    for axis in np.flatnonzero(np.ptp(boxes[:, 0], axis=0)).tolist():
        more, less = cost(*(halves := _cut(boxes, axis, 1, 2)))
        if size > MEMORY or more < windows:  # a second try may have only scattered boxes left
            cuts.append(((more - windows + 1) / max(size - less, 1), axis, halves))
    if not cuts:
        yield boxes
    for half in min(cuts)[2] if cuts else ():
        yield from sweeps_of(half, layouts, channels)


def _cut(boxes: np.ndarray, axis: int, part: int, whole: int) -> tuple[np.ndarray, np.ndarray]:
    """Two groups, of which the first has about `part / whole` of the extent along the axis."""
    starts = boxes[:, 0, axis]
    planes = np.unique(starts)[1:]
    place = (starts.min() * (whole - part) + boxes[:, 1, axis].max() * part) // whole
    is_before = starts < planes[np.abs(planes - place).argmin()]
    return boxes[is_before], boxes[~is_before]


def _cost(layout: Layout, boxes: np.ndarray, channels: int, members: int) -> tuple[int, float]:
    """A sweep's number of windows, and about the bytes that its `Stitcher` holds."""
    windows = layout.sweep(boxes).windows
    (depth, height, width), shape = windows.size, windows.shape
    strides = np.diff(windows.starts[0])
    shared = shape[0] + 1 - strides.min() if len(strides) else 0
    rows = min(shared * height + shape[0] * shape[1], depth * height)
    axis = 0 if len(strides) else 1  # along which blocks are begun and finished
    block = np.ptp(reach_of(boxes, layout.matrix, layout.windows.size)[:, :, axis], axis=1).max()
    begun = min((block + shape[axis]) / windows.size[axis], 1)
    each = begun if members == 1 else (1 + begun) * (4 * channels + 1)  # a mean is held whole
    voxels = math.prod((boxes[:, 1].max(axis=0) - boxes[:, 0].min(axis=0)).tolist())
    size = rows * width * (4 * channels + 1) + 32 * depth * height + voxels * each
    if layout.summary.in_place and shape[0] == 1 < depth:
        size = max(size, MEMORY * height * width / _SLICES)
    return len(windows), size
