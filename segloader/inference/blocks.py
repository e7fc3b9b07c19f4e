"""The blocks in which a volume is written and scored. A box is an array of its start and stop."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

BLOCK, FLAT_BLOCK = (64, 256, 256), (1, 1024, 1024)


def block_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(min, shape, BLOCK if shape[0] > 1 else FLAT_BLOCK))


def blocks_of(shape: Sequence[int]) -> np.ndarray:
    """The boxes that tile a (z, y, x) grid, as an array (boxes, 2, 3)."""
    block = np.array(block_shape(shape))
    starts = np.indices(-(-np.array(shape) // block)).reshape(3, -1).T * block
    return np.stack([starts, np.minimum(starts + block, shape)], axis=1)


def slices_of(box: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, *box.tolist()))


def with_bar(blocks: Any, title: str, progress: bool) -> Iterable[Any]:
    return tqdm(blocks, title, unit="block", delay=1, leave=False, disable=not progress)
