"""The probe that times every step, and the record that it leaves."""

from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from segloader._core.probe import CONVERT, STAGES
from segloader.loaders.base import Loader
from segloader.profiling.running import (
    compiled_first,
    device_of,
    waits,
    watched,
)

T = TypeVar("T")
_QUEUED, _PAUSED, _RAN = "queued", "paused", "ran"  # marks in the log that end no step


class Stopwatch:
    """Notes only the time of each lap, in one flat list. All arithmetic waits for `laps`."""

    def __init__(self) -> None:
        self._log: list[Any] = []

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        self.lap(None, None)
        arrays: Any = make(*args)
        self.lap(CONVERT, "clean up")
        self.lap(None, len(arrays[0]))
        return arrays

    def lap(self, stage: str | None, step: Any) -> None:
        """With no stage, a batch begins (no step) or ends (the step is its number of patches)."""
        self._log.extend((get_ident(), stage, step, perf_counter()))

    def queued(self) -> None:
        self._log.extend((get_ident(), _QUEUED, None, 0.0))

    def run_queued(self, run: Callable[[], Sequence[tuple[Any, float]]]) -> None:
        self.lap(_PAUSED, None)
        self.lap(_RAN, run())

    def laps(self, most: int | None = None) -> pd.DataFrame:
        """A row for each lap of the first `most` batches, numbered in the order they began."""
        rows, begun = [], 0
        unfinished: dict[int, tuple[int, list[tuple[Any, Any, float]]]] = {}
        log = iter(self._log)
        for thread, stage, step, time in zip(log, log, log, log, strict=True):
            if stage is None and step is None:
                unfinished[thread] = begun, [(None, None, time)]
                begun += 1
            elif stage is None:
                number, marks = unfinished.pop(thread)
                if most is None or number < most:
                    rows += [(number, step, thread, *span) for span in _spans(marks)]
            elif thread in unfinished:
                unfinished[thread][1].append((stage, step, time))
        columns = ["batch", "patches", "thread", "stage", "step", "start", "seconds"]
        return pd.DataFrame(rows, columns=columns)


def _spans(marks: list[tuple[Any, Any, float]]) -> Iterator[tuple[str, str, float, float]]:
    """One batch's `(stage, step, start, seconds)`, with each queued call charged to its step."""
    owners: list[Any] = []  # for each mark, the lap that ends the step under way
    for stage, step, _ in reversed(marks):
        owners.append(owners[-1] if stage in (_QUEUED, _PAUSED, _RAN) else (stage, step))
    start, waiting = marks[0][2], []
    for (stage, step, end), owner in zip(marks[1:], owners[-2::-1], strict=True):
        if stage == _QUEUED:
            waiting.append(owner)
            continue
        if stage == _RAN:  # the kernel's own clock says how to share out the time
            shares = [max(seconds, 1e-9) for _, seconds in step]
            scale = (end - start) / sum(shares)
            for (its_stage, its_step), share in zip(waiting, shares, strict=True):
                yield its_stage, its_step, start, share * scale
                start += share * scale
            waiting = []
        else:
            yield owner[0], owner[1], start, end - start
        start = end


class DeviceStopwatch(Stopwatch):
    """CUDA calls return before their work is done, so every lap waits for the device."""

    def __init__(self, device: str) -> None:
        import torch

        super().__init__()
        self._wait = lambda: torch.cuda.synchronize(device)

    def lap(self, stage: str | None, step: Any) -> None:
        self._wait()
        super().lap(stage, step)


def stopwatch_for(loader: Loader) -> Stopwatch:
    device = device_of(loader)
    return DeviceStopwatch(device) if device else Stopwatch()


class Recording(NamedTuple):
    """One timed run: the workers' laps, and when each batch was asked for and received."""

    laps: pd.DataFrame
    waits: list[tuple[float, float]]
    compile_seconds: float

    @property
    def patches(self) -> int:
        return int(self.laps.drop_duplicates("batch")["patches"].sum())

    @property
    def seconds(self) -> list[float]:
        return [came - asked for asked, came in self.waits]

    def stages(self) -> dict[str, float]:
        """Seconds per batch."""
        sums = self.laps.groupby("stage")["seconds"].sum() / len(self.waits)
        return {stage: float(sums.get(stage, 0)) for stage in STAGES}

    def steps(self) -> pd.DataFrame:
        """A row for each (stage, step), dearest first, with the columns of `time_steps`."""
        each = self.laps.groupby(["stage", "step", "batch"])["seconds"].sum()
        steps = each.groupby(["stage", "step"])
        columns = {
            "mean": steps.sum() / len(self.waits),
            "share": steps.sum() / each.sum(),
            "median": steps.median(),
            "p95": steps.quantile(0.95),
            "batches": steps.size(),
        }
        return pd.DataFrame(columns).sort_values("mean", ascending=False)


def record(loader: Loader, batch_size: int, read_threads: int, batches: int | None) -> Recording:
    def run() -> tuple[Stopwatch, list[tuple[float, float]]]:
        stopwatch = stopwatch_for(loader)
        return stopwatch, waits(watched(loader, stopwatch), batch_size, read_threads, batches)

    (stopwatch, spans), compile_seconds = compiled_first(run, loader)
    laps = stopwatch.laps(len(spans))
    return Recording(_with_hand_over(laps) if read_threads == 1 else laps, spans, compile_seconds)


def _with_hand_over(laps: pd.DataFrame) -> pd.DataFrame:
    """With one thread and no model, the time between batches is what tf.data takes to pass one on.

    Each gap counts for at most the median, so that starting a new dataset is not charged to it.
    """
    batches = laps.groupby("batch")
    gaps = batches.last().reset_index()[:-1]
    if gaps.empty:
        return laps
    gaps = gaps.assign(start=gaps["start"] + gaps["seconds"], stage=CONVERT, step="hand over")
    seconds = batches["start"].first().to_numpy()[1:] - gaps["start"]
    gaps = gaps.assign(seconds=seconds.clip(0, max(seconds.median(), 0)))
    return pd.concat([laps, gaps]).sort_values("start", kind="stable", ignore_index=True)
