"""A recipe of steps, and drawing it for one patch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from segloader._core.checks import entries
from segloader._core.probe import ARRAY, SAMPLE, Probe
from segloader.augment.array.base import ArrayStep
from segloader.augment.image.base import ImageStep
from segloader.augment.image.flip import Flip
from segloader.augment.one_of import chosen, flattened
from segloader.augment.step import Step, name_of
from segloader.sampling.plan import Draw, PatchPlan
from segloader.sampling.seeding import new_seed
from segloader.spec.patch_spec import PatchSpec


def step_failure(step: Any, case: str, error: BaseException) -> RuntimeError:
    """An error that still says what happened after tf.data has reduced it to text."""
    return RuntimeError(
        f"the step {name_of(step)} failed on case {case}: {type(error).__name__}: {error}"
    )


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The steps that a training patch goes through, in order.

    Args:
        image: Spatial steps. However many there are, the patch is interpolated once.
        array: Steps on the finished patch: built-in ones, or any function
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
            if not isinstance(step, ImageStep):
                raise ValueError(f"{step!r} is no ImageStep: does it belong in array=[...]?")
        for step in flattened(self.array):
            if isinstance(step, ImageStep):
                raise ValueError(f"{step!r} is an image step: it belongs in image=[...]")
            if not callable(step):
                raise ValueError(f"{step!r} is no function (image, label, rng) -> (image, label)")

    def _check_fits(self, spec: PatchSpec) -> None:
        for step in flattened([*self.image, *self.array]):
            if isinstance(step, Step):
                step._check_fits(spec.ndim)
            if isinstance(step, Flip) and any(max(pair) >= spec.num_classes for pair in step.swap):
                raise ValueError(f"{step!r} names a class past num_classes, {spec.num_classes}")

    def _draw(
        self, plan: PatchPlan, channels: int, rng: np.random.Generator, probe: Probe | None
    ) -> PatchPlan:
        """The plan with every step's parameters drawn, and the image steps applied."""
        case, image_steps, array_steps = plan.case, [], []
        for listed in self.image:
            if (step := chosen(listed, rng)) is not None:
                try:
                    parameters = step.draw(rng)
                    plan = step.apply(plan, parameters)
                    if type(plan) is not PatchPlan:
                        raise TypeError(f"apply must return a PatchPlan, not {plan!r}")
                except Exception as error:
                    raise step_failure(step, case, error) from error
                image_steps.append(Draw(step, parameters))
                if probe:
                    probe.lap(SAMPLE, name_of(step))
        for listed in self.array:
            if (step := chosen(listed, rng)) is not None:
                if isinstance(step, ArrayStep):
                    array_steps.append(Draw(step, step._draw_channels(rng, plan.shape, channels)))
                else:
                    array_steps.append(Draw(step, new_seed(rng)))
                if probe:
                    probe.lap(ARRAY, name_of(step))
        return plan._with(image_steps=tuple(image_steps), array_steps=tuple(array_steps))
