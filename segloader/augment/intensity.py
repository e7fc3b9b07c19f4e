"""Array steps that change a patch's brightness, or blank parts of it."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from segloader._core.columns import where
from segloader.augment.array_step import BuiltInStep, Draws, Operations, Shape, floor_of
from segloader.augment.step import Range, amount, count, counts, ranged, uniform
from segloader.sampling.field import Field
from segloader.sampling.seeding import below


@dataclass(frozen=True, repr=False)
class Brightness(BuiltInStep):
    """Multiply intensities by `factor`, then add `shift`, in normalised units."""

    factor: Range = 1.0
    _: KW_ONLY
    shift: Range = 0.0

    _checks: ClassVar = {"factor": ranged(positive=True), "shift": ranged()}
    _takes_columns = True

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, float]:
        return amount(self.factor, rng), amount(self.shift, rng)

    def _run(self, x: Any, parameters: tuple[float, float], backend: Operations) -> None:
        backend.rescale(x, 0.0, *parameters, -math.inf, math.inf)


@dataclass(frozen=True, repr=False)
class Contrast(BuiltInStep):
    """Stretch intensities about the patch's mean by `factor`, within its minimum and maximum."""

    factor: Range

    _checks: ClassVar = {"factor": ranged(0)}
    _takes_columns = True

    def draw(self, rng: np.random.Generator, shape: Shape) -> float:
        return amount(self.factor, rng)

    def _run(self, x: Any, factor: float, backend: Operations) -> None:
        backend.stretch(x, factor)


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

    _checks: ClassVar = {"gamma": ranged(positive=True)}
    _takes_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.balanced and not np.min(self.gamma) < 1 < np.max(self.gamma):
            raise ValueError(
                f"a balanced Gamma needs a range from below 1 to above it, not {self.gamma!r}"
            )

    def draw(self, rng: np.random.Generator, shape: Shape) -> float:
        gamma = self.gamma
        if self.balanced and isinstance(gamma, tuple):
            end = where(rng.random() < 0.5, float(gamma[0]), float(gamma[1]))
            return 1 + (end - 1) * rng.random()
        return amount(gamma, rng)

    def _run(self, x: Any, gamma: float, backend: Operations) -> None:
        backend.apply_gamma(x, gamma, bool(self.invert), bool(self.keep_stats))


@dataclass(frozen=True, repr=False)
class BiasField(BuiltInStep):
    """The slow shading of an MR coil: a smooth gain between exp(−`strength`) and exp(`strength`).

    The signal is measured from 0, or from the patch's minimum if that is lower.
    """

    strength: Range

    _checks: ClassVar = {"strength": ranged(0, 10)}

    def draw(self, rng: np.random.Generator, shape: Shape) -> Field:
        """The gain's logarithm: a B-spline with two spans along each axis."""
        interval = tuple(size / 2 for size in shape)
        return Field.random(rng, 1, shape, interval, uniform(self.strength, rng))

    def _run(self, x: Any, field: Field, backend: Operations) -> None:
        control = field.control[0]
        taps = [field.taps(axis, np.arange(n)) for axis, n in enumerate(x.shape[-control.ndim :])]
        if control.ndim == 2:  # neighbouring slices share the field
            control = control[None]
            taps.insert(0, (np.zeros((1, len(x)), np.int64), np.ones((1, len(x)))))
        backend.amplify(x, floor_of(x, backend), backend.mix(backend.like(x, control), *taps))


Box = tuple[slice, ...]


@dataclass(frozen=True, repr=False)
class CutOut(BuiltInStep):
    """Set `boxes` random boxes of the image to 0, the same in all channels. The label stays.

    `size` is a box's side as a share of the patch's, drawn for each axis.
    """

    size: Range
    _: KW_ONLY
    boxes: int | tuple[int, int] = 1

    _same_for_all_channels = True
    _checks: ClassVar = {"size": ranged(high=1, positive=True), "boxes": counts}

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[Box, ...]:
        return tuple(
            tuple(self._side(rng, n) for n in shape) for _ in range(count(self.boxes, rng))
        )

    def _side(self, rng: np.random.Generator, size: int) -> slice:
        length = max(round(uniform(self.size, rng) * size), 1)
        start = below(size - length + 1, rng)
        return slice(start, start + length)

    def _run(self, x: Any, boxes: tuple[Box, ...], backend: Operations) -> None:
        for box in boxes:
            backend.clear(x[..., *box])


@dataclass(frozen=True, repr=False, kw_only=True)
class ChannelDropout(BuiltInStep):
    """Set each channel to 0 with probability `p_channel`, as if missing. One always stays."""

    p_channel: float = 0.5

    def _draw_channels(self, rng: np.random.Generator, shape: Shape, channels: int) -> Draws:
        dropped = list(super()._draw_channels(rng, shape, channels))
        if len(dropped) == channels:
            del dropped[below(channels, rng)]
        return tuple(dropped)

    def draw(self, rng: np.random.Generator, shape: Shape) -> None:
        return None

    def _run(self, x: Any, parameters: None, backend: Operations) -> None:
        backend.clear(x)
