"""Drawn structures: from outlines to pixels and back, and into layers where they overlap."""

from dataclasses import dataclass, replace

import numpy as np

from segloader.images.grid import Grid
from segloader.images.scan import Scan, Segment, Source

Piece = tuple[tuple[slice, ...], np.ndarray]  # a box of the grid, and a structure's voxels in it

_ON_CENTRE = 0.02  # pixels: what rounding to a hundredth of a millimetre explains
_WITHIN = 0.9  # the share of an outline's pixels that makes it a hole in those round it
_CROSSINGS = 1 << 20  # worked on at once


@dataclass(frozen=True, eq=False)
class Outline:
    """The corners of a closed outline. `toggles` is set for the type CLOSEDPLANAR_XOR."""

    points: np.ndarray
    toggles: bool = False


def filled(outlines: list[Outline], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The first pixel (y, x) and the mask of a box round one slice's outlines, within `shape`.

    An outline inside another is a hole, and one inside that an island. Outlines that merely
    overlap are joined, unless they toggle. Some programs trace a mask through the centres of its
    border pixels: where every corner lies on a centre, the pixels on the outlines count too.
    """
    points = np.concatenate([outline.points for outline in outlines])
    traced = np.abs(points - np.rint(points)).max() < _ON_CENTRE
    if traced:
        outlines = [Outline(np.rint(one.points), one.toggles) for one in outlines]
        points = np.rint(points)
    first, stop = _box(points, shape)
    mask = np.zeros(stop - first, bool)
    seen = set()
    for outline in sorted(outlines, key=_area, reverse=True):
        if not outline.toggles:
            if (key := frozenset(map(tuple, outline.points.tolist()))) in seen:
                continue
            seen.add(key)
        low, high = _box(outline.points, shape)
        inside = _enclosed(outline.points - low, *(high - low))
        part = mask[tuple(map(slice, low - first, high - first))]
        if outline.toggles:
            part ^= inside
        else:
            part[inside] = np.count_nonzero(part & inside) < _WITHIN * np.count_nonzero(inside)
    for outline in outlines if traced else ():
        _draw(outline.points.astype(np.int64) - first, mask)
    return first, mask


def _box(points: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.ceil(points.min(axis=0)), np.floor(points.max(axis=0)) + 1
    return low.clip(0, shape).astype(int), high.clip(0, shape).astype(int)


def _area(outline: Outline) -> float:
    y, x = (outline.points - outline.points[0]).T
    return abs(y[:-1] @ x[1:] - x[:-1] @ y[1:])


def _counted(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each i as often as counts[i] says, and beside it 0, 1, ... counts[i] - 1."""
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) - (np.cumsum(counts) - counts)[which]


def _enclosed(points: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The pixels that have an odd number of edges to their left."""
    ends = np.concatenate([points[1:], points[:1]])
    rises = ends[:, :1] < points[:, :1]  # so a slit's two sides round alike
    top, bottom = np.where(rises, ends, points), np.where(rises, points, ends)
    first, stop = (np.ceil(end[:, 0]).clip(0, rows).astype(int) for end in (top, bottom))
    flips = np.zeros((rows, columns + 1), bool)
    chunk = max(_CROSSINGS // max(rows, 1), 1)
    for start in range(0, len(points), chunk):
        edge, step = _counted((stop - first)[start : start + chunk])
        edge += start
        y, (y0, x0), (y1, x1) = first[edge] + step, top[edge].T, bottom[edge].T
        x = np.ceil(x0 + (y - y0) * (x1 - x0) / (y1 - y0)).clip(0, columns).astype(int)
        np.logical_xor.at(flips, (y, x), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :-1]


def _draw(points: np.ndarray, mask: np.ndarray) -> None:
    """Set the pixels whose centres lie exactly on an outline with whole corners."""
    moves = np.roll(points, -1, axis=0) - points
    counts = np.gcd(*moves.T).clip(1)
    moves //= counts[:, None]
    counts = counts.clip(None, longest := 4 * max(*mask.shape, 1024))  # far beyond any slice
    chunk = max(_CROSSINGS // longest, 1)
    for start in range(0, len(points), chunk):
        edge, step = _counted(counts[start : start + chunk])
        on = points[edge + start] + moves[edge + start] * step[:, None]
        mask[tuple(on[((on >= 0) & (on < mask.shape)).all(axis=1)].T)] = True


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
    from scipy import ndimage  # slow to import, and needed only for writing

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


class Layers:
    """Each structure goes into the first layer in which all its voxels are free."""

    def __init__(self, source: Source, grid: Grid, segments: list[Segment]) -> None:
        self._source, self._grid = source, grid
        self._dtype = np.min_scalar_type(max([1, *(segment.value for segment in segments)]))
        self._layers: list[np.ndarray] = []
        self._segments: list[Segment] = []
        self._grow()

    def _grow(self) -> None:
        z, y, x = self._grid.shape
        self._source.check_size((len(self._layers) + 1) * z * y * x)
        self._layers.append(np.zeros((z, y, x), self._dtype))

    def add(self, segment: Segment, pieces: list[Piece]) -> None:
        index = 0
        while any(self._layers[index][box].any(where=mask) for box, mask in pieces):
            if (index := index + 1) == len(self._layers):
                self._grow()
        for box, mask in pieces:
            np.copyto(self._layers[index][box], segment.value, where=mask)
        self._segments.append(replace(segment, layer=index))

    def scan(self) -> Scan:
        if len(self._layers) == 1:
            return Scan(self._layers[0][None], self._grid, segments=tuple(self._segments))
        voxels = np.zeros((len(self._layers), *self._grid.shape), self._dtype)
        for layer in voxels[::-1]:  # each is freed once copied, and empty slices take no memory
            for z, plane in enumerate(self._layers.pop()):
                if plane.any():
                    layer[z] = plane
        return Scan(voxels, self._grid, segments=tuple(self._segments))
