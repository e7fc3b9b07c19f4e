"""Making the batches that come next while the trainer works, on threads or in processes."""

import math
import os
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from segloader._core.buffers import BufferPool
from segloader._core.checks import whole
from segloader.engines.base import Array
from segloader.loaders.batch_maker import BatchMaker, Position
from segloader.loaders.outputs import Slot

ALIGNMENT = 64  # TensorFlow and JAX copy an array that does not start on such a boundary


class Span(NamedTuple):
    """An array's place in a block."""

    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    stop: int

    def within(self, block: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, block, self.start)


@dataclass(frozen=True)
class Form:
    """For each of a batch's arrays, whether its channels go first, and its type."""

    channels_first: tuple[bool, ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, slots: Sequence[Slot], framework: str) -> "Form":
        is_torch, dtypes = framework == "torch", [np.dtype(slot.dtype) for slot in slots]
        return cls(
            tuple(is_torch and slot.has_channels for slot in slots),
            tuple(np.dtype(np.int64) if is_torch and t.kind in "iu" else t for t in dtypes),
        )

    def views(self, arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
        """The arrays with their axes in order, not yet contiguous or of the right type."""
        pairs = zip(arrays, self.channels_first, strict=True)
        return [np.moveaxis(array, -1, 1) if first else array for array, first in pairs]

    def applied(self, arrays: Iterable[np.ndarray], pool: BufferPool) -> list[np.ndarray]:
        """Contiguous arrays of this form. No two share memory, so each may be changed in place."""
        result: list[np.ndarray] = []
        for view, dtype in zip(self.views(arrays), self.dtypes, strict=True):
            is_shared = any(np.may_share_memory(view, other) for other in result)
            if view.dtype == dtype and view.flags.c_contiguous and not is_shared:
                result.append(view.reshape(-1).reshape(view.shape))  # plain strides on axes of 1
            else:
                result.append(pool.empty(view.shape, dtype))
                result[-1][...] = view
        return result

    def spans(self, shapes: Iterable[tuple[int, ...]]) -> list[Span]:
        """One after another, for arrays that have these shapes with their channels last."""
        spans, start = [], 0
        for shape, first, dtype in zip(shapes, self.channels_first, self.dtypes, strict=True):
            shape = (shape[0], shape[-1], *shape[1:-1]) if first else shape
            spans.append(Span(shape, dtype, start, start + math.prod(shape) * dtype.itemsize))
            start = aligned(spans[-1].stop)
        return spans


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


if TYPE_CHECKING:
    from segloader.loaders.feeds.workers.pool import Order, Processes

# Bytes up to which batches go to a worker in pairs. They may be so quick to make that one message
# for each would limit how many workers a trainer can keep busy.
_SMALL = 2**23


class Crew(Protocol):
    """Who makes batches.

    It is asked for up to `burst` of them at once, and for `depth` such bursts in advance.
    """

    burst: int
    depth: int

    def begin(self, numbers: range) -> Sequence[Any]: ...
    def finish(self, job: Any) -> list[Array]: ...
    def drop(self, job: Any) -> None: ...
    def close(self) -> None: ...


class Lookahead:
    """Gives any batch, and begins those after it for as long as they are asked for in order."""

    def __init__(self, maker: BatchMaker, crew: Crew) -> None:
        self._maker, self._crew, self.pid = maker, crew, os.getpid()
        self._lock = threading.Lock()
        self._jobs: deque[Any] = deque()  # for the numbers from `_expected` up to `_unbegun`
        self._expected: int | None = None
        self._unbegun, self._stride, self._end = 0, maker.shard[1], maker.end

    def make(self, number: int) -> list[Array]:
        crew, jobs = self._crew, self._jobs
        with self._lock:
            expected, self._expected = self._expected, None
            if number != expected:
                self._drop()
                self._unbegun = number
            if expected in (None, number):
                while len(jobs) <= crew.depth * crew.burst and self._unbegun < self._end:
                    self._begin(crew.burst)
            else:
                self._begin(1)
            job = jobs.popleft()
            if number + self._stride < self._end:
                self._expected = number + self._stride
        return crew.finish(job)

    def close(self) -> None:
        with self._lock:
            self._drop()
            self._expected = None
            self._crew.close()

    def _begin(self, count: int) -> None:
        first, stop = self._unbegun, min(self._unbegun + count * self._stride, self._end)
        self._jobs.extend(self._crew.begin(range(first, stop, self._stride)))
        self._unbegun = stop

    def _drop(self) -> None:
        while self._jobs:
            self._crew.drop(self._jobs.pop())


class ThreadCrew:
    """Its arrays are NumPy's, unless `stay` leaves them on the engine's device."""

    def __init__(self, maker: BatchMaker, form: Form, count: int, stay: bool) -> None:
        self._maker, self._form, self._stay, self._pool = maker, form, stay, BufferPool()
        self._threads = ThreadPoolExecutor(count, "segloader")
        self.burst, self.depth = 1, count + 1

    def begin(self, numbers: range) -> list[Future[list[Array]]]:
        return [self._threads.submit(self._make, number) for number in numbers]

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
        from segloader.loaders.feeds.workers.pool import AHEAD

        self._maker, self._form, self._processes = maker, form, processes
        self._size, self._spans = maker.batch_size, self._spans_of(maker.batch_size)
        self.burst, self.depth = processes.burst, AHEAD * processes.count

    def begin(self, numbers: range) -> list["Order"]:
        batches = list(map(self._maker.patches_of, numbers))
        size = len(batches[0])  # only an endless stream has bursts, and its batches are all full
        spans = self._spans if size == self._size else self._spans_of(size)
        return self._processes.order(batches, spans)

    def finish(self, job: "Order") -> list[Array]:
        return self._processes.arrays(job)

    def _spans_of(self, count: int) -> list[Span]:
        return self._form.spans((count, *slot.shape) for slot in self._maker.slots)

    def drop(self, job: "Order") -> None:
        job.is_wanted, job.outcome = False, None

    def close(self) -> None:
        self._processes.close()


def processes_for(maker: BatchMaker, framework: str, count: int) -> "Processes | None":
    """That many workers for the maker's batches, not yet started; None for none."""
    if not whole("processes", count, 0):
        return None
    from segloader.loaders.feeds.workers.pool import Processes

    form = Form.of(maker.slots, framework)
    size = form.spans((maker.batch_size, *slot.shape) for slot in maker.slots)[-1].stop
    burst = 2 if size <= _SMALL and isinstance(maker.patches, Position) else 1
    return Processes(maker.reader, form, size, int(count), burst)
