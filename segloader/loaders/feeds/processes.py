"""Worker processes that make batches in shared memory.

loky starts them as new interpreters: nothing is forked, and the user's script is not run again.
Its executor is not used, because the threads and pickles behind each of its tasks would cost the
trainer more than all the rest. An order here is 32 bytes down a worker's own pipe.
"""

import atexit
import itertools
import os
import pickle
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing import Pipe
from typing import Any, TypeVar

import numpy as np
from loky.backend import get_context

from segloader._core.child import run_child
from segloader._core.shutdown import calls
from segloader.loaders.feeds.forms import Form, aligned
from segloader.loaders.feeds.shared_memory import Segment, stow
from segloader.loaders.feeds.worker import ORDER, serve
from segloader.loaders.patch_reader import PatchReader

T = TypeVar("T")

AHEAD = 2  # batches that each worker is asked for in advance
HELD = 8  # batches that the trainer can hold at least, before further ones are copied
_PATIENCE = 2.0  # seconds that workers get to end by themselves


@dataclass(eq=False)
class Order:
    """Patches that a worker has been asked for. The outcome is their block, or what went wrong."""

    patches: range
    worker: "_Worker"
    start: int
    outcome: np.ndarray | BaseException | None = None
    is_wanted: bool = True


@dataclass(eq=False)
class _Worker:
    process: Any
    connection: Any
    memory: memoryview
    free: list[int]  # the starts of its unused blocks; the last is used first
    orders: deque[Order] = field(default_factory=deque)
    loans: dict[int, weakref.ref[np.ndarray]] = field(default_factory=dict)  # by start

    def reclaim(self) -> None:
        """Take back the blocks that the trainer has let go of."""
        for start in [start for start, block in self.loans.items() if block() is None]:
            del self.loans[start]
            self.free.append(start)


class Processes:
    """`count` workers, whose batches take up to `size` bytes. Any thread may call this.

    They start when first needed and end with this object. After a failure they start anew.
    """

    def __init__(self, reader: PatchReader, form: Form, size: int, count: int) -> None:
        if reader.engine.device is not None:
            raise ValueError(
                f"the engine on {reader.engine.device} keeps its batches there, so worker "
                "processes cannot share them. Pass processes=0, or use engine='numba'."
            )
        self._reader, self._form, self._size, self.count = reader, form, aligned(size), count
        self._lendable = -(-HELD // count) + 1
        self._blocks = AHEAD + 1 + self._lendable
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Processes, (self._reader, self._form, self._size, self.count)

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._workers: list[_Worker] = []
        self._turns = itertools.cycle(range(self.count))
        weakref.finalize(self, _stop, self._workers, self._pid).atexit = False
        _live.add(self)

    def start(self) -> None:
        self._guarded(lambda _: self._start(), None)

    def close(self) -> None:
        with self._lock:
            _stop(self._workers, self._pid)

    def order(self, patches: range) -> Order:
        return self._guarded(self._order, patches)

    def block(self, order: Order) -> np.ndarray:
        """The bytes of an order's batch, which stay as they are while any view of them lives."""
        outcome = self._guarded(self._outcome, order)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _guarded(self, function: Callable[[Any], T], argument: Any) -> T:
        if self._pid != os.getpid():  # after a fork, the workers are still the parent's
            self._reset()
        with self._lock:
            try:
                return function(argument)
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
        shared = Segment(self.count * share)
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
            self._workers.append(_Worker(process, ours, memoryview(shared.memory), list(starts)))
        for worker in self._workers:
            try:
                worker.connection.send(serve)
                parcel.send(worker.connection, worker.process.pid)
                shared.send(worker.connection, worker.process.pid)
            except OSError:
                raise _death(worker) from None
        parcel.seal()
        shared.seal()

    def _order(self, patches: range) -> Order:
        self._start()
        worker = self._workers[next(self._turns)]
        worker.reclaim()
        while not worker.free:
            self._receive(worker)
        order = Order(patches, worker, start := worker.free.pop())
        worker.orders.append(order)
        try:
            message = ORDER.pack(start, start + self._size, patches.start, patches.stop)
            worker.connection.send_bytes(message)
        except OSError:
            raise _death(worker) from None
        return order

    def _outcome(self, order: Order) -> np.ndarray | BaseException:
        if order.outcome is None and order.worker not in self._workers:  # it has been stopped
            order = self._order(order.patches)
        while order.outcome is None:
            self._receive(order.worker)
        outcome, order.outcome = order.outcome, None
        return outcome

    def _receive(self, worker: _Worker) -> None:
        """Wait for the worker's oldest order."""
        try:
            reply = worker.connection.recv_bytes()
        except (EOFError, OSError):
            raise _death(worker) from None
        order = worker.orders.popleft()
        if reply:
            order.outcome = pickle.loads(reply)
        elif order.is_wanted:
            # Views refer to `block` and no further, because a memoryview stands behind it.
            block = np.frombuffer(worker.memory[order.start : order.start + self._size], np.uint8)
            if len(worker.loans) < self._lendable:
                order.outcome, worker.loans[order.start] = block, weakref.ref(block)
                return
            order.outcome = block.copy()
        worker.free.append(order.start)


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
            worker.connection.send_bytes(b"")
        worker.orders.clear()
    deadline = time.monotonic() + _PATIENCE
    for worker in stopping:
        worker.process.join(max(deadline - time.monotonic(), 0))
        if worker.process.exitcode is None:
            with suppress(OSError):
                os.kill(worker.process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            worker.process.join()


_live: "weakref.WeakSet[Processes]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    calls.close()  # or tf.data's threads would start the workers again
    for processes in list(_live):
        _stop(processes._workers, processes._pid)
