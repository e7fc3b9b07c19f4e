"""Routines, and the queue that runs many of them in one call.

Numba compiles all that a kernel calls into it, once for each mix of types. A routine is compiled
alone, when it is first needed, and other routines call it by its address, without the GIL.

A routine is `function(given, data)`. `given[0]` is a named tuple of ints and floats, in which
arrays go by their addresses. `data` points to a job's further float64 numbers, or, for a routine
that reads a scan, to voxels of any type.

With the queue, a thread gives up and retakes the GIL once for a batch. With small patches, threads
would otherwise spend their time on winning it back.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial
from itertools import chain
from operator import itemgetter
from typing import Any, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types

from segloader._core.buffers import BufferPool
from segloader._core.probe import Probe
from segloader._kernels.compiling import address, callback, intrinsic, kernel
from segloader._kernels.simd import address_of, pointer

_NUMBERS = np.dtype(np.float64)
_I32, _I64, _ADDRESS = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()


class Routine:
    def __init__(self, arguments: Any, function: Callable[..., None]) -> None:
        kinds = get_type_hints(arguments).values()
        self.py_func = function
        self.fields = "".join("d" if kind is float else "q" for kind in kinds)
        self.packer = cache(self._packer)
        self._example = arguments(*(kind() for kind in kinds))
        self._compiled: dict[np.dtype, Any] = {}

    def address(self, dtype: np.dtype = _NUMBERS) -> int:
        """Of the code for `data` of that type."""
        found = self._compiled.get(dtype)
        if found is None:
            pointers = map(types.CPointer, (numba.typeof(self._example), numba.from_dtype(dtype)))
            found = self._compiled.setdefault(dtype, callback(self.py_func, tuple(pointers)))
        return found.address

    def _packer(self, count: int) -> Callable[..., bytes]:
        """What turns the routine's fields and `count` further numbers into a job.

        A job is 64-bit words: the routine's address, the two counts, the fields and the numbers.
        """
        pack = struct.Struct(f"3q{self.fields}{count}d").pack
        return partial(pack, self.address(), len(self.fields), count)


def routine(arguments: Any) -> Callable[[Callable[..., None]], Routine]:
    """Define a routine that takes this named tuple."""
    return partial(Routine, arguments)


def variant(arguments: Any, function: Callable[..., None], *flags: int) -> Routine:
    """A routine that is defined inside another function, whose `flags` are constants in it."""
    function.__qualname__ = function.__name__ + "".join(f"_{int(flag)}" for flag in flags)
    return Routine(arguments, function)  # numba names machine code and its file by that name


def _emit_call(builder: Any, routine: Any, *addresses: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_ADDRESS, _ADDRESS]).as_pointer()
    builder.call(
        builder.inttoptr(routine, kind), [builder.inttoptr(a, _ADDRESS) for a in addresses]
    )


@intrinsic
def call_at(_: Any, routine: Any, given: Any, data: Any) -> Any:
    """Call a routine. All three are addresses."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _emit_call(builder, *args)

    return types.none(types.int64, types.int64, types.int64), lower


@intrinsic
def call_with(_: Any, routine: Any, given: Any, data: Any) -> Any:
    """The same, for `given` as a named tuple of ints."""
    if not all(types.unliteral(kind) == types.int64 for kind in given):
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(args[1].type)
        builder.store(args[1], room)
        _emit_call(builder, args[0], builder.ptrtoint(room, _I64), args[2])

    return types.none(types.int64, given, types.int64), lower


_TIME_UTC = 1


@cache
def clock_address() -> int:
    """Where C's `timespec_get` lies in this process, for `nanoseconds`; 0 if it is not found."""
    library, name = ("ucrtbase", "_timespec64_get") if os.name == "nt" else (None, "timespec_get")
    try:
        return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


@intrinsic
def nanoseconds(_: Any, clock: Any) -> Any:
    """The time now. The address is an argument, since machine code outlives the process."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            time = builder.alloca(_I64, size=2)
        function = ir.FunctionType(_I32, [time.type, _I32]).as_pointer()
        builder.call(builder.inttoptr(args[0], function), [time, _I32(_TIME_UTC)])
        rest = builder.trunc(builder.load(builder.gep(time, [_I64(1)])), _I32)  # a C long
        return builder.add(builder.mul(builder.load(time), _I64(10**9)), builder.zext(rest, _I64))

    return types.int64(types.int64), lower


ChannelSpan = tuple[int, int]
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
        self._planes: dict[ChannelSpan, list[Job]] = {}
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

    def zeros(self, size: int) -> int:
        """The address of that many bytes of 0. Jobs must leave them so."""
        return self.hold(np.zeros(size, np.uint8))

    def each(self, *keys: Any) -> Iterable[tuple[Any, ...]]:
        """The values to branch on. For a column of patches, a `Recorder` gives each that occurs."""
        return (keys,)

    def leaves_out(self) -> bool:
        """Whether the patches at hand are to be made one by one. Only a `Recorder` says so."""
        return False

    def add(
        self,
        routine: Routine,
        given: tuple[Any, ...],
        numbers: Sequence[float] = (),
        plane: ChannelSpan | None = None,
    ) -> None:
        """A job with a `plane` writes to that alone, and to the room."""
        job = self._count, routine, routine.packer(len(numbers))(*given, *numbers)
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

    def amend_last(self, plane: ChannelSpan, routines: Collection[Routine], value: int) -> None:
        """Put this value in the last word of the plane's last jobs, while they are of these."""
        group = self._planes.get(plane, [])
        at = len(group)
        while at and group[at - 1][1] in routines:
            at -= 1
            number, routine, words = group[at]
            group[at] = number, routine, words[:-8] + value.to_bytes(8, sys.byteorder)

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

    `words` are the jobs as `Routine.packer` gives them.
    """
    data, at = pointer(words), 0
    for job in range(took.size):
        began = nanoseconds(clock) if clock else 0
        numbers = at + 3 + data[at + 1]
        call_at(data[at], address_of(data, at + 3), address_of(data, numbers))
        at = numbers + data[at + 2]
        pointer(took)[job] = (nanoseconds(clock) - began) * 1e-9 if clock else 0
