"""segloader's loaders, and what their `batches` returns."""

import copy
import itertools
import math
import sys
import threading
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from cProfile import Profile
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, TypeVar

import pandas as pd

from segloader._core.checks import whole
from segloader._core.probe import CONVERT, Probe
from segloader._core.process import usable_cores
from segloader.augment.augmentation import Augmentation
from segloader.augment.running import margin_of
from segloader.augment.step import OneOf, Step, flattened, name_of
from segloader.loaders.base import AUTOTUNE, Loader
from segloader.loaders.feeds.batches import Batches, twin_of
from segloader.loaders.train import TrainLoader
from segloader.profiling.meters import gil
from segloader.profiling.meters.functions import (
    Statistics,
    kernels_visible,
    statistics_of,
    with_kernels,
)
from segloader.profiling.meters.stopwatch import (
    Batch,
    DeviceStopwatch,
    Recording,
    Stopwatch,
    Wait,
    lap_table,
    take,
    with_gil,
)
from segloader.profiling.meters.usage import Others, Usage
from segloader.profiling.running import (
    compiled_first,
    datasets,
    device_of,
    kind_of,
    recipe_of,
    thread_counts,
    waits_by_dataset,
    watched,
    watched_reader,
    with_recipe,
)
from segloader.profiling.sources.base import DEAREST, Source, default_count, passes
from segloader.profiling.sources.cold import as_found, cold_cases


class _Renamed:
    """A user's function, which can be given another name."""

    def __init__(self, function: Any) -> None:
        self._function = function

    @property
    def margin(self) -> int:
        return margin_of(self._function)

    def __call__(self, *patch: Any) -> Any:
        return self._function(*patch)


def distinctly_named(recipe: Augmentation) -> Augmentation:
    """The same steps, with those that share a name as "Gamma", "Gamma #2" and so on."""
    seen: Counter[str] = Counter()

    def named(step: Any) -> Any:
        name = name_of(step)
        seen[name] += 1
        if seen[name] == 1:
            return step
        twin = copy.copy(step) if isinstance(step, Step) else _Renamed(step)
        object.__setattr__(twin, "__name__", f"{name} #{seen[name]}")
        return twin

    def walk(step: Any) -> Any:
        if isinstance(step, OneOf):
            return replace(step, steps=[walk(choice) for choice in step.steps])
        return named(step)

    return _mapped(recipe, walk)


def step_names(steps: Any) -> list[str]:
    return [name_of(step) for step in flattened(steps)]


def without(recipe: Augmentation, name: str) -> Augmentation:
    """The recipe with that step struck out. In a `OneOf`, the others take its turns."""

    def walk(step: Any) -> Any:
        if not isinstance(step, OneOf):
            return None if name_of(step) == name else step
        pairs = zip(map(walk, step.steps), step.weights or [1] * len(step.steps), strict=True)
        kept = [(choice, weight) for choice, weight in pairs if choice is not None and weight]
        if not kept:
            return None
        return replace(step, steps=[c for c, _ in kept], weights=[w for _, w in kept])

    return _mapped(recipe, walk)


def _mapped(recipe: Augmentation, change: Callable[[Any], Any]) -> Augmentation:
    image = [step for step in map(change, recipe.image) if step is not None]
    array = [step for step in map(change, recipe.array) if step is not None]
    return replace(recipe, image=image, array=array)


T = TypeVar("T")
_FAR = 2**30  # more batches than any run takes
_HANDING_OVER = 1e-3  # about the seconds of the GIL that a batch from a worker process costs


