"""Running the user's functions again on a cached case, to find changes that no key shows."""

import secrets
import threading
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from segloader._core.process import keeping_denormals
from segloader.cache.entry import Record, checksum_of
from segloader.cache.opened_files import watched
from segloader.cases.case import Case
from segloader.decoding.decode import decode
from segloader.decoding.options import DecodeOptions
from segloader.decoding.statistics import Summary, summarize
from segloader.errors import DataError


class Rerun:
    """Judges entries by their generation, which is shared by those that are known to be alike.

    A run that has found no sound generation starts one. So where some of a list's entries were
    made before a change and some after it, one of each kind is tried.
    """

    def __init__(self, recipe: DecodeOptions, levels: tuple[float, ...], functions: str) -> None:
        self._recipe, self._levels, self._functions = recipe, levels, functions
        self._own = secrets.token_hex(8)
        self._sound = {self._own: True}
        self._lock = threading.Lock()
        self.random_case: str | None = None  # the id of one that came out differently twice

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def generation(self) -> str:
        """That of the entries which are made now."""
        others = [name for name, sound in self._sound.copy().items() if sound and name != self._own]
        return min(others, default=self._own)

    def accepts(self, case: Case, record: Record) -> bool:
        """Whether the functions still give this record. If they are random, there is no telling."""
        with self._lock:
            if record.generation not in self._sound:
                try:
                    self._sound[record.generation] = self._repeats(case, record)
                except DataError:  # decoding it in earnest will report that
                    return False
            return self._sound[record.generation]

    def _repeats(self, case: Case, record: Record) -> bool:
        if self.random_case is None:
            if is_same(first := self._run(case, record), record):
                return True
            if is_same(self._run(case, record), first):
                return False
            self.random_case = case.id
        return True

    @keeping_denormals
    def _run(self, case: Case, like: Record) -> Record:
        decoded, _ = watched(partial(decode, case, self._recipe), case, self._functions)
        summary, voxels = summarize(case, decoded, self._levels)
        return replace(like, summary=summary, checksum=checksum_of(voxels))


def is_same(record: Record, other: Record) -> bool:
    """The same voxels in the same place. Sums and geometry may round otherwise on another CPU."""
    one, two = record.summary, other.summary
    return record.checksum == other.checksum and _lie_alike(one, two)


def differs_by_rounding(record: Record, other: Record) -> bool:
    """Whether the statistics are those of the same scan, interpolated on another CPU."""
    one, two = record.summary, other.summary
    if not _lie_alike(one, two) or one.label_counts != two.label_counts:
        return False
    ours, theirs = ([s.minimum, s.maximum, s.mean, s.std] for s in (one, two))
    return bool(np.all(np.abs(np.subtract(ours, theirs)) <= 1e-6 * np.abs(ours).max(axis=0)))


def _lie_alike(one: Summary, two: Summary) -> bool:
    if _layout(one) != _layout(two):
        return False
    grids = (one.grid, two.grid), (one.file_grid, two.file_grid)
    return all(np.allclose(a.affine, b.affine, rtol=1e-12, atol=1e-12) for a, b in grids)


def _layout(summary: Summary) -> tuple[object, ...]:
    shapes = summary.grid.shape, summary.file_grid.shape, summary.file_ndim
    return shapes, summary.channels, summary.dtype, summary.label_values
