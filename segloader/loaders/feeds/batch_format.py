"""How a batch's arrays lie in one block of memory, and the form that a framework takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from segloader._core.buffers import BufferPool
from segloader.loaders.outputs import Slot, Span, spans_of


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
        pairs = zip(shapes, self.channels_first, strict=True)
        turned = [(shape[0], shape[-1], *shape[1:-1]) if first else shape for shape, first in pairs]
        return spans_of(zip(turned, self.dtypes, strict=True))
