"""A torch `DataLoader` or any other iterable of batches, with each transform timed apart."""

import copy
import math
import random
import sys
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import pandas as pd

from segloader._core.checks import whole
from segloader._core.process import usable_cores
from segloader.profiling.meters import gil
from segloader.profiling.meters.functions import Statistics
from segloader.profiling.meters.stopwatch import (
    Recording,
    Spans,
    recorded_spans,
    take,
    with_gil,
)
from segloader.profiling.meters.usage import MachineLoad
from segloader.profiling.sources import transforms
from segloader.profiling.sources.base import COSTLIEST, BatchSource, name_of, passes
from segloader.profiling.sources.transforms import Timed, TransformChange, keeping, with_transforms

_END = object()
_PREFETCH = 2  # torch's default, in batches for each worker


class IterableSource(BatchSource):
    """Any iterable. `change` is applied to each transform of a `Compose` inside it."""

    kind = "iterable"
    ahead = 0
    in_workers = False
    """Whether the steps run in other processes, each with a GIL of its own."""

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

    def record(self, batches: int | None, seconds: float = math.inf) -> Recording:
        load = MachineLoad()
        with gil.sampling(not self.in_workers) as samples:
            waits, laps, _ = self._read(batches, seconds, profile=False)
        laps = laps.assign(gil=0.0) if self.in_workers else with_gil(laps, samples)
        return Recording(laps, waits, busy=load.share())

    def profile(self, batches: int | None) -> Statistics:
        return self._read(batches, math.inf, profile=True)[2]

    def _read(self, batches: int | None, seconds: float, profile: bool) -> tuple[Any, ...]:
        with recorded_spans(profile) as spans:
            with closing(self.timed_stream(spans)) as stream:
                waits = take(stream, batches or self.default_count(self._original), seconds)
            if not waits:
                raise self.no_batches()
            return waits, *spans.results(len(waits))

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, BatchSource]]:
        if thorough:
            yield "reading ahead on a thread", _ReadAhead(self._original)
        yield from self.omissions(steps, thorough)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        with super().untouched(), ExitStack() as stack:
            for holder in transforms.holders_in(self._original):
                for value in vars(holder).values():
                    if isinstance(value, np.random.Generator):
                        bits = value.bit_generator
                        stack.callback(setattr, bits, "state", bits.state)
                    elif isinstance(value, np.random.RandomState):
                        stack.callback(value.set_state, value.get_state())
                    elif type(value) is random.Random:
                        stack.callback(value.setstate, value.getstate())
            yield

    def changed(self, change: TransformChange) -> BatchSource:
        return IterableSource(self._original, change)

    def omissions(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, BatchSource]]:
        """Without each of the costliest transforms, if the batches then keep their shapes."""
        if any(map(transforms.stores_results, transforms.holders_in(self._original))):
            return
        names = [step for stage, step in steps.index if stage == transforms.TRANSFORM]
        shapes = _first_shapes(self) if len(names) > 1 else None
        for name in names[: COSTLIEST if thorough else 1] if shapes is not None else ():
            changed = self.changed(transforms.dropping(name))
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
    kind = sys.modules["torch"].utils.data.DataLoader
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
        collate = self._original.collate_fn
        twin = self._twin(_TimedDataset(dataset, spans, ("dataset", name_of(dataset))))
        twin.collate_fn = _TimedCollate(collate, spans, ("collate", name_of(collate)))
        return passes(twin)

    def _twin(self, dataset: Any) -> Any:
        """A loader of the same class and settings. It starts workers of its own."""
        twin = copy.copy(self._original)
        vars(twin).update(dataset=dataset, _iterator=None, num_workers=self._workers)
        if self._workers:
            twin.prefetch_factor = twin.prefetch_factor or _PREFETCH
        return twin

    def changed(self, change: TransformChange) -> BatchSource:
        return DataLoaderSource(self._original, change)

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, BatchSource]]:
        cores, dataset = usable_cores(), self._original.dataset
        iterable = sys.modules["torch"].utils.data.IterableDataset
        # Each worker would read the whole of an iterable dataset, or fill a queue of its own.
        divides = not isinstance(dataset, iterable) and name_of(dataset) != "Queue"
        if divides and self._workers < cores:
            yield f"num_workers={cores}", DataLoaderSource(self._original, workers=cores)
        yield from self.omissions(steps, thorough)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        loader = self._original
        samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
        with super().untouched(), ExitStack() as stack:
            for owner in (loader, *samplers):
                if hasattr(generator := getattr(owner, "generator", None), "get_state"):
                    stack.callback(generator.set_state, generator.get_state())  # type: ignore[union-attr]
            yield


class _TimedDataset(Timed):
    """A `DataLoader` has noted which kind its dataset is, so one class serves for both."""

    __slots__ = ()

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, index: Any) -> Any:
        return self._spans.call(self._label, self._inner.__getitem__, index)

    def __getitems__(self, indices: list[Any]) -> Any:
        if at_once := getattr(self._inner, "__getitems__", None):
            return self._spans.call(self._label, at_once, indices)
        return [self[index] for index in indices]

    def __iter__(self) -> Iterator[Any]:
        items, end = iter(self._inner), object()
        while (item := self._spans.call(self._label, next, items, end)) is not end:
            yield item


class _TimedCollate(Timed):
    """A loader calls this last for each batch, also if it joins nothing."""

    __slots__ = ()

    def __call__(self, *args: Any, **options: Any) -> Any:
        batch = super().__call__(*args, **options)
        self._spans.finish()
        return batch
