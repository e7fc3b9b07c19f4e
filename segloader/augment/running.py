"""Running a plan's SimpleITK functions and array steps, and checking what users' steps return."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from segloader._core.checks import whole
from segloader._core.probe import ARRAY, SAMPLE, Probe
from segloader.augment.array_step import ArrayStep, BuiltInStep, is_function
from segloader.augment.colour import ColourStep
from segloader.augment.spatial import ImageStep
from segloader.augment.step import name_of, step_failure
from segloader.images.grid import Grid
from segloader.images.scan import Scan
from segloader.sampling.plan import Draw, PatchPlan
from segloader.sampling.seeding import generator
from segloader.spec.normalisers import Curve

if TYPE_CHECKING:
    from segloader.engines.base import Engine

MARGIN = 8

# A function may hold a SimpleITK filter and set it for each patch, so two threads must not run it
# at once. Filters use every core by themselves.
_one_at_a_time = threading.RLock()


def margin_of(step: Any) -> int:
    """The voxels that a function needs round its patch."""
    inner = getattr(step, "func", step)  # a functools.partial
    margin = getattr(step, "margin", getattr(inner, "margin", MARGIN))
    return whole(f"the margin of {name_of(step)}, in voxels,", margin, 0)


def sitk_steps(plan: PatchPlan) -> list[Draw]:
    """Their parameters are a seed, which is much the quicker test."""
    return [d for d in plan.image_steps if type(d[1]) is int and not isinstance(d.step, ImageStep)]


def run_sitk_steps(
    steps: Sequence[Draw],
    case: str,
    part: Scan,
    classes: np.ndarray,
    highest: int,
    probe: Probe | None,
) -> tuple[np.ndarray, np.ndarray]:
    """What the steps make of a part of a scan and of its classes, which go up to `highest`.

    Returns contiguous float32 (c, z, y, x), and classes (z, y, x) of the type that was given.
    """
    voxels = part.voxels.astype(np.float32)
    for step, seed in steps:
        try:
            pair = part.holding(voxels).to_image(), part.holding(classes[None]).to_image()
            grid = Grid.of(pair[0])
            with _one_at_a_time:
                image, label = checked_pair(step(*pair, generator(seed, b"step")))
            voxels = checked_image(_voxels("image", image, grid, len(voxels)))
            marks = _voxels("label", label, grid, 1)[0]
            check_classes(marks, highest)
            classes = marks.astype(classes.dtype, copy=False)
        except Exception as error:
            raise step_failure(step, case, error) from error
        if probe:
            probe.lap(SAMPLE, name_of(step))
    return np.ascontiguousarray(voxels), np.ascontiguousarray(classes)


def _voxels(name: str, image: Any, grid: Grid, channels: int) -> np.ndarray:
    import SimpleITK as sitk

    if not isinstance(image, sitk.Image):
        raise TypeError(
            f"its {name} must be a SimpleITK image, not {type(image).__name__}. A function on "
            "NumPy arrays belongs in array=[...]."
        )
    scan = Scan.of(image)
    if scan.grid.shape != grid.shape or not np.allclose(
        np.linalg.solve(grid.affine, scan.grid.affine), np.eye(4), rtol=0, atol=1e-3
    ):
        raise ValueError(
            f"its {name} must keep the size, spacing, origin and direction that it was given. "
            f"Resample onto the {name}, or call result.CopyInformation({name})."
        )
    if len(scan.voxels) != channels or scan.voxels.dtype.kind == "c":
        raise ValueError(
            f"its {name} must keep {channels} real channel{'s' * (channels > 1)}, but has "
            f"{len(scan.voxels)} of {scan.voxels.dtype}"
        )
    return scan.voxels


def run_array_steps(
    plan: PatchPlan,
    planes: Any,
    curves: Sequence[Curve],
    classes: Any,
    highest: int,
    engine: Engine,
    probe: Probe | None,
) -> None:
    """Change `planes` (channels, z, y, x) and `classes`, which go up to `highest`, in place."""
    for step, parameters in plan.array_steps:
        try:
            if is_function(step):
                _call(step, parameters, planes, classes, highest, engine)
            elif isinstance(step, ColourStep):
                if len(parameters) == 3:  # none of its channels is absent
                    step._run_together(planes, parameters[0][1], curves, engine.backend)
            elif type(step).apply is BuiltInStep.apply:
                for channel, drawn in parameters:
                    step._run(planes[channel], drawn, engine.backend)
            else:
                for channel, drawn in parameters:
                    _apply(step, planes[channel], drawn, plan.ndim, engine)
        except Exception as error:
            raise step_failure(step, plan.case, error) from error
        if probe:
            probe.lap(ARRAY, name_of(step))


def _apply(step: ArrayStep, plane: Any, parameters: Any, ndim: int, engine: Engine) -> None:
    engine.finish()
    if ndim == 2 and len(plane) == 1:
        plane = plane[0]
    before = engine.to_numpy(plane)
    result = step.apply(before, parameters)
    if np.shape(result) != before.shape:
        found = "None" if result is None else f"one of {np.shape(result)}"
        raise ValueError(f"apply must return an array of shape {before.shape}, not {found}")
    plane[...] = engine.from_numpy(checked_image(result))


def _call(step: Any, seed: int, planes: Any, classes: Any, highest: int, engine: Engine) -> None:
    engine.finish()
    channels = planes.reshape(-1, *classes.shape)
    before = np.ascontiguousarray(np.moveaxis(engine.to_numpy(channels), 0, -1))
    others = []
    if isinstance(step, ArrayStep):  # its own __call__ is kept to its channels
        others = [n for n in range(len(channels)) if n not in (step.channels or ())]
    kept, rng = before[..., others], generator(seed, b"step")
    image, label = map(np.asarray, checked_pair(step(before, engine.to_numpy(classes), rng)))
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
    channels[...] = engine.from_numpy(np.moveaxis(image, -1, 0))
    classes[...] = engine.from_numpy(label)


def checked_pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"it must return (image, label), not {type(result).__name__}")
    return result[0], result[1]


def checked_image(image: Any) -> np.ndarray:
    """As float32."""
    with np.errstate(over="ignore"):
        values = np.asarray(image, np.float32)
    if not np.isfinite(values).all():
        raise ValueError("it returned an image with NaN or infinite values")
    return values


def check_classes(label: np.ndarray, highest: int) -> None:
    fractional = label.dtype.kind == "f" and (label != np.rint(label)).any()
    if fractional or label.min() < 0 or label.max() > highest:
        raise ValueError(
            f"its label must hold whole numbers from 0 to {highest}, but has {label.dtype} values "
            f"from {label.min()} to {label.max()}"
        )
