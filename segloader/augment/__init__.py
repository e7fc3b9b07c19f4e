"""Augmentation: image steps change a patch's plan, and array steps the patch itself."""

from segloader.augment.array_step import ArrayStep
from segloader.augment.artefacts import (
    Blur,
    GaussianNoise,
    Ghosting,
    LowResolution,
    PoissonNoise,
    RicianNoise,
)
from segloader.augment.augmentation import Augmentation
from segloader.augment.colour import HueSaturation, Stain
from segloader.augment.flip import Flip
from segloader.augment.intensity import (
    BiasField,
    Brightness,
    ChannelDropout,
    Contrast,
    CutOut,
    Gamma,
)
from segloader.augment.recipes import nnunet
from segloader.augment.spatial import (
    Elastic,
    ImageStep,
    QuarterTurn,
    Rotate,
    Scale,
    Shear,
    Translate,
)
from segloader.augment.step import OneOf, Range, uniform

__all__ = [
    "ArrayStep",
    "Augmentation",
    "BiasField",
    "Blur",
    "Brightness",
    "ChannelDropout",
    "Contrast",
    "CutOut",
    "Elastic",
    "Flip",
    "Gamma",
    "GaussianNoise",
    "Ghosting",
    "HueSaturation",
    "ImageStep",
    "LowResolution",
    "OneOf",
    "PoissonNoise",
    "QuarterTurn",
    "Range",
    "RicianNoise",
    "Rotate",
    "Scale",
    "Shear",
    "Stain",
    "Translate",
    "nnunet",
    "uniform",
]
