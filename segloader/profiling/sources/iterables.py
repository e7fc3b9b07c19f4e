"""A torch `DataLoader` or any other iterable of batches, with each transform timed apart.

The profiler reads copies of the datasets, in which each transform of a `Compose` can be changed.
MONAI, TorchIO and batchgeneratorsv2 all keep a `Compose`'s steps in the list `transforms`.
"""

import copy
import inspect
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import pandas as pd

from segloader._core.checks import whole
from segloader._core.process import usable_cores
from segloader.profiling.meters.functions import Statistics
from segloader.profiling.meters.stopwatch import Spans, Wait, recorded_spans, take
from segloader.profiling.sources.base import (
    COSTLIEST,
    BatchSource,
    StepNames,
    default_count,
    is_a,
    name_of,
    passes,
)

_END = object()
_PREFETCH = 2  # torch's default, in batches for each worker
TRANSFORM = "transform"
_DEPTH = 6
_SINGLE = ("transform", "_transform", "transforms", "target_transform")
_INSIDE = ("transform", "func", "function")

TransformChange = Callable[[Any, str], Any]
"""From a transform and its name to what takes its place, or None for nothing."""


def keeping(transform: Any, name: str) -> Any:
    return transform


class IterableSource(BatchSource):
    """Any iterable. `change` is applied to each transform of a `Compose` inside it."""

    kind = "iterable"
    ahead = 0

    def __init__(self, iterable: Any, change: TransformChange = keeping) -> None:
        self._original, self._change, self._name = iterable, change, name_of(iterable)
        self.once = isinstance(iterable, Iterator)

    def stream(self) -> Generator[Any, None, None]:
        return passes(with_transforms(self._original, self._change))

    def timed_stream(self, spans: Spans) -> Generator[Any, None, None]:
        batches = passes(with_transforms(self._original, timing(spans)))
        while (batch := spans.call(("source", self._name), next, batches, _END)) is not _END:
            spans.finish()
            yield batch

    def laps(self, batches: int | None, seconds: float) -> tuple[list[Wait], pd.DataFrame]:
        return self._read(batches, seconds, profile=False)[:2]

    def profile(self, batches: int | None) -> Statistics:
        return self._read(batches, math.inf, profile=True)[2]

    def _read(self, batches: int | None, seconds: float, profile: bool) -> tuple[Any, Any, Any]:
        with recorded_spans(profile) as spans:
            with closing(self.timed_stream(spans)) as stream:
                waits = take(stream, batches or default_count(self._original), seconds)
            if not waits:
                raise self.no_batches()
            return waits, *spans.results(len(waits))

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, BatchSource]]:
        if thorough:
            yield "reading ahead on a thread", _ReadAhead(self._original)
        yield from self.omissions(steps, thorough)

    def attributes(self) -> Iterator[Any]:
        for holder in holders_in(self._original):
            yield from vars(holder).values()

    def omissions(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, BatchSource]]:
        """Without each of the costliest transforms, if the batches then keep their shapes."""
        if any(map(stores_results, holders_in(self._original))):
            return
        names = [step for stage, step in steps.index if stage == TRANSFORM]
        shapes = _first_shapes(self) if len(names) > 1 else None
        for name in names[: COSTLIEST if thorough else 1] if shapes is not None else ():
            changed = type(self)(self._original, dropping(name))
            if _first_shapes(changed) == shapes:
                yield f"without {name}", changed


def _first_shapes(source: BatchSource) -> list[tuple[int, ...]] | None:
    try:
        with closing(source.stream()) as stream:
            return list(shapes_of(next(stream)))
    except Exception:  # later transforms need what the missing one made
        return None


class _ReadAhead(IterableSource):
    ahead = 1

    def stream(self) -> Generator[Any, None, None]:
        with closing(super().stream()) as batches, ThreadPoolExecutor(1) as pool:
            coming = pool.submit(next, batches, _END)
            while (batch := coming.result()) is not _END:
                coming = pool.submit(next, batches, _END)
                yield batch


