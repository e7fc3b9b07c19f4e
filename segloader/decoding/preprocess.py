"""Running users' own SimpleITK functions on a case."""

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segloader._core.probe import DECODE, holding, span
from segloader.decoding.alignment import fitted, same_box, stayed_in_place
from segloader.decoding.labels.values import whole_numbers
from segloader.errors import DataError
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Source

Step = Callable[..., Any]
Preprocess = Step | Sequence[Step] | None

# A function may hold a SimpleITK filter, which two threads must not run at once. Filters use
# every core by themselves, so little is lost.
_one_at_a_time = threading.RLock()


def steps_of(preprocess: Preprocess) -> tuple[Step, ...]:
    steps = () if preprocess is None else preprocess
    steps = tuple(steps) if isinstance(steps, Sequence) else (steps,)
    for step in steps:
        if not callable(step) or _required(step) > 2:
            raise TypeError(
                "preprocess takes functions of (image) or of (image, label), with any other "
                f"arguments bound by functools.partial, not {step!r}"
            )
    return steps


def preprocessed(
    steps: Sequence[Step], image: Scan, label: Scan | None, source: Source
) -> tuple[Scan, Scan | None]:
    for step in steps:
        before = image
        try:
            with holding(_one_at_a_time, DECODE), span(DECODE, name_of(step)):
                image, label = _apply(step, image, label)
        except Exception as error:
            kind = "" if isinstance(error, DataError) else f"{type(error).__name__}: "
            cause = " ".join(str(error).split())
            raise source.error(
                f"fails in the preprocess function {name_of(step)}: {kind}{cause}"
            ) from error
        if label is not None and _required(step) < 2 and image.grid.shape != before.grid.shape:
            _check_place(before, image, name_of(step), source)
    return image, label


def name_of(step: Step) -> str:
    return getattr(getattr(step, "func", step), "__name__", type(step).__name__)


def _required(step: Step) -> int:
    try:
        parameters = inspect.signature(step).parameters.values()
    except (TypeError, ValueError):
        return 1
    return sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in parameters
    )


def _apply(step: Step, image: Scan, label: Scan | None) -> tuple[Scan, Scan | None]:
    marks = Source(Path("the label"), is_label=True)
    if _required(step) == 2:
        result = step(image.to_image(), None if label is None else label.to_image())
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise DataError("it takes (image, label), so it must return both.")
        image = _scan(result[0])
        if label is None:
            return image, None
        label = whole_numbers(_scan(result[1]), marks)
        return image, _on_grid(label, marks, image, "Treat both alike.")
    parts = [_scan(step(image.holding(channel[None]).to_image())) for channel in image.voxels]
    if parts[0].grid != image.grid and parts[0].grid == Grid(image.grid.shape):
        raise DataError(
            "its result has lost the image's spacing, origin and direction. "
            "Call result.CopyInformation(image)."
        )
    advice = "Take (image, label) to treat all channels at once."
    voxels = [_on_grid(part, Source(Path("a channel")), parts[0], advice).voxels for part in parts]
    before, image = image, replace(parts[0], voxels=np.concatenate(voxels))
    if label is not None:  # it follows a function that crops or resamples
        if image.grid != before.grid and _has_only_a_new_header(before, image):
            return image, image.holding(label.voxels)
        label = replace(label, placed=True)
        label = fitted(label, marks, image, "the result", resample=True, quiet=True)
    return image, label


def _has_only_a_new_header(before: Scan, after: Scan) -> bool:
    if before.grid.shape != after.grid.shape:
        return False
    stayed = stayed_in_place(before.voxels[0], before.grid, after.voxels[0], after.grid)
    if stayed is None and not same_box(after.grid, before.grid):
        raise DataError(
            "it changed the spacing, origin or direction, and the voxels do not show whether they "
            "were resampled. Take (image, label), and treat both alike."
        )
    return bool(stayed)


def _check_place(before: Scan, after: Scan, name: str, source: Source) -> None:
    from segloader.decoding.preprocess_place import keeps_its_place

    kept = keeps_its_place(before, after)
    advice = (
        "Crop or resample in a function that does nothing else, and change the header or filter "
        "in another; or take (image, label), and treat both alike."
    )
    if kept is None:
        source.doubt(
            f"changes so much in the preprocess function {name} that the place of its label "
            f"cannot be confirmed. {advice}"
        )
    elif not kept:
        raise source.error(
            f"does not show the same anatomy at the same place after the preprocess function "
            f"{name}, so its label cannot follow. {advice}"
        )


def _on_grid(scan: Scan, source: Source, image: Scan, advice: str) -> Scan:
    try:
        return fitted(scan, source, image, "the image", resample=False)
    except DataError:
        raise source.error(f"comes back on another grid than the image. {advice}") from None


def _scan(result: object) -> Scan:
    import SimpleITK as sitk

    if not isinstance(result, sitk.Image):
        raise DataError(f"it returned {type(result).__name__}, not a SimpleITK image.")
    if not result.GetNumberOfPixels():
        raise DataError("it returned an image without voxels.")
    return Scan.of(result)
