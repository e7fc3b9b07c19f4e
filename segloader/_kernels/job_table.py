"""The jobs of many patches, recorded at once and run later, a batch to a call.

The code that queues one patch's jobs is run once with columns in place of numbers. The arrays
that it writes to are placeholders. An address in one has that array's tag in its top byte, which
`run_table` replaces by where the patch's own array lies.
"""

import math
import mmap
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from segloader._core.buffers import BufferPool
from segloader._core.columns import greatest, is_column, where
from segloader._core.probe import Probe
from segloader._kernels.compiling import address
from segloader._kernels.jobs import (
    ChannelSpan,
    JobQueue,
    Routine,
    call_at,
    clock_address,
    nanoseconds,
    routine,
)
from segloader._kernels.simd import pointer_at

_TAG = 56  # bits below it
_ROOM, _ZEROS, _ARRAYS = 1, 2, 3


class Scanned(NamedTuple):
    """Stands for each patch's image or label. Its address and shape may be columns."""

    address: Any
    shape: tuple[Any, ...]
    dtype: np.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize


class Stretch(NamedTuple):
    """Part of a table, in which job j of row r has the number `r * jobs + j`.

    Each word of `program` has a constant, the start of the column to add, and whether it is an int.
    A job's first word is its routine, whose column says where it acts.
    """

    program: int
    starts: int  # of each job in `program`, and the end
    jobs: int
    columns: int
    row: int  # of the batch's first patch
    bases: int  # for each tag from 1, an address and the bytes from patch to patch
    words: int  # room for one job
    first: int
    stop: int
    clock: int = 0
    took: int = 0  # with a clock, int64 nanoseconds for each job


@routine(Stretch)
def run_table(given: Any, _: Any) -> None:
    part = given[0]
    program, starts = pointer_at(part.program, np.int64), pointer_at(part.starts, np.int64)
    columns, words = pointer_at(part.columns, np.int64), pointer_at(part.words, np.int64)
    bases = pointer_at(part.bases, np.int64)
    for number in range(part.first, part.stop):
        row, job = number // part.jobs, number % part.jobs
        start, place = starts[job], row - part.row
        if not columns[program[3 * start + 1] + row]:
            continue
        for k in range(start + 3, starts[job + 1]):
            word = program[3 * k] + columns[program[3 * k + 1] + row]
            tag = (word >> _TAG) * program[3 * k + 2]
            if tag > 0:
                word += bases[2 * tag - 2] + place * bases[2 * tag - 1] - (tag << _TAG)
            words[k - start - 3] = word
        began = nanoseconds(part.clock) if part.clock else 0
        call_at(program[3 * start], part.words, part.words + 8 * program[3 * start + 3])
        if part.clock:
            pointer_at(part.took, np.int64)[job] += nanoseconds(part.clock) - began


@dataclass
class _Entry:
    work: Any  # a routine, or whatever stands for a pause
    fields: list[Any]
    numbers: Sequence[Any]
    acts: np.ndarray
    owner: tuple[str, str]


class Recorder(JobQueue, BufferPool):
    """An engine's queue and pool, which note what it does for a column of patches.

    Attributes:
        owner: The profiler's stage and step for the jobs that are added next.
        is_left: The patches that the table leaves out.
    """

    def __init__(self, is_left: np.ndarray) -> None:
        self.is_left, self._acts, self.owner = is_left, ~is_left, ("", "")
        self.arrays: list[np.ndarray] = []
        self._ahead: list[_Entry] = []
        self._waiting: dict[ChannelSpan | None, list[_Entry]] = {}
        self._alive, self._room_size, self._zeros = [], 0, 0

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """A placeholder, for a batch of one. It takes addresses, but no memory."""
        addresses = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize)
        self.arrays.append(np.ndarray(shape, dtype, addresses))
        return self.arrays[-1]

    def hold(self, data: Any) -> Any:
        if isinstance(data, Scanned):
            return data.address
        for tag, array in enumerate(self.arrays, _ARRAYS):
            if data is array or data.base is array:
                return (tag << _TAG) + address(data) - address(array)
        return super().hold(data)

    def room(self, size: Any) -> int:
        self._room_size = max(self._room_size, greatest(where(self._acts, size, 0)))
        return _ROOM << _TAG

    def zeros(self, size: int) -> int:
        self._zeros = max(self._zeros, size)
        return _ZEROS << _TAG

    def each(self, *keys: Any) -> Iterator[tuple[Any, ...]]:
        outer = rest = self._acts
        while rest[row := rest.argmax()]:
            self._acts = rest
            for key in filter(is_column, keys):
                self._acts = self._acts & (key == key[row])
            rest = rest & ~self._acts
            yield tuple([key[row].item() if is_column(key) else key for key in keys])
        self._acts = outer

    def only(self, condition: Any) -> Iterator[None]:
        """Loops once, with jobs kept to those patches, if there are any."""
        outer, self._acts = self._acts, self._acts & condition
        if self._acts[self._acts.argmax()]:
            yield
        self._acts = outer

    def leaves_out(self) -> bool:
        self.is_left = self.is_left | self._acts
        return True

    def include_all(self) -> None:
        """Further jobs also act on the patches that were left out, once those have been made."""
        self._acts = np.ones_like(self._acts)

    def add(
        self,
        routine: Any,
        given: tuple[Any, ...],
        numbers: Sequence[float] = (),
        plane: ChannelSpan | None = None,
    ) -> None:
        """Anything other than a routine is a pause, which `Table.queued` gives back."""
        entry = _Entry(routine, list(given), numbers, self._acts, self.owner)
        if plane is not None:
            self._waiting.setdefault(plane, []).append(entry)
            return
        waiting = list(chain.from_iterable(self._waiting.values()))
        if any((other.acts & entry.acts).any() for other in reversed(waiting)):
            self._ahead, self._waiting = self._ahead + waiting, {}
        self._ahead.append(entry)

    def amend_last(self, plane: ChannelSpan, routines: Collection[Routine], value: int) -> None:
        is_last = self._acts
        for entry in reversed(self._waiting.get(plane, ())):
            if entry.work in routines:
                entry.fields[-1] = where(is_last, value, 0)
            else:
                is_last = is_last & ~entry.acts

    def run(self) -> None:
        raise RuntimeError("a step that takes columns may only queue its work")

    def table(self) -> "Table":
        entries = [*self._ahead, *chain.from_iterable(self._waiting.values())]
        return Table(entries, self._room_size, self._zeros, self._alive)


