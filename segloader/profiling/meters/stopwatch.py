"""Timing each step of a batch, and the tables that follow from such a record."""

import math
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from cProfile import Profile
from pathlib import Path
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from segloader._core.probe import CONVERT, LOAD, SAMPLE
from segloader.loaders.patch_reader import ASK
from segloader.profiling.meters.functions import Statistics, merged, statistics_of
from segloader.profiling.meters.usage import (
    GilSample,
    ProcessMeter,
    ThreadMeter,
    Usage,
    gil_timeline,
    synchronise,
)

T = TypeVar("T")
DISK = "read from disk"
_QUEUED, _PAUSED, _RAN = "queued", "paused", "ran"  # marks that end no step

Mark = tuple[str, Any, Any]
Lap = tuple[str, str, Usage]
"""A stage, a step, and what one stretch of that step used."""
TimedBatch = tuple[int, int, list[Lap]]
"""The thread that made a batch, the number of its patches, and its laps."""
QUEUED: Mark = _QUEUED, None, None
Wait = tuple[float, float]
"""When a batch was asked for, and when it came."""
LEAST_BATCHES = 4


def lap_table(batches: Iterable[TimedBatch]) -> pd.DataFrame:
    """A row for each lap: its batch's number, patches and thread, its name and its `Usage`."""
    rows = [
        (number, patches, thread, stage, step, *usage)
        for number, (thread, patches, laps) in enumerate(batches)
        for stage, step, usage in laps
    ]
    columns = ["batch", "patches", "thread", "stage", "step", *Usage._fields]
    return pd.DataFrame(rows, columns=columns)


class Stopwatch:
    """The probe that times a loader's steps. `alone` is as for `ThreadMeter`.

    While batches are made it only notes marks, so that it costs little. `laps` evaluates them.
    """

    def __init__(self, alone: bool = False, device: str | None = None) -> None:
        self._alone, self._device = alone, device
        self._open: dict[int, tuple[ThreadMeter, list[Mark]]] = {}
        self._batches: list[list[Any]] = []  # the thread, the patches once finished, and the marks

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        synchronise(self._device)
        thread = get_ident()
        marks: list[Mark] = []
        self._batches.append(noted := [thread, None, marks])
        self._open[thread] = ThreadMeter(self._alone), marks
        try:
            arrays: Any = make(*args)
            self.lap(CONVERT, "clean up")
        finally:
            del self._open[thread]
        noted[1] = len(arrays[0])
        return arrays

    def lap(self, stage: str, step: Any) -> None:
        synchronise(self._device)
        end = perf_counter()
        if found := self._open.get(get_ident()):
            meter, marks = found
            marks.append((stage, step, meter.lap(end)))
            meter.start = perf_counter()

    def queued(self) -> None:
        if found := self._open.get(get_ident()):
            found[1].append(QUEUED)

    def run_queued(self, run: Callable[[], Sequence[tuple[Any, float]]]) -> None:
        self.lap(_PAUSED, None)
        self.lap(_RAN, run())

    def laps(self, most: int | None = None) -> pd.DataFrame:
        """A table of the finished ones among the first `most` batches, in the order they began."""
        finished = [noted for noted in self._batches[:most] if noted[1] is not None]
        return lap_table((thread, size, list(laps_of(marks))) for thread, size, marks in finished)


def laps_of(marks: list[Mark]) -> Iterator[Lap]:
    """Laps from marks, with queued kernels charged to their steps, and the disk to `load file`.

    The cache is memory-mapped, so the disk is read by whichever step first touches a voxel. If
    its pages were asked for ahead, the system counts no reading for the step that waits for them.
    """
    was_prefetched = any(step == ASK for _, step, _ in marks) and any(
        Usage(*fields).disk for _, _, fields in marks if fields
    )
    owners: list[Any] = []  # for each mark, the lap that ends the step under way
    for stage, step, _ in reversed(marks):
        owners.append(owners[-1] if stage in (_QUEUED, _PAUSED, _RAN) else (stage, step))
    waiting = []
    for (stage, step, fields), owner in zip(marks, reversed(owners), strict=True):
        if stage == _QUEUED:
            waiting.append(owner)
            continue
        usage = Usage(*fields)
        if step == ASK:
            owner = LOAD, "open case"
            if was_prefetched:
                usage = usage._replace(disk=usage.cpu + usage.waiting)
        elif was_prefetched and (stage == _RAN or owner == (SAMPLE, "interpolate")):
            usage = usage._replace(disk=max(usage.disk, usage.waiting))
        if disk := usage.disk:
            reading, usage = _parted(usage)
            disk = reading.seconds
            yield LOAD, DISK, reading
        if stage == _RAN:
            yield from _shared_out(usage, waiting, [seconds for _, seconds in step], disk)
            waiting = []
        else:
            yield owner[0], owner[1], usage


def _parted(usage: Usage) -> tuple[Usage, Usage]:
    """The part of a lap that went to reading from disk, and the rest.

    On a busy machine each read also ends in a wait for a core.
    """
    start, seconds, cpu, crowded, waiting, disk, _, _ = usage
    took = disk + crowded
    reading = usage._replace(seconds=took, cpu=disk - waiting)
    return reading, Usage(start + took, max(seconds - took, 0), max(cpu - reading.cpu, 0))


