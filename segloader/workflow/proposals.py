"""What a training uses: the patches, recipe and network that it proposes, or the user's own."""

import math
import tempfile
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from segloader import augment
from segloader.augment import Augmentation
from segloader.augment.augmentation import fitted_to
from segloader.augment.step import flattened
from segloader.cache.store import Store
from segloader.cases.case import CaseList, channel_of, details_of, with_details
from segloader.decoding.alignment import OFF_GRID
from segloader.decoding.decode import load_case
from segloader.decoding.preprocess import name_of
from segloader.errors import DataError, DataWarning
from segloader.images.formats.dicom.folders import modality_in
from segloader.inference.predict.models import mirror_axes
from segloader.spec.classes import classes_of
from segloader.spec.lattice import lattice_for
from segloader.spec.patch_spec import PatchSpec, pyramid_of
from segloader.spec.proposal import proposed_spec
from segloader.spec.sides import left_right_axis, sided_classes
from segloader.spec.stores import Reading, smoothing_of
from segloader.training.network import levels_of
from segloader.workflow.resolution import coarser, median_scan
from segloader.workflow.resume_check import digest
from segloader.workflow.segmenter import Segmenter

_PATCH = {"small": {2: 256**2, 3: 64**3}, "large": {2: 512**2, 3: 128**3}}  # voxels at most
_BATCH = {"small": {2: 2 * 256**2, 3: 2 * 32**3}, "large": {2: 12 * 512**2, 3: 2 * 128**3}}
_SCARCE = 200**3  # voxels, of which a short training sees each some fifty times
_SUPERVISED = 3  # lower levels
_CASES = 50  # that are searched for sided classes
_MOSTLY = 0.8  # of those cases
_TRIED = 3  # cases whose grids are compared


def pet_has_own_grid(listed: CaseList, reading: Reading) -> bool:
    """Whether that is the list's habit, and so no mistake: its first cases are all like that."""
    for case in sorted(listed.cases, key=lambda case: case.id)[:_TRIED]:
        names = [channel_of(case, n) or "" for n in range(len(case.images))]
        if len(names) < 2 or "PT" not in map(modality_in, names):
            return False
        images = with_details(replace(case, label=None), replace(details_of(case), masks=()))
        try:
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                load_case(images, reader=reading.reader, max_voxels=reading.max_voxels)
            return False
        except DataError as error:
            if OFF_GRID not in str(error):
                return False
    return bool(listed.cases)


