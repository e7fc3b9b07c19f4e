"""Kernels that are called by their address.

Numba compiles all that a kernel calls into it, once for each mix of types. A routine is compiled
alone, when it is first needed, and other routines can still call it without the GIL.

A routine is `function(given, data)`. `given[0]` is a named tuple of ints and floats, in which
arrays go by their addresses. `data` points to a job's further float64 numbers, or, for a routine
that reads a scan, to voxels of any type.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types

from segloader._kernels.compiling import callback, intrinsic

_NUMBERS = np.dtype(np.float64)
_I64, _ADDRESS = ir.IntType(64), ir.IntType(8).as_pointer()


class _Packers(dict[int, Callable[..., bytes]]):
    """For each count of further numbers, what turns a routine's fields and those into a job.

    A job is 64-bit words: the routine's address, the two counts, the fields and the numbers.
    """

    def __init__(self, make: Callable[[int], Callable[..., bytes]]) -> None:
        self._make = make

    def __missing__(self, count: int) -> Callable[..., bytes]:
        return self.setdefault(count, self._make(count))


class Routine:
    def __init__(self, arguments: Any, function: Callable[..., None]) -> None:
        kinds = get_type_hints(arguments).values()
        self.py_func = function
        self._fields = "".join("d" if kind is float else "q" for kind in kinds)
        self.packers = _Packers(self._packer)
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
        pack = struct.Struct(f"3q{self._fields}{count}d").pack
        return partial(pack, self.address(), len(self._fields), count)


def routine(arguments: Any) -> Callable[[Callable[..., None]], Routine]:
    """Define a routine that takes this named tuple."""
    return partial(Routine, arguments)


def variant(arguments: Any, function: Callable[..., None], *flags: bool) -> Routine:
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
        return context.get_dummy_value()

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
        return context.get_dummy_value()

    return types.none(types.int64, given, types.int64), lower