@dataclass
class LoaderSource(Source):
    loader: Loader
    batch_size: int
    read_threads: int
    processes: int = 0
    # Each run has its own patches, so that none profits from pages that another has read.
    starts: Iterator[int] = field(default_factory=lambda: itertools.count(_FAR, _FAR))

    @classmethod
    def of(cls, loader: Loader, batch_size: int, threads: int, cold: bool) -> "LoaderSource":
        return cls(as_found(loader, cold), whole("batch_size", batch_size), threads)

    def __post_init__(self) -> None:
        self.kind, self.dim = kind_of(self.loader), f"{self.loader.spec.ndim}D"
        self.cold_cases, threads = cold_cases(self.loader), self.read_threads
        self.burst = thread_counts(self.loader)[-1]
        if threads != AUTOTUNE:
            self.burst = whole("read_threads", threads)
        self._kept: Any = None  # a dataset with worker processes, which are slow to start
        if self.processes:
            self.burst, self.ahead = self.processes, 2 * self.processes + 2

    def dataset(self) -> Any:
        if not isinstance(self.loader, TrainLoader):
            return None
        if self._kept is not None:
            return self._kept
        made = self.loader.dataset(
            self.batch_size,
            n_epochs=_FAR,
            read_threads=self.read_threads,
            start_step=next(self.starts),
            processes=self.processes,
        )
        self._kept = made if self.processes else None
        return made

    def stream(self) -> Generator[Any, None, None]:
        if (endless := self.dataset()) is not None:
            yield from endless
            return
        for dataset, _ in datasets(self.loader, self.batch_size, self.read_threads, _FAR):
            yield from dataset

    def record(self, batches: int | None, seconds: float = math.inf) -> Recording:
        return self.timed(batches, seconds, sample_gil=True)

    def timed(
        self, batches: int | None, seconds: float = math.inf, sample_gil: bool = False
    ) -> Recording:
        """Sampling the GIL takes it now and then, so without that the times are a little truer."""
        device, alone = device_of(self.loader), self.read_threads == 1

        def run() -> tuple[Stopwatch, list[list[Wait]], list[gil.Look], float]:
            stopwatch, others = DeviceStopwatch(device) if device else Stopwatch(alone), Others()
            twin = watched(self.loader, stopwatch)
            with gil.sampling(sample_gil) as looks:
                parts = waits_by_dataset(twin, self.batch_size, self.read_threads, batches, seconds)
            return stopwatch, parts, looks, others.share()

        (stopwatch, parts, looks, busy), compile_seconds = compiled_first(run, self.loader)
        waits = list(itertools.chain.from_iterable(parts))
        made = stopwatch.batches(len(waits))
        laps = lap_table(with_hand_over(made, parts) if alone else made)
        return Recording(with_gil(laps, looks), waits, compile_seconds, busy)

    def profile(self, batches: int | None) -> Statistics:
        def run() -> Profiler:
            probe = Profiler(device_of(self.loader))
            twin = watched(self.loader, probe)
            with kernels_visible():
                for dataset, count in datasets(twin, self.batch_size, 1, batches):
                    probe.left = count
                    # From Python 3.12 a profiler hears every thread, and muddles their calls.
                    # Skipping keeps this thread inside TensorFlow until the last batch is done.
                    next(iter(dataset.skip(count - 1)))
            return probe

        return self.compiled(run).statistics()

    def on_one_thread(self) -> Source:
        return replace(self, read_threads=1)

    def plain(self) -> Source | None:
        return None if device_of(self.loader) else self.on_one_thread()

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, Source]]:
        loader = watched(self.loader)  # whose steps have the table's names
        if not device_of(loader):
            counts = [count for count in thread_counts(loader) if count != self.read_threads]
            for count in counts if thorough else counts[-1:]:
                yield f"read_threads={count}", replace(self, read_threads=count)
            if thorough and self.kind == "train" and _is_worth_processes(steps):
                yield f"processes={usable_cores()}", replace(self, processes=usable_cores())
        if (recipe := recipe_of(loader)) is None:
            return
        spatial, own = step_names(recipe.image), step_names([*recipe.image, *recipe.array])
        dearest = [name for _, name in steps.index if name in own or name == "interpolate"]
        # An image step costs next to nothing itself, but decides what interpolating costs.
        names = [
            step
            for name in dearest[:DEAREST]
            for step in (spatial if name == "interpolate" else [name])
        ]
        for name in list(dict.fromkeys(names))[: None if thorough else 1]:
            yield (
                f"without {name}",
                replace(self, loader=with_recipe(loader, without(recipe, name))),
            )

    def compiled(self, run: Callable[[], T]) -> T:
        return compiled_first(run, self.loader)[0]


def _is_worth_processes(steps: pd.DataFrame) -> bool:
    """They take seconds to start, and help only if the steps themselves hold the GIL."""
    held = steps["gil"].drop((CONVERT, "hand over"), errors="ignore").sum()
    return bool(held > max(0.25 * steps["mean"].sum(), _HANDING_OVER))


