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
from typing import Any, NamedTuple, TypeAlias, TypeVar

import pandas as pd
import tensorflow as tf

from segloader._core.probe import CONVERT, STAGES
from segloader._core.process import calls, usable_cores
from segloader.loaders.batch_maker import BatchMaker
from segloader.profiling.meters import gil
from segloader.profiling.meters.functions import Statistics, add, merge, statistics_of
from segloader.profiling.meters.stopwatch import (
    QUEUED,
    Mark,
    Recording,
    Stopwatch,
    TimedBatch,
    lap_table,
    laps_of,
    take,
    with_gil,
)
from segloader.profiling.meters.usage import MachineLoad, ProcessMeter, Usage
from segloader.profiling.sources.base import (
    COSTLIEST,
    BatchSource,
    StepNames,
    default_count,
    name_of,
    no_batches,
    passes,
)
from segloader.profiling.sources.loaders import made_with, profile_of

T = TypeVar("T")
Dataset: TypeAlias = tf.data.Dataset
_CLOCK = "clock"  # the stage of a lap that holds nothing but a reading of the clock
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
        >>> pipeline = Pipeline(train.dataset(2)).map(lambda x, y: (-x, y), name="negate")
        >>> steps = sl.profiling.time_steps(pipeline, batches=2)
        >>> "negate" in steps.index.get_level_values("step")
        True
    """

    def __init__(self, dataset: Dataset) -> None:
        if not isinstance(dataset, Dataset):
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
            if not isinstance(dataset, Dataset):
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
        if pipeline is not given and _maker_of(given) is None:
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
        self._feed = self.start
        for stage in self.stages:  # anew, so that no shuffle of the user's moves on
            self._feed = stage.on(self._feed)

    def dataset(self) -> Dataset:
        return self._feed.repeat()

    def stream(self) -> Generator[Any, None, None]:
        return passes(self._feed)

    def record(self, batches: int | None, seconds: float = math.inf) -> Recording:
        def run() -> Recording:
            relay, load = _Relay(), MachineLoad()
            count = batches or default_count(self._feed)
            with gil.sampling() as samples:
                # The first batch fills the buffers of any shuffle, which later ones do not.
                waits = take(self._timed_stream(relay), count + 1, seconds)[1:]
            if not waits:
                raise no_batches("dataset")
            laps = with_gil(lap_table(relay.made()), samples)
            if getattr(self.start, "segloader_processes", 0):  # each has a GIL of its own
                laps.loc[laps["stage"].isin(STAGES), "gil"] = 0.0
            return Recording(laps, waits, busy=load.share())

        return self.compiled(run)

    def _timed_stream(self, relay: "_Relay") -> Iterator[Any]:
        if (maker := _maker_of(self.start)) is not None:
            own = _on_demand(maker, self.start.element_spec, relay)
            timed = _with_clock(own, relay, CONVERT, "hand over")
        else:
            timed = _with_clock(self.start, relay, "source", "source")
        for stage in self.stages:
            if stage.method not in _UNTIMED:
                timed = _with_clock(stage.serially_on(timed), relay, stage.method, stage.name)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
        options.experimental_optimization.map_parallelization = False
        timed = _with_clock(timed, relay, _CLOCK, "").with_options(options)
        relay.begin()
        for batch in passes(timed):
            relay.end()
            yield batch
            relay.begin()

    def profile(self, batches: int | None) -> Statistics:
        """Each stage is a function of the profile, with the Python that it runs below it.

        cProfile cannot follow tf.data's threads, so a `map`'s function is run eagerly on this one.
        """
        laps, root = self.record(batches).laps, ("tf.data", 0, "batch")
        stats: Statistics = {}

        def add_stage(name: str, own: pd.DataFrame, count: int, python: Statistics) -> None:
            key, seconds = ("tf.data", 0, name), float(own["seconds"].sum())
            inside = merge(stats, python, key)
            figures = count, count, max(seconds - inside, 0), max(seconds, inside)
            add(stats, key, figures, {root: figures})
            add(stats, root, (0, 0, 0.0, figures[3]), {})

        first = laps[laps["stage"].isin([*STAGES, "source"])]
        count, python = int(first["step"].isin(["source", "clean up"]).sum()), {}
        if count and (maker := _maker_of(self.start)) is not None:
            python = profile_of(maker, count)
        add_stage("source", first, count, python)
        before = self.start
        for stage in self.stages:
            own = laps[(laps["stage"] == stage.method) & (laps["step"] == stage.name)]
            if len(own):
                name = stage.name if stage.name == stage.method else f"{stage.method}({stage.name})"
                add_stage(name, own, len(own), _eager_profile(stage, before, len(own)))
            before = stage.serially_on(before)
        add(stats, root, (*[int(laps["batch"].nunique())] * 2, 0.0, 0.0), {})
        return stats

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


def _maker_of(dataset: Dataset) -> BatchMaker | None:
    """The batch maker behind a dataset that is just as one of our loaders made it."""
    return getattr(dataset, "segloader_maker", None)


def _fits(before: Dataset, after: Dataset) -> bool:
    """Whether the elements of `before` could stand for those of `after`."""
    specs = before.element_spec, after.element_spec
    try:
        fit = tf.nest.map_structure(lambda old, new: old.is_subtype_of(new), *specs)
    except (AttributeError, TypeError, ValueError):
        return False
    return all(tf.nest.flatten(fit))


def _eager_profile(stage: _Call, inputs: Dataset, count: int) -> Statistics:
    if stage.method != "map":
        return {}
    profile, function = Profile(), stage.arguments["map_func"]
    for element in itertools.islice(passes(inputs), count):
        profile.runcall(function, *(element if type(element) is tuple else [element]))
    return statistics_of(profile)


def _with_clock(dataset: Dataset, relay: "_Relay", stage: str, step: str) -> Dataset:
    def lap() -> bool:
        with calls:
            relay.reading(stage, step)
        return True

    @tf.autograph.experimental.do_not_convert
    def passed(*element: Any) -> Any:
        tf.numpy_function(lap, [], tf.bool)
        # tf.data unpacks an element into a function's arguments only if it is a plain tuple.
        return element if type(dataset.element_spec) is tuple else element[0]

    return dataset.map(passed)


def _on_demand(maker: BatchMaker, spec: Any, relay: "_Relay") -> Dataset:
    """A loader's dataset that makes each batch only when it is asked for."""
    batches, flat = made_with(maker, relay), tf.nest.flatten(spec)

    def arrays() -> list[Any]:
        with calls:
            return list(map(maker.reader.engine.to_numpy, next(batches)))

    @tf.autograph.experimental.do_not_convert
    def batch(_: tf.Tensor) -> Any:
        tensors = tf.nest.flatten(tf.numpy_function(arrays, [], [each.dtype for each in flat]))
        shaped = map(tf.ensure_shape, tensors, (each.shape for each in flat))
        return tf.nest.pack_sequence_as(spec, list(shaped))

    return Dataset.range(len(maker)).map(batch)


