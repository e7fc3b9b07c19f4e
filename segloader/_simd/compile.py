"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba.extending


def kernel(function: Callable[..., Any], *, nogil: bool = True) -> Any:
    """Compile on first use, to run without the GIL, and keep the machine code on disk."""
    try:
        return numba.njit(function, nogil=nogil, error_model="numpy", cache=True)
    except RuntimeError:  # no folder can be written to: compile once per process instead
        return numba.njit(function, nogil=nogil, error_model="numpy")


def intrinsic(function: Callable[..., Any]) -> Any:
    """Define a function of LLVM instructions. Callers leave out its first argument."""
    return numba.extending.intrinsic(prefer_literal=True)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper that kernels call, and that may take or return vectors."""
    no_wrappers: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, forceinline=True, error_model="numpy", **no_wrappers)


def _address(array: Any) -> int:
    return array.ctypes.data


address = kernel(_address, nogil=False)
"""Where an array's first element lies; several times quicker than asking `array.ctypes`."""
