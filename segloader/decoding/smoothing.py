"""Smoothing a scan that its patches will shrink, so that fine detail does not alias."""

from typing import NamedTuple

import numpy as np

from segloader.images.grid import Grid


class Shrinking(NamedTuple):
    """How a spec changes a scan's voxel size: to `spacing`, or by resizing it to `shape`."""

    spacing: tuple[float | None, ...] | None
    resize: str | None
    shape: tuple[int, ...]

    def factors(self, grid: Grid) -> list[float]:
        """The scan's voxels for each of a patch's, along z, y and x."""
        wanted = (
            resized_spacing(grid.shape, grid.spacing, self.resize, self.shape)
            if self.resize
            else self.spacing or ()
        )
        padded = [None] * (3 - len(wanted)) + list(wanted)
        return [(new or old) / old for new, old in zip(padded, grid.spacing, strict=True)]


def resized_spacing(
    size: tuple[int, ...], spacing: tuple[float, ...], resize: str, shape: tuple[int, ...]
) -> tuple[float, ...]:
    """The voxel size at which a scan fills a patch ("stretch"), or just fits into it ("pad")."""
    ndim = len(shape)
    steps = [n * step / m for n, step, m in zip(size[-ndim:], spacing[-ndim:], shape, strict=True)]
    return tuple(steps) if resize == "stretch" else (max(steps),) * ndim


def smoothed(voxels: np.ndarray, factors: list[float], kept: set[int]) -> np.ndarray:
    """(c, z, y, x) through a Gaussian, but for the `kept` channels.

    A voxel is taken to be blurred by half its width already, and gets what is lacking to half the
    new width: σ = √(factor² − 1) / 2.
    """
    sigmas = [max(factor**2 - 1, 0) ** 0.5 / 2 for factor in factors]
    if max(sigmas) < 0.2 or len(kept) == len(voxels):  # that would change next to nothing
        return voxels
    from scipy import ndimage

    result = voxels.astype(np.float32, order="C")
    for number, channel in enumerate(result):
        if number not in kept:
            ndimage.gaussian_filter(channel, sigmas, output=channel, mode="mirror", truncate=3)
    return result
