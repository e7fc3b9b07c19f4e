"""Keeping a foreground patch on its voxel through the image steps."""

from functools import partial
from typing import Any

import numpy as np

from segloader._simd import inlined, kernel
from segloader.sampling.mapping import VoxelMap
from segloader.sampling.plan import PatchPlan


def holding_foreground(plan: PatchPlan) -> PatchPlan:
    """Move a plan as little as it takes for one of its voxels to show its foreground voxel.

    Being within the patch's bounds is not enough: a rotated or coarser grid can step over it.
    """
    if plan.foreground is None:
        return plan
    mapping = VoxelMap.of(plan)
    target = plan.foreground if plan.ndim == 3 else (0, *plan.foreground[1:])
    shape, bend = (1, *plan.shape)[-3:], (0.0, 0.0, 0.0)
    voxel, miss = _closest(mapping.affine, shape, target, bend)
    if mapping.fields:
        for _ in range(2):
            bend = tuple(mapping.displacement(*np.array(voxel)[:, None]).ravel().tolist())
            guess, (voxel, _) = voxel, _closest(mapping.affine, shape, target, bend)
            if voxel == guess:
                break
        point = np.array(voxel)
        shown = mapping.affine @ (*voxel, 1) + mapping.displacement(*point[:, None]).ravel()
        miss = tuple((target - shown).tolist())
    # An exact half rounds up onto the voxel; anything else near a half is left to no rounding.
    if all(abs(m) < 0.49 or abs(m - 0.5) < 1e-9 for m in miss):
        return plan
    return plan._moved(miss[-plan.ndim :])


@partial(kernel, nogil=False)
def _closest(affine: np.ndarray, shape: Any, target: Any, bend: Any) -> Any:
    """The patch voxel that comes closest to showing `target`, and what it misses it by."""
    m = affine.copy()
    if m[0, 0] == m[0, 1] == m[0, 2] == 0:  # a 2D patch
        m[0, 0] = 1
    for row in range(3):
        m[row, 3] = target[row] - bend[row] - m[row, 3]
    voxel, whole = np.zeros(3), _determinant(m, 0, 1, 2)
    parts = _determinant(m, 3, 1, 2), _determinant(m, 0, 3, 2), _determinant(m, 0, 1, 3)
    for axis in range(3):  # Cramer's rule
        if whole != 0:
            voxel[axis] = min(max(np.rint(parts[axis] / whole), 0.0), shape[axis] - 1)
    for row in range(3):
        m[row, 3] -= m[row, 0] * voxel[0] + m[row, 1] * voxel[1] + m[row, 2] * voxel[2]
    return (voxel[0], voxel[1], voxel[2]), (m[0, 3], m[1, 3], m[2, 3])


@inlined
def _determinant(m: np.ndarray, a: int, b: int, c: int) -> Any:
    """Of the columns a, b and c."""
    return (
        m[0, a] * (m[1, b] * m[2, c] - m[1, c] * m[2, b])
        - m[0, b] * (m[1, a] * m[2, c] - m[1, c] * m[2, a])
        + m[0, c] * (m[1, a] * m[2, b] - m[1, b] * m[2, a])
    )
