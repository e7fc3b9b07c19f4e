"""The base of array steps, and the operations that the built-in ones are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from segloader._core.checks import entries, real, whole
from segloader._kernels.array_operations import ArrayOperations
from segloader._kernels.taps import Taps
from segloader.augment.step import Step, happens, name_of, takes_columns


class Operations(Protocol):
    """There is one set for NumPy and one for torch, and they agree to rounding.

    `x` is one channel of a patch, as a contiguous float32 (z, y, x) array. Those that return
    nothing change it in place. An engine may put operations off, so a step reads and writes voxels
    only through or after them.
    """

    def like(self, x: Any, values: np.ndarray, /) -> Any: ...
    def clear(self, x: Any, /) -> None: ...
    def extremes(self, x: Any, /) -> tuple[float, float]: ...
    def mix(self, x: Any, z: Taps, y: Taps, along_x: Taps, /) -> Any: ...
    def apply_gamma(self, x: Any, gamma: float, invert: bool, keep_stats: bool, /) -> None: ...
    def amplify(self, x: Any, origin: float, log_gain: Any, /) -> None: ...
    def add_noise(self, x: Any, sigma: float, seed: int, /) -> None: ...
    def add_rician_noise(self, x: Any, origin: float, sigma: float, seed: int, /) -> None: ...
    def count_photons(self, x: Any, origin: float, gain: float, seed: int, /) -> None: ...
    def rescale(
        self, x: Any, origin: float, scale: float, shift: float, low: float, high: float, /
    ) -> None: ...

    def stretch(self, x: Any, factor: float, /) -> None:
        """Scale about the mean, within the extremes."""

    def turn_hue(self, rgb: Sequence[Any], curves: Any, degrees: float, factor: float, /) -> None:
        """Of three channels, each with its normaliser's shift, scale, low and high."""

    def restain(self, rgb: Sequence[Any], curves: Any, white: float, changes: Any, /) -> None:
        """Likewise, by the factors of haematoxylin and eosin and then their shifts."""

    def convolve(self, x: Any, weights: Sequence[Sequence[float]], /) -> None:
        """Filter each axis symmetrically, with weights from the centre out. Edges reflect.

        Zeros may follow an axis's weights.
        """

    def coarsen(self, x: Any, sizes: Sequence[int], /) -> None:
        """`taps.down_and_up` along each axis."""


Shape = tuple[int, ...]
Draws = tuple[tuple[int, Any], ...]
"""`(channel, parameters)` for each channel that a step acts on."""


@dataclass(frozen=True, repr=False, kw_only=True)
class ArrayStep(Step):
    """A step that changes a finished patch's intensities, one channel at a time.

    Subclass it as a frozen dataclass, with `draw` and `apply`. Both are called once for each
    channel that the step acts on.

    Args:
        p: The probability that the step acts on a patch.
        p_channel: If it does, the probability that it acts on each of `channels`.
        channels: The numbers of the channels that it may act on, from 0. None is all of them.
    """

    p: float = 1.0
    p_channel: float = 1.0
    channels: Sequence[int] | None = None

    _same_for_all_channels: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        name = name_of(self)
        real(f"{name}'s p_channel", self.p_channel, 0, 1)
        if self.channels is not None:
            listed = entries(f"{name}'s channels", self.channels)
            numbers = tuple(whole(f"each of {name}'s channels", n, 0) for n in listed)
            if not numbers or len(set(numbers)) < len(numbers):
                raise ValueError(f"{name}'s channels must be one or more, each once, not {listed}")
            self.__dict__["channels"] = numbers

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...], /) -> Any:
        """Draw the parameters for one channel of a patch of this shape, from `rng` alone."""
        raise NotImplementedError(f"{name_of(self)} needs a method draw(rng, shape)")

    def apply(self, x: np.ndarray, parameters: Any, /) -> np.ndarray:
        """Return one channel, changed. `x` is float32, and may be changed in place.

        It has the patch's shape. With the spec's `context`, its slices are a further first axis.
        """
        raise NotImplementedError(f"{name_of(self)} needs a method apply(x, parameters)")

    def __call__(
        self, image: np.ndarray, label: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Act on a copy of one patch, `(*shape, channels)`."""
        if image.ndim not in (3, 4):
            raise ValueError(
                f"a patch is (y, x, channels) or (z, y, x, channels), not {image.shape}"
            )
        planes = np.array(np.moveaxis(image, -1, 0), np.float32, order="C")
        self._check_channels(len(planes))
        if happens(self.p, rng):
            self._apply_each(planes, self._draw_channels(rng, planes.shape[1:], len(planes)))
        return np.ascontiguousarray(np.moveaxis(planes, 0, -1)), label

    def _apply_each(self, planes: np.ndarray, draws: Draws) -> None:
        for channel, parameters in draws:
            planes[channel] = self.apply(planes[channel], parameters)

    def _check_channels(self, channels: int) -> None:
        if self.channels is not None and max(self.channels) >= channels:
            raise ValueError(
                f"{self!r} names channel {max(self.channels)}, but the scans have {channels}, "
                "numbered from 0"
            )

    def _draw_channels(self, rng: Any, shape: Shape, channels: int) -> Draws:
        return tuple(
            [(n, drawn) for n, acts, drawn in self._draw_each(rng, shape, channels) if acts]
        )

    def _draw_each(self, rng: Any, shape: Shape, channels: int) -> list[tuple[int, Any, Any]]:
        """Channels, each with where the step acts on it and its parameters."""
        allowed = range(channels) if self.channels is None else self.channels
        chosen = [(channel, happens(self.p_channel, rng)) for channel in allowed]
        if not takes_columns(self):
            chosen = [(channel, acts) for channel, acts in chosen if acts]
        if self._same_for_all_channels:
            parameters = self.draw(rng, shape)
            return [(channel, acts, parameters) for channel, acts in chosen]
        return [(channel, acts, self.draw(rng, shape)) for channel, acts in chosen]


class BuiltInStep(ArrayStep):
    """Written on `Operations`, so that it runs wherever an engine keeps its patches."""

    def apply(self, x: np.ndarray, parameters: Any, /) -> np.ndarray:
        x = np.array(x, np.float32, order="C")
        self._run(x.reshape((1, *x.shape)[-3:]), parameters, ArrayOperations())
        return x

    def _run(self, x: Any, parameters: Any, backend: Operations, /) -> None:
        """Change one channel, (z, y, x), in place. In 2D, z holds any neighbouring slices."""
        raise NotImplementedError


def is_function(step: Any) -> bool:
    """Whether a step acts by being called: all but an `ArrayStep` with the usual `__call__`."""
    return type(step).__call__ is not ArrayStep.__call__


def floor_of(x: Any, backend: Operations) -> float:
    """The level of no signal, for steps that model a scanner: 0, unless the patch goes lower."""
    return float(min(backend.extremes(x)[0], 0.0))
