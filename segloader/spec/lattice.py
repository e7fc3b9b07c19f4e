"""A scan's grid at the spec's spacing: where patches lie before augmentation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from segloader.decoding.options import resized_spacing
from segloader.images.grid import Grid

if TYPE_CHECKING:
    from segloader.spec.patch_spec import PatchSpec


@dataclass(frozen=True)
class Lattice:
    """Covers the scan, or a box in it, to the voxels' outer edges. Always (z, y, x).

    Lattice voxel `j` is centred on the scan's index `start + (j + 0.5) * step - 0.5`. For 2D
    patches z is never resampled.
    """

    shape: tuple[int, ...]
    step: tuple[float, ...]
    """Scan voxels per lattice voxel."""
    voxel_size: tuple[float, ...]
    """The scan's, in millimetres."""
    start: tuple[float, ...] = (0.0, 0.0, 0.0)
    """Where its first edge lies, in scan voxels from the scan's."""

    @classmethod
    def of(cls, grid: Grid, spacing: Sequence[float | None] | None) -> Lattice:
        sizes = tuple(map(float, grid.spacing))
        wanted = sizes if spacing is None else (*sizes[: 3 - len(spacing)], *spacing)
        shape = tuple(
            max(1, math.floor(n * size / (target or size) + 0.5))
            for n, size, target in zip(grid.shape, sizes, wanted, strict=True)
        )
        return cls(shape, tuple(n / m for n, m in zip(grid.shape, shape, strict=True)), sizes)


Box = tuple[slice, slice, slice]
"""A part of a scan, in its voxels."""


def lattice_for(spec: PatchSpec, grid: Grid, box: Box | None = None) -> Lattice:
    """The lattice over a scan, or over a box in it."""
    if spec.resize is None and box is None:
        return Lattice.of(grid, spec.spacing)
    sides = box or [slice(0, size) for size in grid.shape]
    if spec.resize is not None:
        size = tuple(side.stop - side.start for side in sides)
        spacing = resized_spacing(size, grid.spacing, spec.resize, spec.shape)
        lattice = Lattice.of(Grid(size, grid.spacing), spacing)
        return replace(lattice, start=tuple(float(side.start) for side in sides))
    whole = Lattice.of(grid, spec.spacing)  # a box's patches lie on the same voxels as the scan's
    pairs = list(zip(sides, whole.step, strict=True))
    first = [math.floor(side.start / step + 1e-9) for side, step in pairs]
    last = [math.ceil(side.stop / step - 1e-9) for side, step in pairs]
    start = tuple(n * step for n, step in zip(first, whole.step, strict=True))
    return replace(whole, shape=tuple(b - a for a, b in zip(first, last, strict=True)), start=start)


def centred_corner(size: int, window: int) -> int:
    """Where a window starts so that a smaller volume lies in its middle."""
    return -((window - size) // 2)
