import math
from dataclasses import dataclass

import numpy as np

from segloader.augment.image.base import PerAxis
from segloader.augment.step import Range, uniform
from segloader.sampling.plan import PatchPlan


@dataclass(frozen=True, repr=False)
class Shear(PerAxis):
    """Slant structures by degrees, keeping their volume.

    `Shear((-10, 10))` draws an angle for each plane, named by the axis across it: `z` slides x
    along with y, which is all that 2D patches get; `y` slides x, and `x` slides y, along with z.
    A single number is a fixed angle, not a range as in `Rotate`.
    """

    degrees: Range | None = None

    def __post_init__(self) -> None:
        self._check_amounts("degrees", -80, 80)

    def _check_fits(self, ndim: int) -> None:
        self._need_in_2d(ndim, self.degrees, self.z)

    def draw(self, rng: np.random.Generator) -> tuple[float, ...]:
        """Degrees in the planes across z, y and x."""
        return tuple(0.0 if a is None else uniform(a, rng) for a in self._amounts(self.degrees))

    def apply(self, plan: PatchPlan, degrees: tuple[float, ...]) -> PatchPlan:
        z, y, x = (-math.tan(math.radians(angle)) for angle in degrees)
        matrix = np.array(((1, 0, 0), (x, 1, 0), (y, z, 1)))
        return plan.transformed(matrix[-plan.ndim :, -plan.ndim :])
