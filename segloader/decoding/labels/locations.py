"""Counting a label's values, and sampling the places where each lies.

Labels are mostly flat, so one pass finds few runs of equal voxels, and all else is done on those.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

LOCATIONS = 4096  # kept for each value
_ALL_LOCATIONS = 2**19  # shared out when there are many values
NO_BOX: tuple[int, ...] = (0,) * 6
MOST_VALUES = 2**16
_MANY_RUNS = 2**20  # from which a label may be speckled
_PIECE = 2**20  # voxels; a run takes some 100 bytes, so a speckled label is counted in pieces
SEARCHED = 2**14  # voxels up to which a label is searched when needed, as places would outweigh it


class NoLabel(Exception):
    """The array looks like intensities. The message says what it holds."""


@dataclass(frozen=True)
class LabelCounts:
    """A label's sorted values, and for each the count and some flat indices of its voxels.

    `indexed` says that the values do not fit a byte, so that their ranks are stored instead.
    `box` is a start and a stop for each axis, round the voxels that are not stored as 0.
    """

    values: np.ndarray
    counts: list[int]
    locations: list[np.ndarray]
    indexed: bool
    box: tuple[int, ...]


def count_label(label: np.ndarray) -> LabelCounts:
    """Survey a C-contiguous label, or raise `NoLabel`."""
    flat, tally, runs, lone = label.reshape(-1), Counter[int](), 0, 0
    for starts, lengths, own in _runs(flat):
        firsts = np.flatnonzero(np.append(True, own[1:] != own[:-1]))
        counts = np.add.reduceat(lengths, firsts).tolist()
        tally.update(dict(zip(own[firsts].tolist(), counts, strict=True)))
        runs, lone = runs + len(starts), lone + int(np.count_nonzero(lengths == 1))
        if len(tally) > MOST_VALUES:
            raise NoLabel(f"more than {MOST_VALUES:,} different values")
        if len(tally) > 256 and runs > max(_MANY_RUNS, flat.size // 32) and lone > runs // 2:
            raise NoLabel("over 256 different values, which change from one voxel to the next")
    values = np.array(sorted(tally), flat.dtype)
    counts = [tally[value] for value in values.tolist()]
    indexed = bool(values[0] < 0 or values[-1] > 255)
    ranks = [_spread(count, _kept(len(values))) for count in counts]  # among a value's voxels
    locations = [np.empty_like(wanted) for wanted in ranks]
    seen, edges = np.zeros(len(values), np.int64), list[tuple[int, ...]]()
    again = iter([(starts, lengths, own)]) if runs == len(starts) else _runs(flat)
    for starts, lengths, own in again:
        before = np.append(0, np.cumsum(lengths))  # each run's rank among voxels sorted by value
        bounds = before[np.append(np.searchsorted(own, values), len(own))]
        for n in np.flatnonzero(sizes := np.diff(bounds)):
            here = slice(*np.searchsorted(ranks[n], [seen[n], seen[n] + sizes[n]]))
            wanted = ranks[n][here] - seen[n] + bounds[n]
            run = np.searchsorted(before, wanted, side="right") - 1
            locations[n][here] = starts[run] + wanted - before[run]
        seen += sizes
        if (marked := own != (values[0] if indexed else 0)).any():
            edges.append(_box(starts[marked], lengths[marked], label.shape))
    box = tuple((min, max)[n % 2](each) for n, each in enumerate(zip(*edges, strict=True)))
    return LabelCounts(values, counts, locations, indexed, box or NO_BOX)


def _runs(flat: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The runs' starts, lengths and values, sorted by value: at once, unless there are many."""
    from segloader._kernels.volumes import run_starts  # a warm start does without numba

    found, most = list[np.ndarray](), max(_PIECE * 3 // 4, flat.size // 32)
    for first in range(0, flat.size, _PIECE):
        end = min(first + _PIECE, flat.size)
        found.append(run_starts(flat[first:end]) + first)
        if end == flat.size or sum(map(len, found)) > most:
            starts, found = np.concatenate(found), []
            order = np.argsort(flat[starts], kind="stable")
            yield starts[order], np.diff(starts, append=end)[order], flat[starts[order]]


def _kept(values: int) -> int:
    return min(LOCATIONS, max(_ALL_LOCATIONS // values, 16))


def _box(starts: np.ndarray, lengths: np.ndarray, shape: tuple[int, ...]) -> tuple[int, ...]:
    box: tuple[int, ...] = ()
    first, last = starts, starts + lengths - 1
    for size in reversed(shape):
        low, high, first, last = first, last, first // size, last // size  # divmod is slower
        low, high = low - first * size, high - last * size
        wraps = (first != last).any()  # a run goes on in the next row or slice
        box = (0, size, *box) if wraps else (int(low.min()), int(high.max()) + 1, *box)
    return box


# Fixed, scrambled fractions (SplitMix64). A regular stride would beat with the rows' length.
def _fractions() -> np.ndarray:
    state = np.arange(1, LOCATIONS + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(40)) / 2**24


_FRACTIONS = _fractions()


def _spread(count: int, most: int) -> np.ndarray:
    """Distinct ranks below `count`: all of them, or one from each of `most` equal parts."""
    if count <= most:
        return np.arange(count)
    bounds = np.arange(most + 1) * count // most
    return bounds[:-1] + (np.diff(bounds) * _FRACTIONS[:most]).astype(np.int64)


def location_type(voxels: int) -> np.dtype:
    """The narrowest type that holds a flat index into a label of that size."""
    return np.dtype(np.uint16 if voxels <= 2**16 else np.uint32 if voxels <= 2**32 else np.int64)


class Searched(Mapping[int, np.ndarray]):
    """The places that `count_label` gives, found on demand. `label` is `Voxels.label`."""

    __slots__ = ("_found", "_label", "_values")

    def __init__(self, label: np.ndarray, values: Sequence[int]) -> None:
        self._label, self._values = label, values
        self._found: dict[int, np.ndarray] = {}

    def __getitem__(self, value: int) -> np.ndarray:
        if (places := self._found.get(value)) is not None:
            return places
        label, values = self._label, self._values
        if value not in values:
            raise KeyError(value)
        stored = value if label.itemsize == 1 else values.index(value)
        places = (label.ravel() == stored).nonzero()[0]
        if len(places) > (most := _kept(len(values))):
            places = places[_spread(len(places), most)]
        self._found[value] = places = places.astype(location_type(label.size))
        places.flags.writeable = False
        return places

    def __reduce__(self) -> tuple[Any, ...]:
        return Searched, (self._label, self._values)

    def __iter__(self) -> Iterator[int]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def as_kept(label: np.ndarray, found: dict[int, np.ndarray]) -> Mapping[int, np.ndarray]:
    """The places of `count_label`, as `Voxels` holds them."""
    if label.size <= SEARCHED:
        return Searched(label, tuple(found))
    return {value: places.astype(location_type(label.size)) for value, places in found.items()}


def stored(locations: Mapping[int, np.ndarray]) -> list[np.ndarray]:
    """The arrays that take room."""
    return [] if isinstance(locations, Searched) else list(locations.values())
