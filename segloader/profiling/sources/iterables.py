"""Any iterable of batches, with its transforms timed apart if it holds a `Compose`."""

import logging
import math
import random
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import pandas as pd

from segloader.profiling.meters import gil
from segloader.profiling.meters.functions import Statistics
from segloader.profiling.meters.stopwatch import (
    Recording,
    Spans,
    lap_table,
    recorded_spans,
    take,
    with_gil,
)
from segloader.profiling.meters.usage import Others
from segloader.profiling.sources.base import (
    DEAREST,
    Source,
    default_count,
    name_of,
    no_batches,
    passes,
)
from segloader.profiling.sources.transforms import (
    TRANSFORM,
    Change,
    dropping,
    holders_in,
    keeping,
    shapes_of,
    stores_results,
    timing,
    with_transforms,
)

_END = object()


class IterableSource(Source):
    kind = "iterable"
    ahead = 0
    in_workers = False
    """Whether the steps run in other processes, each with a GIL of its own."""

    def __init__(self, iterable: Any, change: Change = keeping, name: str | None = None) -> None:
        self._original, self._change, self._name = iterable, change, name or name_of(iterable)
        self.once = isinstance(iterable, Iterator)

    def stream(self) -> Generator[Any, None, None]:
        return passes(with_transforms(self._original, self._change))

    def timed_stream(self, spans: Spans) -> Generator[Any, None, None]:
        batches = passes(with_transforms(self._original, timing(spans)))
        while True:
            spans.enter("source", self._name)
            try:
                batch = next(batches, _END)
            finally:
                spans.leave()
            if batch is _END:
                return
            spans.finish()
            yield batch

    def record(self, batches: int | None, seconds: float = math.inf) -> Recording:
        others, count = Others(), batches or default_count(self._original)
        with (
            recorded_spans() as spans,
            gil.sampling(not self.in_workers) as looks,
        ):
            with closing(self.timed_stream(spans)) as stream:
                waits = take(stream, count, seconds)
            made = spans.results(len(waits))[0]
        if not made:
            raise no_batches(self.kind)
        laps = lap_table(made)
        laps = laps.assign(gil=0.0) if self.in_workers else with_gil(laps, looks)
        return Recording(laps, waits, busy=others.share())

    def profile(self, batches: int | None) -> Statistics:
        with recorded_spans(profile=True) as spans:
            with closing(self.timed_stream(spans)) as stream:
                count = len(take(stream, batches or default_count(self._original)))
            if not count:
                raise no_batches(self.kind)
            return spans.results(count)[1]

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, Source]]:
        if thorough:
            yield "reading ahead on a thread", _ReadAhead(self._original)
        yield from self.omissions(steps, thorough)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        with super().untouched(), ExitStack() as stack:
            for holder in holders_in(self._original):
                for value in vars(holder).values():
                    if isinstance(value, np.random.Generator):
                        bits = value.bit_generator
                        stack.callback(setattr, bits, "state", bits.state)
                    elif isinstance(value, np.random.RandomState):
                        stack.callback(value.set_state, value.get_state())
                    elif type(value) is random.Random:
                        stack.callback(value.setstate, value.getstate())
            yield

    def changed(self, change: Change) -> Source:
        return IterableSource(self._original, change)

    def omissions(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, Source]]:
        """Without each of the dearest transforms, if the batches then keep their shapes."""
        if any(map(stores_results, holders_in(self._original))):
            return
        names = [step for stage, step in steps.index if stage == TRANSFORM]
        shapes = _first_shapes(self) if len(names) > 1 else None
        for name in names[: DEAREST if thorough else 1] if shapes is not None else ():
            changed = self.changed(dropping(name))
            if _first_shapes(changed) == shapes:
                yield f"without {name}", changed


def _first_shapes(source: Source) -> list[tuple[int, ...]] | None:
    before = logging.root.manager.disable
    logging.disable()  # MONAI logs whole volumes when a batch fails
    try:
        with closing(source.stream()) as stream:
            return list(shapes_of(next(stream)))
    except Exception:  # later transforms need what the missing one made
        return None
    finally:
        logging.disable(before)


class _ReadAhead(IterableSource):
    ahead = 1

    def stream(self) -> Generator[Any, None, None]:
        with closing(super().stream()) as batches, ThreadPoolExecutor(1) as pool:
            coming = pool.submit(next, batches, _END)
            while (batch := coming.result()) is not _END:
                coming = pool.submit(next, batches, _END)
                yield batch