class _Relay(Stopwatch):
    """A stopwatch for work that passes from thread to thread, and runs on one at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._ended: list[tuple[list[Mark], list[int]]] = []
        self.begin()

    def begin(self) -> None:
        self._marks: list[Mark] = []
        self._readings: list[int] = []  # which marks are by a clock between two stages
        self._meter = ProcessMeter()

    def end(self) -> None:
        self._ended.append((self._marks, self._readings))

    def lap(self, stage: str, step: Any) -> None:
        self._marks.append((stage, step, self._meter.lap()))

    def queued(self) -> None:
        self._marks.append(QUEUED)

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        self.lap(CONVERT, "hand over")
        arrays = make(*args)
        self.lap(CONVERT, "clean up")
        return arrays

    def reading(self, stage: str, step: str) -> None:
        self._readings.append(len(self._marks))
        self.lap(stage, step)

    def made(self) -> list[TimedBatch]:
        """All but the first batch, less what each clock itself took."""
        ended = self._ended[1:]
        own = median(marks[-1][2].seconds for marks, _ in ended)
        batches = []
        for marks, readings in ended:
            for place in readings:
                stage, step, usage = marks[place]
                marks[place] = stage, step, _less(usage, own)
            batches.append(TimedBatch(0, 0, list(laps_of(marks[:-1]))))
        return batches


def _less(usage: Usage, seconds: float) -> Usage:
    left = max(1 - seconds / usage.seconds, 0) if usage.seconds else 0
    parts = "seconds", "cpu", "crowded", "waiting", "disk"
    return usage._replace(**{name: getattr(usage, name) * left for name in parts})
