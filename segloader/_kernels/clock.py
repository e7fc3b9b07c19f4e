"""A clock that kernels can read, so that they can be timed without the GIL."""

import ctypes
import os
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from segloader._kernels.compiling import intrinsic

_I32, _I64 = ir.IntType(32), ir.IntType(64)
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
