"""The benchmark's recipes in other libraries. Each maker returns `transform(image, label)`.

A transform gets tensors of shape (1, *shape) that are already normalised and cut out, and returns
a patch's image and label as tensors.
"""

import math

import numpy as np
import SimpleITK as sitk
import torch

ANGLE = math.radians(30)


def _spatial(patch, **options):
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

    return SpatialTransform(
        patch,
        patch_center_dist_from_border=0,
        random_crop=False,
        rotation=(-ANGLE, ANGLE),
        p_synchronize_scaling_across_axes=1,
        **options,
    )


def _composed(steps):
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms

    chain = ComposeTransforms(steps)

    def transform(image, label):
        result = chain(image=image, segmentation=label)
        return result["image"], result["segmentation"]

    return transform


def batchgenerators(patch):
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform

    return _composed(
        [
            _spatial(patch, p_rotation=1, p_scaling=1, scaling=(0.8, 1.25), mode_seg="nearest"),
            MirrorTransform(tuple(range(len(patch)))),
            GaussianNoiseTransform((0.1, 0.1), synchronize_channels=True),
            GammaTransform((0.7, 1.5), 0, False, 1, 0),
        ]
    )


def nnunet(patch, *, elastic: bool, labels: str):
    """The steps and settings of nnU-Net 2.8's trainer. It interpolates `labels` "bilinear"."""
    from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
    from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
    from batchgeneratorsv2.transforms.utils.random import RandomTransform

    factor, gamma = BGContrast((0.75, 1.25)), BGContrast((0.7, 1.5))
    sometimes = [
        (GaussianNoiseTransform((0, 0.1), synchronize_channels=True), 0.1),
        (GaussianBlurTransform((0.5, 1.0), p_per_channel=0.5, benchmark=True), 0.2),
        (MultiplicativeBrightnessTransform(factor, False), 0.15),
        (ContrastTransform(factor, True, False), 0.15),
        (SimulateLowResolutionTransform((0.5, 1), False, True, None, p_per_channel=0.5), 0.25),
        (GammaTransform(gamma, 1, False, 1, 1), 0.1),
        (GammaTransform(gamma, 0, False, 1, 1), 0.3),
    ]
    spatial = _spatial(
        patch,
        p_rotation=0.2,
        p_scaling=0.2,
        scaling=(0.7, 1.4),
        p_elastic_deform=float(elastic),
        elastic_deform_scale=(0.1, 0.2),
        elastic_deform_magnitude=(5, 5),
        mode_seg=labels,
    )
    steps = [RandomTransform(step, apply_probability=p) for step, p in sometimes]
    return _composed([spatial, *steps, MirrorTransform((0, 1, 2))])


def monai(patch):
    from monai import transforms as t
    from monai.data import set_track_meta

    set_track_meta(False)
    keys, ndim = ("image", "label"), len(patch)
    affine = t.RandAffined(
        keys,
        spatial_size=patch,
        prob=1,
        rotate_range=[ANGLE] * (3 if ndim == 3 else 1),
        scale_range=[(-0.2, 0.25)] * ndim,
        mode=("bilinear", "nearest"),
        padding_mode="zeros",
        cache_grid=True,
    )
    chain = t.Compose(
        [
            affine,
            *(t.RandFlipd(keys, 0.5, axis) for axis in range(ndim)),
            t.RandGaussianNoised("image", 1, std=0.1, sample_std=False),
            t.RandAdjustContrastd("image", 1, (0.7, 1.5)),
        ]
    )

    def transform(image, label):
        result = chain({"image": image, "label": label})
        return result["image"], result["label"]

    return transform


def torchio(patch):
    import torchio as tio

    solid = len(patch) == 3
    chain = tio.Compose(
        [
            tio.RandomAffine(
                scales=(0.8, 1.25),
                degrees=30 if solid else (0, 0, 30),
                isotropic=True,
                default_pad_value=0,
                check_shape=False,
                copy=False,
            ),
            tio.RandomFlip(tuple(range(len(patch))), copy=False),
            tio.RandomNoise(std=(0.1, 0.1), copy=False),
            tio.RandomGamma((math.log(0.7), math.log(1.5)), copy=False),
        ],
        copy=False,
    )

    def transform(image, label):
        if not solid:
            image, label = image[..., None], label[..., None]
        subject = tio.Subject(image=tio.ScalarImage(tensor=image), label=tio.LabelMap(tensor=label))
        result = chain(subject)
        return result["image"].data, result["label"].data

    return transform


def simpleitk(patch):
    """What one would write by hand: one transform that holds the flips, then NumPy."""
    rng, ndim = np.random.default_rng(0), len(patch)

    def transform(image, label):
        angles = rng.uniform(-ANGLE, ANGLE, 3)
        turn = (
            sitk.Euler3DTransform((0, 0, 0), *angles)
            if ndim == 3
            else sitk.Euler2DTransform((0, 0), angles[0])
        )
        matrix = np.reshape(turn.GetMatrix(), (ndim, ndim)) * rng.choice([-1, 1], ndim)
        matrix /= rng.uniform(0.8, 1.25)
        middle, size = (np.array(image.shape[:0:-1]) - 1) / 2, patch[::-1]
        offset = middle - matrix @ (np.array(size) - 1) / 2
        affine = sitk.AffineTransform(matrix.ravel().tolist(), offset.tolist())
        x, y = (
            sitk.GetArrayFromImage(
                sitk.Resample(sitk.GetImageFromArray(part[0].numpy()), size, affine, how)
            )
            for part, how in ((image, sitk.sitkLinear), (label, sitk.sitkNearestNeighbor))
        )
        x += np.float32(0.1) * rng.standard_normal(patch, np.float32)
        low, span = x.min(), np.ptp(x)
        x = ((x - low) / span) ** np.float32(rng.uniform(0.7, 1.5)) * span + low
        return torch.from_numpy(x), torch.from_numpy(y)

    return transform
