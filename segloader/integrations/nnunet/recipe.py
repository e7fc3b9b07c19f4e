"""The augmentation of nnU-Net's trainer, with the very distributions that it draws from."""

import math
from collections.abc import Sequence

from segloader import augment
from segloader.augment.spatial import ImageStep


def trainer_recipe(
    ndim: int, radians: Sequence[float], in_plane: bool, mirror_axes: Sequence[int] | None
) -> augment.Augmentation:
    """`in_plane` is for thin 3D patches, which are not turned, zoomed or coarsened along z."""
    low, high = map(math.degrees, radians)
    tilt = None if in_plane or ndim == 2 else (low, high)
    image: list[ImageStep] = [
        augment.Rotate(z=(low, high), y=tilt, x=tilt, inverse=True, p=0.2),
        augment.Scale((0.7, 1.4), z=1 if in_plane else None, inverse=True, p=0.2),
    ]
    if mirror_axes:
        image.append(augment.Flip(axes="".join("zyx"[axis - ndim] for axis in mirror_axes)))
    coarsened = "yx" if in_plane else "zyx"
    return augment.Augmentation(
        image=image,
        array=[
            augment.GaussianNoise((0, 0.1), same_sigma=True, p=0.1),
            augment.Blur((0.5, 1), p=0.2, p_channel=0.5),
            augment.Brightness((0.75, 1.25), p=0.15),
            augment.Contrast((0.75, 1.25), p=0.15),
            augment.LowResolution((0.5, 1), axes=coarsened, p=0.25, p_channel=0.5),
            augment.Gamma((0.7, 1.5), invert=True, keep_stats=True, balanced=True, p=0.1),
            augment.Gamma((0.7, 1.5), keep_stats=True, balanced=True, p=0.3),
        ],
    )
