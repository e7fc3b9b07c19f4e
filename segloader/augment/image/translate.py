from dataclasses import dataclass

import numpy as np

from segloader.augment.image.base import PerAxis
from segloader.augment.step import Range, uniform
from segloader.sampling.plan import PatchPlan


@dataclass(frozen=True, repr=False)
class Translate(PerAxis):
    """Move structures by millimetres, towards higher indices if positive.

    `Translate((-10, 10))` draws a distance for each axis; `z`, `y` and `x` give an axis its own.
    A single number is a fixed distance, not a range as in `Rotate`.
    """

    distance: Range | None = None

    def __post_init__(self) -> None:
        self._check_amounts("distance")

    def _check_fits(self, ndim: int) -> None:
        self._need_in_2d(ndim, self.distance, self.y, self.x)

    def draw(self, rng: np.random.Generator) -> tuple[float, ...]:
        """Millimetres along z, y and x."""
        return tuple(0.0 if a is None else uniform(a, rng) for a in self._amounts(self.distance))

    def apply(self, plan: PatchPlan, distances: tuple[float, ...]) -> PatchPlan:
        return plan.shifted([-distance for distance in distances[-plan.ndim :]])
