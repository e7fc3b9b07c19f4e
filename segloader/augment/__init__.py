"""Augmentation: image steps change a patch's plan, and array steps the patch itself."""

from segloader.augment.array.base import ArrayStep
from segloader.augment.array.bias_field import BiasField
from segloader.augment.array.blur import Blur
from segloader.augment.array.brightness import Brightness
from segloader.augment.array.channel_dropout import ChannelDropout
from segloader.augment.array.contrast import Contrast
from segloader.augment.array.cut_out import CutOut
from segloader.augment.array.gamma import Gamma
from segloader.augment.array.ghosting import Ghosting
from segloader.augment.array.low_resolution import LowResolution
from segloader.augment.array.noise import GaussianNoise, PoissonNoise, RicianNoise
from segloader.augment.augmentation import Augmentation
from segloader.augment.image.base import ImageStep
from segloader.augment.image.elastic import Elastic
from segloader.augment.image.flip import Flip
from segloader.augment.image.quarter_turn import QuarterTurn
from segloader.augment.image.rotate import Rotate
from segloader.augment.image.scale import Scale
from segloader.augment.image.shear import Shear
from segloader.augment.image.translate import Translate
from segloader.augment.one_of import OneOf
from segloader.augment.recipes import nnunet
from segloader.augment.step import Range, uniform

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
    "Translate",
    "nnunet",
    "uniform",
]
