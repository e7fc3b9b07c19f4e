"""Running users' own SimpleITK functions on a case."""

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segloader._core.probe import DECODE, holding, span
from segloader.decoding.alignment import carried, fitted, same_box
from segloader.decoding.integers import whole_numbers
from segloader.errors import DataError
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Source

Step = Callable[..., Any]
Preprocess = Step | Sequence[Step] | None
SPLIT_IT = "Crop or resample in one function, and filter or change the header in another"
_SAMPLES = 8000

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
) -> tuple[Scan, Scan | None, Grid | None]:
    """The image and label after the steps, and where the file's voxels then lie, if that is known.

    A step that returns the same voxels has repaired the header. Any other step's header is
    trusted, if the anatomy still lies where it says.
    """
    anchor: Grid | None = image.grid
    for step in steps:
        before, name = image, name_of(step)
        try:
            with holding(_one_at_a_time, DECODE), span(DECODE, name):
                image, own_label = _apply(step, image, label)
        except Exception as error:
            kind = "" if isinstance(error, DataError) else f"{type(error).__name__}: "
            cause = " ".join(str(error).split())
            raise source.error(f"fails in the preprocess function {name}: {kind}{cause}") from error
        if image.grid == before.grid or np.array_equal(image.voxels[0], before.voxels[0]):
            if anchor == before.grid:
                anchor = image.grid
            elif anchor and image.grid != before.grid:
                anchor = carried(anchor, before.grid, image.grid)
            label = own_label or (label and image.holding(label.voxels))
        elif _lies_in_place(before, image):
            if label and not own_label:
                label, marks = replace(label, placed=True), Source(source.path, is_label=True)
                own_label = fitted(label, marks, image, "", resample=True, quiet=True)
            label = own_label
        elif label and not own_label:
            raise source.error(
                f"cannot be seen to have its anatomy in place after the preprocess function {name}"
                f", so its label cannot follow. {SPLIT_IT}; or take (image, label), and treat both."
            )
        else:
            anchor, label = None, own_label
    return image, label, anchor


def name_of(step: Step) -> str:
    return getattr(getattr(step, "func", step), "__name__", type(step).__name__)


def _required(step: Step) -> int:
    try:
        parameters = inspect.signature(step).parameters.values()
    except (TypeError, ValueError):
        return 1
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(p.default is p.empty for p in positional)


def _apply(step: Step, image: Scan, label: Scan | None) -> tuple[Scan, Scan | None]:
    """The step's image, and its label if it takes one."""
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
    is_bare = image.grid != Grid(image.grid.shape) == parts[0].grid
    if is_bare and (any(image.grid.origin) or (parts[0].voxels != image.voxels[0]).any()):
        raise DataError(
            "its result has lost the image's spacing, origin and direction. "
            "Call result.CopyInformation(image)."
        )
    advice = "Take (image, label) to treat all channels at once."
    voxels = [_on_grid(part, Source(Path("a channel")), parts[0], advice).voxels for part in parts]
    return replace(parts[0], voxels=np.concatenate(voxels)), None


def _lies_in_place(before: Scan, after: Scan) -> bool:
    """Whether the old voxels explain the new ones at the places that the new header gives them.

    They must do so well, and in neither half of any axis better if moved by a voxel along it.
    """
    from scipy import ndimage

    old, new = before.voxels[0], after.voxels[0]
    matrix = np.linalg.solve(before.grid.affine, after.grid.affine)[:3]
    if len(old) == len(new) == 1:
        matrix[0] = 1, 0, 0, 0
    chosen = np.random.default_rng(0).choice(new.size, min(new.size, _SAMPLES), replace=False)
    index = np.array(np.unravel_index(np.sort(chosen), new.shape))
    places = matrix[:, :3] @ index + matrix[:, 3:]
    inside = (abs(places.T - (np.array(old.shape) - 1) / 2) <= np.divide(old.shape, 2)).all(axis=1)
    inside &= np.isfinite(new[tuple(index)])
    if not inside.any():
        return False
    index, places = index[:, inside], places[:, inside]
    values = new[tuple(index)].astype(np.float64)
    steps = np.maximum(np.linalg.norm(matrix[:, :3], axis=1), 1)  # a voxel of the coarser grid
    ways = [(old, 0), (old, 1)]  # by nearest voxel, linearly, or by the mean over each new voxel
    ways += [(ndimage.uniform_filter(old, steps.astype(int) | 1), 1)] if steps.max() >= 2 else []

    def misfit(at: np.ndarray, part: np.ndarray | slice = slice(None)) -> float:
        seen = (ndimage.map_coordinates(a, at[:, part], float, n, "nearest") for a, n in ways)
        return min(_unexplained(one, values[part]) for one in seen)

    is_same_box, own = same_box(after.grid, before.grid), misfit(places)
    if not np.ptp(values):
        return is_same_box or not np.ptp(old)
    if own > (0.95 if is_same_box else 0.3) or (old.shape == new.shape and misfit(index) < own / 2):
        return False
    for along, step in zip(places, np.diag(steps)[..., None], strict=True):
        for half in (along <= np.median(along), along >= np.median(along)):
            moved = min(misfit(places + step, half), misfit(places - step, half))
            if moved < 0.8 * misfit(places, half) - 1e-6:
                return False
    return True


def _unexplained(x: np.ndarray, y: np.ndarray) -> float:
    """The share of y's variance that is left by straight pieces in x, such as a window's."""
    order = np.argsort(x, kind="stable")
    x, y, total = x[order], y[order], y.var() * len(y)
    # Equal values share a piece, or the order of the samples would seem to explain something.
    pieces = np.searchsorted(x, x) * min(32, -(-len(x) // 32)) // len(x)
    counts = np.maximum(np.bincount(pieces), 1)
    x, y = (each - (np.bincount(pieces, each) / counts)[pieces] for each in (x, y))
    slopes = np.bincount(pieces, x * y) / np.maximum(np.bincount(pieces, x * x), 1e-300)
    return float(np.square(y - slopes[pieces] * x).sum() / (total or 1))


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
