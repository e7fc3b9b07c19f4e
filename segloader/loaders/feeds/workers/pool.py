"""Worker processes that make batches in shared memory.

loky starts them as new interpreters: nothing is forked, and the user's script is not run again.
Its executor is not used, because the threads and pickles behind each of its tasks would cost the
trainer more than all the rest. An order here is 32 bytes down a worker's own pipe.

The trainer comes here once a batch, with cold CPU caches, so every call on that path counts.
"""

import atexit
import itertools
import mmap
import os
import pickle
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import Pipe
from typing import Any, TypeVar

import numpy as np
from loky.backend import get_context

from segloader._core.process import calls, run_child
from segloader.loaders.batch_maker import BatchMaker
from segloader.loaders.feeds.batch_format import BatchFormat
from segloader.loaders.feeds.workers import transport
from segloader.loaders.feeds.workers.transport import SharedBlock, stow
from segloader.loaders.feeds.workers.worker import FAILED, NO_ORDER, ORDER, serve
from segloader.loaders.outputs import Span, aligned
from segloader.loaders.patch_reader import PatchReader

T = TypeVar("T")

_AHEAD = 2  # bursts of batches that each worker is asked for in advance
_HELD = 8  # batches that the trainer can hold at least, before further ones are copied
_PATIENCE = 2.0  # seconds that workers get to end by themselves


@dataclass(eq=False, slots=True)
class Job:
    """Patches that a worker has been asked for. The outcome is their arrays, or what went wrong."""

    patches: range
    spans: list[Span]
    worker: "_Worker"
    start: int
    outcome: list[np.ndarray] | BaseException | None = None
    is_wanted: bool = True


@dataclass(eq=False, slots=True)
class _Worker:
    process: Any
    connection: Any
    memory: mmap.mmap
    free: list[int]  # the starts of its unused blocks; the last is used first
    line: Any = None  # a `transport.OrderPipe`, once the worker has been sent all else
    orders: deque[Job] = field(default_factory=deque)
    loans: list[tuple[int, list[weakref.ref[np.ndarray]]]] = field(default_factory=list)

    def reclaim(self) -> None:
        """Take back the blocks whose arrays the trainer has let go of."""
        loans, self.loans = self.loans, []
        for loan in loans:
            for array in loan[1]:
                if array() is not None:
                    self.loans.append(loan)
                    break
            else:
                self.free.append(loan[0])


