import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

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
        backend.convolve(x, [_gaussian(sigma) for sigma in sigmas])


def _gaussian(sigma: float) -> list[float]:
    """From the centre out."""
    sides = [math.exp(-0.5 * (k / sigma) ** 2) for k in range(1, int(4 * sigma + 0.5) + 1)]
    total = 1 + 2 * sum(sides)
    return [weight / total for weight in (1, *sides)]
