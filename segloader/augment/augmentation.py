"""A recipe of steps: its checks, and drawing it for one patch."""

import copy
import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from segloader._core.checks import entries
from segloader._core.probe import ARRAY, SAMPLE, Probe
from segloader._kernels.job_table import Recorder
from segloader.augment.array_step import ArrayStep, Operations, is_function
from segloader.augment.colour import ColourStep
from segloader.augment.flip import Flip, check_sides, oriented
from segloader.augment.intensity import ChannelDropout
from segloader.augment.running import margin_of
from segloader.augment.spatial import Elastic, ImageStep, PerAxis, QuarterTurn
from segloader.augment.step import (
    OneOf,
    Step,
    acting,
    flattened,
    generator_for,
    name_of,
    step_failure,
    takes_columns,
)
from segloader.sampling.plan import Draw, PatchPlan, changed, either, row_by_row
from segloader.sampling.seeding import Uniforms, below, new_seed
from segloader.spec.normalisers import Curve
from segloader.spec.patch_spec import PatchSpec

_IMAGE, _ARRAY = 0, 1  # branches of a patch's generator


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

    Examples:
        >>> from segloader.augment import Augmentation, Gamma, Rotate
        >>> recipe = Augmentation(image=[Rotate(30)], array=[Gamma((0.7, 1.5), p=0.3)])
        >>> recipe.array
        (Gamma((0.7, 1.5), p=0.3),)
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

    def turned(step: Any) -> Any:
        if isinstance(step, OneOf):
            step = copy.copy(step)
            step.__dict__["steps"] = tuple(map(turned, step.steps))
        return oriented(step, spec) if isinstance(step, Flip) else step

    image = list(map(turned, recipe.image))
    check_sides(image, spec)
    return replace(recipe, image=image)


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
    rng: Uniforms,
    probe: Probe | None,
    fixed: Collection[int] = (),
) -> PatchPlan:
    """The plan with every step's parameters drawn, and each `ImageStep` applied.

    No `ArrayStep` acts on the `fixed` channels.
    """
    case, image_steps, step = plan.case, [], None
    array_steps: list[Draw] = []
    try:
        for step, _, own in acting(recipe.image, rng.branch(_IMAGE)):
            if ImageStep in type(step).__mro__ or isinstance(step, ImageStep):  # which is slow
                parameters = step.draw(generator_for(step, own))
                plan = step.apply(plan, parameters)
                if type(plan) is not PatchPlan:
                    raise TypeError(f"apply must return a PatchPlan, not {plan!r}")
            else:
                parameters = new_seed(own)
            image_steps.append(Draw(step, parameters))
            if probe:
                probe.lap(SAMPLE, name_of(step))
        for step, _, own in acting(recipe.array, rng.branch(_ARRAY)):
            array_steps += drawn(step, own, plan.shape, channels, fixed)
            if probe:
                probe.lap(ARRAY, name_of(step))
    except Exception as error:
        raise step_failure(step, case, error) from error
    return changed(plan, image_steps=tuple(image_steps), array_steps=tuple(array_steps))


def drawn(
    step: Any, rng: Uniforms, shape: tuple[int, ...], channels: int, fixed: Collection[int] = ()
) -> list[Draw]:
    """One patch's draw of an array step, unless that has no channel to act on."""
    if not is_function(step):
        draws = step._draw_channels(generator_for(step, rng), shape, channels)
        if fixed:
            draws = tuple([draw for draw in draws if draw[0] not in fixed])
            if isinstance(step, ChannelDropout) and 0 < len(draws) == channels - len(fixed):
                stays = below(len(draws), rng)
                draws = draws[:stays] + draws[stays + 1 :]
        return [Draw(step, draws)]
    if isinstance(step, ArrayStep):  # its own __call__ must not draw for p again
        step = copy.copy(step)
        allowed = tuple(n for n in step.channels or range(channels) if n not in fixed)
        step.__dict__.update(p=1.0, channels=allowed)
        if not allowed:
            return []
    return [Draw(step, new_seed(rng))]


def moved_together(
    plan: PatchPlan, recipe: Augmentation, rng: Uniforms, probe: Probe | None
) -> tuple[PatchPlan, np.ndarray]:
    """A plan of columns after its image steps, and where one of them needs `augmented` instead."""
    is_left = np.zeros(len(plan.case), bool)
    for step, acts, own in acting(recipe.image, rng.branch(_IMAGE)):
        if takes_columns(step):
            plan = either(acts, step.apply(plan, step.draw(own)), plan)
            if probe:
                probe.lap(SAMPLE, name_of(step))
        elif isinstance(step, ImageStep) and not isinstance(step, Elastic) and not probe:
            plan, failed = row_by_row(plan, acts & ~is_left, partial(_moved_alone, step, own))
            is_left |= failed
        else:  # the profiler charges a user's step to the batch that it acts on
            is_left |= acts
    return plan, is_left


def _moved_alone(step: ImageStep, rng: Uniforms, row: int, plan: PatchPlan) -> PatchPlan | None:
    try:
        return step.apply(plan, step.draw(generator_for(step, rng.row(row))))
    except Exception:  # it is raised again when that patch is made
        return None


def record_array_steps(
    recipe: Augmentation,
    rng: Uniforms,
    shape: tuple[int, ...],
    planes: Any,
    curves: Sequence[Curve],
    backend: Operations,
    recorder: Recorder,
) -> None:
    """For a column of patches. A step that takes no columns is a pause: `(step, its generator)`."""
    for step, acts, own in acting(recipe.array, rng.branch(_ARRAY)):
        recorder.owner = ARRAY, name_of(step)
        for _ in recorder.only(acts):
            if not takes_columns(step):
                recorder.add((step, own), ())
                continue
            if isinstance(step, ColourStep):
                parameters = step.draw(generator_for(step, own), shape)
                step._run_together(planes, parameters, curves, backend)
                continue
            for channel, chosen, parameters in step._draw_each(own, shape, len(planes)):
                for _ in recorder.only(chosen):
                    step._run(planes[channel], parameters, backend)
