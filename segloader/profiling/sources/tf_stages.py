"""A tf.data pipeline taken apart into stages, which can be put together again with changes.

TensorFlow has no public names for a dataset's parts. A stage that is not known here, or whose
parts are not where they are expected, stays whole with all that comes before it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeAlias
from unittest import mock

import tensorflow as tf

from segloader.loaders.feeds import tf_data, tf_internals
from segloader.profiling.sources.base import Names, name_of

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
