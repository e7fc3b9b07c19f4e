"""The few operations that all built-in array steps are made of."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from segloader._kernels.taps import Taps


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

    def convolve(self, x: Any, weights: Sequence[Sequence[float]], /) -> None:
        """Filter each axis symmetrically, with weights from the centre out. Edges reflect."""

    def coarsen(self, x: Any, sizes: Sequence[int], /) -> None:
        """`taps.down_and_up` along each axis."""
