"""A tf.data pipeline, timed stage by stage."""

import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from cProfile import Profile
from dataclasses import dataclass, replace
from importlib import import_module
from statistics import median
from typing import Any, TypeAlias, TypeVar
from unittest import mock

import pandas as pd
import tensorflow as tf

from segloader._core.probe import CONVERT, STAGES
from segloader._core.process import calls, usable_cores
from segloader.loaders.feeds import tf_internals
from segloader.loaders.feeds.tensorflow import dataset as tf_data
from segloader.loaders.feeds.tensorflow.dataset import positions_of
from segloader.profiling.meters import gil
from segloader.profiling.meters.functions import Statistics, add, merge, statistics_of
from segloader.profiling.meters.stopwatch import (
    QUEUED,
    Batch,
    Mark,
    Recording,
    Stopwatch,
    Wait,
    lap_table,
    laps_of,
    take,
    with_gil,
)
from segloader.profiling.meters.usage import Others, ProcessMeter, Usage
from segloader.profiling.running import watched_reader
from segloader.profiling.sources.base import (
    DEAREST,
    MOST_BATCHES,
    Names,
    Source,
    name_of,
    no_batches,
    passes,
)

Dataset: TypeAlias = tf.data.Dataset
AUTOTUNE = tf.data.AUTOTUNE
# For each class of dataset: the method that makes it, its function, and its arguments.
_RECIPES = {
    "Map": ("map", "_map_func", ()),
    "ParallelMap": ("map", "_map_func", ("num_parallel_calls",)),
    "Filter": ("filter", "_predicate", ()),
    "FlatMap": ("flat_map", "_map_func", ()),
    "Interleave": ("interleave", "_map_func", ("cycle_length", "block_length")),
    "ParallelInterleave": (
        "interleave",
        "_map_func",
        ("cycle_length", "block_length", "num_parallel_calls"),
    ),
    "Batch": ("batch", None, ("batch_size", "drop_remainder")),
    "ParallelBatch": ("batch", None, ("batch_size", "drop_remainder", "num_parallel_calls")),
    "PaddedBatch": (
        "padded_batch",
        None,
        ("batch_size", "padded_shapes", "padding_values", "drop_remainder"),
    ),
    "Shuffle": ("shuffle", None, ("buffer_size", "reshuffle_each_iteration")),
    "Repeat": ("repeat", None, ("count",)),
    "Take": ("take", None, ("count",)),
    "Skip": ("skip", None, ("count",)),
    "Prefetch": ("prefetch", None, ("buffer_size",)),
}
_TRANSPARENT = ("Options", "AssertCardinality")


@dataclass(frozen=True, eq=False)
class Stage:
    """`make(inputs, **arguments)` builds it again. A source is the user's own `dataset`."""

    method: str
    name: str
    dataset: Dataset
    inputs: tuple["Stage", ...]
    make: Callable[..., Dataset]
    arguments: dict[str, Any]

    def walk(self) -> Iterator["Stage"]:
        for each in self.inputs:
            yield from each.walk()
        yield self

    def built(self, build: Callable[["Stage", list[Dataset]], Dataset]) -> Dataset:
        return build(self, [each.built(build) for each in self.inputs])

    def again(self, inputs: list[Dataset], **changes: Any) -> Dataset:
        arguments = self.arguments | changes
        return self.make(inputs, **{k: v for k, v in arguments.items() if v is not None})


def stages_of(dataset: Dataset, names: Names | None = None) -> Stage:
    names = names or Names()
    kind = tf_internals.step_of(dataset)
    with suppress(AttributeError, ImportError, KeyError, RuntimeError, TypeError, ValueError):
        if tf_data.position_of(dataset) is None and maker_of(dataset) is None:
            if kind in _TRANSPARENT:
                return stages_of(tf_internals.inputs_of(dataset)[0], names)
            return _taken_apart(dataset, kind, names)
    title = "from_generator" if _is_from_generator(dataset) else kind
    title = "segloader" if tf_data.position_of(dataset) or maker_of(dataset) else title
    return Stage("source", names(title), dataset, (), lambda inputs: dataset, {})


def maker_of(dataset: Dataset) -> Any:
    """The batch maker behind a dataset that is just as one of our loaders made it."""
    return getattr(dataset, "segloader_maker", None)