def proposed_patches(
    listed: CaseList, reading: Reading, size: str, given: dict[str, Any], *, own_model: bool
) -> tuple[PatchSpec, list[str]]:
    """A spec with the `given` arguments, whose normalisers are not yet fitted, and the reasons."""
    shape = given.get("shape")

    def proposal(ndim: int, **more: Any) -> tuple[PatchSpec, Store, list[str]]:
        return proposed_spec(PatchSpec, listed, reading, given | more, ndim, _PATCH[size][ndim])

    spec, store, reasons = proposal(3)
    changes, why = coarser(spec, store, has_shape=bool(shape)) if size == "small" else ({}, "")
    if changes or (spec.ndim == 2 and not shape):
        turned = [why for why in reasons if why.startswith("orientation")]
        spec, store, reasons = proposal(spec.ndim, orientation=spec.orientation, **changes)
        reasons += turned + [why] * bool(changes)
    # Sides stay multiples of 8, which users' models may need.
    if size == "small" and not (shape or spec.resize):
        sides = zip(spec.shape, median_scan(spec, store), strict=True)
        inner = tuple(int(scan) // 8 * 8 if side > scan >= 16 else side for side, scan in sides)
        if inner != spec.shape:
            spec = replace(spec, shape=inner)
            reasons.append("shape: then rounded down into the median scan, as padding slows a CPU")
    if not spec.regions:
        spec = replace(spec, labels="sparse")
    if size == "large" and not own_model:
        factors = [level.factor for level in levels_of(spec, _SUPERVISED + 1)[1:-1]]
        fitting = [one for one in factors if not any(map(int.__mod__, spec.shape, one))]
        spec = replace(spec, deep_supervision=fitting or 0)
    return spec, reasons


def batch_size_for(spec: PatchSpec, size: str, devices: int) -> int:
    """From 2 to 16 patches for each device."""
    return min(max(_BATCH[size][spec.ndim] // math.prod(spec.shape), 2), 16) * max(devices, 1)


def is_scarce(spec: PatchSpec, store: Store, ids: Collection[str]) -> bool:
    """Whether those cases have so few voxels that a network would learn them by heart."""
    pairs = zip(store.cases, store.summaries, strict=True)
    sizes = (lattice_for(spec, one.grid).shape for case, one in pairs if case.id in ids)
    return sum(map(math.prod, sizes)) < _SCARCE


def proposed_recipe(spec: PatchSpec, size: str, sided: str, scarce: bool) -> augment.Augmentation:
    """nnU-Net's for the large network. The small one has too few steps to learn so much.

    No flip or turn reverses one of the `sided` axes. The small network mirrors only sideways,
    unless data is `scarce`. It turns and zooms more often where scans are interpolated anyway.
    """
    free = [axis for axis in "zyx"[-spec.ndim :] if axis not in sided]
    sideways = left_right_axis(spec.orientation)
    axes = "".join(axis for axis in free if size == "large" or scarce or axis == sideways)
    flip = [augment.Flip(axes=axes, swap=())] if axes else []
    if size == "large":
        recipe = augment.nnunet(spec, sided=len(free) < spec.ndim)
        kept = [step for step in recipe.image if not isinstance(step, augment.Flip)]
        return replace(recipe, image=[*kept, *flip])
    in_plane = spec.ndim == 3 and levels_of(spec, 0)[0].kernel[0] == 1
    often = scarce and smoothing_of(spec)
    degrees, zoom, p = (25, (0.75, 1.25), 0.6) if often else (15, (0.85, 1.15), 0.3)
    return augment.Augmentation(
        image=[
            augment.Rotate(z=degrees, p=p) if in_plane else augment.Rotate(degrees, p=p),
            augment.Scale(zoom, z=1 if in_plane else None, p=p),
            *flip,
        ],
        array=[
            augment.GaussianNoise((0, 0.1), p=0.15),
            augment.Brightness((0.85, 1.15), p=0.15),
            augment.Gamma((0.7, 1.5), keep_stats=True, p=0.2),
        ],
    )


def mirrored_axes(recipe: augment.Augmentation, spec: PatchSpec) -> str:
    """The axes that prediction may mirror: the recipe's, unless that would exchange classes."""
    flips = [step for step in flattened(recipe.image) if isinstance(step, augment.Flip)]
    if any(flip.swap for flip in flips):
        return ""
    axes = {axis for flip in flips for axis in flip.axes}
    return "".join(axis for axis in mirror_axes(spec, True) if axis in axes)


def sided_axes(spec: PatchSpec, store: Store, ids: Collection[str]) -> str:
    """The axes along which a class is known by its side, as the left kidney is.

    That is all of them if a class's name says left or right. Otherwise it is those along which, in
    the cases `ids`, a class lies mostly to one side of another or of the scan's middle.
    """
    if sided_classes(spec):
        return "zyx"
    classes, count = classes_of(spec), spec.num_classes
    votes, both = np.zeros((count, count, 3)), np.zeros((count, count, 1))
    by_id = sorted((case.id, n) for n, case in enumerate(store.cases) if case.id in ids)
    for _, case in by_id[:: -(-len(by_id) // _CASES)]:
        shape = store.summaries[case].grid.shape
        centres, spreads = np.full((count, 3), np.nan), np.zeros((count, 3))
        centres[0] = np.subtract(shape, 1) / 2
        for value, places in store.open(case).locations.items():
            if 0 < (number := classes.of(value) or 0) < count and len(places):
                voxels = np.array(np.unravel_index(places, shape))
                centres[number], spreads[number] = voxels.mean(axis=1), voxels.std(axis=1)
        apart = centres[:, None] - centres
        votes += apart > (spreads[:, None] + spreads) / 2
        both += ~np.isnan(apart[..., :1])
    sided = ((votes >= _MOSTLY * both) & (both > 0)).any(axis=(0, 1))
    return "".join("zyx"[axis] for axis in np.flatnonzero(sided))


def tried_recipe(function: Callable[..., Any], spec: PatchSpec) -> Augmentation:
    name = f"{name_of(function)}(spec)"
    if not isinstance(recipe := _called(name, function, spec), Augmentation):
        raise DataError(f"{name} must return an Augmentation, not {recipe!r}.")
    _called(name, fitted_to, recipe, spec)
    return recipe


def tried_model(function: Callable[..., Any], spec: PatchSpec, channels: int) -> tuple[Any, bool]:
    """A user's model, checked before hours are spent on it, and whether it gives logits."""
    name = f"{name_of(function)}(spec, channels)"
    model, second = (_called(name, function, spec, channels) for _ in range(2))
    if not isinstance(model, keras.Model) or not model.built:
        raise DataError(
            f"{name} must return a Keras model that has its weights, not {model!r}. Start it with "
            "keras.Input((*spec.shape, channels))."
        )
    if {*map(id, model.trainable_weights)} & {*map(id, second.trainable_weights)}:
        raise DataError(
            f"{name} gives models that share weights, so a fold would start from one that has "
            "seen its held-out cases. Build or load the whole model inside the function."
        )
    noise = 10 * np.random.default_rng(0).standard_normal((1, *spec.shape, channels), np.float32)
    try:
        with tempfile.TemporaryDirectory() as folder:
            Segmenter(model, spec).save(Path(folder, "model"))
        outputs = keras.tree.flatten(model(keras.ops.convert_to_tensor(noise), training=False))
    except ValueError as error:
        raise DataError(f"{name} cannot be used: {error}") from error
    if len(outputs) != (labels := 1 + len(pyramid_of(spec))):
        raise DataError(
            f"{name} has {len(outputs)} outputs, but the spec's deep_supervision gives {labels} "
            "labels. Give it an output for each, the finest first, or change the spec."
        )
    scores = keras.ops.convert_to_numpy(outputs[0])
    from_logits = bool(scores.min() < 0 or scores.max() > 1 or not scores.any())
    is_softmax = not spec.regions and scores.shape[-1] > 1
    if is_softmax and not from_logits and not np.allclose(scores.sum(axis=-1), 1, atol=0.02):
        raise DataError(
            f"{name} gives scores from 0 to 1 that do not add up to 1, as a sigmoid does. With a "
            "channel for each class, end it with a softmax or with no activation."
        )
    return model, from_logits


def labels_for(loss: Any, spec: PatchSpec) -> PatchSpec:
    """As Keras's own, a user's loss takes one-hot labels unless its name says sparse."""
    is_sparse = "sparse" in name_of(keras.losses.get(loss)).lower() and not spec.regions
    return replace(spec, labels="sparse" if is_sparse else "one_hot")


def tried_loss(loss: Any, spec: PatchSpec, from_logits: bool) -> str:
    """Check a user's loss, and return a digest of its settings and its value on fixed scores.

    The value changes with whatever the loss depends on, also in a notebook, which has no file.
    """
    name = f"the loss {name_of(function := keras.losses.get(loss))}"
    if getattr(function, "from_logits", from_logits) != from_logits:
        gives = "logits" if from_logits else "probabilities"
        raise DataError(f"the network gives {gives}, so give {name} from_logits={from_logits}.")
    count, rng = len(spec.regions or ()) or spec.num_classes, np.random.default_rng(0)
    shape = (2, *(min(side, 32) for side in spec.shape))
    scores = rng.dirichlet([0.5] * max(count, 2), shape)[..., :count].astype(np.float32)
    labels: np.ndarray = rng.integers(count, size=shape) * (rng.random(shape) < 0.3)
    if labels_for(loss, spec).labels != "sparse":
        labels = np.eye(count, dtype=np.float32)[labels]
    value = _called(name, function, *map(keras.ops.convert_to_tensor, (labels, scores)))
    settings = getattr(function, "keywords", None) or getattr(function, "__dict__", {})
    numbers = {key: one for key, one in settings.items() if isinstance(one, int | float)}
    return digest(f"{np.mean(keras.ops.convert_to_numpy(value)):.4g}", numbers)


def _called(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise DataError(f"{name} failed with {type(error).__name__}: {error}") from error
