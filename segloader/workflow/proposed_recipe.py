"""The augmentation that a training takes unless it is given one."""

from dataclasses import replace

import numpy as np

from segloader import augment
from segloader.augment.flip import left_right_axis
from segloader.augment.step import flattened
from segloader.cache.store import Store
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec
from segloader.training._levels import levels_of

_CASES = 50  # that are looked at
_MOSTLY = 0.8


def proposed_recipe(spec: PatchSpec, size: str, mirror: str) -> augment.Augmentation:
    """nnU-Net's for the large network. The small one has too few steps to learn so much."""
    flip = [augment.Flip(axes=mirror)] if mirror else []
    if size == "large":
        recipe = augment.nnunet(spec)
        kept = [step for step in recipe.image if not isinstance(step, augment.Flip)]
        return replace(recipe, image=[*kept, *flip])
    in_plane = spec.ndim == 3 and levels_of(spec, 0)[0].kernel[0] == 1
    return augment.Augmentation(
        image=[
            augment.Rotate(z=15, p=0.3) if in_plane else augment.Rotate(15, p=0.3),
            augment.Scale((0.85, 1.15), z=1 if in_plane else None, p=0.3),
            *flip,
        ],
        array=[
            augment.GaussianNoise((0, 0.1), p=0.15),
            augment.Brightness((0.85, 1.15), p=0.15),
            augment.Gamma((0.7, 1.5), keep_stats=True, p=0.2),
        ],
    )


def axes_to_mirror(spec: PatchSpec, store: Store, size: str) -> str:
    """Those along which no class is known by its side. The small network mirrors one at most."""
    sideways = left_right_axis(spec.orientation)
    sided = _sided_axes(spec, store)
    free = [axis for axis in "zyx"[-spec.ndim :] if axis not in sided]
    return "".join(axis for axis in free if size == "large" or axis == sideways)


def mirrored_axes(recipe: augment.Augmentation, ndim: int) -> str:
    """The axes that a recipe mirrors, unless it swaps classes as it does."""
    flips = [step for step in flattened(recipe.image) if isinstance(step, augment.Flip)]
    if any(flip.swap for flip in flips):
        return ""
    return "".join(axis for axis in "zyx"[-ndim:] if any(axis in flip.axes for flip in flips))


def _sided_axes(spec: PatchSpec, store: Store) -> str:
    """Where a class lies mostly to the same side of another, or of the scan's middle.

    That is so for the left and the right kidney, which a mirrored patch could not tell apart.
    """
    classes, count = classes_of(spec), spec.num_classes
    votes, both = np.zeros((count, count, 3)), np.zeros((count, count, 1))
    by_id = sorted(range(len(store.cases)), key=lambda n: store.cases[n].id)
    for case in by_id[:: -(-len(by_id) // _CASES)]:
        shape = store.summaries[case].grid.shape
        centres, spreads = np.full((count, 3), np.nan), np.zeros((count, 3))
        centres[0] = np.subtract(shape, 1) / 2
        for value, places in store.open(case).locations.items():
            if 0 < (number := classes.of(value) or 0) < count and len(places):
                voxels = np.array(np.unravel_index(places, shape))
                centres[number], spreads[number] = voxels.mean(axis=1), voxels.std(axis=1)
        apart = centres[:, None] - centres
        votes += apart > (spreads[:, None] + spreads) / 2
        both += ~np.isnan(apart[..., :1])
    sided = ((votes >= _MOSTLY * both) & (both > 0)).any(axis=(0, 1))
    return "".join("zyx"[axis] for axis in np.flatnonzero(sided))
