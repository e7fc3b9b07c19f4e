"""A plan in voxel indices, as the engines need it."""

import math
from typing import NamedTuple

import numpy as np

from segloader.sampling.field import Field
from segloader.sampling.plan import PatchPlan


class VoxelMap(NamedTuple):
    """Patch voxel `v` shows the scan at index `affine @ (*v, 1)` plus every field at `v`.

    Always 3D: a 2D patch has one slice, and its map is onto a one-slice scan.
    """

    affine: np.ndarray
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, plan: PatchPlan) -> "VoxelMap":
        # Plain floats: NumPy's overhead on arrays this small would be most of a plan's cost.
        if len(plan.shape) == 3:
            (sz, sy, sx), (vz, vy, vx), (z, y, x) = plan.spacing, plan._voxel_size, plan.centre
            (a, b, c), (d, e, f), (g, h, i) = plan.matrix
            a, b, c = a * sz / vz, b * sy / vz, c * sx / vz
            d, e, f = d * sz / vy, e * sy / vy, f * sx / vy
            g, h, i = g * sz / vx, h * sy / vx, i * sx / vx
            depth, height, width = plan.shape
            hz, hy, hx = (depth - 1) / 2, (height - 1) / 2, (width - 1) / 2
            z, y = z - a * hz - b * hy - c * hx, y - d * hz - e * hy - f * hx
            numbers = [a, b, c, z, d, e, f, y, g, h, i, x - g * hz - h * hy - i * hx]
        else:
            sy, sx = plan.spacing
            hy, hx = (plan.shape[0] - 1) / 2, (plan.shape[1] - 1) / 2
            ((a, b), (c, d)), (vy, vx), (_, y, x) = plan.matrix, plan._voxel_size, plan.centre
            a, b, c, d = a * sy / vy, b * sx / vy, c * sy / vx, d * sx / vx
            numbers = [0.0] * 5 + [a, b, y - a * hy - b * hx, 0.0, c, d, x - c * hy - d * hx]
        if not math.isfinite(sum(numbers)):
            raise ValueError("an image step gave a matrix or offset that is not finite")
        fields = tuple(_in_voxels(field, plan) for field in plan._fields) if plan._fields else ()
        return cls(np.array(numbers).reshape(3, 4), fields)

    def keeps_voxels_whole(self) -> bool:
        """Whether the patch is a plain crop, perhaps flipped or turned by quarters."""
        numbers = self.affine.ravel().tolist()
        for place in (10, 6, 9, 5, 11, 7, 0, 1, 2, 3, 4, 8):  # the likeliest to fail come first
            number = numbers[place]
            if abs(number - round(number)) > 1e-9 or (place % 4 < 3 and abs(number) > 1.5):
                return False
        return not self.fields

    def leaves_slice(self) -> bool:
        """Whether any voxel may lie off the scan's first slice."""
        if self.fields and any(field.control[0].any() for field in self.fields):
            return True
        return any(self.affine.tolist()[0])

    def displacement(self, *voxels: np.ndarray) -> np.ndarray:
        """The fields' sum on the grid that these voxels of each axis span: (3, *grid)."""
        return sum((field.on(*voxels) for field in self.fields), np.zeros((3, 1, 1, 1)))

    def reach(self) -> np.ndarray:
        """How far the fields can move a voxel along z, y and x."""
        bounds = (np.abs(field.control).max(axis=(1, 2, 3)) for field in self.fields)
        return sum(bounds, np.zeros(3))

    def box(self, shape: tuple[int, ...], extent: tuple[int, ...], margin: int) -> list[slice]:
        """A part of the scan, never empty, that holds all that a patch reads and a margin."""
        spans = self.affine[:, :3] * (np.array(shape) - 1)
        reach = margin + self.reach()
        low = np.floor(self.affine[:, 3] + np.minimum(spans, 0).sum(axis=1) - reach)
        high = np.ceil(self.affine[:, 3] + np.maximum(spans, 0).sum(axis=1) + reach)
        low, high = (np.clip(end, 0, np.array(extent) - 1).astype(int) for end in (low, high))
        return [slice(a, b + 1) for a, b in zip(low.tolist(), high.tolist(), strict=True)]

    def through(self, matrix: np.ndarray, middle: int | None) -> "VoxelMap":
        """The map onto another file, whose index is `matrix` (4×4) times the scan's.

        `middle` is a 2D patch's slice. The result leads into the whole of that file.
        """
        affine = self.affine.copy()
        affine[0, 3] += middle or 0
        fields = tuple(
            Field(np.einsum("ij,j...->i...", matrix[:3, :3], field.control), field.interval)
            for field in self.fields
        )
        return VoxelMap(matrix[:3] @ np.vstack([affine, [0, 0, 0, 1]]), fields)

    def within(self, box: list[slice]) -> "VoxelMap":
        """The same map onto that part of the scan."""
        affine = self.affine.copy()
        affine[:, 3] -= [side.start for side in box]
        return VoxelMap(affine, self.fields)


def _in_voxels(field: Field, plan: PatchPlan) -> Field:
    to_voxels = np.array(plan.matrix) / np.array(plan._voxel_size)[:, None]
    control = np.einsum("ij,j...->i...", to_voxels, field.control)
    if plan.ndim == 3:
        return Field(control, field.interval)
    solid = np.zeros((3, 4, *control.shape[1:]))
    solid[1:] = control[:, None]
    return Field(solid, (1.0, *field.interval))