def _taken_apart(dataset: Dataset, kind: str, names: Names) -> Stage:
    parts, inputs = vars(dataset), tf_internals.inputs_of(dataset)
    arguments: dict[str, Any] = {}
    make: Callable[..., Dataset]
    if kind == "Zip":
        method = title = "zip"
        make = lambda new: Dataset.zip(tf.nest.pack_sequence_as(parts["_datasets"], new))  # noqa: E731
    elif kind == "Concatenate":
        method = title = "concatenate"
        make = lambda new: new[0].concatenate(new[1])  # noqa: E731
    elif kind == "Unbatch":
        method = title = "unbatch"
        if tf_internals.step_of(inputs[0]) == "Restructured":  # `unbatch` adds two steps of its own
            inputs = tf_internals.inputs_of(tf_internals.inputs_of(inputs[0])[0])
        make = lambda new: new[0].unbatch()  # noqa: E731
    elif _is_from_generator(dataset):
        raise ValueError("a source")
    else:
        method, function, keys = _RECIPES[kind]
        arguments = {key: parts[f"_{key}"] for key in keys}
        if parts.get("_deterministic") == "false":
            arguments["deterministic"] = False
        first = [_traced(parts[function], inputs[0].element_spec)] if function else []
        title = _title(parts[function]) if function else method
        make = lambda new, **more: getattr(new[0], method)(*first, **more)  # noqa: E731
    if not all(
        map(_fits, *(tf.nest.flatten(d.element_spec) for d in (dataset, make(inputs, **arguments))))
    ):
        raise ValueError("it cannot be built again")
    before = tuple(stages_of(each, names) for each in inputs)
    return Stage(method, names(parts.get("_name") or title), dataset, before, make, arguments)


def _fits(spec: Any, other: Any) -> bool:
    return spec is other or bool(spec.is_compatible_with(other))


def _traced(wrapper: Any, spec: Any) -> Callable[..., Any]:
    """The graph that was traced from the user's function, whose closure may have changed since."""
    structure = import_module("tensorflow.python.data.util.structure")

    @tf.autograph.experimental.do_not_convert
    def call(*element: Any) -> Any:
        flat = wrapper.function(*structure.to_tensor_list(spec, whole_element(element, spec)))
        return structure.from_compatible_tensor_list(wrapper.output_structure, list(flat))

    return call


def whole_element(arguments: tuple[Any, ...], spec: Any) -> Any:
    """tf.data unpacks an element into a function's arguments only if it is a plain tuple."""
    return arguments if type(spec) is tuple else arguments[0]


def _title(wrapper: Any) -> str:
    """The function's name. A lambda takes that of the Python function that it calls, if any."""
    name = name_of(vars(wrapper)["_func"])
    with suppress(AttributeError, ImportError, KeyError, ValueError):
        for operation in wrapper.function.graph.get_operations() if name == "<lambda>" else ():
            if "PyFunc" in operation.type:
                called = _registry().get(operation.get_attr("token").decode())
                return name_of(getattr(called, "_func", called))
    return name


def _is_from_generator(dataset: Dataset) -> bool:
    function = getattr(getattr(dataset, "_map_func", None), "_func", None)
    return "from_generator." in getattr(function, "__qualname__", "")


def _registry() -> Any:
    return vars(import_module("tensorflow.python.ops.script_ops"))["_py_funcs"]


@contextmanager
def python_calls_through(call: Callable[..., Any]) -> Iterator[None]:
    """Make TensorFlow's threads enter Python by `call(function, *arguments)`, if that can be."""
    try:
        registry = type(_registry())
    except (ImportError, KeyError):
        yield
        return
    original = registry.__call__
    with mock.patch.object(registry, "__call__", lambda *arguments: call(original, *arguments)):
        yield


T = TypeVar("T")
_CLOCK = "clock"  # the stage of a lap that holds nothing but a reading of the clock


