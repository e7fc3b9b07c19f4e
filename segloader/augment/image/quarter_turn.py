from dataclasses import dataclass

import numpy as np

from segloader.augment.image.base import ImageStep
from segloader.augment.step import axis_numbers
from segloader.sampling.plan import PatchPlan
from segloader.sampling.seeding import below


@dataclass(frozen=True, repr=False, kw_only=True)
class QuarterTurn(ImageStep):
    """Turn by 0°, 90°, 180° or 270° in the plane of two `axes`, as `numpy.rot90` does.

    The patch keeps its shape. With equal spacing along both axes, no voxel is interpolated.
    """

    axes: str = "yx"
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_axes(least=2)
        if len(self.axes) != 2:
            raise ValueError(f"QuarterTurn's axes must be a plane, such as 'yx', not {self.axes!r}")

    def _check_fits(self, ndim: int) -> None:
        if ndim == 2 and "z" in self.axes:
            raise ValueError(f"{self!r} turns out of the plane, so not 2D patches")

    def draw(self, rng: np.random.Generator) -> int:
        """The number of quarter turns."""
        return below(4, rng)

    def apply(self, plan: PatchPlan, turns: int) -> PatchPlan:
        a, b = axis_numbers(self.axes, plan.ndim)
        cos, sin = ((1, 0), (0, 1), (-1, 0), (0, -1))[turns]
        matrix = np.eye(plan.ndim)
        matrix[[a, a, b, b], [a, b, a, b]] = cos, sin, -sin, cos
        if sin and (plan.shape[a] - plan.shape[b]) % 2:
            # The centre is on a voxel along one axis and between two along the other.
            plan = plan.shifted([size / 2 * (n in (a, b)) for n, size in enumerate(plan.spacing)])
        return plan.transformed(matrix)