def with_hand_over(batches: list[Batch], parts: list[list[Wait]]) -> list[Batch]:
    """With one thread and no model, the time round the batches is tf.data's.

    `parts` has the waits of each dataset that was read. The time before the very first batch is
    `setup`, and that in which the profiler builds the next dataset is nobody's.
    """
    firsts = [0, *itertools.accumulate(map(len, parts))]
    result, preparing = [], median([batch.preparing for batch in batches] or [0])
    for number, batch in enumerate(batches):
        part = bisect(firsts, number) - 1
        laps, start, last = list(batch.laps), batch.laps[0][2].start, batch.laps[-1][2]
        if part and number == firsts[part]:
            asked = parts[part][0][0]
            laps.insert(0, (CONVERT, "start dataset", _gap(asked, start)))
        end = last.start + last.seconds
        if number + 1 in (firsts[part + 1], len(batches)):
            gap = _gap(end, parts[part][-1][1])
        else:
            after = batches[number + 1]
            cpu = after.process_cpu[0] - batch.process_cpu[1]
            gap = _gap(end, after.laps[0][2].start - preparing, cpu)
        result.append(batch._replace(laps=[*laps, (CONVERT, "hand over", gap)]))
    return result


def _gap(start: float, end: float, cpu: float = math.inf) -> Usage:
    """Its work passes among TensorFlow's threads, which wait for nothing but a core."""
    seconds = max(end - start, 0)
    return Usage(start, seconds, min(cpu, seconds), max(seconds - cpu, 0))


class Profiler:
    """Profiles the next `left` batches; tf.data may prefetch a few more."""

    def __init__(self, device: str | None) -> None:
        self.profile = Profile()
        self.left = 0
        self.kernel_calls: list[tuple[Any, float]] = []
        self._device = device
        self._lock = threading.Lock()

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        with self._lock:
            self.left -= 1
            return self.profile.runcall(make, *args) if self.left >= 0 else make(*args)

    def lap(self, stage: str, step: str) -> None:
        if self._device:
            sys.modules["torch"].cuda.synchronize(self._device)

    def queued(self) -> None:
        pass

    def run_queued(self, run: Callable[[], Sequence[tuple[Any, float]]]) -> None:
        calls = run()
        if self.left >= 0:
            self.kernel_calls += calls

    def statistics(self) -> Statistics:
        return with_kernels(statistics_of(self.profile), self.kernel_calls)


class BatchesSource(Source):
    """Its steps are timed on this thread, also if worker processes run them in training."""

    kind = "batches"

    def __init__(self, batches: Batches) -> None:
        self._twin, self._maker, self._processes = twin_of(batches)
        self._device = self._maker.reader.engine.device
        self.dim = f"{self._maker.reader.spec.ndim}D"
        self.burst = self._processes or usable_cores()
        self.ahead = 2 * self.burst

    def stream(self) -> Generator[Any, None, None]:
        return passes(self._twin)

    def _made(self, probe: Probe) -> Iterator[Any]:
        maker = replace(self._maker, reader=watched_reader(self._maker.reader, probe))
        is_endless = not isinstance(maker.patches, range)
        return map(maker.make, itertools.count() if is_endless else passes(maker.next_pass()))

    def record(self, batches: int | None, seconds: float = math.inf) -> Recording:
        def run() -> Recording:
            stopwatch = DeviceStopwatch(self._device) if self._device else Stopwatch(alone=True)
            others, count = Others(), batches or default_count(self._maker)
            with gil.sampling(not self._processes) as looks:
                waits = take(self._made(stopwatch), count, seconds)
            laps = stopwatch.laps()
            laps = laps.assign(gil=0.0) if self._processes else with_gil(laps, looks)
            return Recording(laps, waits, busy=others.share())

        return self.compiled(run)

    def profile(self, batches: int | None) -> Statistics:
        def run() -> Profiler:
            probe = Profiler(self._device)
            probe.left = count = batches or default_count(self._maker)
            with kernels_visible():
                take(self._made(probe), count)
            return probe

        return self.compiled(run).statistics()

    @contextmanager
    def untouched(self) -> Iterator[None]:
        with self._twin:
            yield
