"""A torch `DataLoader`, with its steps timed inside its workers."""

import copy
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader, IterableDataset

from segloader._core.checks import whole
from segloader._core.process import usable_cores
from segloader.profiling.meters.stopwatch import Spans
from segloader.profiling.sources.base import Source, name_of, passes
from segloader.profiling.sources.iterables import IterableSource
from segloader.profiling.sources.transforms import Change, Timed, keeping, timing, with_transforms

_PREFETCH = 2  # torch's default, in batches for each worker


def batched(dataset: Any, batch_size: int) -> DataLoader:
    """The dataset in the loader that its own library would use."""
    packages = {each.__module__.partition(".")[0] for each in type(dataset).__mro__}
    kind = DataLoader
    if "monai" in packages:
        from monai.data import list_data_collate

        return kind(dataset, whole("batch_size", batch_size), collate_fn=list_data_collate)
    if "torchio" in packages:
        kind = sys.modules["torchio"].SubjectsLoader
    return kind(dataset, batch_size=whole("batch_size", batch_size))


class DataLoaderSource(IterableSource):
    kind = "DataLoader"

    def __init__(
        self, loader: DataLoader, change: Change = keeping, workers: int | None = None
    ) -> None:
        super().__init__(loader, change)
        self._workers = loader.num_workers if workers is None else workers
        self.in_workers, self.burst = self._workers > 0, max(self._workers, 1)
        self.ahead = self._workers * (loader.prefetch_factor or _PREFETCH)

    def stream(self) -> Generator[Any, None, None]:
        return passes(self._twin(with_transforms(self._original.dataset, self._change)))

    def timed_stream(self, spans: Spans) -> Generator[Any, None, None]:
        dataset = with_transforms(self._original.dataset, timing(spans), inner_workers=False)
        collate = self._original.collate_fn
        timed = _TimedStream if isinstance(dataset, IterableDataset) else _TimedItems
        twin = self._twin(timed(dataset, spans, ("dataset", name_of(dataset))))
        twin.collate_fn = _TimedCollate(collate, spans, ("collate", name_of(collate)))
        return passes(twin)

    def _twin(self, dataset: Any) -> DataLoader:
        """A loader of the same class and settings. It starts workers of its own."""
        twin = copy.copy(self._original)
        vars(twin).update(dataset=dataset, _iterator=None, num_workers=self._workers)
        if self._workers:
            twin.prefetch_factor = twin.prefetch_factor or _PREFETCH
        return twin

    def changed(self, change: Change) -> Source:
        return DataLoaderSource(self._original, change)

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, Source]]:
        cores, dataset = usable_cores(), self._original.dataset
        # Each worker would read the whole of an iterable dataset, or fill a queue of its own.
        divides = not isinstance(dataset, IterableDataset) and name_of(dataset) != "Queue"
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


class _TimedItems(Timed):
    __slots__ = ()

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, index: Any) -> Any:
        return self._timed(self._inner.__getitem__, index)

    def __getitems__(self, indices: list[Any]) -> Any:
        if at_once := getattr(self._inner, "__getitems__", None):
            return self._timed(at_once, indices)
        return [self[index] for index in indices]


class _TimedStream(Timed):
    __slots__ = ()

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Any]:
        items, end = iter(self._inner), object()
        while (item := self._timed(next, items, end)) is not end:
            yield item


class _TimedCollate(Timed):
    """A loader calls this last for each batch, also if it joins nothing."""

    __slots__ = ()

    def __call__(self, *args: Any, **options: Any) -> Any:
        batch = super().__call__(*args, **options)
        self._spans.finish()
        return batch
