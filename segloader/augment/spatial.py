"""Image steps, which change where a patch's voxels come from and compose into one interpolation."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from segloader._core.checks import real
from segloader._core.columns import through
from segloader.augment.step import Range, Step, amount, axis_numbers, letters, name_of, ranged
from segloader.sampling.field import Field
from segloader.sampling.plan import PatchPlan, bent, shifted_by, stretched, times
from segloader.sampling.seeding import below, generator, new_seed


class ImageStep(Step, ABC):
    """A spatial step, which moves image and label together by changing the patch's plan.

    Subclass it with `draw` and `apply`. An attribute `p` is the probability that it acts.
    """

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Any:
        """Draw the step's parameters, with no other source of randomness than `rng`."""

    @abstractmethod
    def apply(self, plan: PatchPlan, parameters: Any, /) -> PatchPlan:
        """The changed plan, made with `plan.transformed` or `plan.shifted`."""


@dataclass(frozen=True, repr=False, kw_only=True)
class PerAxis(ImageStep):
    """A step with one amount for all axes, which `z`, `y` and `x` override."""

    z: Range | None = None
    y: Range | None = None
    x: Range | None = None
    p: float = 1.0

    _main: ClassVar[str]  # the field that holds the amount for all axes
    _in_plane: ClassVar[str]  # those of z, y and x that act on a 2D patch
    _bounds: ClassVar[dict[str, Any]] = {}  # of each amount, as `ranged` takes them

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (given := self._given("zyx")):
            raise ValueError(f"{name_of(self)} needs its {self._main}, or one of z, y and x")
        for name, value in given.items():
            self.__dict__[name] = ranged(**self._bounds)(f"{name_of(self)}'s {name}", value)

    def _check_fits(self, ndim: int) -> None:
        if ndim == 2 and not self._given(self._in_plane):
            raise ValueError(f"{self!r} acts out of the plane alone, so not on 2D patches")

    def _given(self, axes: str) -> dict[str, Range]:
        names = (self._main, *axes)
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _amounts(self, main: Range | None) -> list[Range | None]:
        return [main if own is None else own for own in (self.z, self.y, self.x)]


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

    _main, _in_plane = "degrees", "z"
    _takes_columns = True

    def draw(self, rng: np.random.Generator) -> tuple[float, ...]:
        """Degrees about z, y and x."""
        return tuple([_angle(given, rng) for given in self._amounts(self.degrees)])

    def apply(self, plan: PatchPlan, degrees: tuple[float, ...]) -> PatchPlan:
        rows = _matrix(degrees, plan.ndim)
        return times(plan, tuple(zip(*rows, strict=True)) if self.inverse else rows)


def _angle(given: Range | None, rng: np.random.Generator) -> float:
    return (
        0.0
        if given is None
        else amount(given if isinstance(given, tuple) else (-float(given), given), rng)
    )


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
    angle = degrees * (np.pi / 180)
    return through(np.cos, angle), through(np.sin, angle)


@dataclass(frozen=True, repr=False)
class Scale(PerAxis):
    """Zoom about the patch centre; a factor above 1 makes structures larger.

    One `factor` is drawn for all axes. An axis named by `z`, `y` or `x` draws its own instead.
    With `inverse`, the factor widens the view, so that one above 1 makes structures smaller.
    """

    factor: Range | None = None
    _: KW_ONLY
    inverse: bool = False

    _main, _in_plane = "factor", "yx"
    _bounds: ClassVar = {"positive": True}
    _takes_columns = True

    def draw(self, rng: np.random.Generator) -> tuple[float, ...]:
        """Factors along z, y and x."""
        shared = 1.0 if self.factor is None else amount(self.factor, rng)
        return tuple([shared if a is None else amount(a, rng) for a in (self.z, self.y, self.x)])

    def apply(self, plan: PatchPlan, factors: tuple[float, ...]) -> PatchPlan:
        if self.inverse:
            return stretched(plan, *factors)
        return stretched(plan, 1 / factors[0], 1 / factors[1], 1 / factors[2])


