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
_MANY_RUNS = 2**20  # from which a label may be a scan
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
    flat = label.reshape(-1)
    if (starts := _few_runs(flat)) is None:
        return _counted_in_pieces(label)
    order = np.argsort(flat[starts], kind="stable")
    lengths, starts = np.diff(starts, append=flat.size)[order], starts[order]
    own = flat[starts]
    firsts = np.flatnonzero(np.append(True, own[1:] != own[:-1]))
    check_count(len(firsts))
    values, counts = own[firsts], np.add.reduceat(lengths, firsts).tolist()
    before = np.cumsum(lengths) - lengths  # each run's rank among voxels sorted by value
    locations = []
    for first, count in zip(firsts, counts, strict=True):
        ranks = before[first] + spread(count, len(values))
        runs = np.searchsorted(before, ranks, side="right") - 1
        locations.append(starts[runs] + ranks - before[runs])
    marked = own != (values[0] if (indexed := is_indexed(values)) else 0)
    box = _box(starts[marked], lengths[marked], label.shape) if marked.any() else NO_BOX
    return LabelCounts(values, counts, locations, indexed, box)


def is_indexed(values: np.ndarray) -> bool:
    return bool(values[0] < 0 or values[-1] > 255)


def _few_runs(flat: np.ndarray) -> np.ndarray | None:
    """Where the runs start; None if they would take more memory than a few bytes a voxel."""
    from segloader._kernels.volumes import run_starts  # a warm start does without numba

    found = []
    for first in range(0, flat.size, 2 * _PIECE):
        found.append(run_starts(flat[first : first + 2 * _PIECE]) + first)
        if sum(map(len, found)) > max(_PIECE, flat.size // 32):
            return None
    return np.concatenate(found)


def _counted_in_pieces(label: np.ndarray) -> LabelCounts:
    """For a speckled label, voxel by voxel, which is then quicker. The box is the whole of it."""
    flat, tally, runs, lone = label.reshape(-1), Counter[int](), 0, 0
    pieces = {first: flat[first : first + _PIECE] for first in range(0, flat.size, _PIECE)}
    for part in pieces.values():
        found, sizes = np.unique(part, return_counts=True)
        tally.update(dict(zip(found.tolist(), sizes.tolist(), strict=True)))
        check_count(len(tally))
        runs += int(np.count_nonzero(changes := part[1:] != part[:-1]))
        lone += int(np.count_nonzero(changes[1:] & changes[:-1]))
        if len(tally) > 256 and runs > _MANY_RUNS and lone > runs // 2:
            raise NoLabel("over 256 different values, which change from one voxel to the next")
    values = np.array(sorted(tally), flat.dtype)
    counts = [tally[value] for value in values.tolist()]
    wanted = [spread(count, len(values)) for count in counts]
    lengths = list(map(len, wanted))
    ranks, owners = np.concatenate(wanted), np.repeat(range(len(values)), lengths)
    places = np.empty_like(ranks)
    for first, part in pieces.items():  # `ranks` count among a value's voxels from this piece on
        order = np.argsort(part, kind="stable")
        edges = np.append(np.searchsorted(part[order], values), len(part))
        sizes = np.diff(edges)[owners]
        here = (ranks >= 0) & (ranks < sizes)
        places[here] = first + order[edges[owners[here]] + ranks[here]]
        ranks -= sizes
    box = tuple(edge for size in label.shape for edge in (0, size))
    locations = np.split(places, np.cumsum(lengths)[:-1])
    return LabelCounts(values, counts, locations, is_indexed(values), box)


def check_count(values: int) -> None:
    if values > MOST_VALUES:
        raise NoLabel(f"more than {MOST_VALUES:,} different values")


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


def spread(count: int, values: int) -> np.ndarray:
    """Which of a value's `count` voxels are kept: all, or one from each of many equal parts."""
    if count <= (most := min(LOCATIONS, max(_ALL_LOCATIONS // values, 16))):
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
        places = places[spread(len(places), len(values))]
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
