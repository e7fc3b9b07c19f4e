"""Large arrays without the page faults of fresh memory."""

import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # TensorFlow copies an array that does not start on such a boundary


class BufferPool:
    """Hands out aligned arrays, and takes their memory back once nothing refers to it.

    TensorFlow holds a reference for as long as a tensor uses an array, so a batch that is still
    in use is never overwritten.
    """

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=12)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BufferPool, ()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        block = self._block(math.prod(shape) * np.dtype(dtype).itemsize)
        # Views refer to `lease` and not to `block`, because a memoryview stands between them.
        lease = np.frombuffer(block.data, dtype)
        weakref.finalize(lease, self._free.append, block).atexit = False
        return lease.reshape(shape)

    def _block(self, size: int) -> np.ndarray:
        for _ in range(len(self._free)):
            try:
                block = self._free.pop()
            except IndexError:  # another thread took the last one
                break
            if block.size == size:
                return block
            self._free.appendleft(block)
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + size]
