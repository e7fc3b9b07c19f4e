"""Whole recipes."""

from segloader.augment.artefacts import Blur, GaussianNoise, LowResolution
from segloader.augment.augmentation import Augmentation
from segloader.augment.flip import Flip
from segloader.augment.intensity import Brightness, Contrast, Gamma
from segloader.augment.spatial import Rotate, Scale
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.sides import sided_classes


def nnunet(spec: PatchSpec, *, sided: bool | None = None) -> Augmentation:
    """nnU-Net's training augmentation for patches of this spec. Print it to see the steps.

    As in nnU-Net, a 3D patch whose longest side is over three times its depth is turned, zoomed
    and coarsened in plane alone, and a 2D patch with sides more unequal than 3:2 turns by ±15°.

    Args:
        spec: The patches' spec.
        sided: Whether a class is known by its side, as the left kidney is. Then nothing is
            mirrored, and no turn exceeds 30°. By default, whether a class's name says left or
            right. False gives nnU-Net's own steps.

    Examples:
        >>> spec = sl.PatchSpec((64, 64), 3, class_names=["background", "lung_left", "lung_right"])
        >>> sl.augment.nnunet(spec).image
        (Rotate(z=30, p=0.2), Scale((0.7, 1.4), p=0.2))
    """
    named = bool(sided_classes(spec))
    sided = named if sided is None else sided
    flips = [] if sided else [Flip(swap=() if named else None)]
    in_plane = 30 if sided else 180
    shape, zoom = spec.shape, (0.7, 1.4)
    thin = spec.ndim == 3 and max(shape) > 3 * shape[0]
    if spec.ndim == 2:
        rotate = Rotate(z=15 if max(shape) > 1.5 * min(shape) else in_plane, p=0.2)
    else:
        rotate = Rotate(z=in_plane, p=0.2) if thin else Rotate(30, p=0.2)
    return Augmentation(
        image=[rotate, Scale(zoom, z=1 if thin else None, p=0.2), *flips],
        array=[
            GaussianNoise((0, 0.1), p=0.1),
            Blur((0.5, 1), p=0.2, p_channel=0.5),
            Brightness((0.75, 1.25), p=0.15),
            Contrast((0.75, 1.25), p=0.15),
            LowResolution((0.5, 1), axes="yx" if thin else "zyx", p=0.25, p_channel=0.5),
            Gamma((0.7, 1.5), invert=True, keep_stats=True, p=0.1),
            Gamma((0.7, 1.5), keep_stats=True, p=0.3),
        ],
    )