def batched(dataset: Any, batch_size: int) -> Any:
    """The dataset in the loader that its own library would use."""
    packages = {each.__module__.partition(".")[0] for each in type(dataset).__mro__}
    kind = _torch().DataLoader
    if "monai" in packages:
        from monai.data import list_data_collate

        return kind(dataset, whole("batch_size", batch_size), collate_fn=list_data_collate)
    if "torchio" in packages:
        kind = sys.modules["torchio"].SubjectsLoader
    return kind(dataset, batch_size=whole("batch_size", batch_size))


class DataLoaderSource(IterableSource):
    """A torch `DataLoader`, whose steps are timed inside its workers."""

    kind = "DataLoader"

    def __init__(
        self, loader: Any, change: TransformChange = keeping, workers: int | None = None
    ) -> None:
        super().__init__(loader, change)
        self._workers = loader.num_workers if workers is None else workers
        self.in_workers, self.burst = self._workers > 0, max(self._workers, 1)
        self.ahead = self._workers * (loader.prefetch_factor or _PREFETCH)

    def stream(self) -> Generator[Any, None, None]:
        return passes(self._twin(with_transforms(self._original.dataset, self._change)))

    def timed_stream(self, spans: Spans) -> Generator[Any, None, None]:
        dataset = with_transforms(self._original.dataset, timing(spans), inner_workers=False)
        timed = _TimedIterable if _is_iterable(dataset) else _TimedDataset
        _torch().IterableDataset.register(_TimedIterable)
        collate = partial(_timed_collate, self._original.collate_fn, spans)
        return passes(self._twin(timed(dataset, spans), collate_fn=collate))

    def _twin(self, dataset: Any, **changes: Any) -> Any:
        """A loader of the same class and settings. It starts workers of its own."""
        if _is_iterable(dataset):
            changes |= {"sampler": None, "batch_sampler": None}
        elif self._original.batch_sampler is not None:  # which stands for these three
            changes |= {"sampler": None, "batch_size": 1, "drop_last": False}
        changes |= {"dataset": dataset, "shuffle": None, "num_workers": self._workers}
        return rebuilt(self._original, _torch().DataLoader, **changes)

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, BatchSource]]:
        cores, dataset = usable_cores(), self._original.dataset
        # Each worker would read the whole of an iterable dataset, or fill a queue of its own.
        divides = not _is_iterable(dataset) and not is_a(dataset, "torchio.Queue")
        if divides and self._workers < cores:
            yield f"num_workers={cores}", DataLoaderSource(self._original, workers=cores)
        yield from self.omissions(steps, thorough)


def _torch() -> Any:
    return sys.modules["torch"].utils.data


def _is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, _torch().IterableDataset)


class _TimedDataset:
    """Times a dataset. Attributes are the dataset's own, since a `worker_init_fn` may set them."""

    __slots__ = ("_inner", "_spans")

    def __init__(self, inner: Any, spans: Spans) -> None:
        object.__setattr__(self, "_inner", inner)
        object.__setattr__(self, "_spans", spans)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner, self._spans)

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, index: Any) -> Any:
        return self._timed(self._inner.__getitem__, index)

    def __getitems__(self, indices: list[Any]) -> Any:
        if at_once := getattr(self._inner, "__getitems__", None):
            return self._timed(at_once, indices)
        return [self[index] for index in indices]

    def _timed(self, function: Any, *args: Any) -> Any:
        return self._spans.call(("dataset", name_of(self._inner)), function, *args)


class _TimedIterable(_TimedDataset):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._inner)
        while (item := self._timed(next, items, _END)) is not _END:
            yield item


def _timed_collate(collate: Any, spans: Spans, items: Any) -> Any:
    """A loader calls this last for each batch, also if it joins nothing."""
    batch = spans.call(("collate", name_of(collate)), collate, items)
    spans.finish()
    return batch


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
