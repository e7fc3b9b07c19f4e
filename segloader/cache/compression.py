"""Which of a list's entries are compressed."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from segloader._core.process import usable_memory
from segloader.cache.bricks import Bricks
from segloader.cache.entry import Record
from segloader.cache.eviction import size_limit
from segloader.decoding.labels.locations import SEARCHED
from segloader.decoding.summary import Summary, Voxels


class Compression:
    """With `compress` None, a list of so many `cases` is judged by those that are known so far."""

    def __init__(self, compress: bool | None, folder: Path | None, cases: int) -> None:
        if compress is not None and not isinstance(compress, bool | np.bool_):
            raise TypeError(f"compress must be True, False or None, not {compress!r}")
        self.compress = compress if compress is None else bool(compress)
        self.is_on, self._folder, self._cases = bool(compress), folder, cases
        self._sizes: dict[int, int] = {}
        self._total, self._room = 0, math.inf

    def note(self, records: Mapping[int, Record], cached: int = 0) -> None:
        """Take these cases into account. The first call says how many bytes are `cached`."""
        if self.compress is not None:
            return
        if self._room == math.inf:
            limit = size_limit(self._folder, cached) if self._folder else math.inf
            self._room = min(usable_memory() / 2, limit)
        for index in [index for index in records if index not in self._sizes]:
            self._sizes[index] = size = _plain_size(records[index])
            self._total += size
        self.is_on = self._total * self._cases > self._room * len(self._sizes)

    def suits(self, summary: Summary) -> bool:
        """Tiny cases would save no block of the disk."""
        return self.is_on and not summary.in_place and math.prod(summary.grid.shape) > SEARCHED


def _plain_size(record: Record) -> int:
    summary = record.summary
    label = bool(summary.label_values) * (1 + summary.label_is_indexed)
    each = 0 if summary.in_place else summary.channels * summary.dtype.itemsize + label
    return math.prod(summary.grid.shape) * each + 4 * sum(record.location_counts)


def compressed(voxels: Voxels) -> Voxels:
    return _changed(voxels, Bricks.of)


def plain(voxels: Voxels) -> Voxels:
    return _changed(voxels, lambda bricks: bricks[...])


def _changed(voxels: Voxels, change: Any) -> Voxels:
    """The result shares no memory with a mapped entry, which Windows could then not replace."""
    label = None if voxels.label is None else change(voxels.label)
    locations = {value: places.copy() for value, places in voxels.locations.items()}
    return Voxels(change(voxels.image), label, locations)
