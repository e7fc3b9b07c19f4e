"""Many calls of routines in one, so that a thread gives up and retakes the GIL once for a batch.

With small patches, threads would otherwise spend their time on winning it back.
"""

import sys
from collections.abc import Collection, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from segloader._core.buffers import BufferPool
from segloader._core.probe import Probe
from segloader._kernels.clock import clock_address, nanoseconds
from segloader._kernels.compiling import address, kernel
from segloader._kernels.routines import Routine, call_at
from segloader._kernels.simd import address_of, pointer

Plane = tuple[int, int]
"""The address and size of one channel of a patch."""

_LEAST_ROOM = 1 << 20


Job = tuple[int, Routine, bytes]
"""Its number in the order of `add`, its routine, and its words."""


class JobQueue:
    """For one thread. Jobs wait for `run`.

    They go in their order, except that those on one `plane` are drawn together, so that it is
    still in the CPU's cache for the next. No job passes one that names no plane.
    """

    def __init__(self, rooms: BufferPool, probe: Probe | None = None) -> None:
        self._rooms, self._probe = rooms, probe
        self._groups: list[list[Job]] = []
        self._planes: dict[Plane, list[Job]] = {}
        self._alive: list[np.ndarray] = []  # the arrays that the jobs point to
        self._count = self._room = self._room_size = 0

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

    def add(
        self,
        routine: Routine,
        given: tuple[Any, ...],
        numbers: Sequence[float] = (),
        plane: Plane | None = None,
    ) -> None:
        """A job with a `plane` writes to that alone, and to the room."""
        job = self._count, routine, routine.packers[len(numbers)](*given, *numbers)
        self._count += 1
        if plane is None:
            self._groups.append([job])
            self._planes.clear()
        elif group := self._planes.get(plane):
            group.append(job)
        else:
            self._groups.append(self._planes.setdefault(plane, [job]))
        if self._probe:
            self._probe.queued()

    def amend_last(self, plane: Plane, routines: Collection[Routine], value: int) -> bool:
        """If the plane's last job is one of these, put this value in its last word."""
        group = self._planes.get(plane)
        if group is None or group[-1][1] not in routines:
            return False
        number, routine, words = group[-1]
        group[-1] = number, routine, words[:-8] + value.to_bytes(8, sys.byteorder)
        return True

    def run(self) -> None:
        if not self._count:
            return
        jobs = list(chain.from_iterable(self._groups))
        self._groups, self._planes, self._count = [], {}, 0
        packed = b"".join(map(itemgetter(2), jobs))
        words, took = np.frombuffer(packed, np.int64), np.empty(len(jobs), np.float64)

        def timed() -> Sequence[tuple[Any, float]]:
            run_jobs(words, clock_address(), took)
            in_order = sorted(zip(jobs, took.tolist(), strict=True))
            return [(job[1], seconds) for job, seconds in in_order]

        if self._probe:
            self._probe.run_queued(timed)
        else:
            run_jobs(words, 0, took)
        self._alive, self._room_size = [], 0


@kernel
def run_jobs(words: np.ndarray, clock: int, took: np.ndarray) -> None:
    """`clock` is `clock_address()` to find each job's seconds, and otherwise 0.

    `words` are the jobs as `Routine.packers` give them.
    """
    data, at = pointer(words), 0
    for job in range(took.size):
        began = nanoseconds(clock) if clock else 0
        numbers = at + 3 + data[at + 1]
        call_at(data[at], address_of(data, at + 3), address_of(data, numbers))
        at = numbers + data[at + 2]
        pointer(took)[job] = (nanoseconds(clock) - began) * 1e-9 if clock else 0
