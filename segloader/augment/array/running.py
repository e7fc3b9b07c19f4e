"""Running a plan's array steps on its patch."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from segloader._core.probe import ARRAY, Probe
from segloader.augment.array.base import ArrayStep, BuiltInStep, is_function
from segloader.augment.array.operations import Operations
from segloader.augment.result_checks import check_classes, checked_image, checked_pair
from segloader.augment.step import name_of, step_failure
from segloader.sampling.plan import PatchPlan
from segloader.sampling.seeding import generator


class Place(Protocol):
    """Where a patch lives: what array steps need of an engine."""

    @property
    def backend(self) -> Operations: ...
    def finish(self) -> None: ...
    def to_numpy(self, array: Any) -> np.ndarray: ...
    def from_numpy(self, array: np.ndarray) -> Any: ...


def run_array_steps(
    plan: PatchPlan, planes: Any, classes: Any, highest: int, place: Place, probe: Probe | None
) -> None:
    """Change `planes` (channels, z, y, x) and `classes`, which go up to `highest`, in place."""
    for step, parameters in plan.array_steps:
        try:
            if is_function(step):
                _call(step, generator(parameters, b"step"), planes, classes, highest, place)
            elif type(step).apply is BuiltInStep.apply:
                for channel, drawn in parameters:
                    step._run(planes[channel], drawn, place.backend)
            else:
                for channel, drawn in parameters:
                    _apply(step, planes[channel], drawn, plan.ndim, place)
        except Exception as error:
            raise step_failure(step, plan.case, error) from error
        if probe:
            probe.lap(ARRAY, name_of(step))


def _apply(step: ArrayStep, plane: Any, parameters: Any, ndim: int, place: Place) -> None:
    place.finish()
    if ndim == 2 and len(plane) == 1:
        plane = plane[0]
    before = place.to_numpy(plane)
    result = step.apply(before, parameters)
    if np.shape(result) != before.shape:
        found = "None" if result is None else f"one of {np.shape(result)}"
        raise ValueError(f"apply must return an array of shape {before.shape}, not {found}")
    plane[...] = place.from_numpy(checked_image(result))


def _call(
    step: Callable[..., Any],
    rng: np.random.Generator,
    planes: Any,
    classes: Any,
    highest: int,
    place: Place,
) -> None:
    place.finish()
    channels = planes.reshape(-1, *classes.shape)
    before = np.ascontiguousarray(np.moveaxis(place.to_numpy(channels), 0, -1))
    others = []
    if isinstance(step, ArrayStep):  # its own __call__ is kept to its channels
        others = [n for n in range(len(channels)) if n not in (step.channels or ())]
    kept = before[..., others]
    image, label = map(np.asarray, checked_pair(step(before, place.to_numpy(classes), rng)))
    if image.shape != before.shape or label.shape != before.shape[:-1]:
        raise ValueError(
            f"it must keep the shapes {before.shape} and {before.shape[:-1]}, but returned "
            f"{image.shape} and {label.shape}"
        )
    image = checked_image(image)
    check_classes(label, highest)
    if others:
        image = image.copy()
        image[..., others] = kept
    channels[...] = place.from_numpy(np.moveaxis(image, -1, 0))
    classes[...] = place.from_numpy(label)
