import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from segloader.augment.array.base import BuiltInStep, Shape
from segloader.augment.array.operations import Operations
from segloader.augment.step import Range, uniform


@dataclass(frozen=True, repr=False)
class Brightness(BuiltInStep):
    """Multiply intensities by `factor`, then add `shift`, in normalised units."""

    factor: Range = 1.0
    _: KW_ONLY
    shift: Range = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("factor", positive=True)
        self._check_range("shift")

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, float]:
        return float(uniform(self.factor, rng)), float(uniform(self.shift, rng))

    def _run(self, x: Any, parameters: tuple[float, float], backend: Operations) -> None:
        backend.rescale(x, 0.0, *parameters, -math.inf, math.inf)