@dataclass
class PipelineSource(Source):
    original: Dataset
    last: Stage
    feed: Dataset
    """What training reads: a copy, so that no shuffle of the user's moves on."""

    kind = "tf.data"

    @classmethod
    def of(cls, dataset: Dataset) -> "PipelineSource":
        last = stages_of(dataset)
        return cls(dataset, last, last.built(Stage.again).with_options(dataset.options()))

    def __post_init__(self) -> None:
        stages = list(self.last.walk())
        counts = [int(stage.arguments.get("num_parallel_calls", 1)) for stage in stages]
        counts += [AUTOTUNE for stage in stages if maker_of(stage.dataset)]
        self.burst = max(usable_cores() if count == AUTOTUNE else count for count in counts)
        buffers = [
            int(each.arguments["buffer_size"]) for each in stages if each.method == "prefetch"
        ]
        self.ahead = min(max([2, *buffers]), 16)
        if any("Cache" in type(stage.dataset).__name__ for stage in stages):
            self.notes = (
                "Unless its `cache` was full, these figures are for the first epoch. For the "
                "others, read the whole dataset once and measure again.",
            )

    def dataset(self) -> Dataset:
        return self.feed.repeat()

    def stream(self) -> Generator[Any, None, None]:
        return passes(self.feed)

    def record(self, batches: int | None, seconds: float = math.inf) -> Recording:
        def run() -> Recording:
            relay, others = _Relay(), Others()
            with gil.sampling() as looks:
                waits = self._read(relay, batches, seconds)
            laps = with_gil(lap_table(relay.made()), looks)
            if any(getattr(each.dataset, "segloader_processes", 0) for each in self.last.walk()):
                laps.loc[laps["stage"].isin(STAGES), "gil"] = 0.0  # that of a worker, in training
            return Recording(laps, waits, busy=others.share())

        return self.compiled(run)

    def profile(self, batches: int | None) -> Statistics:
        def run() -> Statistics:
            relay = _ProfilingRelay()
            with python_calls_through(relay.profiled):
                self._read(relay, batches, math.inf)
            return relay.statistics

        return self.compiled(run)

    def _read(self, relay: "_Relay", batches: int | None, seconds: float) -> list[Wait]:
        def build(stage: Stage, inputs: list[Dataset]) -> Dataset:
            if stage.method == "prefetch":
                return inputs[0]
            if maker := maker_of(stage.dataset):
                own = _on_one_thread(maker, stage.dataset.element_spec, relay)
                return _with_clock(own, relay, CONVERT, "hand over")
            serial = stage.again(inputs, num_parallel_calls=None, deterministic=None)
            return _with_clock(serial, relay, stage.method, stage.name)

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
        options.experimental_optimization.map_parallelization = False
        timed = _with_clock(self.last.built(build), relay, _CLOCK, "").with_options(options)
        length = int(self.original.cardinality())
        count = batches or (min(length, MOST_BATCHES) if length > 0 else MOST_BATCHES)

        def stream() -> Iterator[Any]:
            relay.begin()
            for batch in passes(timed):
                relay.end()
                yield batch
                relay.begin()

        # The first batch fills the buffers of any shuffle, which later ones do not.
        waits = take(stream(), count + 1, seconds)[1:]
        if not waits:
            raise no_batches("dataset")
        return waits

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, Source]]:
        stages = {(stage.method, stage.name): stage for stage in self.last.walk()}
        dearest = [stages[key] for key in steps.index if key in stages and key[0] == "map"]
        if thorough and self.last.method != "prefetch":
            yield "prefetch(2)", replace(self, feed=self.feed.prefetch(2))
        for stage in dearest[: DEAREST if thorough else 1]:
            if stage is dearest[0] and "num_parallel_calls" not in stage.arguments:
                parallel = self._changed(stage, lambda s, new: s.again(new, num_parallel_calls=-1))
                parallel.burst = usable_cores()
                yield f"num_parallel_calls=AUTOTUNE for {stage.name}", parallel
            if _is_optional(stage):
                yield f"without {stage.name}", self._changed(stage, lambda s, new: new[0])

    def _changed(
        self, chosen: Stage, change: Callable[[Stage, list[Dataset]], Dataset]
    ) -> "PipelineSource":
        feed = self.last.built(lambda s, new: change(s, new) if s is chosen else s.again(new))
        return replace(self, feed=feed.with_options(self.original.options()))

    @contextmanager
    def untouched(self) -> Iterator[None]:
        with super().untouched(), ExitStack() as stack:
            for position in set(positions_of(self.original)):
                stack.callback(position.seek, position.upcoming - position.start)
            yield


