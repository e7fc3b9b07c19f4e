"""Keeping a foreground patch on its voxel through the image steps."""

import numpy as np

from segloader._kernels.closest_voxel import closest_voxel
from segloader.sampling.plan import PatchPlan, moved
from segloader.sampling.voxel_map import VoxelMap


def holding_foreground(plan: PatchPlan) -> PatchPlan:
    """Move a plan as little as it takes for one of its voxels to show its foreground voxel.

    Being within the patch's bounds is not enough: a rotated or coarser grid can step over it.
    """
    if plan.foreground is None:
        return plan
    mapping = VoxelMap.of(plan)
    target = plan.foreground if plan.ndim == 3 else (0, *plan.foreground[1:])
    shape, bend = (1, *plan.shape)[-3:], (0.0, 0.0, 0.0)
    voxel, miss = closest_voxel(mapping.affine, shape, target, bend)
    if mapping.fields:
        for _ in range(2):
            bend = tuple(mapping.displacement(*np.array(voxel)[:, None]).ravel().tolist())
            guess, (voxel, _) = voxel, closest_voxel(mapping.affine, shape, target, bend)
            if voxel == guess:
                break
        point = np.array(voxel)
        shown = mapping.affine @ (*voxel, 1) + mapping.displacement(*point[:, None]).ravel()
        miss = tuple((target - shown).tolist())
    # An exact half rounds up onto the voxel; anything else near a half is left to no rounding.
    if all(abs(m) < 0.49 or abs(m - 0.5) < 1e-9 for m in miss):
        return plan
    return moved(plan, miss[-plan.ndim :])
