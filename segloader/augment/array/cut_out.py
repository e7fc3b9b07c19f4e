from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from segloader.augment.array.base import BuiltInStep, Shape
from segloader.augment.array.operations import Operations
from segloader.augment.step import Range, count, uniform
from segloader.sampling.seeding import below

Box = tuple[slice, ...]


@dataclass(frozen=True, repr=False)
class CutOut(BuiltInStep):
    """Set `boxes` random boxes of the image to 0, the same in all channels. The label stays.

    `size` is a box's side as a share of the patch's, drawn for each axis.
    """

    size: Range
    _: KW_ONLY
    boxes: int | tuple[int, int] = 1

    _same_for_all_channels = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("size", high=1, positive=True)
        self._check_count("boxes")

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[Box, ...]:
        return tuple(
            tuple(self._side(rng, n) for n in shape) for _ in range(count(self.boxes, rng))
        )

    def _side(self, rng: np.random.Generator, size: int) -> slice:
        length = max(round(uniform(self.size, rng) * size), 1)
        start = below(size - length + 1, rng)
        return slice(start, start + length)

    def _run(self, x: Any, boxes: tuple[Box, ...], backend: Operations) -> None:
        for box in boxes:
            backend.clear(x[..., *box])
