from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from segloader.augment.array.base import BuiltInStep, Draws, Shape, floor_of
from segloader.augment.array.operations import Operations
from segloader.augment.step import Range, uniform
from segloader.sampling.seeding import new_seed


@dataclass(frozen=True, repr=False)
class _Noise(BuiltInStep):
    sigma: Range
    _: KW_ONLY
    same_sigma: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("sigma", 0)

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, int]:
        return float(uniform(self.sigma, rng)), new_seed(rng)

    def _draw_channels(self, rng: np.random.Generator, shape: Shape, channels: int) -> Draws:
        draws = super()._draw_channels(rng, shape, channels)
        if self.same_sigma and draws:
            sigma = draws[0][1][0]
            return tuple([(channel, (sigma, seed)) for channel, (_, seed) in draws])
        return draws


@dataclass(frozen=True, repr=False)
class GaussianNoise(_Noise):
    """Add normal noise with the standard deviation `sigma`, in normalised units.

    With `same_sigma`, one level is drawn for all channels. Each still gets noise of its own.
    """

    def _run(self, x: Any, parameters: tuple[float, int], backend: Operations) -> None:
        backend.add_noise(x, *parameters)


@dataclass(frozen=True, repr=False)
class RicianNoise(_Noise):
    """The noise of MR magnitude images: normal noise of `sigma` on the real and imaginary parts.

    The signal is measured from 0, or from the patch's minimum if that is lower. With `same_sigma`,
    one level is drawn for all channels.
    """

    def _run(self, x: Any, parameters: tuple[float, int], backend: Operations) -> None:
        backend.add_rician_noise(x, floor_of(x, backend), *parameters)


@dataclass(frozen=True, repr=False)
class PoissonNoise(BuiltInStep):
    """Photon noise, which keeps each voxel's mean. Fewer `counts` give more noise.

    `counts` is the mean number of photons in the patch's brightest voxel. The signal is measured
    from 0, or from the patch's minimum if that is lower.
    """

    counts: Range

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("counts", high=1e9, positive=True)

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, int]:
        return uniform(self.counts, rng), new_seed(rng)

    def _run(self, x: Any, parameters: tuple[float, int], backend: Operations) -> None:
        counts, seed = parameters
        low, high = backend.extremes(x)
        low = min(low, 0.0)
        if high - low > 1e-20:
            backend.count_photons(x, low, counts / (high - low), seed)
