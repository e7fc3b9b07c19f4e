"""How kernels are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba.extending

from segloader._kernels.code_cache import CodeCache


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, to run without the GIL, and keep the machine code on disk."""
    defaults: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    compiled: Any = numba.njit(function, **(defaults | options))
    with contextlib.suppress(RuntimeError):  # no folder can be written to
        compiled._cache = CodeCache(function)
    return compiled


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
