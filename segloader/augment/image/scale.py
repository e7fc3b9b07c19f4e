from dataclasses import KW_ONLY, dataclass

import numpy as np

from segloader.augment.image.base import PerAxis
from segloader.augment.step import Range, uniform
from segloader.sampling.plan import PatchPlan, stretched


@dataclass(frozen=True, repr=False)
class Scale(PerAxis):
    """Zoom about the patch centre; a factor above 1 makes structures larger.

    One `factor` is drawn for all axes. An axis named by `z`, `y` or `x` draws its own instead.
    With `inverse`, the factor widens the view, so that one above 1 makes structures smaller.
    """

    factor: Range | None = None
    _: KW_ONLY
    inverse: bool = False

    def __post_init__(self) -> None:
        self._check_amounts("factor", positive=True)

    def _check_fits(self, ndim: int) -> None:
        self._need_in_2d(ndim, self.factor, self.y, self.x)

    def draw(self, rng: np.random.Generator) -> tuple[float, ...]:
        """Factors along z, y and x."""
        shared = 1.0 if self.factor is None else uniform(self.factor, rng)
        return tuple([shared if a is None else uniform(a, rng) for a in (self.z, self.y, self.x)])

    def apply(self, plan: PatchPlan, factors: tuple[float, ...]) -> PatchPlan:
        if self.inverse:
            return stretched(plan, *factors)
        return stretched(plan, 1 / factors[0], 1 / factors[1], 1 / factors[2])
