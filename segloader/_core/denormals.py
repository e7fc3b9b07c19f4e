"""The same arithmetic on every thread.

TensorFlow's threads take floats below 1e-38 for zero, and a thread inherits that from the one
that starts it, as ITK's and torch's do. The background of a smoothed scan is full of such floats.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SMALLEST = 5e-324
_Environment = ctypes.c_int64 * 16  # room for any platform's fenv_t
_MCW_DN = 0x03000000  # Windows' bits for denormals; 0 keeps them


def flushes() -> bool:
    """Whether this thread takes denormals for zero, as operands or as results."""
    return not _SMALLEST + _SMALLEST > 0.0


def keeping_denormals(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function` in C's default floating-point mode. The thread gets its own mode back after."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not flushes():
            return function(*args, **kwargs)
        restore = _use_default_mode()
        try:
            return function(*args, **kwargs)
        finally:
            restore()

    return call


def _use_default_mode() -> Callable[[], object]:
    """Returns what undoes it. The C library knows the CPU's register: MXCSR, or FPCR on ARM."""
    library, default = _c_library()
    if os.name == "nt":
        before = library["_controlfp"](0, 0)
        library["_controlfp"](0, _MCW_DN)
        return lambda: library["_controlfp"](before, _MCW_DN)
    saved = _Environment()
    library.fegetenv(saved)
    library.fesetenv(default)
    return lambda: library.fesetenv(saved)


@functools.cache
def _c_library() -> tuple[Any, Any]:
    """The library, and its FE_DFL_ENV. PyDLL keeps the GIL during a call."""
    if os.name == "nt":
        return ctypes.PyDLL("ucrtbase"), None
    library = ctypes.PyDLL(None)
    if sys.platform == "darwin":
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    if not hasattr(library, "fesetenv"):
        library = ctypes.PyDLL("libm.so.6")
    return library, ctypes.c_void_p(-1)  # in glibc and musl