class Table:
    """What a `Recorder` noted. Any thread may run it."""

    def __init__(self, entries: list[_Entry], room: int, zeros: int, alive: Any) -> None:
        self._works = [(entry.work, entry.owner) for entry in entries]
        self._acts = np.array([entry.acts for entry in entries])
        self._room, self._zeros, self._alive = room, zeros, alive
        count, pauses = self._acts.shape[1], []
        packed, ints, offsets = list[bytes](), list[bool](), list[int]()
        columns = [np.zeros(count, np.int64)]
        for job, (entry, acts) in enumerate(zip(entries, self._acts, strict=True)):
            if not isinstance(entry.work, Routine):
                pauses += (np.flatnonzero(acts) * len(entries) + job).tolist()
                packed, offsets, ints = [*packed, bytes(8)], [*offsets, 0], [*ints, False]
                continue
            values = [*entry.fields, *entry.numbers]
            kinds = [kind == "q" for kind in entry.work.fields] + [False] * len(entry.numbers)
            ints += [False] * 3 + kinds
            offsets += [len(columns) * count, 0, 0]
            columns.append(acts)
            for k, value in enumerate(values):
                offsets.append(len(columns) * count if (varies := type(value) is np.ndarray) else 0)
                if varies:
                    column = value.astype(np.int64 if kinds[k] else np.float64, copy=False)
                    columns.append(column.view(np.int64))
                    values[k] = 0
            packed.append(entry.work.packer(len(entry.numbers))(*values))
        self._pauses, self._longest = sorted(pauses), max(map(len, packed)) + 63 & -64
        program = np.column_stack([np.frombuffer(b"".join(packed), np.int64), offsets, ints])
        starts = np.array([0, *accumulate(len(words) // 8 for words in packed)], np.int64)
        self._arrays = program, starts, np.concatenate(columns)
        self._head = address(program), address(starts), len(entries), address(self._arrays[2])

    def queued(
        self,
        queue: JobQueue,
        rows: range,
        arrays: Sequence[np.ndarray],
        probe: Probe | None,
    ) -> Iterator[tuple[int, Any]]:
        """Queue a batch's jobs, and give each pause on the way with its row.

        `arrays` take the placeholders' places. All patches share one whose length is 1.
        """
        jobs, bases = len(self._works), [0, 0]
        if self._zeros:
            bases[0] = address(zeros := np.zeros(self._zeros, np.uint8))
        for array in arrays:
            bases += address(array), array.strides[0] * (len(array) > 1)
        first, stop, pauses = rows.start * jobs, rows.stop * jobs, self._pauses
        for end in (*pauses[bisect_left(pauses, first) : bisect_left(pauses, stop)], stop):
            if probe:
                queue.run()
            words = queue.room(self._longest + self._room)
            given = np.array([words + self._longest, 0, *bases], np.int64)
            job = *self._head, rows.start, queue.hold(given), words, first, end
            if self._zeros:
                queue.hold(zeros)
            if probe:
                self._run_timed(job, first, end, probe)
            else:
                queue.add(run_table, (*job, 0, 0))
            if (first := end) < stop:
                yield end // jobs, self._works[end % jobs][0]

    def _run_timed(self, job: tuple[int, ...], first: int, stop: int, probe: Probe) -> None:
        rows, jobs = np.divmod(np.arange(first, stop), len(self._works))
        acting = np.unique(jobs[self._acts[jobs, rows]]).tolist()
        acting = [n for n in acting if isinstance(self._works[n][0], Routine)]
        for n in acting:
            probe.queued()
            probe.lap(*self._works[n][1])
        took = np.zeros(len(self._works), np.int64)

        def timed() -> list[tuple[Any, float]]:
            queue = JobQueue(BufferPool(spares=0))
            queue.add(run_table, (*job, clock_address(), address(took)))
            queue.run()
            return [(self._works[n][0], int(took[n]) * 1e-9) for n in acting]

        if acting:
            probe.run_queued(timed)
