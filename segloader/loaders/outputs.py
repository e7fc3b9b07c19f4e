"""The arrays of a labelled batch: its labels, weights and further targets."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from segloader.augment.running import checked_image
from segloader.augment.step import step_failure
from segloader.cache.store import Store
from segloader.decoding.summary import Voxels
from segloader.engines.base import Array, Engine
from segloader.loaders.parts import Wanted, read_parts, region_of
from segloader.loaders.side_files import SideFiles, map_files
from segloader.loaders.targets import Column, FromLabel, Image, Map, SignedDistance, Target, View
from segloader.sampling.plan import PatchPlan, VoxelMap, swaps_of
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec, pyramid_of
from segloader.spec.stores import check_is_fitted, curves_of

_ALIGNMENT = 64  # TensorFlow and JAX copy an array that does not start on such a boundary


class Slot(NamedTuple):
    """One array of a batch, without the batch axis.

    `has_channels` says that it has a patch's axes, and then one of channels or classes.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    has_channels: bool = False


class Span(NamedTuple):
    """An array's place in a block of memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    stop: int

    def within(self, block: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, block, self.start)


def spans_of(layouts: Iterable[tuple[tuple[int, ...], np.dtype]]) -> list[Span]:
    """One after another, for arrays of these shapes and types."""
    spans, start = [], 0
    for shape, dtype in layouts:
        spans.append(Span(shape, dtype, start, start + math.prod(shape) * dtype.itemsize))
        start = aligned(spans[-1].stop)
    return spans


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class RenderedBatch(NamedTuple):
    """A batch so far. `view(name, aligned)` makes its images again, augmented anew."""

    cases: list[int]
    plans: Callable[[], list[PatchPlan]]
    image: Array
    clean: Array
    classes: Array
    engine: Engine
    view: Callable[[str, bool], Array]


class Head(NamedTuple):
    """One of the further targets: its array, and the function that makes it."""

    slot: Slot
    make: Callable[[RenderedBatch], Array]


REAL = np.dtype(np.float32)


def checked_targets(targets: Any, taken: Sequence[str]) -> dict[str, Target]:
    if targets is None:
        return {}
    if not isinstance(targets, Mapping) or not all(
        isinstance(name, str) and isinstance(target, Target) for name, target in targets.items()
    ):
        raise ValueError(
            f"targets must be a dict such as {{'age': segloader.targets.Column('age')}}, "
            f"not {targets!r}"
        )
    if clash := set(targets) & set(taken):
        raise ValueError(f"{clash.pop()!r} is the label's name: give that target another")
    return dict(targets)


def head_for(name: str, target: Target, spec: PatchSpec, store: Store, image: Slot) -> Head:
    match target:
        case Column():
            values = target._values(store.cases, spec.labels == "one_hot")
            slot = Slot(values.shape[1:], values.dtype)
            return Head(slot, partial(_from_column, values))
        case Image(clean=clean):
            return Head(image, attrgetter("clean" if clean else "image"))
        case View(aligned=aligned):
            return Head(image, methodcaller("view", name, aligned))
        case Map():
            check_is_fitted(own := replace(spec, normalize=target.normalize))
            files = map_files(store, target.column, own)
            slot = Slot((*spec.shape, files.store.summaries[0].channels), REAL, True)
            return Head(slot, partial(_from_map, files, own))
        case SignedDistance(limit=limit):
            function = partial(signed_distance, count=spec.num_classes, limit=limit)
            return _function_head(function, spec)
    return _function_head(target.function, spec)


def _from_column(values: np.ndarray, made: RenderedBatch) -> Array:
    return made.engine.from_numpy(values[made.cases])


def _from_map(files: SideFiles, spec: PatchSpec, made: RenderedBatch) -> Array:
    engine, store, cubic = made.engine, files.store, spec.interpolation == "cubic"
    leading = len(made.cases), store.summaries[0].channels
    planes = engine.empty((*leading, *(1, *spec.shape)[-3:]), np.float32)
    mappings, wanted = [], {}
    for place, (case, plan) in enumerate(zip(made.cases, made.plans(), strict=True)):
        middle = round(plan.centre[0]) if plan.ndim == 2 else None
        mappings.append(mapping := VoxelMap.of(plan).through(files.matrices[case], middle))
        if not isinstance(image := store.open(case).image, np.ndarray):
            region = region_of(mapping, None, tuple(planes.shape[2:]), image.shape[1:], cubic)
            wanted[place] = Wanted(plan.case, region, image)
    parts = dict(zip(wanted, read_parts(list(wanted.values()), engine), strict=True))
    for place, (case, mapping, out) in enumerate(zip(made.cases, mappings, planes, strict=True)):
        if place in parts:
            volume = engine.volumes(Voxels(*parts[place], {}), None)[0]
        else:
            volume = engine.volumes(store.open(case), (id(store), case))[0]
        engine.sample(mapping, None, volume, curves_of(spec, store, case), cubic, out, None)
    maps = engine.channels_last(planes.reshape(*leading, *spec.shape))
    engine.finish()
    return maps


def _function_head(function: Callable[..., Any], spec: PatchSpec) -> Head:
    """The head for a function of `(label)` or `(label, spacing)`. A trial call gives its shape."""
    count = 1
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        count = 2
    except ValueError:  # compiled code need not have a signature
        pass
    trial = np.zeros(spec.shape, np.uint8 if spec.num_classes <= 255 else np.int32)
    trial.flat[: spec.num_classes] = range(min(spec.num_classes, trial.size))
    arguments = (trial, (1.0,) * spec.ndim)[:count]
    shape = _call(function, arguments, "(a trial, to find its shape)", None).shape
    slot = Slot(shape, REAL, shape[:-1] == spec.shape)
    return Head(slot, partial(_from_label, function, count, shape))


def _from_label(function: Callable[..., Any], count: int, shape: Any, made: RenderedBatch) -> Array:
    results = [
        _call(function, (label.copy(), plan.spacing)[:count], plan.case, shape)
        for label, plan in zip(made.engine.to_numpy(made.classes), made.plans(), strict=True)
    ]
    return made.engine.from_numpy(np.stack(results))


def _call(function: Callable[..., Any], arguments: Any, case: str, shape: Any) -> np.ndarray:
    try:
        result = checked_image(function(*arguments))
        if shape not in (None, result.shape):
            raise ValueError(f"it must always return the shape {shape}, not {result.shape}")
    except Exception as error:
        raise step_failure(function, case, error) from error
    return result


def signed_distance(
    label: np.ndarray, spacing: Sequence[float], *, count: int, limit: float
) -> np.ndarray:
    from scipy.ndimage import distance_transform_edt as distance

    result = np.full((*label.shape, count - 1), limit, np.float32)
    for number in range(1, count):
        if (inside := label == number).all():
            result[..., number - 1] = -limit
        elif inside.any():
            signed = distance(~inside, spacing) - distance(inside, spacing)
            result[..., number - 1] = signed.clip(-limit, limit)
    return result


class Outputs:
    """A batch is `(image, y)`, or `(image, y, weights)` if some voxels or classes are unlabelled.

    `y` is the label; a tuple of labels with deep supervision; or, with targets, a dict of
    "label", any lower levels as "label_1" and so on, and the targets. `weights` is shaped alike.

    Args:
        labelled: Booleans (cases, classes), if the cases are partly labelled. A label's weights
            then have a last axis of classes.
        unlabelled_cases: Whether a case may have no label. All its voxels are then ignored.
    """

    def __init__(
        self,
        spec: PatchSpec,
        image_shape: tuple[int, ...],
        store: Store,
        targets: Mapping[str, Target] | None,
        *,
        labelled: np.ndarray | None = None,
        unlabelled_cases: bool = False,
    ) -> None:
        count, class_type = spec.num_classes, classes_of(spec).dtype
        self._factors = [(1,) * spec.ndim, *pyramid_of(spec)]
        self._names = ["label", *(f"label_{level}" for level in range(1, len(self._factors)))]
        image, wanted = Slot(image_shape, REAL, True), checked_targets(targets, self._names)
        self._of_label = {n for n, t in wanted.items() if isinstance(t, FromLabel | SignedDistance)}
        if self._of_label and labelled is not None:
            raise ValueError(
                f"the target {min(self._of_label)!r} is made from the label, and would take a "
                "class that nobody labelled for background. Use it with fully labelled cases."
            )
        self._heads = {name: head_for(name, t, spec, store, image) for name, t in wanted.items()}
        self.needs_clean_image = Image(clean=True) in wanted.values()
        self.labelled = labelled
        self.ignores = spec.ignore_label is not None or unlabelled_cases
        self._has_weights = self.ignores or labelled is not None
        self._order = sorted([*self._names, *wanted]) if wanted else self._names  # as in tf.nest

        # Ignored voxels hold the extra class `count`. They are delivered as background.
        numbers = np.arange(max(count + 1, 256))  # no byte can index past the tables
        delivered = np.where(numbers < count, numbers, 0)
        self._weights = (numbers < count).astype(np.float32)
        self._table: np.ndarray | None
        if spec.labels == "sparse":
            self._table = delivered.astype(class_type) if self.ignores else None
            tail, label_type = (), class_type
        else:
            groups = spec.regions or [[number] for number in range(count)]
            table = np.stack([np.isin(delivered, group) for group in groups], axis=1)
            self._table = table.astype(np.float32)
            tail, label_type = self._table.shape[1:], self._table.dtype

        y, weights = {}, {}
        for name, level in zip(self._names, self._factors, strict=True):
            shape = tuple(n // f for n, f in zip(spec.shape, level, strict=True))
            y[name] = Slot((*shape, *tail), label_type, bool(tail))
            spread = shape if self.ignores else [1] * spec.ndim
            per_class = Slot((*spread, count), REAL, True)
            weights[name] = Slot(shape, REAL) if labelled is None else per_class
        for name, head in self._heads.items():
            y[name], per_voxel = head.slot, head.slot.shape[: spec.ndim] == spec.shape
            weights[name] = Slot(spec.shape if per_voxel else (), REAL)
        self._weight_slots = weights
        self.slots = self._flat(image, y, weights)

    def labels(self, classes: Array, engine: Engine) -> list[Array]:
        """For each level its label, and then its known voxels if any are ignored."""
        made = []
        for number, factors in enumerate(self._factors):
            level = engine.shrunk(classes, factors) if number else classes
            made.append(level if self._table is None else engine.look_up(level, self._table))
            if self.ignores:
                made.append(engine.look_up(level, self._weights))
        return made

    def arrays(self, made: RenderedBatch, labels: list[Array]) -> list[Array]:
        """The batch's arrays, in the order of `slots`."""
        made.engine.finish()
        flags = None if self.labelled is None else made.engine.from_numpy(self._flags(made))
        y = dict(zip(self._names, labels[:: 1 + self.ignores], strict=True))
        weights = dict.fromkeys(self._names, flags)
        for name, known in zip(self._names, labels[1::2], strict=True) if self.ignores else ():
            weights[name] = known if flags is None else known[..., None] * flags
        for name, head in self._heads.items():
            y[name] = head.make(made)
            if self._has_weights:
                weights[name] = self._head_weights(name, made, weights["label"])
        return self._flat(made.image, y, weights)

    def _flags(self, made: RenderedBatch) -> np.ndarray:
        """1 for each class that a patch has, shaped to go with its voxels."""
        assert self.labelled is not None
        flags = self.labelled[made.cases].astype(np.float32)
        for row, plan in zip(flags, made.plans(), strict=True):
            for a, b in swaps_of(plan):
                row[a], row[b] = row[b], row[a]
        return flags.reshape(len(flags), *[1] * len(self._factors[0]), -1)

    def _head_weights(self, name: str, made: RenderedBatch, of_label: Array) -> Array:
        """1, but for what is made from voxels that are ignored."""
        shape = self._weight_slots[name].shape
        weights = made.engine.empty((len(made.cases), *shape), np.float32)
        if name not in self._of_label:
            weights[...] = 1
        else:
            weights[...] = of_label if shape else of_label.reshape(len(weights), -1).any(1)
        return weights

    def packed(self, flat: Sequence[Any]) -> tuple[Any, ...]:
        """The batch's structure, filled with items in the order of `slots`."""
        names = self._order
        parts = [flat[start : start + len(names)] for start in range(1, len(flat), len(names))]
        if self._heads:
            return flat[0], *(dict(zip(names, part, strict=True)) for part in parts)
        return flat[0], *(tuple(part) if len(names) > 1 else part[0] for part in parts)

    def _flat(self, image: Any, y: Mapping[str, Any], weights: Mapping[str, Any]) -> list[Any]:
        parts = [y, weights] if self._has_weights else [y]
        return [image, *(part[name] for part in parts for name in self._order)]
