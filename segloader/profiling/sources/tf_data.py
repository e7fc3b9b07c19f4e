"""A tf.data pipeline, timed stage by stage.

TensorFlow does not say what a dataset is made of, so `Pipeline` records the calls that build it.
To time the stages, the calls are repeated without any threads, and with a clock after each.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from cProfile import Profile
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple, TypeAlias

import pandas as pd
import tensorflow as tf

from segloader._core.process import calls, usable_cores
from segloader.profiling.meters.functions import Statistics, merged, statistics_of
from segloader.profiling.meters.stopwatch import Lap, Recording, Wait, lap_table, take
from segloader.profiling.meters.usage import ProcessMeter
from segloader.profiling.sources.base import (
    COSTLIEST,
    BatchSource,
    StepNames,
    default_count,
    name_of,
    passes,
)
from segloader.profiling.sources.loaders import BatchesSource

Dataset: TypeAlias = tf.data.Dataset
_SOURCE = "source"
_UNTIMED = ("prefetch", "with_options")
# Calls that are safe to repeat. `cache` is not: a changed copy would write to the same file.
_REPEATABLE = (
    *("map", "filter", "flat_map", "interleave", "shuffle", "repeat", "take", "skip"),
    *("batch", "padded_batch", "unbatch", "concatenate", *_UNTIMED),
)


class _Call(NamedTuple):
    """A call of one of a dataset's methods."""

    method: str
    name: str
    arguments: dict[str, Any]
    is_optional: bool  # whether its input could stand for its result

    def on(self, dataset: Dataset, **changes: Any) -> Dataset:
        return getattr(dataset, self.method)(**self.arguments | changes)

    def serially_on(self, dataset: Dataset) -> Dataset:
        if self.method in _UNTIMED:
            return dataset
        parallel = {"num_parallel_calls", "deterministic"} & set(self.arguments)
        return self.on(dataset, **dict.fromkeys(parallel))


class Pipeline:
    """A tf.data dataset that records the methods called on it, so that each can be timed.

    Wrap the start of a chain of calls, and pass the end to `diagnose`, `time_steps` or `profile`.
    `map`, `filter`, `shuffle`, `batch` and the like are each a step. Any other method, such as
    `cache`, is one step together with all that comes before it.

    Args:
        dataset: The start of the chain.

    Attributes:
        dataset: The plain dataset that the calls have built.

    Examples:
        >>> train = sl.TrainLoader("train.csv", sl.PatchSpec((8, 16, 16), num_classes=3))
        >>> pipeline = sl.profiling.Pipeline(train.dataset(2))
        >>> pipeline = pipeline.map(lambda x, y: (-x, y), name="negate")
        >>> steps = sl.profiling.time_steps(pipeline, batches=2)
        >>> "negate" in steps.index.get_level_values("step")
        True
    """

    def __init__(self, dataset: Dataset) -> None:
        if not isinstance(dataset, tf.data.Dataset):
            raise TypeError(
                f"a Pipeline starts from a tf.data.Dataset, not {type(dataset).__name__}"
            )
        self.dataset = self._start = dataset
        self._calls: tuple[_Call, ...] = ()
        self._is_cached = False

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or not inspect.isfunction(getattr(Dataset, method, None)):
            raise AttributeError(f"a Pipeline has no {method}: take its `dataset` first")

        def call(*args: Any, **options: Any) -> Any:
            dataset = getattr(self.dataset, method)(*args, **options)
            if not isinstance(dataset, tf.data.Dataset):
                return dataset
            longer = Pipeline(dataset)
            longer._is_cached = self._is_cached or method == "cache"
            if method in _REPEATABLE:
                given = inspect.signature(getattr(self.dataset, method)).bind(*args, **options)
                arguments = dict(given.arguments)
                function = arguments.get("map_func", arguments.get("predicate"))
                name = arguments.get("name") or (name_of(function) if function else method)
                made = _Call(method, name, arguments, _fits(self.dataset, dataset))
                longer._start, longer._calls = self._start, (*self._calls, made)
            return longer

        return call


