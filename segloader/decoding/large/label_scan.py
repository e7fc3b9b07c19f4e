"""What `count_label` finds, for a label that is read chunk by chunk.

A *strip* is the part of one slice that a row of chunks holds, so its flat indices are consecutive.
A first pass counts each value in each strip. That says in which strip each place to be kept lies,
and a second pass looks there. Neither reads a chunk that is not stored.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from segloader._kernels.volumes import run_starts
from segloader.decoding.alignment import box_round
from segloader.decoding.labels.locations import (
    NO_BOX,
    LabelCounts,
    NoLabel,
    check_count,
    is_indexed,
    spread,
)
from segloader.decoding.large.views import LabelFile, edges_of

_THREADS = 4
_BLOCK = 2**21  # voxels up to which neighbouring chunks along x are counted as one
_AT_ONCE = 2**25  # voxels of strips that a thread holds
_MOST_TALLIES = 2**24  # pairs of a value and a strip


def in_threads(
    function: Callable[[Any], Any], items: Sequence[Any], title: str, threads: int = _THREADS
) -> Iterator[Any]:
    """`map`, with a progress bar, and with few results waiting at a time."""
    bar = tqdm(desc=title, total=len(items), leave=False, delay=3, disable=None)
    with bar, ThreadPoolExecutor(threads, "segloader-scan") as pool:
        for first in range(0, len(items), 8 * threads):
            for result in pool.map(function, items[first : first + 8 * threads]):
                bar.update()
                yield result


def scan_label(file: LabelFile) -> LabelCounts:
    """Raises `NoLabel`. A label that is coarser than its grid is scanned at its own resolution."""
    label = _Scanner(file)
    tallies, boxes = label.first_pass()
    values, starts = np.unique(tallies[0], return_index=True)
    own = dict(zip(values.tolist(), np.split(tallies, starts[1:], axis=1), strict=False))
    counts = {value: int(rows[2].sum()) for value, rows in own.items()}
    if rest := math.prod(label.shape) - sum(counts.values()):
        counts[label.fill] = rest
    check_count(len(counts))
    values, wanted = np.array(sorted(counts)), []
    for value in values.tolist():
        ranks = spread(counts[value], len(counts))
        if value == label.fill:
            strips, ranks = label.fill_strips(tallies, ranks)
        else:
            before = np.cumsum(own[value][2]) - own[value][2]
            at = np.searchsorted(before, ranks, side="right") - 1
            strips, ranks = own[value][1, at], ranks - before[at]
        wanted.append(np.stack([np.full(len(ranks), value), strips, ranks]))
    cells = np.unravel_index(label.second_pass(np.concatenate(wanted, axis=1)), label.shape)
    shape = file.aligned.shape
    places = np.ravel_multi_index([m[i] for m, i in zip(label.middles, cells, strict=True)], shape)
    locations = np.split(places, np.cumsum([one.shape[1] for one in wanted])[:-1])
    box = NO_BOX
    if label.fill or values[0] < 0:
        box = tuple(edge for size in shape for edge in (0, size))
    elif boxes:
        ends = np.stack([np.min(boxes, axis=0)[:, 0], np.max(boxes, axis=0)[:, 1]], axis=1)
        box = tuple(int(at[i]) for at, pair in zip(label.bounds, ends, strict=True) for i in pair)
    scale = math.prod(shape) / math.prod(label.shape)
    sizes = [round(counts[value] * scale) for value in values.tolist()]
    return LabelCounts(values, sizes, locations, is_indexed(values), box)


class _Scanner:
    """Works in *cells*: along each axis, the runs of the grid's voxels that show the same one."""

    def __init__(self, file: LabelFile) -> None:
        self._file, view = file, file.aligned
        self._title = f"Scanning {file.source.path.name}"
        self.bounds = [
            edges_of(view.picks(n, np.arange(size))) for n, size in enumerate(view.shape)
        ]
        self.middles = [(bounds[:-1] + bounds[1:]) // 2 for bounds in self.bounds]
        self.shape = tuple(map(len, self.middles))
        self._joined = 1, 1, max(_BLOCK // math.prod(view.array.chunks), 1)
        self._chunks = [view.chunk_numbers(n, self.middles[n]) // self._joined[n] for n in range(3)]
        self._edges = list(map(edges_of, self._chunks))
        self._stored, self.fill = view.array.stored() if np.isfinite(view.array.fill) else None, 0
        if self._stored is not None:
            self.fill = file.numbers(np.full((1, 1, 1, 1), view.array.fill)).item()

    def _read(self, *cells: Any) -> np.ndarray:
        at = [middles[chosen] for middles, chosen in zip(self.middles, cells, strict=True)]
        return self._file.numbers(self._file.aligned.take(at, self._stored))

    def _rows(self) -> list[tuple[tuple[int, int], Sequence[int]]]:
        """The rows of chunks, each with those along x that are stored."""
        z, y, x = (range(len(edges) - 1) for edges in self._edges)
        if self._stored is None:
            return [(row, x) for row in itertools.product(z, y)]
        pairs = zip(self._chunks, self._edges, strict=True)
        blocks = [{n: i for i, n in enumerate(own[edges[:-1]].tolist())} for own, edges in pairs]
        rows = defaultdict[Any, set[int]](set)
        for index in self._stored:
            at = [
                blocks[n].get(index[1 + old] // self._joined[n], -1)
                for n, old in enumerate(self._file.aligned.order)
            ]
            if min(at) >= 0:
                rows[at[0], at[1]].add(at[2])
        return [(row, sorted(rows[row])) for row in sorted(rows)]

    def first_pass(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Sorted columns of a value, a strip's first index and a count; and boxes round them."""
        tallies, boxes, total = [np.zeros((3, 0), np.int64)], [], 0
        threads = self._file.aligned.array.readers
        for tally, own in in_threads(self._tally, self._rows(), self._title, threads):
            tallies.append(tally)
            boxes += own
            if (total := total + tally.shape[1]) > _MOST_TALLIES:
                raise NoLabel("very many values all over it")
        return _summed(np.concatenate(tallies, axis=1)), boxes

    def _tally(self, row: tuple[tuple[int, int], Sequence[int]]) -> tuple[np.ndarray, list[Any]]:
        tallies, boxes = [np.zeros((3, 0), np.int64)], []
        for block in ((*row[0], x) for x in row[1]):
            corner = [edges[n] for edges, n in zip(self._edges, block, strict=True)]
            voxels = self._read(
                *(slice(*e[n : n + 2]) for e, n in zip(self._edges, block, strict=True))
            )
            if not (marked := voxels != self.fill).any():
                continue
            boxes.append(np.add([(s.start, s.stop) for s in box_round(marked)], np.c_[corner]))
            flat, area = voxels.reshape(-1), voxels[0].size
            starts = np.sort(np.r_[run_starts(flat), area : flat.size : area])
            if len(starts) > max(flat.size / 2, 2**15) and len(np.unique(flat[starts])) > 256:
                raise NoLabel("over 256 different values, which change from one voxel to the next")
            strips = ((corner[0] + starts // area) * self.shape[1] + corner[1]) * self.shape[2]
            runs = np.stack([flat[starts], strips, np.diff(starts, append=flat.size)])
            tallies.append(_summed(runs[:, (runs[0] != self.fill) & (runs[2] > 0)]))
        hull = [np.c_[np.min(boxes, axis=0)[:, 0], np.max(boxes, axis=0)[:, 1]]] if boxes else []
        return _summed(np.concatenate(tallies, axis=1)), hull

    def _row_of(self, strips: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slice of each strip, and its first row and the row after its last."""
        z, y = np.divmod(strips // self.shape[2], self.shape[1])
        return z, y, self._edges[1][np.searchsorted(self._edges[1], y, side="right")]

    def fill_strips(self, tallies: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each strip and rank there; or for a strip with nothing else, -1 and the place itself."""
        columns = np.c_[np.zeros(3, np.int64), tallies * [[0], [1], [1]]]
        _, strips, others = _summed(columns)
        _, top, bottom = self._row_of(strips)
        through = np.cumsum(others)
        before = strips - (through - others)
        at = np.searchsorted(before, ranks, side="right") - 1
        within = ranks - before[at] < ((bottom - top) * self.shape[2] - others)[at]
        within &= others[at] > 0
        return np.where(within, strips[at], -1), ranks + np.where(within, -before[at], through[at])

    def second_pass(self, wanted: np.ndarray) -> np.ndarray:
        """The flat index for each column of a value, a strip and a rank among that value there."""
        values, strips, ranks = wanted
        places, (z, top, bottom) = ranks.copy(), self._row_of(strips)
        rows = defaultdict[Any, dict[int, list[int]]](lambda: defaultdict(list))
        slabs = np.searchsorted(self._edges[0], z, side="right")
        for n in np.flatnonzero(strips >= 0).tolist():
            rows[slabs[n], top[n], bottom[n]][z[n]].append(n)

        def look(row: tuple[int, int, int]) -> None:
            slices, side = sorted(rows[row]), slice(*row[1:])
            step = max(_AT_ONCE // ((side.stop - side.start) * self.shape[2]), 1)
            for chosen in (slices[first : first + step] for first in range(0, len(slices), step)):
                for own, strip in zip(chosen, self._read(chosen, side, slice(None)), strict=True):
                    at = rows[row][own]
                    places[at] = strips[at] + _nth(strip.reshape(-1), values[at], ranks[at])

        list(in_threads(look, sorted(rows), self._title))
        return places


def _summed(tallies: np.ndarray) -> np.ndarray:
    """Columns of a value, a strip and a count, sorted, with one for each value and strip."""
    if not tallies.shape[1]:
        return tallies
    tallies = tallies[:, np.lexsort(tallies[1::-1])]
    starts = np.flatnonzero(np.r_[True, np.diff(tallies[:2]).any(axis=0)])
    return np.vstack([tallies[:2, starts], np.add.reduceat(tallies[2], starts)])


def _nth(flat: np.ndarray, values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """For each value and rank, the index of that occurrence of the value."""
    starts = run_starts(flat)
    order = np.argsort(flat[starts], kind="stable")
    lengths, starts = np.diff(starts, append=flat.size)[order], starts[order]
    before = np.cumsum(lengths) - lengths
    ranks = ranks + before[np.searchsorted(flat[starts], values).clip(max=len(starts) - 1)]
    runs = np.searchsorted(before, ranks, side="right") - 1
    return starts[runs] + ranks - before[runs]
