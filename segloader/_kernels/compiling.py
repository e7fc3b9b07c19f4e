"""How kernels are compiled."""

import ctypes
import warnings
from collections.abc import Callable
from typing import Any

import numba.extending
import numpy as np
from numba.core.compiler import Compiler

try:
    from segloader._kernels.code_cache import keep_on_disk, kept_callback
    from segloader._kernels.pipeline import HelperCompiler, KernelCompiler
except ImportError:  # they build on classes that numba does not promise to keep
    keep_on_disk = kept_callback = None  # type: ignore[assignment]
    HelperCompiler = KernelCompiler = Compiler  # type: ignore[misc, assignment]
    warnings.warn(
        f"segloader cannot keep compiled code on disk with numba {numba.__version__}, so every run "
        "compiles its kernels again. Upgrade segloader, or install an earlier numba.",
        RuntimeWarning,
        stacklevel=1,
    )


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, to run without the GIL, and keep the machine code on disk."""
    defaults: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled: Any = numba.njit(function, pipeline_class=KernelCompiler, **(defaults | options))
    if keep_on_disk is not None:
        keep_on_disk(compiled)
    return compiled


def callback(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Compile now, to a C function without a result, whose `address` lasts as long as it does."""
    if kept_callback is None:
        return numba.cfunc(numba.void(*arguments), error_model="numpy")(function)
    return kept_callback(function, arguments, {"error_model": "numpy"}, KernelCompiler)


def intrinsic(function: Callable[..., Any]) -> Any:
    """Define a function of LLVM instructions. Callers leave out its first argument."""
    return numba.extending.intrinsic(prefer_literal=True)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper that kernels call, and that may take or return vectors."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    options |= {"forceinline": True, "error_model": "numpy", "pipeline_class": HelperCompiler}
    return numba.njit(function, **options)


_pointer_at, _OBJECT_HEAD = ctypes.c_size_t.from_address, object.__basicsize__


def address(array: np.ndarray) -> int:
    """Where an array's first element lies; several times quicker than asking `array.ctypes`.

    In NumPy's binary interface, that is the first field of an array object.
    """
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected an array, not {type(array).__name__}")
    return _pointer_at(id(array) + _OBJECT_HEAD).value
