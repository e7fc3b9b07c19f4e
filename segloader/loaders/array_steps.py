"""Running a plan's array steps on its patch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from segloader._core.probe import ARRAY, Probe
from segloader.augment.array.base import ArrayStep
from segloader.augment.augmentation import step_failure
from segloader.augment.step import name_of
from segloader.engines.base import Array, Engine
from segloader.sampling.plan import PatchPlan
from segloader.sampling.seeding import generator


def run_array_steps(
    plan: PatchPlan,
    planes: Array,
    classes: Array,
    highest: int,
    engine: Engine,
    probe: Probe | None,
) -> None:
    """Change `planes` (channels, z, y, x) and `classes`, which go up to `highest`, in place."""
    for step, parameters in plan.array_steps:
        try:
            if isinstance(step, ArrayStep):
                for channel, drawn in parameters:
                    step._apply(planes[channel], drawn, engine.backend)
            else:
                _run_users_step(
                    step, generator(parameters, b"step"), planes, classes, highest, engine
                )
        except Exception as error:
            raise step_failure(step, plan.case, error) from error
        if probe:
            probe.lap(ARRAY, name_of(step))


def _run_users_step(
    step: Callable[..., Any],
    rng: np.random.Generator,
    planes: Array,
    classes: Array,
    highest: int,
    engine: Engine,
) -> None:
    engine.finish()
    channels = planes.reshape(-1, *classes.shape)
    before = np.ascontiguousarray(np.moveaxis(engine.to_numpy(channels), 0, -1))
    result = step(before, engine.to_numpy(classes), rng)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"it must return (image, label), not {type(result).__name__}")
    with np.errstate(over="ignore"):
        image, label = np.asarray(result[0], np.float32), np.asarray(result[1])
    if image.shape != before.shape or label.shape != before.shape[:-1]:
        raise ValueError(
            f"it must keep the shapes {before.shape} and {before.shape[:-1]}, but returned "
            f"{image.shape} and {label.shape}"
        )
    if not np.isfinite(image).all():
        raise ValueError("it returned an image with NaN or infinite values")
    fractional = label.dtype.kind == "f" and (label != np.rint(label)).any()
    if fractional or label.min() < 0 or label.max() > highest:
        raise ValueError(
            f"its label must hold whole numbers from 0 to {highest}, but has {label.dtype} values "
            f"from {label.min()} to {label.max()}"
        )
    channels[...] = engine.from_numpy(np.moveaxis(image, -1, 0))
    classes[...] = engine.from_numpy(label)
