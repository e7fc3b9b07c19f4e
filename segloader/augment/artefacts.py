"""Array steps that imitate a worse scan: noise, blur, low resolution and ghosts."""

from dataclasses import KW_ONLY, dataclass
from functools import reduce
from operator import add
from typing import Any, ClassVar

import numpy as np

from segloader._core.columns import greatest, larger, rounded, through, truncated, where
from segloader._kernels.taps import unchanged
from segloader.augment.array_step import BuiltInStep, Operations, Shape, floor_of
from segloader.augment.step import Range, amount, axis_numbers, count, counts, letters, ranged
from segloader.sampling.seeding import below, new_seed


@dataclass(frozen=True, repr=False)
class _Noise(BuiltInStep):
    sigma: Range
    _: KW_ONLY
    same_sigma: bool = False

    _checks: ClassVar = {"sigma": ranged(0)}

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, int]:
        return amount(self.sigma, rng), new_seed(rng)

    def _draw_each(self, rng: Any, shape: Shape, channels: int) -> list[tuple[int, Any, Any]]:
        draws = super()._draw_each(rng, shape, channels)
        if self.same_sigma and draws:
            sigma = draws[0][2][0]
            return [(channel, acts, (sigma, seed)) for channel, acts, (_, seed) in draws]
        return draws


@dataclass(frozen=True, repr=False)
class GaussianNoise(_Noise):
    """Add normal noise with the standard deviation `sigma`, in normalised units.

    With `same_sigma`, one level is drawn for all channels. Each still gets noise of its own.
    """

    _takes_columns = True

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
    from 0, or from the patch's minimum if that is lower. Counts are exact below a mean of 32 and
    come from a skew-corrected normal above it, so engines can differ by one count in a few voxels.
    """

    counts: Range

    _checks: ClassVar = {"counts": ranged(high=1e9, positive=True)}

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, int]:
        return amount(self.counts, rng), new_seed(rng)

    def _run(self, x: Any, parameters: tuple[float, int], backend: Operations) -> None:
        photons, seed = parameters
        low, high = backend.extremes(x)
        low = min(low, 0.0)
        if high - low > 1e-20:
            backend.count_photons(x, low, photons / (high - low), seed)


@dataclass(frozen=True, repr=False)
class Blur(BuiltInStep):
    """Gaussian blur, with a `sigma` in voxels drawn for each of `axes`.

    It equals `scipy.ndimage.gaussian_filter` with its defaults.
    """

    sigma: Range
    _: KW_ONLY
    axes: str = "zyx"

    _checks: ClassVar = {"sigma": ranged(0), "axes": letters}
    _takes_columns = True

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, ...]:
        present = "zyx"[-len(shape) :]
        return tuple(
            amount(self.sigma, rng) if a in self.axes and a in present else 0.0 for a in "zyx"
        )

    def _run(self, x: Any, sigmas: tuple[float, ...], backend: Operations) -> None:
        backend.convolve(x, [_gaussian(sigma) for sigma in sigmas])


def _gaussian(sigma: Any) -> list[Any]:
    """From the centre out."""
    radius, sides = truncated(4 * sigma + 0.5), []
    for k in range(1, greatest(radius) + 1):
        sides.append(where(k <= radius, through(np.exp, -0.5 * k * k / (sigma * sigma)), 0.0))
    total = 1 + 2 * reduce(add, sides, 0.0)
    return [weight / total for weight in (1, *sides)]


@dataclass(frozen=True, repr=False)
class LowResolution(BuiltInStep):
    """A coarser scan: shrink `axes` by `factor`, by nearest voxel, then enlarge linearly."""

    factor: Range
    _: KW_ONLY
    axes: str = "zyx"

    _checks: ClassVar = {"factor": ranged(high=1, positive=True), "axes": letters}
    _takes_columns = True

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, ...]:
        factor, present = amount(self.factor, rng), "zyx"[-len(shape) :]
        return tuple(factor if a in self.axes and a in present else 1.0 for a in "zyx")

    def _run(self, x: Any, factors: tuple[float, ...], backend: Operations) -> None:
        pairs = zip(x.shape, factors, strict=True)
        backend.coarsen(x, [larger(rounded(size * factor), 1) for size, factor in pairs])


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

    _checks: ClassVar = {"intensity": ranged(0, 1), "ghosts": counts, "axes": letters}

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, int, int]:
        axes = axis_numbers(self.axes, len(shape))
        axis = axes[below(len(axes), rng)] + 3 - len(shape)
        return amount(self.intensity, rng), count(self.ghosts, rng), axis

    def _run(self, x: Any, parameters: tuple[float, int, int], backend: Operations) -> None:
        intensity, ghosts, axis = parameters
        taps, size = [unchanged(size) for size in x.shape], x.shape[axis]
        shifts = np.rint(np.arange(ghosts + 1) * size / (ghosts + 1)).astype(np.int64)
        weights = np.full((ghosts + 1, size), intensity / ghosts)
        weights[0] = 1 - intensity
        taps[axis] = (np.arange(size) - shifts[:, None]) % size, weights
        x[...] = backend.mix(x, *taps)
