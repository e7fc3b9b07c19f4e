from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from segloader.augment.array.base import BuiltInStep, Shape
from segloader.augment.array.operations import Operations
from segloader.augment.step import Range, uniform


@dataclass(frozen=True, repr=False)
class LowResolution(BuiltInStep):
    """A coarser scan: shrink `axes` by `factor`, by nearest voxel, then enlarge linearly."""

    factor: Range
    _: KW_ONLY
    axes: str = "zyx"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("factor", high=1, positive=True)
        self._check_axes()

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, ...]:
        factor, present = uniform(self.factor, rng), "zyx"[-len(shape) :]
        return tuple(factor if a in self.axes and a in present else 1.0 for a in "zyx")

    def _run(self, x: Any, factors: tuple[float, ...], backend: Operations) -> None:
        pairs = zip(x.shape, factors, strict=True)
        backend.coarsen(x, [max(round(size * factor), 1) for size, factor in pairs])
