"""Copies of other libraries' datasets, in which each transform of a `Compose` can be changed.

MONAI, TorchIO and batchgeneratorsv2 all keep a `Compose`'s steps in the list `transforms`.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from segloader.profiling.meters.stopwatch import Spans
from segloader.profiling.sources.base import StepNames, is_a, name_of

TRANSFORM = "transform"
_DEPTH = 6
_SINGLE = ("transform", "_transform", "transforms", "target_transform")
_INSIDE = ("transform", "func", "function")

TransformChange = Callable[[Any, str], Any]
"""From a transform and its name to what takes its place, or None for nothing."""


def timing(spans: Spans) -> TransformChange:
    """The change that times each transform.

    MONAI and TorchIO treat a transform according to its class, so one that is an object becomes an
    object of a subclass. Functions are wrapped.
    """

    def change(transform: Any, name: str) -> Any:
        kind, label = type(transform), (TRANSFORM, name)
        if not inspect.isfunction(kind.__call__) or not hasattr(transform, "__dict__"):
            return partial(spans.call, label, transform)
        twin = _of_timed_subclass(kind, spans, label)
        vars(twin).update(vars(transform))
        return twin

    return change


def _of_timed_subclass(kind: Any, spans: Spans, label: tuple[str, str]) -> Any:
    """An empty object of a subclass whose calls are timed. It can be sent to worker processes."""

    def call(self: Any, *args: Any, **options: Any) -> Any:
        return spans.call(label, kind.__call__, self, *args, **options)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _of_timed_subclass, (kind, spans, label), vars(self)

    methods = {"__call__": call, "__reduce_ex__": reduce}
    return kind.__new__(type(kind)(kind.__name__, (kind,), methods))


def dropping(dropped: str) -> TransformChange:
    return lambda transform, name: None if name == dropped else transform


def keeping(transform: Any, name: str) -> Any:
    return transform


def with_transforms(holder: Any, change: TransformChange, inner_workers: bool = True) -> Any:
    """A copy of a dataset whose transforms are changed copies; the dataset itself if it has none.

    Its data are shared. Without `inner_workers`, TorchIO's `Queue` works in the calling process.
    """
    return _Copier(change, inner_workers).holder(holder, _DEPTH)


def holders_in(thing: Any) -> list[Any]:
    """A dataset or a loader, and those inside it."""
    copier = _Copier(keeping, True)
    copier.holder(thing, _DEPTH)
    return list(copier.originals.values())


def stores_results(holder: Any) -> bool:
    """Whether a changed copy would write its results where the original reads them, as in MONAI."""
    return any(vars(holder).get(name) for name in ("cache_dir", "runtime_cache"))


def rebuilt(original: Any, base: type, **changes: Any) -> Any:
    """A new object like the original, made by the constructor of its class `base`.

    It has the original's settings apart from the `changes`, and none of its running state.
    """
    names = [name for name in inspect.signature(base).parameters if hasattr(original, name)]
    twin = object.__new__(type(original))
    base.__init__(twin, **{name: getattr(original, name) for name in names} | changes)  # type: ignore[misc]
    vars(twin).update(vars(original) | vars(twin))  # what a subclass has added
    return twin


class _Copier:
    def __init__(self, change: TransformChange, inner_workers: bool) -> None:
        self._change, self._inner_workers, self._names = change, inner_workers, StepNames()
        self._done: dict[int, Any] = {}
        self.originals: dict[int, Any] = {}

    def holder(self, thing: Any, depth: int) -> Any:
        # A copy's `__del__` would close the files, or stop the workers, of the original.
        if not depth or not _is_a_holder(thing) or hasattr(type(thing), "__del__"):
            return thing
        if id(thing) in self._done:
            return self._done[id(thing)]
        self._done[id(thing)] = self.originals[id(thing)] = thing
        if is_a(thing, "torchio.Queue"):
            dataset = self.holder(thing.subjects_dataset, depth - 1)
            own = {
                "num_workers": thing.num_workers * self._inner_workers,
                "start_background": False,
            }
            twin = rebuilt(thing, sys.modules["torchio"].Queue, subjects_dataset=dataset, **own)
            self._done[id(thing)] = twin
            return twin
        found = {name: self._attribute(name, old, depth) for name, old in vars(thing).items()}
        if all(new is vars(thing)[name] for name, new in found.items()):
            return thing
        twin = self._done[id(thing)] = object.__new__(type(thing))
        for name, value in found.items():
            vars(twin)[name] = copy.copy(value) if type(value) in (list, dict, set) else value
        return twin

    def _attribute(self, name: str, value: Any, depth: int) -> Any:
        if _is_compose(value):
            if id(value) not in self._done:
                self._done[id(value)] = self._transform(_copied(value, self.originals))
            return self._done[id(value)]
        if name in _SINGLE and callable(value):
            changed = self._transform(_copied(value, self.originals))
            return value if changed is None else changed
        if type(value) in (list, tuple) and value and _is_a_holder(value[0]):
            parts = [self.holder(each, depth - 1) for each in value]
            same = all(new is old for new, old in zip(parts, value, strict=True))
            return value if same else type(value)(parts)
        return self.holder(value, depth - 1)

    def _transform(self, transform: Any) -> Any:
        if not _is_compose(transform):
            return self._change(transform, self._names(_title(transform)))
        twin, steps = copy.copy(transform), list(map(self._transform, transform.transforms))
        if hasattr(twin, "weights"):  # a choice, whose weights go by position
            pairs = zip(transform.transforms, steps, strict=True)
            steps = [old if new is None else new for old, new in pairs]
        twin.transforms = type(twin.transforms)(step for step in steps if step is not None)
        return twin


def _copied(transform: Any, shared: dict[int, Any]) -> Any:
    """With random generators of its own, if it allows that. The `shared` objects go by their id."""
    try:
        return copy.deepcopy(transform, dict(shared))
    except Exception:  # whatever a user's object raises
        return transform


def _is_compose(thing: Any) -> bool:
    steps: Any = getattr(thing, "__dict__", {}).get("transforms")
    return callable(thing) and type(steps) in (list, tuple) and all(map(callable, steps))


def _is_a_holder(thing: Any) -> bool:
    """Whether this may be a dataset or a loader. Arrays, dicts and the like are data."""
    kind = type(thing)
    gives = any(hasattr(kind, name) for name in ("__getitem__", "__iter__", "__next__"))
    if not gives or not hasattr(thing, "__dict__") or isinstance(thing, dict | list | tuple):
        return False
    is_array = hasattr(kind, "__array__") or hasattr(kind, "dtype")
    return not is_array and not kind.__module__.startswith(("segloader.", "tensorflow."))


def _title(transform: Any) -> str:
    """Wrappers that only draw, or only call a function, take the name of what is inside."""
    own = name_of(transform)
    for name in _INSIDE if own.startswith(("RandomTransform", "Lambda", "RandLambda")) else ():
        inner = getattr(transform, "__dict__", {}).get(name)
        inner = inner[0] if type(inner) is tuple and inner else inner  # MONAI has one for each key
        if callable(inner) and (title := _title(inner)) != "<lambda>":
            return title
    return own


def shapes_of(batch: Any) -> Iterator[tuple[int, ...]]:
    """The shapes of a batch's arrays, to tell whether a changed pipeline is still of use."""
    if hasattr(batch, "__array__"):
        yield tuple(batch.shape)
    elif isinstance(batch, dict | list | tuple):
        parts: Iterable[Any] = batch.values() if isinstance(batch, dict) else batch
        for part in parts:
            yield from shapes_of(part)
