"""From a slice's mask to outlines that run along the edges of its pixels."""

import numpy as np
from scipy import ndimage

_EAST, _SOUTH, _WEST, _NORTH = range(4)  # each is a right turn from the one before
_MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


def outlines_of(mask: np.ndarray) -> list[np.ndarray]:
    """The corners (y, x) of one closed outline for each connected part.

    A hole is joined to the outline round it by a slit of no width (a keyhole), since programs
    disagree on what one outline inside another means. No pixel's centre lies on an outline.
    """
    rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    if not rows.size:
        return []
    inside = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    edges = _edges(inside)
    way, y, x = np.nonzero(edges)
    to_y, to_x = y + _MOVES[way, 0], x + _MOVES[way, 1]
    onward = (way + 3) % 4
    for turn in (0, 1):  # right before straight on, and that before left
        onward = np.where(edges[(way + turn) % 4, to_y, to_x], (way + turn) % 4, onward)
    following = np.searchsorted(
        np.flatnonzero(edges), np.ravel_multi_index((onward, to_y, to_x), edges.shape)
    ).tolist()
    ends = np.column_stack([to_y + rows[0] - 0.5, to_x + columns[0] - 0.5])
    turns, outlines = onward != way, []
    for edge in range(len(following)):
        loop = []
        while (after := following[edge]) >= 0:
            loop.append(edge)
            following[edge], edge = -1, after
        if loop:
            outlines.append(ends[loop][turns[loop]])
    return outlines


def _edges(inside: np.ndarray) -> np.ndarray:
    """For each way and each corner between pixels, whether an outline leaves it that way.

    An outline keeps the mask on its right. Corner (y, x) is below and right of pixel (y, x).
    """
    nw, ne, sw, se = inside[:-1, :-1], inside[:-1, 1:], inside[1:, :-1], inside[1:, 1:]
    edges = np.stack([se & ~ne, sw & ~se, nw & ~sw, ne & ~nw])
    gaps, _ = ndimage.label(~inside, np.ones((3, 3)))
    for number, (rows, columns) in enumerate(ndimage.find_objects(gaps)[1:], 2):
        y = rows.start - 1
        x = columns.start + int(np.argmax(gaps[rows.start, columns] == number)) - 1
        while nw[y, x] and ne[y, x]:  # from the hole's first corner up to the next outline
            edges[_NORTH, y, x] = edges[_SOUTH, y - 1, x] = True
            y -= 1
    return edges
