"""What a normaliser comes to for one channel of one case."""

import math
from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    """A map of intensities, which acts on the scan's voxels before they are interpolated.

    A value is clipped to `low` and `high`; or, if it is 0 and `keep_zero` is set, replaced by
    `shift`. Then `shift` is taken off and the rest multiplied by `scale`. With `knots`, it is
    instead interpolated linearly between those (from, to) points. A `nearest` channel holds
    classes, and is neither changed nor blended.
    """

    shift: float = 0.0
    scale: float = 1.0
    low: float = -math.inf
    high: float = math.inf
    keep_zero: bool = False
    knots: tuple[np.ndarray, np.ndarray] | None = None
    nearest: bool = False

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """The normalised values, in a new float32 array."""
        if self.knots is not None:
            return np.interp(values, *self.knots).astype(np.float32)
        result = values.astype(np.float32, order="C")
        if self.low > -math.inf or self.high < math.inf:
            np.clip(result, self.low, self.high, out=result)
        result -= self.shift
        result *= self.scale
        if self.keep_zero:
            result[values == 0] = 0
        return result
