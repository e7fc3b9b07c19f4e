"""segloader's own loaders, and what their `batches` returns. Neither needs TensorFlow.

The profiler works on copies, which give the same patches and have their own place in the stream.
"""

import copy
import itertools
import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from segloader._core.checks import whole
from segloader._core.probe import Probe
from segloader._core.process import usable_cores
from segloader.augment.augmentation import Augmentation
from segloader.augment.running import margin_of
from segloader.augment.step import OneOf, Step, flattened, name_of
from segloader.loaders.base import AUTOTUNE, AnyLoader, Loader, reader_of, with_reader
from segloader.loaders.batch_maker import BatchMaker
from segloader.loaders.feeds.batches import twin_of
from segloader.loaders.patch_reader import PatchReader
from segloader.loaders.planners import RandomPatches
from segloader.loaders.test import TestLoader
from segloader.loaders.train import TrainLoader
from segloader.profiling.meters.functions import FunctionProbe, Statistics
from segloader.profiling.meters.stopwatch import Stopwatch, Wait, take
from segloader.profiling.sources.base import (
    COSTLIEST,
    BatchSource,
    StepNames,
    default_count,
    passes,
)
from segloader.profiling.sources.cold import as_found, cold_cases

_FAR = 2**30  # more batches than any run takes
_HANDING_OVER = 1e-3  # about the seconds of the GIL that a batch from a worker process costs


class _ProbedSource(BatchSource):
    """Batches that our own code makes, and that a probe can follow step by step."""

    is_foreign = False
    read_threads = 1  # with one, `waits` makes the batches on the calling thread

    @abstractmethod
    def waits(self, batches: int | None, seconds: float, probe: Probe) -> list[Wait]:
        """Take so many batches, or one pass, as fast as they come."""

    def laps(self, batches: int | None, seconds: float) -> tuple[list[Wait], pd.DataFrame]:
        stopwatch = Stopwatch(self.read_threads == 1, self.device)
        waits = self.waits(batches, seconds, stopwatch)
        return waits, stopwatch.laps(len(waits))

    def profile(self, batches: int | None) -> Statistics:
        def run() -> Statistics:
            self.waits(batches, math.inf, probe := FunctionProbe(self.device))
            return probe.statistics()

        return self.undisturbed(run)


@dataclass
class LoaderSource(_ProbedSource):
    """A train, validation or test loader, read through its `batches`."""

    loader: Loader
    batch_size: int
    read_threads: int = 1
    processes: int = 0
    to_host: bool = False  # whether a GPU engine's batches are wanted as NumPy arrays
    # Each trial has its own patches, so that none profits from pages that another has read.
    starts: Iterator[int] = field(default_factory=lambda: itertools.count(_FAR, _FAR))

    @classmethod
    def of(cls, loader: Loader, batch_size: int, threads: int, cold: bool) -> "LoaderSource":
        return cls(as_found(watched(loader), cold), whole("batch_size", batch_size), threads)

    def __post_init__(self) -> None:
        self.kind, self.dim = kind_of(self.loader), f"{self.loader.spec.ndim}D"
        self.device, self.cold_cases = reader_of(self.loader).engine.device, cold_cases(self.loader)
        self.burst = self.thread_counts()[-1]
        if self.read_threads != AUTOTUNE:
            self.burst = whole("read_threads", self.read_threads)
        if self.processes:
            self.burst, self.ahead = self.processes, 2 * self.processes + 2
        self._with_workers: dict[str, Any] = {}  # kept, since processes are slow to start

    def thread_counts(self) -> list[int]:
        """1, 2, 4 and so on, up to the usable cores. A GPU engine always has one thread."""
        cores = max(usable_cores(), 2)
        return [1] if self.device else [*(2**n for n in range((cores - 1).bit_length())), cores]

    def dataset(self) -> Any:
        is_tensorflow = sys.modules["keras"].backend.backend() == "tensorflow"
        return self._endless("dataset") if is_tensorflow and self.kind == "train" else None

    def stream(self) -> Generator[Any, None, None]:
        if self.processes:
            yield from self._endless("batches")
        elif self.kind == "train":
            with self._endless("batches") as feed:
                yield from feed
        else:
            yield from self._batches(self.loader, _FAR, here=False)

    def waits(
        self, batches: int | None, seconds: float = math.inf, probe: Probe | None = None
    ) -> list[Wait]:
        made = self._batches(watched(self.loader, probe), batches, here=self.read_threads == 1)
        with closing(made):
            return take(made, math.inf, seconds)

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, BatchSource]]:
        if not self.device:
            counts = [count for count in self.thread_counts() if count != self.read_threads]
            for count in counts if thorough else counts[-1:]:
                yield f"read_threads={count}", replace(self, read_threads=count)
            if thorough and self.kind == "train" and _is_worth_processes(steps):
                yield f"processes={usable_cores()}", replace(self, processes=usable_cores())
        if (recipe := recipe_of(self.loader)) is None:
            return
        spatial, arrays = (list(map(name_of, flattened(s))) for s in (recipe.image, recipe.array))
        costliest = [name for _, name in steps.index if name in (*spatial, *arrays, "interpolate")]
        # An image step costs next to nothing itself, but decides what interpolating costs.
        names = [
            step
            for name in costliest[:COSTLIEST]
            for step in (spatial if name == "interpolate" else [name])
        ]
        for name in list(dict.fromkeys(names))[: None if thorough else 1]:
            reader = _with_recipe(reader_of(self.loader), without(recipe, name))
            yield f"without {name}", replace(self, loader=with_reader(self.loader, reader))

    def _feed(self, loader: Any, method: str, **options: Any) -> Any:
        """The result of the loader's `batches` or `dataset`, with this source's settings."""
        if self.kind != "test":
            options["shard"] = 0, 1
        if method == "batches" and self.device and not self.to_host:
            options["framework"] = "torch"
        return getattr(loader, method)(self.batch_size, read_threads=self.read_threads, **options)

    def _endless(self, method: str) -> Any:
        if method in self._with_workers:
            return self._with_workers[method]
        options = {"steps": _FAR, "start_step": next(self.starts), "processes": self.processes}
        feed = self._feed(self.loader, method, **options)
        return self._with_workers.setdefault(method, feed) if self.processes else feed

    def _batches(self, loader: Loader, count: int | None, here: bool) -> Generator[Any, None, None]:
        """The first `count` batches, or one pass. With `here` they are made on this thread."""
        parts: list[dict[str, Any]] = [{}]
        if self.kind == "test":
            parts = [{"case": case.id} for case in loader.cases]
        elif self.kind == "train":
            parts = [{"start_step": 0, "steps": count and whole("batches", count)}]
        left = math.inf if count is None else whole("batches", count)
        for options in parts if count is None else itertools.cycle(parts):
            with self._feed(loader, "batches", **options) as feed:
                maker = twin_of(feed)[1]
                for batch in map(maker.make_from, maker.pass_from(0)) if here else feed:
                    yield batch
                    if not (left := left - 1):
                        return


