"""Where a reader puts the voxels that it reads."""

from collections.abc import Callable

import numpy as np

Allocate = Callable[[int], np.ndarray]  # from a size to as many uninitialised bytes


def fresh(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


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
