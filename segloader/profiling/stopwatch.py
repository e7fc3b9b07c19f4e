"""The probe that times every step of a batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from threading import get_ident
from time import perf_counter, process_time
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from segloader._core.probe import CONVERT, LOAD, SAMPLE
from segloader.loaders.paging import ASK
from segloader.profiling.meters import ThreadMeter, Usage

T = TypeVar("T")
DISK = "read from disk"
_QUEUED, _PAUSED, _RAN = "queued", "paused", "ran"  # marks that end no step

Mark = tuple[str, Any, Any]
Lap = tuple[str, str, Usage]
QUEUED: Mark = _QUEUED, None, None


class Batch(NamedTuple):
    thread: int
    patches: int
    laps: list[Lap]
    process_cpu: tuple[float, float] = (0.0, 0.0)  # that clock at its start and end
    preparing: float = 0.0  # the stopwatch's own seconds before the first lap


def lap_table(batches: Iterable[Batch]) -> pd.DataFrame:
    """A row for each lap: its batch's number, patches and thread, its name and its `Usage`."""
    rows = [
        (number, batch.patches, batch.thread, stage, step, *usage)
        for number, batch in enumerate(batches)
        for stage, step, usage in batch.laps
    ]
    columns = ["batch", "patches", "thread", "stage", "step", *Usage._fields]
    return pd.DataFrame(rows, columns=columns)


class Stopwatch:
    """Only notes each lap; all arithmetic waits for `laps`. `alone` is as for `ThreadMeter`."""

    def __init__(self, alone: bool = False) -> None:
        self._alone = alone
        self._open: dict[int, tuple[ThreadMeter, list[Mark]]] = {}
        self._batches: list[list[Any]] = []

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        began, thread = perf_counter(), get_ident()
        marks: list[Mark] = []
        self._batches.append(noted := [thread, None, marks, 0.0, process_time()])
        self._open[thread] = (meter := ThreadMeter(self._alone)), marks
        noted[3] = meter.start - began
        try:
            arrays: Any = make(*args)
            self.lap(CONVERT, "clean up")
        finally:
            del self._open[thread]
        noted.append(process_time())
        noted[1] = len(arrays[0])
        return arrays

    def lap(self, stage: str, step: Any) -> None:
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

    def batches(self, most: int | None = None) -> list[Batch]:
        """The finished ones among the first `most` batches, in the order they began."""
        return [
            Batch(thread, patches, list(laps_of(marks)), (cpu[0], cpu[1]), preparing)
            for thread, patches, marks, preparing, *cpu in self._batches[:most]
            if patches is not None
        ]

    def laps(self, most: int | None = None) -> pd.DataFrame:
        return lap_table(self.batches(most))


class DeviceStopwatch(Stopwatch):
    """CUDA calls return before their work is done, so every lap waits for the device."""

    def __init__(self, device: str) -> None:
        import torch

        super().__init__()
        self._wait = lambda: torch.cuda.synchronize(device)

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        self._wait()
        return super().batch(make, *args)

    def lap(self, stage: str, step: Any) -> None:
        self._wait()
        super().lap(stage, step)


def laps_of(marks: list[Mark]) -> Iterator[Lap]:
    """Each queued call goes to its own step, and all reading from disk to `load file`.

    The cache is memory-mapped, so the disk is read by whichever step first touches a voxel. If
    its pages were asked for ahead, the system counts no reading for the step that waits for them.
    """
    is_on_its_way = any(step == ASK for _, step, _ in marks) and any(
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
            if is_on_its_way:
                usage = usage._replace(disk=usage.cpu + usage.waiting)
        elif is_on_its_way and (stage == _RAN or owner == (SAMPLE, "interpolate")):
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
