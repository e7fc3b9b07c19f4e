"""Running users' SimpleITK functions on the part of a scan that a patch needs."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from segloader._core.checks import whole
from segloader._core.probe import SAMPLE, Probe
from segloader.augment.image.base import ImageStep
from segloader.augment.result_checks import check_classes, checked_image, checked_pair
from segloader.augment.step import name_of, step_failure
from segloader.images.grid import Grid
from segloader.images.scan import Scan
from segloader.sampling.plan import Draw, PatchPlan
from segloader.sampling.seeding import generator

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
    return [
        draw
        for draw in plan.image_steps
        if type(draw[1]) is int and not isinstance(draw.step, ImageStep)
    ]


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
