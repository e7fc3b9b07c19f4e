from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from segloader._kernels.taps import Taps, convolution, unchanged
from segloader.augment.array.base import BuiltInStep, Shape
from segloader.augment.array.operations import Operations
from segloader.augment.step import Range, uniform


@dataclass(frozen=True, repr=False)
class Blur(BuiltInStep):
    """Gaussian blur, with a `sigma` in voxels drawn for each of `axes`.

    It equals `scipy.ndimage.gaussian_filter` with its defaults.
    """

    sigma: Range
    _: KW_ONLY
    axes: str = "zyx"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("sigma", 0)
        self._check_axes()

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, ...]:
        present = "zyx"[-len(shape) :]
        return tuple(
            uniform(self.sigma, rng) if a in self.axes and a in present else 0.0 for a in "zyx"
        )

    def _run(self, x: Any, sigmas: tuple[float, ...], backend: Operations) -> None:
        x[...] = backend.mix(x, *map(_gaussian, x.shape, sigmas))


def _gaussian(size: int, sigma: float) -> Taps:
    radius = int(4 * sigma + 0.5)
    if radius == 0:
        return unchanged(size)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return convolution(size, weights / weights.sum())
