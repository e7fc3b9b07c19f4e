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
    standard deviation afterwards. With `balanced`, the power is below 1 half the time, however
    far the range reaches on each side of 1.
    """

    gamma: Range
    _: KW_ONLY
    invert: bool = False
    keep_stats: bool = False
    balanced: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("gamma", positive=True)
        if self.balanced and not np.min(self.gamma) < 1 < np.max(self.gamma):
            raise ValueError(
                f"a balanced Gamma needs a range from below 1 to above it, not {self.gamma!r}"
            )

    def draw(self, rng: np.random.Generator, shape: Shape) -> float:
        gamma = self.gamma
        if self.balanced and isinstance(gamma, tuple):
            gamma = (gamma[0], 1.0) if rng.random() < 0.5 else (1.0, gamma[1])
        return float(uniform(gamma, rng))

    def _run(self, x: Any, gamma: float, backend: Operations) -> None:
        backend.apply_gamma(x, gamma, bool(self.invert), bool(self.keep_stats))
