"""Read-only memory maps that hold no file descriptor, and a cheap watch on their files."""

import ctypes
import mmap
import os
from typing import Any

import numpy as np

_libc: Any = None
_stat: Any = None
if os.name == "posix":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _stat = getattr(ctypes.PyDLL(None), "stat", None)  # PyDLL keeps the GIL

_FAILED = ctypes.c_void_p(-1).value
_Status = ctypes.c_char * 256  # room for any platform's struct stat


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


class Watch:
    """Tells whether a mapped file may have been written to.

    Touching a page that a truncation took away kills the process, so this is asked before every
    patch. os.stat would hand the GIL to another thread each time; here the C call keeps it,
    and its result is compared as plain bytes. A file that is gone counts as changed: it may have
    been written to first, and on a network disk its map dies with it.
    """

    __slots__ = ("_path", "_seen", "_status")

    def __init__(self, path: str) -> None:
        self._path, self._status = os.fsencode(path), _Status()
        self._seen = self._look()

    def changed(self) -> bool:
        now = self._look()
        return now is None or now != self._seen

    def _look(self) -> object:
        if _stat is not None:
            return None if _stat(self._path, self._status) else self._status.raw
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ino
