"""How a batch's arrays lie in one block of memory, and the form that a framework takes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from segloader._core.buffers import BufferPool
from segloader.loaders.outputs import Slot

_ALIGNMENT = 64  # TensorFlow and JAX copy an array that does not start on such a boundary


class Span(NamedTuple):
    """An array's place in a block."""

    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    stop: int

    def within(self, block: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, block, self.start)


@dataclass(frozen=True)
class BatchFormat:
    """For each of a batch's arrays, whether its channels go first, and its type."""

    channels_first: tuple[bool, ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, slots: Sequence[Slot], framework: str) -> "BatchFormat":
        is_torch, dtypes = framework == "torch", [np.dtype(slot.dtype) for slot in slots]
        return cls(
            tuple(is_torch and slot.has_channels for slot in slots),
            tuple(np.dtype(np.int64) if is_torch and t.kind in "iu" else t for t in dtypes),
        )

    def views(self, arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
        """The arrays with their axes in order, not yet contiguous or of the right type."""
        pairs = zip(arrays, self.channels_first, strict=True)
        return [np.moveaxis(array, -1, 1) if first else array for array, first in pairs]

    def applied(self, arrays: Iterable[np.ndarray], pool: BufferPool) -> list[np.ndarray]:
        """Contiguous arrays in this format. They share no memory, so each may be changed."""
        result: list[np.ndarray] = []
        for view, dtype in zip(self.views(arrays), self.dtypes, strict=True):
            is_shared = any(np.may_share_memory(view, other) for other in result)
            if view.dtype == dtype and view.flags.c_contiguous and not is_shared:
                result.append(view.reshape(-1).reshape(view.shape))  # plain strides on axes of 1
            else:
                result.append(pool.empty(view.shape, dtype))
                result[-1][...] = view
        return result

    def spans(self, shapes: Iterable[tuple[int, ...]]) -> list[Span]:
        """One after another, for arrays that have these shapes with their channels last."""
        spans, start = [], 0
        for shape, first, dtype in zip(shapes, self.channels_first, self.dtypes, strict=True):
            shape = (shape[0], shape[-1], *shape[1:-1]) if first else shape
            spans.append(Span(shape, dtype, start, start + math.prod(shape) * dtype.itemsize))
            start = aligned(spans[-1].stop)
        return spans


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
