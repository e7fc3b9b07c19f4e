from dataclasses import dataclass
from typing import Any

import numpy as np

from segloader.augment.array.base import BuiltInStep, Shape
from segloader.augment.array.operations import Operations
from segloader.augment.step import Range, uniform


@dataclass(frozen=True, repr=False)
class Contrast(BuiltInStep):
    """Stretch intensities about the patch's mean by `factor`, within its minimum and maximum."""

    factor: Range

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("factor", 0)

    def draw(self, rng: np.random.Generator, shape: Shape) -> float:
        return float(uniform(self.factor, rng))

    def _run(self, x: Any, factor: float, backend: Operations) -> None:
        backend.stretch(x, factor)
