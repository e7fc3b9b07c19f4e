"""Timing nested calls, in this process or in its workers."""

import os
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from cProfile import Profile
from pathlib import Path
from threading import get_ident
from typing import Any

from segloader.profiling.function_statistics import Statistics, merge, statistics_of
from segloader.profiling.meters import ProcessMeter
from segloader.profiling.stopwatch import Batch, Lap


class _Open:
    """A batch that a thread is making."""

    def __init__(self, profile: bool) -> None:
        self.names: list[tuple[str, str]] = []
        self.laps: list[Lap] = []
        self.profile = Profile() if profile else None
        self.meter = ProcessMeter()

    def lap(self) -> None:
        usage = self.meter.lap()
        if self.names:
            self.laps.append((*self.names[-1], usage))


class Spans:
    """Charges each `span` its own time, without that of the spans inside it.

    A batch lasts from a thread's first span until it calls `finish`. Worker processes have no
    way back but their batches, which must stay as they are, so results pass through a folder.
    """

    def __init__(self, folder: Path, profile: bool) -> None:
        self._folder, self._profile = folder, profile
        self._open: dict[tuple[int, int], _Open] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Spans, (self._folder, self._profile)

    def __deepcopy__(self, memo: object) -> "Spans":
        return self

    def enter(self, stage: str, step: str) -> None:
        key = os.getpid(), get_ident()
        batch = self._open.get(key) or self._open.setdefault(key, _Open(self._profile))
        batch.lap()
        batch.names.append((stage, step))
        if batch.profile and len(batch.names) == 1:
            with suppress(ValueError):  # from Python 3.12, another thread's hears this one too
                batch.profile.enable()

    def leave(self) -> None:
        batch = self._open[os.getpid(), get_ident()]
        if batch.profile and len(batch.names) == 1:
            batch.profile.disable()
        batch.lap()
        batch.names.pop()

    @contextmanager
    def span(self, stage: str, step: str) -> Iterator[None]:
        self.enter(stage, step)
        try:
            yield
        finally:
            self.leave()

    def finish(self) -> None:
        key = os.getpid(), get_ident()
        if key in self._open and not self._open[key].names:
            batch = self._open.pop(key)
            stats = statistics_of(batch.profile) if batch.profile else {}
            made = pickle.dumps((Batch(hash(key), 0, batch.laps), stats))
            with suppress(FileNotFoundError), open(self._folder / str(hash(key)), "ab") as file:
                file.write(made)

    def results(self, most: int) -> tuple[list[Batch], Statistics]:
        """The first `most` batches in the order they began, and their joint profile."""
        found = []
        for path in self._folder.iterdir():
            with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
                while True:
                    found.append(pickle.load(file))
        found.sort(key=lambda pair: pair[0].laps[0][2].start)
        stats: Statistics = {}
        for _, more in found[:most]:
            merge(stats, more)
        return [batch for batch, _ in found[:most]], stats


@contextmanager
def recorded_spans(profile: bool = False) -> Iterator[Spans]:
    with tempfile.TemporaryDirectory(prefix="segloader-", ignore_cleanup_errors=True) as folder:
        yield Spans(Path(folder), profile)