class BatchesSource(_ProbedSource):
    """A loader's `feed` and its maker, whose steps are timed on this thread, workers or not."""

    kind = "batches"

    def __init__(self, feed: Any, maker: BatchMaker, processes: int) -> None:
        self._feed, self._maker, self.in_workers = feed, maker, processes > 0
        self.device, self.dim = maker.reader.engine.device, f"{maker.reader.spec.ndim}D"
        self.burst = processes or usable_cores()
        self.ahead = 2 * self.burst

    def stream(self) -> Generator[Any, None, None]:
        return passes(self._feed)

    def waits(self, batches: int | None, seconds: float, probe: Probe) -> list[Wait]:
        maker = replace(self._maker, reader=watched_reader(self._maker.reader, probe))
        made = map(maker.make_from, passes(maker.pass_from(0)))
        return take(made, batches or default_count(maker), seconds)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        with super().untouched(), self._feed:  # which ends its workers
            yield


def _is_worth_processes(steps: pd.DataFrame) -> bool:
    """They take seconds to start, and help only if the steps hold the GIL."""
    return bool(steps["gil"].sum() > max(0.25 * steps["mean"].sum(), _HANDING_OVER))


def kind_of(loader: Any) -> str:
    """Which of the three loaders this is, as the tables name it."""
    if not isinstance(loader, Loader):
        raise TypeError(
            f"expected a TrainLoader, ValidationLoader or TestLoader, not {type(loader).__name__}. "
            "Pass the loader itself, without calling its `dataset`."
        )
    if isinstance(loader, TestLoader):
        return "test"
    return "train" if isinstance(loader, TrainLoader) else "validation"


def watched(loader: AnyLoader, probe: Probe | None = None) -> AnyLoader:
    """A copy of the loader with a probe, and with a different name for each step."""
    kind_of(loader)
    return with_reader(loader, watched_reader(reader_of(loader), probe))


def watched_reader(reader: PatchReader, probe: Probe | None) -> PatchReader:
    if isinstance(reader.planner, RandomPatches) and reader.planner.recipe is not None:
        reader = _with_recipe(reader, distinctly_named(reader.planner.recipe))
    return replace(reader, probe=probe)


def recipe_of(loader: Loader) -> Augmentation | None:
    planner = reader_of(loader).planner
    return planner.recipe if isinstance(planner, RandomPatches) else None


def _with_recipe(reader: PatchReader, recipe: Augmentation) -> PatchReader:
    assert isinstance(reader.planner, RandomPatches)
    return replace(reader, planner=replace(reader.planner, recipe=recipe))


def distinctly_named(recipe: Augmentation) -> Augmentation:
    """The same steps, with those that share a name as "Gamma", "Gamma #2" and so on."""
    names = StepNames()

    def named(step: Any) -> Any:
        if isinstance(step, OneOf):
            return replace(step, steps=[named(choice) for choice in step.steps])
        if (name := names(name_of(step))) == name_of(step):
            return step
        twin = copy.copy(step) if isinstance(step, Step) else lambda *patch: step(*patch)
        if not isinstance(step, Step):
            vars(twin)["margin"] = margin_of(step)
        object.__setattr__(twin, "__name__", name)
        return twin

    return _mapped(recipe, named)


def without(recipe: Augmentation, name: str) -> Augmentation:
    """The recipe without that step. In a `OneOf`, the other choices share its weight."""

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