@dataclass
class PipelineSource(BatchSource):
    """A dataset, and the calls that follow it. A plain dataset has none."""

    start: Dataset
    stages: Sequence[_Call]
    notes: tuple[str, ...] = ()

    kind = "tf.data"

    @classmethod
    def of(cls, given: Dataset | Pipeline) -> "PipelineSource":
        pipeline, names = given if isinstance(given, Pipeline) else Pipeline(given), StepNames()
        notes = []
        if pipeline is not given and not hasattr(given, "segloader_maker"):
            notes.append("The dataset was timed as one step. Build it in a Pipeline to see each.")
        if pipeline._is_cached:
            notes.append(
                "Unless its `cache` was full, these figures are for the first epoch. For the "
                "others, read the whole dataset once and measure again."
            )
        stages = [stage._replace(name=names(stage.name)) for stage in pipeline._calls]
        return cls(pipeline._start, stages, tuple(notes))

    def __post_init__(self) -> None:
        counts = [stage.arguments.get("num_parallel_calls") or 1 for stage in self.stages]
        self.burst = max([usable_cores(), *map(int, counts)])  # the start may have threads too
        buffers = [int(s.arguments["buffer_size"]) for s in self.stages if s.method == "prefetch"]
        self.ahead = min(max([2, *buffers]), 16)
        self._maker = getattr(self.start, "segloader_maker", None)  # if one of our loaders made it
        if self._maker is not None:
            self._own = BatchesSource(self.start, self._maker, self.start.segloader_processes)
        self._feed = self.start
        for stage in self.stages:  # anew, so that no shuffle of the user's moves on
            self._feed = stage.on(self._feed)

    def dataset(self) -> Dataset:
        return self._feed.repeat()

    def stream(self) -> Generator[Any, None, None]:
        return passes(self._feed)

    def laps(self, batches: int | None, seconds: float) -> tuple[list[Wait], pd.DataFrame]:
        made: list[list[Lap]] = []
        # The first batch fills the buffers of any shuffle, which later ones do not.
        waits = take(self._timed_stream(made), (batches or default_count(self._feed)) + 1, seconds)
        return waits[1:], _without_clocks(made[1:]) if waits[1:] else pd.DataFrame()

    def record(
        self, batches: int | None, seconds: float = math.inf, sample_gil: bool = True
    ) -> Recording:
        """If the start is a loader's dataset, the loader's own steps take its place."""
        run = super().record(batches, seconds, sample_gil)
        owners = run.laps.loc[run.laps["stage"] == _SOURCE, "batch"].to_numpy()
        if self._maker is None or not len(owners):
            return run
        own = self._own.record(len(owners), sample_gil=sample_gil).laps
        parts = own.assign(batch=owners[own["batch"]]), run.laps[run.laps["stage"] != _SOURCE]
        return run._replace(laps=pd.concat(parts, ignore_index=True))

    def _timed_stream(self, made: list[list[Lap]]) -> Iterator[Any]:
        """The batches, made without threads. For each, `made` gets a lap from every clock."""

        def with_clock(dataset: Dataset, stage: str, step: str) -> Dataset:
            def lap() -> bool:
                with calls:
                    made[-1].append((stage, step, meter.lap()))
                return True

            @tf.autograph.experimental.do_not_convert
            def passed(*element: Any) -> Any:
                tf.numpy_function(lap, [], tf.bool)
                # tf.data unpacks an element into arguments only if it is a plain tuple.
                return element if type(dataset.element_spec) is tuple else element[0]

            return dataset.map(passed)

        timed = with_clock(self._without_threads(), _SOURCE, _SOURCE)
        for stage in self.stages:
            if stage.method not in _UNTIMED:
                timed = with_clock(stage.serially_on(timed), stage.method, stage.name)
        options = tf.data.Options()
        options.autotune.enabled = False
        for name in ("apply_default_optimizations", "inject_prefetch", "map_parallelization"):
            setattr(options.experimental_optimization, name, False)
        made.append([])
        meter = ProcessMeter()
        for batch in passes(with_clock(timed, "clock", "").with_options(options)):
            yield batch
            made.append([])
            meter = ProcessMeter()

    def _without_threads(self) -> Dataset:
        """The start. If it is a loader's, each batch is made only when it is asked for."""
        if (maker := self._maker) is None:
            return self.start

        def batches() -> Iterator[Any]:
            for arrays in map(maker.make_from, maker.pass_from(0)):
                yield maker.pack(list(map(maker.reader.engine.to_numpy, arrays)))

        return Dataset.from_generator(batches, output_signature=self.start.element_spec)

    def profile(self, batches: int | None) -> Statistics:
        """cProfile cannot follow tf.data's threads, so each `map` is run eagerly on this one."""
        profile, count = Profile(), batches or default_count(self._feed)
        counts = self.record(count).laps["step"].value_counts()
        if self._maker is None:
            profile.runcall(take, self.stream(), count)
        own = {} if self._maker is None else self._own.profile(int(counts.get("clean up", 1)))
        inputs = self.start
        for stage in self.stages:
            if function := stage.arguments.get("map_func") if stage.method == "map" else None:
                for element in itertools.islice(passes(inputs), counts.get(stage.name, 0)):
                    profile.runcall(function, *(element if type(element) is tuple else [element]))
            inputs = stage.serially_on(inputs)
        return merged([own, statistics_of(profile)])

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, BatchSource]]:
        maps = {("map", stage.name): stage for stage in self.stages if stage.method == "map"}
        costliest = [maps[key] for key in steps.index if key in maps]
        if thorough and not (self.stages and self.stages[-1].method == "prefetch"):
            prefetch = _Call("prefetch", "prefetch", {"buffer_size": 2}, True)
            yield "prefetch(2)", replace(self, stages=[*self.stages, prefetch])
        for stage in costliest[: COSTLIEST if thorough else 1]:
            if stage is costliest[0] and not stage.arguments.get("num_parallel_calls"):
                parallel = stage.arguments | {"num_parallel_calls": tf.data.AUTOTUNE}
                changed = [s._replace(arguments=parallel) if s is stage else s for s in self.stages]
                yield f"num_parallel_calls=AUTOTUNE for {stage.name}", replace(self, stages=changed)
            if stage.is_optional:
                others = [each for each in self.stages if each is not stage]
                yield f"without {stage.name}", replace(self, stages=others)


def _fits(before: Dataset, after: Dataset) -> bool:
    """Whether the elements of `before` could stand for those of `after`."""
    specs = before.element_spec, after.element_spec
    try:
        fit = tf.nest.map_structure(lambda old, new: old.is_subtype_of(new), *specs)
    except (AttributeError, TypeError, ValueError):
        return False
    return all(tf.nest.flatten(fit))


def _without_clocks(made: list[list[Lap]]) -> pd.DataFrame:
    """A table of the laps, less what each clock took. A batch's last lap holds only a clock."""
    laps = lap_table((0, 0, each[:-1]) for each in made)
    clock = median(each[-1][2].seconds for each in made)
    parts = ["seconds", "cpu", "crowded", "waiting", "disk"]
    laps[parts] = laps[parts].mul((1 - clock / laps["seconds"]).clip(lower=0), axis=0)
    return laps
