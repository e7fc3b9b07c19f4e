from dataclasses import KW_ONLY, dataclass

import numpy as np

from segloader._core.checks import real
from segloader.augment.image.base import ImageStep
from segloader.augment.step import Range, axis_numbers, uniform
from segloader.sampling.field import Field
from segloader.sampling.plan import PatchPlan, bent
from segloader.sampling.seeding import generator, new_seed

# A cubic B-spline cannot fold while its control points move less than 1 / 2.48 of their distance
# (Choi and Lee, "Injectivity conditions of 2D and 3D uniform cubic B-spline functions", 2000).
_NO_FOLDING = 0.4


@dataclass(frozen=True, repr=False)
class Elastic(ImageStep):
    """Bend the patch by a smooth field, in the same interpolation as the other steps.

    Control points `spacing` millimetres apart each move by up to `magnitude` millimetres along
    each of `axes`, and a cubic B-spline joins them; a typical voxel moves a fifth as far. The
    field acts on the finished patch, wherever the step stands in the list.
    """

    magnitude: Range
    _: KW_ONLY
    spacing: float = 40.0
    axes: str = "zyx"
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_axes()
        self._check_range("magnitude", 0)
        limit = _NO_FOLDING * real("Elastic's spacing", self.spacing, positive=True)
        if np.max(self.magnitude) > limit:
            raise ValueError(
                f"{self!r} could fold the image. Keep magnitude within {limit:g} mm, "
                "or raise spacing."
            )

    def draw(self, rng: np.random.Generator) -> tuple[float, int]:
        """The magnitude, and the seed of the control points."""
        return uniform(self.magnitude, rng), new_seed(rng)

    def apply(self, plan: PatchPlan, parameters: tuple[float, int]) -> PatchPlan:
        magnitude, seed = parameters
        interval = tuple(max(self.spacing / size, 1.0) for size in plan.spacing)
        field = Field.random(generator(seed, b"field"), plan.ndim, plan.shape, interval, magnitude)
        moving = axis_numbers(self.axes, plan.ndim)
        field.control[[axis not in moving for axis in range(plan.ndim)]] = 0
        return bent(plan, field)
