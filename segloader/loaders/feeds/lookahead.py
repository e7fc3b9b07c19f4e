"""Making the batches that come next while the trainer works, on threads or in processes."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Protocol

from segloader._core.buffers import BufferPool
from segloader._core.checks import whole
from segloader.engines.base import Array
from segloader.loaders.batch_maker import BatchMaker
from segloader.loaders.feeds.forms import Form, Span

if TYPE_CHECKING:
    from segloader.loaders.feeds.processes import Order, Processes


class Crew(Protocol):
    """Who makes batches. `depth` is how many it should be asked for in advance."""

    depth: int

    def begin(self, number: int) -> Any: ...
    def finish(self, job: Any) -> list[Array]: ...
    def drop(self, job: Any) -> None: ...
    def close(self) -> None: ...


class Lookahead:
    """Gives any batch, and begins those after it for as long as they are asked for in order."""

    def __init__(self, maker: BatchMaker, crew: Crew) -> None:
        self._maker, self._crew, self.pid = maker, crew, os.getpid()
        self._lock = threading.Lock()
        self._jobs: dict[int, Any] = {}
        self._expected: int | None = None

    def make(self, number: int) -> list[Array]:
        crew, jobs = self._crew, self._jobs
        with self._lock:
            wanted = self._maker.onwards(number, crew.depth + 1)
            expected, self._expected = self._expected, wanted[1] if len(wanted) > 1 else None
            if expected not in (None, number):
                self._drop()
                wanted = wanted[:1]
            for each in wanted:
                if each not in jobs:
                    jobs[each] = crew.begin(each)
            job = jobs.pop(number)
        return crew.finish(job)

    def close(self) -> None:
        with self._lock:
            self._drop()
            self._crew.close()

    def _drop(self) -> None:
        while self._jobs:
            self._crew.drop(self._jobs.popitem()[1])


class ThreadCrew:
    """Its arrays are NumPy's, unless `stay` leaves them on the engine's device."""

    def __init__(self, maker: BatchMaker, form: Form, count: int, stay: bool) -> None:
        self._maker, self._form, self._stay, self._pool = maker, form, stay, BufferPool()
        self._threads = ThreadPoolExecutor(count, "segloader")
        self.depth = count + 1

    def begin(self, number: int) -> Future[list[Array]]:
        return self._threads.submit(self._make, number)

    def finish(self, job: Future[list[Array]]) -> list[Array]:
        return job.result()

    def drop(self, job: Future[list[Array]]) -> None:
        job.cancel()

    def close(self) -> None:
        self._threads.shutdown()

    def _make(self, number: int) -> list[Array]:
        arrays, form = self._maker.make(number), self._form
        if not self._stay:
            return form.applied(map(self._maker.reader.engine.to_numpy, arrays), self._pool)
        import torch

        return [
            (array.movedim(-1, 1) if first else array).to(
                getattr(torch, dtype.name), copy=True, memory_format=torch.contiguous_format
            )
            for array, first, dtype in zip(arrays, form.channels_first, form.dtypes, strict=True)
        ]


class ProcessCrew:
    def __init__(self, maker: BatchMaker, form: Form, processes: "Processes") -> None:
        from segloader.loaders.feeds.processes import AHEAD

        self._maker, self._form, self._processes = maker, form, processes
        self._spans: dict[int, list[Span]] = {}
        self.depth = AHEAD * processes.count

    def begin(self, number: int) -> "Order":
        return self._processes.order(self._maker.patches_of(number))

    def finish(self, job: "Order") -> list[Array]:
        block, count = self._processes.block(job), len(job.patches)
        if count not in self._spans:
            self._spans[count] = self._form.spans((count, *s.shape) for s in self._maker.slots)
        return [span.within(block) for span in self._spans[count]]

    def drop(self, job: "Order") -> None:
        job.is_wanted, job.outcome = False, None

    def close(self) -> None:
        self._processes.close()


def processes_for(maker: BatchMaker, framework: str, count: int) -> "Processes | None":
    """That many workers for the maker's batches, not yet started; None for none."""
    if not whole("processes", count, 0):
        return None
    from segloader.loaders.feeds.processes import Processes

    form = Form.of(maker.slots, framework)
    size = form.spans((maker.batch_size, *slot.shape) for slot in maker.slots)[-1].stop
    return Processes(maker.reader, form, size, int(count))