@dataclass(frozen=True, repr=False)
class Translate(PerAxis):
    """Move structures by millimetres, towards higher indices if positive.

    `Translate((-10, 10))` draws a distance for each axis; `z`, `y` and `x` give an axis its own.
    A single number is a fixed distance, not a range as in `Rotate`.
    """

    distance: Range | None = None

    _main, _in_plane = "distance", "yx"
    _takes_columns = True

    def draw(self, rng: np.random.Generator) -> tuple[float, ...]:
        """Millimetres along z, y and x."""
        return tuple(0.0 if a is None else amount(a, rng) for a in self._amounts(self.distance))

    def apply(self, plan: PatchPlan, distances: tuple[float, ...]) -> PatchPlan:
        return shifted_by(plan, [-distance for distance in distances[-plan.ndim :]])


@dataclass(frozen=True, repr=False)
class Shear(PerAxis):
    """Slant structures by degrees, keeping their volume.

    `Shear((-10, 10))` draws an angle for each plane, named by the axis across it: `z` slides x
    along with y, which is all that 2D patches get; `y` slides x, and `x` slides y, along with z.
    A single number is a fixed angle, not a range as in `Rotate`.
    """

    degrees: Range | None = None

    _main, _in_plane = "degrees", "z"
    _bounds: ClassVar = {"low": -80, "high": 80}
    _takes_columns = True

    def draw(self, rng: np.random.Generator) -> tuple[float, ...]:
        """Degrees in the planes across z, y and x."""
        return tuple(0.0 if a is None else amount(a, rng) for a in self._amounts(self.degrees))

    def apply(self, plan: PatchPlan, degrees: tuple[float, ...]) -> PatchPlan:
        z, y, x = (-sin / cos for cos, sin in map(_cos_sin, degrees))
        return times(
            plan, ((1, 0, 0), (x, 1, 0), (y, z, 1)) if plan.ndim == 3 else ((1, 0), (z, 1))
        )


@dataclass(frozen=True, repr=False, kw_only=True)
class QuarterTurn(ImageStep):
    """Turn by 0°, 90°, 180° or 270° in the plane of two `axes`, as `numpy.rot90` does.

    The patch keeps its shape. With equal spacing along both axes, no voxel is interpolated.
    """

    axes: str = "yx"
    p: float = 1.0

    _checks: ClassVar = {"axes": letters}
    _takes_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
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
        turns, odd = turns % 4, turns % 2
        cos, sin = (1 - turns) * (1 - odd), (2 - turns) * odd
        rows: list[list[float]] = np.eye(plan.ndim).tolist()
        rows[a][a], rows[a][b], rows[b][a], rows[b][b] = cos, sin, -sin, cos
        if (plan.shape[a] - plan.shape[b]) % 2:
            # The centre is on a voxel along one axis and between two along the other.
            halves = [size / 2 * odd * (n in (a, b)) for n, size in enumerate(plan.spacing)]
            plan = shifted_by(plan, halves)
        return times(plan, rows)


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

    _checks: ClassVar = {"axes": letters, "magnitude": ranged(0)}

    def __post_init__(self) -> None:
        super().__post_init__()
        limit = _NO_FOLDING * real("Elastic's spacing", self.spacing, positive=True)
        if np.max(self.magnitude) > limit:
            raise ValueError(
                f"{self!r} could fold the image. Keep magnitude within {limit:g} mm, "
                "or raise spacing."
            )

    def draw(self, rng: np.random.Generator) -> tuple[float, int]:
        """The magnitude, and the seed of the control points."""
        return amount(self.magnitude, rng), new_seed(rng)

    def apply(self, plan: PatchPlan, parameters: tuple[float, int]) -> PatchPlan:
        magnitude, seed = parameters
        interval = tuple(max(self.spacing / size, 1.0) for size in plan.spacing)
        field = Field.random(generator(seed, b"field"), plan.ndim, plan.shape, interval, magnitude)
        moving = axis_numbers(self.axes, plan.ndim)
        field.control[[axis not in moving for axis in range(plan.ndim)]] = 0
        return bent(plan, field)
