"""Many calls of routines in one, so that a thread gives up and retakes the GIL once for a batch.

With small patches, threads would otherwise spend their time on winning it back.
"""

from array import array
from collections.abc import Sequence
from struct import Struct
from typing import Any

import numpy as np

from segloader._core.buffers import BufferPool
from segloader._core.probe import Probe
from segloader._kernels.clock import clock_address, nanoseconds
from segloader._kernels.compiling import address, kernel
from segloader._kernels.routines import Routine, call_at
from segloader._kernels.simd import address_of, pointer

_HEADER = Struct("3q")  # a job's routine, and the words of its tuple and of its further numbers
_LEAST_ROOM = 1 << 20


class JobQueue:
    """For one thread. Jobs wait for `run`, and then go in their order."""

    def __init__(self, rooms: BufferPool, probe: Probe | None = None) -> None:
        self._rooms, self._probe = rooms, probe
        self._words: list[bytes] = []
        self._routines: list[Routine] = []
        self._alive: list[np.ndarray] = []  # the arrays that the jobs point to
        self._room = self._room_size = 0

    def hold(self, data: np.ndarray) -> int:
        """The address of a contiguous array, which is kept alive until the next `run` ends."""
        self._alive.append(data)
        return address(data)

    def room(self, size: int) -> int:
        """The address of that many bytes to work in, which all jobs up to the next `run` share."""
        if size > self._room_size:
            self._room_size = max(size, _LEAST_ROOM)
            block = self._rooms.allocate_at_least(self._room_size)
            self._room, self._room_size = self.hold(block), block.size
        return self._room

    def add(self, routine: Routine, given: tuple[Any, ...], numbers: Sequence[float] = ()) -> None:
        header = _HEADER.pack(routine.address(), len(given), len(numbers))
        self._words += header, routine.layout.pack(*given), array("d", numbers).tobytes()
        self._routines.append(routine)
        if self._probe:
            self._probe.queued()

    def run(self) -> None:
        if not self._routines:
            return
        words, routines = np.frombuffer(b"".join(self._words), np.int64), self._routines
        self._words, self._routines = [], []
        took = np.empty(len(routines), np.float64)

        def timed() -> Sequence[tuple[Any, float]]:
            run_jobs(words, clock_address(), took)
            return list(zip(routines, took.tolist(), strict=True))

        if self._probe:
            self._probe.run_queued(timed)
        else:
            run_jobs(words, 0, took)
        self._alive, self._room_size = [], 0


@kernel
def run_jobs(words: np.ndarray, clock: int, took: np.ndarray) -> None:
    """`clock` is `clock_address()` to find each job's seconds, and otherwise 0."""
    data, at = pointer(words), 0
    for job in range(took.size):
        began = nanoseconds(clock) if clock else 0
        numbers = at + 3 + data[at + 1]
        call_at(data[at], address_of(data, at + 3), address_of(data, numbers))
        at = numbers + data[at + 2]
        pointer(took)[job] = (nanoseconds(clock) - began) * 1e-9 if clock else 0
