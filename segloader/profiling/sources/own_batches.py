"""What a loader's `batches` returns."""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from segloader._core.probe import Probe
from segloader._core.process import usable_cores
from segloader.loaders.feeds.batches import Batches, twin_of
from segloader.profiling import gil
from segloader.profiling.function_statistics import Statistics
from segloader.profiling.machine import Others
from segloader.profiling.numba_monitoring import kernels_visible
from segloader.profiling.recording import Recording, take, with_gil
from segloader.profiling.running import watched_reader
from segloader.profiling.sources.base import Source, default_count, passes
from segloader.profiling.sources.own import Profiler
from segloader.profiling.stopwatch import DeviceStopwatch, Stopwatch


class BatchesSource(Source):
    """Its steps are timed on this thread, also if worker processes run them in training."""

    kind = "batches"

    def __init__(self, batches: Batches) -> None:
        self._twin, self._maker, self._processes = twin_of(batches)
        self._device = self._maker.reader.engine.device
        self.dim = f"{self._maker.reader.spec.ndim}D"
        self.burst = self._processes or usable_cores()
        self.ahead = 2 * self.burst

    def stream(self) -> Generator[Any, None, None]:
        return passes(self._twin)

    def _made(self, probe: Probe) -> Iterator[Any]:
        maker = replace(self._maker, reader=watched_reader(self._maker.reader, probe))
        is_endless = not isinstance(maker.patches, range)
        return map(maker.make, itertools.count() if is_endless else passes(maker.next_pass()))

    def record(self, batches: int | None, seconds: float = math.inf) -> Recording:
        def run() -> Recording:
            stopwatch = DeviceStopwatch(self._device) if self._device else Stopwatch(alone=True)
            others, count = Others(), batches or default_count(self._maker)
            with gil.sampling(not self._processes) as looks:
                waits = take(self._made(stopwatch), count, seconds)
            laps = stopwatch.laps()
            laps = laps.assign(gil=0.0) if self._processes else with_gil(laps, looks)
            return Recording(laps, waits, busy=others.share())

        return self.compiled(run)

    def profile(self, batches: int | None) -> Statistics:
        def run() -> Profiler:
            probe = Profiler(self._device)
            probe.left = count = batches or default_count(self._maker)
            with kernels_visible():
                take(self._made(probe), count)
            return probe

        return self.compiled(run).statistics()

    @contextmanager
    def untouched(self) -> Iterator[None]:
        with self._twin:
            yield
