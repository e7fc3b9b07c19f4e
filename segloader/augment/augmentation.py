"""A recipe of steps."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from segloader._core.checks import entries
from segloader.augment.array.base import ArrayStep, is_function
from segloader.augment.image.base import ImageStep, PerAxis
from segloader.augment.image.elastic import Elastic
from segloader.augment.image.flip import Flip
from segloader.augment.image.quarter_turn import QuarterTurn
from segloader.augment.one_of import flattened
from segloader.augment.sitk_steps import margin_of
from segloader.augment.step import name_of


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The steps that a training patch goes through, in order.

    Args:
        image: Steps before the one interpolation. An `ImageStep` changes where the patch's voxels
            come from. A function `(image, label, rng) -> (image, label)` works on SimpleITK
            images of the part of the scan that the patch needs: float32 in the file's
            intensities, and class numbers. That part has a margin of 8 voxels, or as many as the
            function's attribute `margin` says.
        array: Steps on the finished patch: an `ArrayStep`, or any function
            `(image, label, rng) -> (image, label)`. It gets the image as `(*shape, channels)`
            float32 and the label as class numbers (`num_classes` where it is ignored), may
            change both in place, and must take its randomness from `rng` alone.
    """

    image: Sequence[Any] = ()
    array: Sequence[Any] = ()

    def __post_init__(self) -> None:
        self.__dict__.update(image=entries("image", self.image), array=entries("array", self.array))
        for step in flattened([*self.image, *self.array]):
            if isinstance(step, type):
                raise ValueError(f"{step.__name__} is a class: write {step.__name__}(...)")
        for step in flattened(self.image):
            _check_image_step(step)
        for step in flattened(self.array):
            if isinstance(step, ImageStep):
                raise ValueError(f"{step!r} is an image step: it belongs in image=[...]")
            if not callable(step):
                raise ValueError(f"{step!r} is no function (image, label, rng) -> (image, label)")
            if not is_function(step):
                _check_methods(step)


def _check_image_step(step: Any) -> None:
    if isinstance(step, ArrayStep):
        raise ValueError(f"{step!r} is no ImageStep: does it belong in array=[...]?")
    if isinstance(step, ImageStep):
        if callable(step) and isinstance(step, PerAxis | Elastic | Flip | QuarterTurn):
            raise ValueError(
                f"{name_of(step)} has a __call__, which is never used: an ImageStep acts through "
                "draw and apply. Override those, or write a plain function."
            )
    elif not _takes(step, 3):
        raise ValueError(
            f"{step!r} is neither an ImageStep nor a function (image, label, rng) -> "
            "(image, label). To run a SimpleITK filter, call it inside such a function."
        )
    else:
        margin_of(step)


def _check_methods(step: ArrayStep) -> None:
    if old := [name for name in ("_draw", "_apply") if hasattr(step, name)]:
        raise ValueError(
            f"{name_of(step)} has {old[0]}, which is never used. Override {old[0][1:]}."
        )
    for name, arguments in (("draw", "rng, shape"), ("apply", "x, parameters")):
        inherited = getattr(type(step), name) is getattr(ArrayStep, name)
        if inherited or not _takes(getattr(step, name), 2):
            raise ValueError(f"{name_of(step)} needs a method {name}(self, {arguments})")


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # compiled code need not have a signature
        pass
    return True
