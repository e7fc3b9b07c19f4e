import math
from dataclasses import dataclass

import numpy as np

from segloader.augment.image.base import PerAxis
from segloader.augment.step import Range, either_way
from segloader.sampling.plan import PatchPlan, times


@dataclass(frozen=True, repr=False)
class Rotate(PerAxis):
    """Turn about the patch centre, rigidly in millimetres whatever the spacing.

    `Rotate(30)` draws an angle from −30° to 30° about each axis, and `Rotate(z=180)` turns in
    plane alone. A pair is a range of degrees. 2D patches turn about z. A positive angle about z
    turns a slice as `numpy.rot90` does.
    """

    degrees: Range | None = None

    def __post_init__(self) -> None:
        self._check_amounts("degrees")

    def _check_fits(self, ndim: int) -> None:
        self._need_in_2d(ndim, self.degrees, self.z)

    def draw(self, rng: np.random.Generator) -> tuple[float, ...]:
        """Degrees about z, y and x."""
        return tuple(
            [0.0 if a is None else either_way(a, rng) for a in self._amounts(self.degrees)]
        )

    def apply(self, plan: PatchPlan, degrees: tuple[float, ...]) -> PatchPlan:
        cz, sz = _cos_sin(degrees[0])
        if plan.ndim == 2:
            return times(plan, ((cz, sz), (-sz, cz)))
        (cy, sy), (cx, sx) = _cos_sin(degrees[1]), _cos_sin(degrees[2])
        # The scan turns about z, then y, then x.
        return times(
            plan,
            (
                (cy * cx, cy * sx, -sy),
                (sz * sy * cx - cz * sx, sz * sy * sx + cz * cx, sz * cy),
                (cz * sy * cx + sz * sx, cz * sy * sx - sz * cx, cz * cy),
            ),
        )


def _cos_sin(degrees: float) -> tuple[float, float]:
    angle = math.radians(degrees)
    return math.cos(angle), math.sin(angle)
