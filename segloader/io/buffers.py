"""Memory for decoded voxels. The system clears each fresh page, which costs as much as a copy."""

import threading
from collections import deque
from collections.abc import Callable

import numpy as np

Allocate = Callable[[int], np.ndarray]  # from a size to as many uninitialised bytes
_SMALL = 1 << 22  # below this, malloc reuses memory by itself


def fresh(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


class Pool:
    """Lends memory, and takes it back once the last view of it is gone."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque()
        self._lock = threading.Lock()

    def allocate(self, size: int) -> np.ndarray:
        if size < _SMALL:
            return fresh(size)
        with self._lock:
            spare = [self._spare.popleft() for _ in range(len(self._spare))]
            fitting = [block for block in spare if size <= block.size <= 2 * size]
            # If none fits, the oldest goes, so there are never more blocks than were once in use.
            taken = min(fitting, key=len) if fitting else next(iter(spare), None)
            self._spare.extend(block for block in spare if block is not taken)
        block = taken if fitting and taken is not None else fresh(size + size // 4)
        return np.asarray(_Loan(block, size, self._spare))

    def empty(self) -> None:
        """Free the spare blocks now, and those on loan when they come back."""
        with self._lock:
            self._spare.clear()
            self._spare = deque()


class _Loan:
    def __init__(self, block: np.ndarray, size: int, home: deque[np.ndarray]) -> None:
        self._block, self._home = block, home
        self.__array_interface__ = block[:size].__array_interface__

    def __del__(self) -> None:
        self._home.append(self._block)


class Channels:
    """Lays `count` files of equal size end to end, so that joining them needs no copy."""

    def __init__(self, count: int, allocate: Allocate) -> None:
        self._count, self._allocate = count, allocate
        self._block, self._used = fresh(0), 0

    def allocate(self, size: int) -> np.ndarray:
        if not self._used:
            self._block = self._allocate(size * self._count)
        if self._block.size != size * self._count or self._used == self._count:
            return self._allocate(size)
        self._used += 1
        return self._block[(self._used - 1) * size : self._used * size]

    def joined(self, parts: list[np.ndarray]) -> np.ndarray | None:
        """One view of (1, z, y, x) arrays, if each still lies as it was read into its place."""
        size = self._block.size // self._count
        for index, part in enumerate(parts):
            if not (
                (len(part), part.nbytes, part.dtype) == (1, size, parts[0].dtype)
                and part.flags.c_contiguous
                and part.ctypes.data == self._block.ctypes.data + index * size
            ):
                return None
        return self._block.view(parts[0].dtype).reshape(len(parts), *parts[0].shape[1:])