def _shared_out(
    usage: Usage, owners: list[tuple[str, str]], took: list[float], disk: float
) -> Iterator[Lap]:
    """One call that ran many kernels. Their own clock says how to share out its time."""
    samplers = [stage == SAMPLE for stage, _ in owners]
    if disk:  # which their clock includes
        sampling = sum(seconds for seconds, own in zip(took, samplers, strict=True) if own)
        left = max(1 - disk / sampling, 0) if sampling else 1
        took = [seconds * (left if own else 1) for seconds, own in zip(took, samplers, strict=True)]
    took, start = [max(seconds, 1e-9) for seconds in took], usage.start
    total = sum(took)
    for (stage, step), seconds in zip(owners, took, strict=True):
        wall, cpu, crowded, waiting = (part * seconds / total for part in usage[1:5])
        yield stage, step, Usage(start, wall, cpu, crowded, waiting)
        start += wall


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

    A batch lasts from a thread's first span until it calls `finish`. Results pass through files
    in a folder, so that worker processes can report them without changing their batches.
    """

    def __init__(self, folder: Path, profile: bool) -> None:
        self._folder, self._profile = folder, profile
        self._open: dict[tuple[int, int], _Open] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Spans, (self._folder, self._profile)

    def __deepcopy__(self, memo: object) -> "Spans":
        return self

    @contextmanager
    def span(self, stage: str, step: str) -> Iterator[None]:
        key = os.getpid(), get_ident()
        batch = self._open.get(key) or self._open.setdefault(key, _Open(self._profile))
        profile = None if batch.names else batch.profile
        batch.lap()
        batch.names.append((stage, step))
        if profile:
            with suppress(ValueError):  # from Python 3.12, one profile covers all threads
                profile.enable()
        try:
            yield
        finally:
            if profile:
                profile.disable()
            batch.lap()
            batch.names.pop()

    def call(self, label: tuple[str, str], function: Any, /, *args: Any, **options: Any) -> Any:
        with self.span(*label):
            return function(*args, **options)

    def finish(self) -> None:
        key = os.getpid(), get_ident()
        if key in self._open and not self._open[key].names:
            batch = self._open.pop(key)
            stats = statistics_of(batch.profile) if batch.profile else {}
            made = pickle.dumps((batch.laps[0][2].start, (hash(key), 0, batch.laps), stats))
            with suppress(FileNotFoundError), open(self._folder / str(hash(key)), "ab") as file:
                file.write(made)

    def results(self, most: int) -> tuple[pd.DataFrame, Statistics]:
        """The laps of the first `most` batches, in the order they began, and their profile."""
        found = []
        for path in self._folder.iterdir():
            with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
                while True:
                    found.append(pickle.load(file))
        found.sort(key=lambda each: each[0])
        stats = merged(more for *_, more in found[:most])
        return lap_table(batch for _, batch, _ in found[:most]), stats


@contextmanager
def recorded_spans(profile: bool = False) -> Iterator[Spans]:
    with tempfile.TemporaryDirectory(prefix="segloader-", ignore_cleanup_errors=True) as folder:
        yield Spans(Path(folder), profile)


class Recording(NamedTuple):
    """The workers' laps, the waits for their batches, and how busy the machine was."""

    laps: pd.DataFrame
    waits: list[Wait]
    compile_seconds: float = 0.0
    busy: float = math.nan

    def batch_seconds(self) -> np.ndarray:
        """How long each batch took to make."""
        return self.laps.groupby("batch")["seconds"].sum().to_numpy()

    def steps(self) -> pd.DataFrame:
        """A row for each (stage, step), costliest first, with the columns of `time_steps`."""
        each = self.laps.groupby(["stage", "step", "batch"])["seconds"].sum()
        steps, count = each.groupby(["stage", "step"]), self.laps["batch"].nunique()
        parts = ["cpu", "gil", "waiting", "disk"]
        columns = {
            "mean": steps.sum() / count,
            "share": steps.sum() / each.sum(),
            "median": steps.median(),
            "p95": steps.quantile(0.95),
            "batches": steps.size(),
            **self.laps.groupby(["stage", "step"])[parts].sum(min_count=1) / count,
        }
        return pd.DataFrame(columns).sort_values("mean", ascending=False)


def spread(values: Sequence[float] | np.ndarray) -> float:
    """The standard error of the values' mean, as a share of that mean."""
    if len(values) < 2 or not np.mean(values):
        return math.nan
    return float(np.std(values, ddof=1) / np.mean(values) / math.sqrt(len(values)))


def take(batches: Iterable[Any], most: float, seconds: float = math.inf) -> list[Wait]:
    """Take batches as fast as they come: `most`, or for `seconds` after the first few."""
    waits: list[Wait] = []
    asked = perf_counter()
    for _ in batches:
        waits.append((asked, asked := perf_counter()))
        if len(waits) >= most or (len(waits) >= LEAST_BATCHES and asked - waits[0][1] >= seconds):
            break
    return waits


def with_gil(laps: pd.DataFrame, samples: Sequence[GilSample]) -> pd.DataFrame:
    """Add `gil`: each lap's seconds, times the share of its step's samples that found it held.

    A step that is too short to have been sampled takes its stage's share, or else the run's.
    """
    times, held = gil_timeline(samples)
    running = np.append(0, np.cumsum(held))
    first, end = (np.searchsorted(times, at) for at in (laps.start, laps.start + laps.seconds))
    counts = laps[["stage", "step"]].assign(held=running[end] - running[first], all=end - first)
    share = pd.Series(math.nan, laps.index)
    for keys in (["stage", "step"], ["stage"], np.zeros(len(laps))):
        sums = counts.groupby(keys)[["held", "all"]].transform("sum")
        share = share.fillna(sums["held"] / sums["all"].where(sums["all"] > 0))
    return laps.assign(gil=share * (laps["seconds"] - laps["crowded"]))
