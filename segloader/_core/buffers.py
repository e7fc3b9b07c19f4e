"""Large arrays without the page faults of fresh memory, which cost as much as a copy."""

import math
import weakref
from collections import deque
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # TensorFlow copies an array that does not start on such a boundary
_loans: dict[int, tuple[Any, deque[np.ndarray], np.ndarray]] = {}


def _take_back(loan: Any, loans: Any = _loans) -> None:
    """As `weakref.finalize` would, at a third of its cost."""
    _, free, block = loans.pop(id(loan))
    free.append(block)


class BufferPool:
    """Hands out aligned arrays, and takes their memory back once nothing refers to it.

    TensorFlow holds a reference for as long as a tensor uses an array, so a batch that is still
    in use is never overwritten. Any thread may call it. A copy starts empty.

    Args:
        spares: How many unused blocks are kept; the oldest goes first.
        headroom: The share by which a new block is larger than was asked, for sizes that vary.
        smallest: Requests for fewer bytes get a block that is not kept.
    """

    def __init__(self, *, spares: int = 48, headroom: float = 0.0, smallest: int = 0) -> None:
        self._headroom, self._smallest = headroom, smallest
        self._free: deque[np.ndarray] = deque(maxlen=spares)

    def __reduce__(self) -> tuple[Any, ...]:
        spares, headroom, smallest = self._free.maxlen or 0, self._headroom, self._smallest
        return partial(BufferPool, spares=spares, headroom=headroom, smallest=smallest), ()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < self._smallest:
            return aligned(size).view(dtype).reshape(shape)
        return self._lent(self._block(size), size, dtype).reshape(shape)

    def allocate(self, size: int) -> np.ndarray:
        """That many uninitialised bytes."""
        return self.empty((size,), np.uint8)

    def allocate_at_least(self, size: int) -> np.ndarray:
        """The spare block that came back last. If it is too small, a new one takes its place."""
        try:
            block = self._free.pop()
        except IndexError:
            block = None
        if block is None or block.size < size:
            block = aligned(size + int(size * self._headroom))
        return self._lent(block, block.size, np.uint8)

    def release(self) -> None:
        """Free the spare blocks now, and those on loan when they come back."""
        spare, self._free = self._free, deque(maxlen=self._free.maxlen)
        spare.clear()

    def _lent(self, block: np.ndarray, size: int, dtype: DTypeLike) -> np.ndarray:
        # Views refer to `lease` and not to `block`, because a memoryview stands between them.
        lease = np.frombuffer(block.data[:size], dtype)
        loan = weakref.ref(lease, _take_back)
        _loans[id(loan)] = loan, self._free, block
        return lease

    def _block(self, size: int) -> np.ndarray:
        free, largest = self._free, size * (1 + 4 * self._headroom)
        for _ in range(len(free)):
            try:
                block = free.pop()
            except IndexError:  # another thread took the last one
                break
            if size <= block.size <= largest:
                return block
            free.appendleft(block)
        return aligned(size + int(size * self._headroom))


def aligned(size: int) -> np.ndarray:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size]
