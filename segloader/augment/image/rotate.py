import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from segloader.augment.image.base import PerAxis
from segloader.augment.step import Range, either_way
from segloader.sampling.plan import PatchPlan, times


@dataclass(frozen=True, repr=False)
class Rotate(PerAxis):
    """Turn about the patch centre, rigidly in millimetres whatever the spacing.

    `Rotate(30)` draws an angle from −30° to 30° about each axis, and `Rotate(z=180)` turns in
    plane alone. A pair is a range of degrees. 2D patches turn about z. A positive angle about z
    turns a slice as `numpy.rot90` does. The scan turns about z, then y, then x. With `inverse`,
    the patch turns in that way instead, which undoes the same angles.
    """

    degrees: Range | None = None
    _: KW_ONLY
    inverse: bool = False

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
        rows = _matrix(degrees, plan.ndim)
        return times(plan, tuple(zip(*rows, strict=True)) if self.inverse else rows)


def _matrix(degrees: tuple[float, ...], ndim: int) -> tuple[tuple[float, ...], ...]:
    cz, sz = _cos_sin(degrees[0])
    if ndim == 2:
        return (cz, sz), (-sz, cz)
    (cy, sy), (cx, sx) = _cos_sin(degrees[1]), _cos_sin(degrees[2])
    return (
        (cy * cx, cy * sx, -sy),
        (sz * sy * cx - cz * sx, sz * sy * sx + cz * cx, sz * cy),
        (cz * sy * cx + sz * sx, cz * sy * sx - sz * cx, cz * cy),
    )


def _cos_sin(degrees: float) -> tuple[float, float]:
    angle = math.radians(degrees)
    return math.cos(angle), math.sin(angle)
