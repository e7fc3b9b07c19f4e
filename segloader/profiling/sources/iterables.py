"""A torch `DataLoader` or any other iterable of batches, with each transform timed apart."""

import math
import sys
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import pandas as pd

from segloader._core.checks import whole
from segloader._core.process import usable_cores
from segloader.profiling.meters.functions import Statistics
from segloader.profiling.meters.stopwatch import Spans, Wait, recorded_spans, take
from segloader.profiling.sources import transforms
from segloader.profiling.sources.base import (
    COSTLIEST,
    BatchSource,
    default_count,
    is_a,
    name_of,
    passes,
)
from segloader.profiling.sources.transforms import (
    TransformChange,
    keeping,
    rebuilt,
    with_transforms,
)

_END = object()
_PREFETCH = 2  # torch's default, in batches for each worker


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
        batches = passes(with_transforms(self._original, transforms.timing(spans)))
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
        for holder in transforms.holders_in(self._original):
            yield from vars(holder).values()

    def omissions(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, BatchSource]]:
        """Without each of the costliest transforms, if the batches then keep their shapes."""
        if any(map(transforms.stores_results, transforms.holders_in(self._original))):
            return
        names = [step for stage, step in steps.index if stage == transforms.TRANSFORM]
        shapes = _first_shapes(self) if len(names) > 1 else None
        for name in names[: COSTLIEST if thorough else 1] if shapes is not None else ():
            changed = type(self)(self._original, transforms.dropping(name))
            if _first_shapes(changed) == shapes:
                yield f"without {name}", changed


def _first_shapes(source: BatchSource) -> list[tuple[int, ...]] | None:
    try:
        with closing(source.stream()) as stream:
            return list(transforms.shapes_of(next(stream)))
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
        dataset = with_transforms(
            self._original.dataset, transforms.timing(spans), inner_workers=False
        )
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
