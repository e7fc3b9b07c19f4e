"""Making the batches that come next while the trainer works, on threads or in processes."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Protocol

from segloader._core.buffers import BufferPool
from segloader._core.checks import whole
from segloader._core.process import usable_cores
from segloader.engines.base import Array
from segloader.loaders.base import AUTOTUNE
from segloader.loaders.batch_maker import BatchMaker
from segloader.loaders.feeds.batch_format import BatchFormat

if TYPE_CHECKING:
    from segloader.loaders.feeds.workers.pool import ProcessPool

_MOST_THREADS = 8  # more only wait for the GIL, and each holds a batch
_SMALL = 2**23  # bytes up to which batches go to a process in pairs, to save messages
_Job = tuple[Future[list[list[Array]]], int]  # a burst, and a batch's place in it


class Workers(Protocol):
    """Threads or processes that make batches.

    They are asked for up to `burst` batches at once, and for `depth` such bursts in advance.
    """

    burst: int
    depth: int

    def begin(self, firsts: range) -> Sequence[Any]: ...
    def finish(self, job: Any) -> list[Array]: ...
    def drop(self, job: Any) -> None: ...
    def close(self) -> None: ...


class Lookahead:
    """Gives any batch, and begins those after it for as long as they are asked for in order."""

    def __init__(self, maker: BatchMaker, workers: Workers) -> None:
        self._workers, self._lock, self.pid = workers, threading.Lock(), os.getpid()
        self._jobs: deque[Any] = deque()  # for the batches from `_expected` up to `_unbegun`
        self._expected: int | None = None
        self._unbegun, self._stride, self._end = 0, maker.stride, maker.end

    def make(self, first: int) -> list[Array]:
        """The batch that begins with this patch."""
        workers, jobs = self._workers, self._jobs
        with self._lock:
            expected, self._expected = self._expected, None
            if first != expected:
                self._drop()
                self._unbegun = first
            if expected in (None, first):
                while len(jobs) <= workers.depth * workers.burst and self._unbegun < self._end:
                    self._begin(workers.burst)
            else:
                self._begin(1)
            job = jobs.popleft()
            if first + self._stride < self._end:
                self._expected = first + self._stride
        return workers.finish(job)

    def close(self) -> None:
        with self._lock:
            self._drop()
            self._expected = None
            self._workers.close()

    def _begin(self, count: int) -> None:
        first, stop = self._unbegun, min(self._unbegun + count * self._stride, self._end)
        self._jobs.extend(self._workers.begin(range(first, stop, self._stride)))
        self._unbegun = stop

    def _drop(self) -> None:
        while self._jobs:
            self._workers.drop(self._jobs.pop())


class ThreadWorkers:
    """Their arrays are NumPy's, unless `on_device` leaves them on the engine's device."""

    def __init__(self, maker: BatchMaker, form: "BatchFormat", count: int, on_device: bool) -> None:
        self._maker, self._form, self._on_device = maker, form, on_device
        self._threads, self._buffers = ThreadPoolExecutor(count, "segloader"), BufferPool()
        self.burst, self.depth = maker.burst, count + 1

    def begin(self, firsts: range) -> list[_Job]:
        burst = self._threads.submit(self._make, firsts)
        return [(burst, place) for place in range(len(firsts))]

    def finish(self, job: _Job) -> list[Array]:
        return job[0].result()[job[1]]

    def drop(self, job: _Job) -> None:
        if job[1] == 0:  # so nobody waits for any of its burst
            job[0].cancel()

    def close(self) -> None:
        self._threads.shutdown()

    def _make(self, firsts: range) -> list[list[Array]]:
        return list(map(self._formed, self._maker.make_burst(firsts)))

    def _formed(self, arrays: list[Array]) -> list[Array]:
        form = self._form
        if not self._on_device:
            return form.applied(map(self._maker.reader.engine.to_numpy, arrays), self._buffers)
        import torch

        return [
            (array.movedim(-1, 1) if moved else array).to(
                getattr(torch, dtype.name), copy=True, memory_format=torch.contiguous_format
            )
            for array, moved, dtype in zip(arrays, form.channels_first, form.dtypes, strict=True)
        ]


def workers_for(
    maker: BatchMaker, framework: str, threads: int, pool: "ProcessPool | None"
) -> Workers:
    """The pool's processes if there is one, and otherwise threads."""
    form = BatchFormat.of(maker.slots, framework)
    if pool is not None:
        from segloader.loaders.feeds.workers.pool import ProcessWorkers

        return ProcessWorkers(maker, form, pool)
    if maker.reader.engine.device is not None:
        return ThreadWorkers(maker, form, 1, framework == "torch")
    return ThreadWorkers(maker, form, thread_count(threads), False)


def thread_count(read_threads: int) -> int:
    if checked_threads(read_threads) != AUTOTUNE:
        return int(read_threads)
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # torchrun's ranks share a machine's cores
    cores = usable_cores() // max(int(ranks) if ranks.isdecimal() else 1, 1)
    return min(max(cores, 1), _MOST_THREADS)


def process_pool(maker: BatchMaker, framework: str, count: int) -> "ProcessPool | None":
    """That many worker processes for the maker's batches, not yet started; None for none."""
    if not whole("processes", count, 0):
        return None
    from segloader.loaders.feeds.workers.pool import ProcessPool

    form = BatchFormat.of(maker.slots, framework)
    size = form.spans((maker.batch_size, *slot.shape) for slot in maker.slots)[-1].stop
    burst = 2 if size <= _SMALL and maker.position else 1
    return ProcessPool(maker.reader, form, size, int(count), burst)


def checked_threads(read_threads: int) -> int:
    if read_threads == AUTOTUNE:
        return AUTOTUNE
    return whole("read_threads, unless it is AUTOTUNE,", read_threads)