def _is_optional(stage: Stage) -> bool:
    """Whether what goes into a stage could stand for what comes out."""
    before, after = stage.inputs[0].dataset.element_spec, stage.dataset.element_spec
    try:
        fit = tf.nest.map_structure(lambda old, new: old.is_subtype_of(new), before, after)
    except (AttributeError, TypeError, ValueError):
        return False
    return all(tf.nest.flatten(fit))


def _with_clock(dataset: Dataset, relay: "_Relay", stage: str, step: str) -> Dataset:
    def lap() -> bool:
        with calls:
            relay.reading(stage, step)
        return True

    @tf.autograph.experimental.do_not_convert
    def passed(*element: Any) -> Any:
        tf.numpy_function(lap, [], tf.bool)
        return whole_element(element, dataset.element_spec)

    return dataset.map(passed)


def _on_one_thread(maker: Any, spec: Any, relay: "_Relay") -> Dataset:
    """A loader's dataset, which makes each batch only when it is asked for."""
    maker, flat = replace(maker, reader=watched_reader(maker.reader, relay)), tf.nest.flatten(spec)
    is_endless = not isinstance(maker.patches, range)
    numbers = itertools.count() if is_endless else itertools.cycle(maker.next_pass())

    def arrays() -> list[Any]:
        with calls:
            return [maker.reader.engine.to_numpy(array) for array in maker.make(next(numbers))]

    @tf.autograph.experimental.do_not_convert
    def batch(_: tf.Tensor) -> Any:
        tensors = tf.nest.flatten(tf.numpy_function(arrays, [], [each.dtype for each in flat]))
        shaped = map(tf.ensure_shape, tensors, (each.shape for each in flat))
        return tf.nest.pack_sequence_as(spec, list(shaped))

    return Dataset.range(len(maker)).map(batch)


class _Relay(Stopwatch):
    """One line of laps, for work that passes from thread to thread."""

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
        return make(*args)

    def reading(self, stage: str, step: str) -> None:
        self._readings.append(len(self._marks))
        self.lap(stage, step)

    def made(self) -> list[Batch]:
        """All but the first batch, less what each clock itself took."""
        ended = self._ended[1:]
        own = median(marks[-1][2].seconds for marks, _ in ended)
        batches = []
        for marks, readings in ended:
            for place in readings:
                stage, step, usage = marks[place]
                marks[place] = stage, step, _less(usage, own)
            batches.append(Batch(0, 0, list(laps_of(marks[:-1]))))
        return batches


def _less(usage: Usage, seconds: float) -> Usage:
    left = max(1 - seconds / usage.seconds, 0) if usage.seconds else 0
    parts = "seconds", "cpu", "crowded", "waiting", "disk"
    return usage._replace(**{name: getattr(usage, name) * left for name in parts})


class _ProfilingRelay(_Relay):
    """Puts each stage in the profile as a function, with the Python that it runs below it."""

    _ROOT = "tf.data", 0, "batch"

    def __init__(self) -> None:
        super().__init__()
        self.statistics: Statistics = {}
        self._python: list[Profile] = []
        self._turn = threading.RLock()

    def profiled(self, function: Callable[..., T], *arguments: Any) -> T:
        profile, readings = Profile(), self._readings
        with self._turn:
            count, result = len(readings), profile.runcall(function, *arguments)
            if len(readings) == count:
                self._python.append(profile)
            else:  # it was a clock
                self._close_stage()
        return result

    def _close_stage(self) -> None:
        python, self._python = self._python, []
        stage, step, _ = self._marks[-1]
        seconds = sum(usage.seconds for _, _, usage in self._marks if usage)
        if self._ended and stage != _CLOCK:
            key = "tf.data", 0, step if stage in (step, "source") else f"{stage}({step})"
            inside = sum(merge(self.statistics, statistics_of(each), key) for each in python)
            figures = 1, 1, max(seconds - inside, 0), max(seconds, inside)
            add(self.statistics, key, figures, {self._ROOT: figures})
            add(self.statistics, self._ROOT, (0, 0, 0.0, figures[3]), {})
        elif self._ended:
            add(self.statistics, self._ROOT, (1, 1, 0.0, 0.0), {})
        self.begin()  # anew, so that this bookkeeping is not counted
