import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from segloader.augment.array.base import BuiltInStep, Shape
from segloader.augment.array.operations import Operations
from segloader.augment.step import Range, uniform


@dataclass(frozen=True, repr=False)
class Gamma(BuiltInStep):
    """Raise intensities to the power `gamma`, on a scale from the patch's minimum to its maximum.

    `invert` measures that scale from the maximum down. `keep_stats` restores the patch's mean and
    standard deviation afterwards.
    """

    gamma: Range
    _: KW_ONLY
    invert: bool = False
    keep_stats: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("gamma", positive=True)

    def draw(self, rng: np.random.Generator, shape: Shape) -> float:
        return float(uniform(self.gamma, rng))

    def _run(self, x: Any, gamma: float, backend: Operations) -> None:
        before = backend.moments(x) if self.keep_stats else None
        backend.apply_gamma(x, gamma, bool(self.invert))
        if before is not None:
            mean, std = backend.moments(x)
            if std > 0:
                backend.rescale(x, mean, before[1] / std, before[0], -math.inf, math.inf)
