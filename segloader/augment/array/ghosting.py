from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from segloader._kernels.taps import unchanged
from segloader.augment.array.base import BuiltInStep, Shape
from segloader.augment.array.operations import Operations
from segloader.augment.step import Range, axis_numbers, count, uniform
from segloader.sampling.seeding import below


@dataclass(frozen=True, repr=False)
class Ghosting(BuiltInStep):
    """The echoes of periodic motion in MR: `ghosts` shifted copies along one of `axes`.

    The copies are evenly spaced, wrap round the patch, and together take the share `intensity` of
    the signal. That is what weakening all but every (`ghosts` + 1)th line of k-space does.
    """

    intensity: Range
    _: KW_ONLY
    ghosts: int | tuple[int, int] = (1, 4)
    axes: str = "yx"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("intensity", 0, 1)
        self._check_count("ghosts")
        self._check_axes()

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, int, int]:
        axes = axis_numbers(self.axes, len(shape))
        axis = axes[below(len(axes), rng)] + 3 - len(shape)
        return uniform(self.intensity, rng), count(self.ghosts, rng), axis

    def _run(self, x: Any, parameters: tuple[float, int, int], backend: Operations) -> None:
        intensity, ghosts, axis = parameters
        taps, size = [unchanged(size) for size in x.shape], x.shape[axis]
        shifts = np.rint(np.arange(ghosts + 1) * size / (ghosts + 1)).astype(np.int64)
        weights = np.full((ghosts + 1, size), intensity / ghosts)
        weights[0] = 1 - intensity
        taps[axis] = (np.arange(size) - shifts[:, None]) % size, weights
        x[...] = backend.mix(x, *taps)