class ProcessPool:
    """`count` workers, whose batches take up to `size` bytes. Any thread may call this.

    A worker takes up to `burst` orders in one message, and answers them in one.
    They start when first needed and end with this object. After a failure they start anew.
    """

    def __init__(
        self, reader: PatchReader, form: BatchFormat, size: int, count: int, burst: int
    ) -> None:
        if reader.engine.device is not None:
            raise ValueError(
                f"the engine on {reader.engine.device} keeps its batches there, so worker "
                "processes cannot share them. Pass processes=0, or use engine='numba'."
            )
        self._reader, self._form, self._size, self.count = reader, form, aligned(size), count
        self.burst, self._lendable = burst, -(-_HELD // count) + burst
        self._blocks = (_AHEAD + 1) * burst + self._lendable
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessPool, (self._reader, self._form, self._size, self.count, self.burst)

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._workers: list[_Worker] = []
        self._turns = itertools.cycle(range(self.count))
        weakref.finalize(self, _stop, self._workers, self._pid).atexit = False
        _live.add(self)

    def start(self) -> None:
        self._guarded(self._start)

    def close(self) -> None:
        with self._lock:
            _stop(self._workers, self._pid)

    def order(self, batches: list[range], spans: list[Span]) -> list[Job]:
        return self._guarded(self._order, batches, spans)

    def arrays(self, order: Job) -> list[np.ndarray]:
        """An order's batch, which stays as it is while any view of one of its arrays lives."""
        outcome = self._guarded(self._outcome, order)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _guarded(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._pid != os.getpid():  # after a fork, the workers are still the parent's
            self._reset()
        with self._lock:
            try:
                return function(*arguments)
            except BaseException:  # Ctrl-C may have cut a message in two
                _stop(self._workers, self._pid)
                raise

    def _start(self) -> None:
        if self._workers:
            return
        try:
            parcel = stow((replace(self._reader, probe=None), self._form))
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(
                f"the loader cannot be sent to worker processes ({error}). Create that object "
                "inside the step or function that uses it, or pass processes=0."
            ) from error
        share = self._blocks * self._size
        shared = SharedBlock(self.count * share)
        self._parcel = parcel  # on Windows it must stay open until each worker has it
        # OpenBLAS would start a thread for each core in every worker.
        settings = {"OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", "1")}
        for number in range(self.count):
            ours, theirs = Pipe()
            with theirs:
                process = get_context("loky").Process(
                    target=run_child, args=(theirs, self._pid), daemon=True, env=settings
                )
                process.start()
            starts = range(number * share, (number + 1) * share, self._size)
            self._workers.append(_Worker(process, ours, shared.memory, list(starts)))
        for worker in self._workers:
            try:
                worker.connection.send(partial(serve, burst=self.burst))
                parcel.send(worker.connection, worker.process.pid)
                shared.send(worker.connection, worker.process.pid)
                worker.line = transport.offer(worker.connection, worker.process.pid)
            except OSError:
                raise _death(worker) from None
        parcel.seal()
        shared.seal()

    def _order(self, batches: list[range], spans: list[Span]) -> list[Job]:
        if not self._workers:
            self._start()
        worker = self._workers[next(self._turns)]
        worker.reclaim()
        while len(worker.free) < len(batches):
            self._receive(worker)
        orders, message = [], b""
        for patches in batches:
            orders.append(Job(patches, spans, worker, start := worker.free.pop()))
            message += ORDER.pack(start, start + self._size, patches.start, patches.stop)
        worker.orders.extend(orders)
        try:
            worker.line.write(message + NO_ORDER * (self.burst - len(batches)))
        except OSError:
            raise _death(worker) from None
        return orders

    def _outcome(self, order: Job) -> list[np.ndarray] | BaseException:
        if order.outcome is None and order.worker not in self._workers:  # it has been stopped
            (order,) = self._order([order.patches], order.spans)
        while order.outcome is None:
            self._receive(order.worker)
        outcome, order.outcome = order.outcome, None
        return outcome

    def _receive(self, worker: _Worker) -> None:
        """Wait for the worker's oldest order, and take those that come with it."""
        try:
            replies = worker.line.read(self.burst)
            for reply in replies:
                self._settle(worker, worker.connection.recv_bytes() if reply == FAILED else None)
        except (EOFError, OSError):
            raise _death(worker) from None
        if not replies:
            raise _death(worker)

    def _settle(self, worker: _Worker, report: bytes | None) -> None:
        order = worker.orders.popleft()
        if report is not None:
            order.outcome = pickle.loads(report)
        elif order.is_wanted:
            # Views refer to these arrays and no further, because no array stands behind them.
            arrays, watched = [], []
            for shape, dtype, start, _ in order.spans:
                arrays.append(array := np.ndarray(shape, dtype, worker.memory, order.start + start))
                watched.append(weakref.ref(array))
            if len(worker.loans) < self._lendable:
                order.outcome = arrays
                worker.loans.append((order.start, watched))
                return
            order.outcome = [array.copy() for array in arrays]
        worker.free.append(order.start)


class ProcessWorkers:
    """A pool as the `Workers` of one batch maker. A test loader's cases share their pool."""

    def __init__(self, maker: BatchMaker, form: BatchFormat, pool: ProcessPool) -> None:
        self._maker, self._form, self._pool = maker, form, pool
        self._spans = self._spans_of(maker.batch_size)
        self.burst, self.depth = pool.burst, _AHEAD * pool.count
        self.finish, self.close = pool.arrays, pool.close

    def begin(self, firsts: range) -> list[Job]:
        batches = list(map(self._maker.patches_from, firsts))
        size = len(batches[0])  # only an endless stream has bursts, and its batches are all full
        spans = self._spans if size == self._maker.batch_size else self._spans_of(size)
        return self._pool.order(batches, spans)

    def drop(self, job: Job) -> None:
        job.is_wanted, job.outcome = False, None

    def _spans_of(self, count: int) -> list[Span]:
        return self._form.spans((count, *slot.shape) for slot in self._maker.slots)


def _death(worker: _Worker) -> RuntimeError:
    worker.process.join(_PATIENCE)
    code, advice = worker.process.exitcode, "Pass processes=0 to see the fault in this process."
    how = f"with the exit code {code}"
    if code is not None and code < 0:
        how = f"by signal {-code} ({signal.strsignal(-code)})"
        if -code == signal.SIGKILL:
            advice = "That is usually for lack of memory: use fewer processes or smaller batches."
    patches = worker.orders[0].patches if worker.orders else None
    task = f", and did not deliver patches {patches.start} to {patches.stop - 1}" if patches else ""
    return RuntimeError(f"worker process {worker.process.pid} has ended {how}{task}. {advice}")


def _stop(workers: list[_Worker], owner: int) -> None:
    stopping, workers[:] = list(workers), []
    if owner != os.getpid():
        return
    for worker in stopping:
        with suppress(OSError), worker.connection:
            if worker.line is not None:
                with closing(worker.line):
                    worker.line.write(NO_ORDER)
        worker.orders.clear()
    deadline = time.monotonic() + _PATIENCE
    for worker in stopping:
        worker.process.join(max(deadline - time.monotonic(), 0))
        if worker.process.exitcode is None:
            with suppress(OSError):
                os.kill(worker.process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            worker.process.join()


_live: "weakref.WeakSet[ProcessPool]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    calls.close()  # or tf.data's threads would start the workers again
    for processes in list(_live):
        _stop(processes._workers, processes._pid)
