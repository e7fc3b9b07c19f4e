"""Drawing a recipe's steps and their parameters for one patch."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from segloader._core.probe import ARRAY, SAMPLE, Probe
from segloader.augment.array.base import ArrayStep, is_function
from segloader.augment.array.channel_dropout import ChannelDropout
from segloader.augment.augmentation import Augmentation
from segloader.augment.image.base import ImageStep
from segloader.augment.image.flip import Flip, under
from segloader.augment.one_of import OneOf, acting, flattened
from segloader.augment.step import Step, name_of, step_failure
from segloader.sampling.plan import Draw, PatchPlan, changed
from segloader.sampling.seeding import below, new_seed
from segloader.spec.patch_spec import PatchSpec


def fitted_to(recipe: Augmentation, spec: PatchSpec) -> Augmentation:
    """The recipe as it acts on this spec's patches, or a ValueError if it cannot."""
    for step in flattened([*recipe.image, *recipe.array]):
        if isinstance(step, Step):
            step._check_fits(spec.ndim)
        if spec.context and isinstance(step, ArrayStep) and is_function(step):
            raise ValueError(
                f"{name_of(step)} has a __call__ of its own, which would take the slices of "
                "context for channels. Override draw and apply instead."
            )
        if isinstance(step, Flip) and any(max(pair) >= spec.num_classes for pair in step.swap):
            raise ValueError(f"{step!r} names a class past num_classes, {spec.num_classes}")

    def turned(step: Any) -> Any:
        if isinstance(step, OneOf):
            step = copy.copy(step)
            step.__dict__["steps"] = tuple(map(turned, step.steps))
        return under(step, spec.orientation, spec.ndim) if isinstance(step, Flip) else step

    return replace(recipe, image=list(map(turned, recipe.image)))


def swaps_classes(recipe: Augmentation) -> bool:
    return any(isinstance(step, Flip) and step.swap for step in flattened(recipe.image))


def check_fits_channels(recipe: Augmentation, channels: int) -> None:
    for step in flattened(recipe.array):
        if isinstance(step, ArrayStep):
            step._check_channels(channels)


def augmented(
    plan: PatchPlan,
    recipe: Augmentation,
    channels: int,
    rng: np.random.Generator,
    probe: Probe | None,
    fixed: Collection[int] = (),
) -> PatchPlan:
    """The plan with every step's parameters drawn, and each `ImageStep` applied.

    No `ArrayStep` acts on the `fixed` channels.
    """
    case, image_steps, array_steps = plan.case, [], []
    step = None
    try:
        for step in acting(recipe.image, rng):
            if ImageStep in type(step).__mro__ or isinstance(step, ImageStep):  # which is slow
                parameters = step.draw(rng)
                plan = step.apply(plan, parameters)
                if type(plan) is not PatchPlan:
                    raise TypeError(f"apply must return a PatchPlan, not {plan!r}")
            else:
                parameters = new_seed(rng)
            image_steps.append(Draw(step, parameters))
            if probe:
                probe.lap(SAMPLE, name_of(step))
        for step in acting(recipe.array, rng):
            if not is_function(step):
                draws = step._draw_channels(rng, plan.shape, channels)
                if fixed:
                    draws = tuple([draw for draw in draws if draw[0] not in fixed])
                    if isinstance(step, ChannelDropout) and len(draws) + len(
                        fixed
                    ) == channels > len(fixed):
                        stays = below(len(draws), rng)
                        draws = draws[:stays] + draws[stays + 1 :]
                array_steps.append(Draw(step, draws))
            else:
                if isinstance(step, ArrayStep):  # its own __call__ must not draw for p again
                    step = copy.copy(step)
                    allowed = tuple(n for n in step.channels or range(channels) if n not in fixed)
                    step.__dict__.update(p=1.0, channels=allowed)
                    if not allowed:
                        continue
                array_steps.append(Draw(step, new_seed(rng)))
            if probe:
                probe.lap(ARRAY, name_of(step))
    except Exception as error:
        raise step_failure(step, case, error) from error
    return changed(plan, image_steps=tuple(image_steps), array_steps=tuple(array_steps))
