"""Read-only memory maps that hold no file descriptor."""

import ctypes
import mmap
import os
from typing import Any

import numpy as np

_libc: Any = None
if os.name == "posix":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_FAILED = ctypes.c_void_p(-1).value
_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_UNNOTED = getattr(os, "O_NOATIME", 0)


def open_to_read(path: str) -> int:
    """A descriptor. A new access time would cost a write, and look like a change to `Watch`."""
    try:
        return os.open(path, _READ | _UNNOTED)
    except PermissionError:  # only its owner may ask for that
        return os.open(path, _READ)


def map_file(descriptor: int, size: int) -> np.ndarray:
    """The file's bytes. They stay mapped for as long as any view of them lives.

    Python's own mmap keeps a descriptor open, before version 3.13 without choice.
    """
    if _libc is None:
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _FAILED:
        raise MemoryError(f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    return np.asarray(_Pages(address, size))


class _Pages:
    def __init__(self, address: int, size: int) -> None:
        self._unmap, self._span = _libc.munmap, (address, size)
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, True),
        }

    def __del__(self) -> None:
        self._unmap(*self._span)
