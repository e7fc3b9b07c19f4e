"""Opening each case once for a batch, and ahead of time where the disk is slow to answer.

A feed may have only as many threads as there are cores, so those must not wait for a file server.
Other threads then look at a batch's files all at once, and at those of a later batch meanwhile.
Such a look serves for a moment, and only while one batch follows another without a rest. So
whatever happens to an entry while no batch is being made is seen before its next patch.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, Self

from segloader.cache.fetching import Fetcher
from segloader.decoding.statistics import Voxels

LIFE = 0.25  # seconds for which a look at a slow disk serves
REST = 0.002  # seconds without a batch in the making after which none does
_THREADS = 32

Look = Future[Voxels | None]


class Batch:
    """Within this block, the thread opens each case of any store only once.

    Args:
        case_of: The case of a patch's number.
        numbers: The batch's patches.
        coming: Those of a batch that will soon follow, if the batches are a stream.
    """

    def __init__(
        self, case_of: Callable[[int], int], numbers: Sequence[int], coming: Sequence[int] = ()
    ) -> None:
        self.case_of, self.numbers, self.coming = case_of, numbers, coming
        self.opened: dict[tuple[object, int], Voxels] = {}  # by who opened it, and the case
        self.looks: dict[Opener, dict[int, Look]] = {}

    def __enter__(self) -> Self:
        self._outer, _thread.batch = _thread.batch, self  # a user's step may read another loader
        return self

    def __exit__(self, *error: object) -> None:
        _thread.batch = self._outer
        for opener in self.looks:
            opener.leave(self)
        self.opened.clear()


class _Thread(threading.local):
    batch: Batch | None = None
    opens = False


_thread = _Thread()


def current_batch() -> Batch | None:
    """The one that this thread is making."""
    return _thread.batch


def is_opening_thread() -> bool:
    """Whether this is one of the threads that a batch may wait for."""
    return _thread.opens


class Opener:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._start()

    def _start(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._threads: ThreadPoolExecutor | None = None
        self._looks: OrderedDict[int, tuple[float, Look]] = OrderedDict()  # the oldest first
        self._busy, self._rests_since = 0, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Opener, (self._fetcher,)

    def open(self, index: int) -> Voxels:
        if (batch := _thread.batch) is None:
            return self._fetcher.open(index)
        voxels = batch.opened.get((self, index))
        if voxels is None:
            pace = self._fetcher.pace
            if pace.slow_until and pace.is_slow() and self not in batch.looks:
                self._enter(batch)
            if batch.looks and (look := batch.looks.get(self, {}).get(index)):
                voxels = look.result()
            voxels = batch.opened[self, index] = voxels or self._fetcher.open(index)
        return voxels

    def leave(self, batch: Batch) -> None:
        with self._lock:
            self._busy, self._rests_since = self._busy - 1, perf_counter()
            if not batch.coming:
                self._looks.clear()

    def _enter(self, batch: Batch) -> None:
        if self._pid != os.getpid():  # a fork has left the threads behind
            self._start()
        cases = dict.fromkeys(map(batch.case_of, batch.numbers))
        later = dict.fromkeys(map(batch.case_of, batch.coming))
        with self._lock:
            now, looks = perf_counter(), self._looks
            if not later or (not self._busy and now > self._rests_since + REST):
                looks.clear()
                later = {}  # a loader that has time to rest need not hurry
            while looks and next(iter(looks.values()))[0] < now - LIFE:
                looks.popitem(last=False)
            self._busy += 1
            own = batch.looks[self] = {}
            try:
                for case in cases:
                    own[case] = looks[case][1] if case in looks else self._begin(case, now)
                for case in later:
                    if case not in looks or looks[case][0] < now - LIFE / 2:
                        self._begin(case, now)
            except RuntimeError:  # no thread can be started, as when Python is shutting down
                looks.clear()

    def _begin(self, case: int, now: float) -> Look:
        """A lost entry is left to the batch's own thread, which runs the user's functions."""
        self._threads = self._threads or ThreadPoolExecutor(
            _THREADS, "segloader-open", setattr, (_thread, "opens", True)
        )
        look = self._threads.submit(self._fetcher.from_entry, case)
        self._looks[case] = now, look
        self._looks.move_to_end(case)
        return look
