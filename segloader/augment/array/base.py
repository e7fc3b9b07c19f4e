"""The base of the built-in array steps."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from segloader._core.checks import real
from segloader._kernels import array_operations as compiled
from segloader.augment.step import Step, happens, name_of

Shape = tuple[int, ...]
Draws = tuple[tuple[int, Any], ...]
"""`(channel, parameters)` for each channel that a step acts on."""


@dataclass(frozen=True, repr=False, kw_only=True)
class ArrayStep(Step):
    """Acts with probability `p`, and then on each channel with probability `p_channel`."""

    p: float = 1.0
    p_channel: float = 1.0

    _same_for_all_channels: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        real(f"{name_of(self)}'s p_channel", self.p_channel, 0, 1)

    def __call__(
        self, image: np.ndarray, label: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Act on a copy of one patch, `(*shape, channels)`."""
        if image.ndim not in (3, 4):
            raise ValueError(
                f"a patch is (y, x, channels) or (z, y, x, channels), not {image.shape}"
            )
        planes = np.array(np.moveaxis(image, -1, 0), np.float32, order="C")
        if happens(self.p, rng):
            shape = planes.shape[1:]
            for channel, parameters in self._draw_channels(rng, shape, len(planes)):
                self._apply(planes[channel].reshape((1, *shape)[-3:]), parameters, compiled)
        return np.ascontiguousarray(np.moveaxis(planes, 0, -1)), label

    def _draw_channels(self, rng: np.random.Generator, shape: Shape, channels: int) -> Draws:
        if channels == 1 and self.p_channel == 1:
            return ((0, self._draw(rng, shape)),)
        chosen = [channel for channel in range(channels) if happens(self.p_channel, rng)]
        if self._same_for_all_channels:
            parameters = self._draw(rng, shape)
            return tuple([(channel, parameters) for channel in chosen])
        return tuple([(channel, self._draw(rng, shape)) for channel in chosen])

    def _draw(self, rng: np.random.Generator, shape: Shape) -> Any:
        raise NotImplementedError

    def _apply(self, x: Any, parameters: Any, backend: ModuleType, /) -> None:
        """Change one channel, (z, y, x), in place. In 2D, z holds any neighbouring slices."""
        raise NotImplementedError


def floor_of(x: Any, backend: ModuleType) -> float:
    """The level of no signal, for steps that model a scanner: 0, unless the patch goes lower."""
    return float(min(backend.extremes(x)[0], 0.0))
