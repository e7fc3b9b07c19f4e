"""What the train and validation loaders share: a numbered stream of labelled patches."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from segloader._core.checks import one_of, real, warn_of_cases, whole
from segloader.augment.augmentation import (
    Augmentation,
    check_fits_channels,
    fitted_to,
    swaps_classes,
)
from segloader.augment.spatial import ImageStep
from segloader.augment.step import flattened, name_of
from segloader.cache.store import Store
from segloader.cases.case import label_title
from segloader.cases.reading import Cases
from segloader.engines import make_engine
from segloader.errors import DataError
from segloader.loaders.base import Loader, check_spec, checked_store, image_shape
from segloader.loaders.batch_maker import BatchMaker, Position
from segloader.loaders.outputs import Outputs
from segloader.loaders.patch_reader import PatchReader
from segloader.loaders.planners import RandomPatches
from segloader.loaders.rehearsal import rehearsing
from segloader.loaders.side_files import region_boxes
from segloader.loaders.targets import Column, Map, Target
from segloader.sampling.order import Order, WeightedOrder
from segloader.sampling.plan import PatchPlan
from segloader.spec.classes import classes_of, labelled_classes
from segloader.spec.normalisers import Mask
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading, channel_normalisers


class PatchLoader(Loader):
    _endless = False

    def __init__(
        self,
        cases: Cases,
        spec: PatchSpec,
        *,
        samples_per_volume: int,
        foreground_fraction: float,
        seed: int,
        class_weights: Mapping[int, float] | None,
        targets: Mapping[str, Target] | None,
        reading: Reading,
        engine: str,
        gpu_memory: float | None,
        roi: str | None,
        roi_margin: float,
        labelled: str | None,
        augment: Augmentation | None = None,
        case_weights: str | None = None,
        missing_labels: str | None = None,
    ) -> None:
        samples = whole("samples_per_volume", samples_per_volume)
        share = real("foreground_fraction", foreground_fraction, 0, 1)
        seed = whole("seed", seed, None)
        check_spec(spec)
        weights = _checked_weights(class_weights, spec.num_classes)
        if augment is not None:
            if not isinstance(augment, Augmentation):
                raise TypeError(
                    f"augment takes an Augmentation(image=[...], array=[...]), not {augment!r}"
                )
            augment = fitted_to(augment, spec)
            _check_maps_can_follow(augment, targets)
        if missing_labels is not None:
            one_of("missing_labels", missing_labels, ("ignore",))
        made = make_engine(engine, gpu_memory)
        with rehearsing(made, spec, augment):
            store = checked_store(cases, spec, reading, labelled=missing_labels is None)
        if augment is not None:
            check_fits_channels(augment, store.summaries[0].channels)
            _check_masks_have_no_sides(augment, spec, store)
        self._order = Order(len(store.cases), samples, share, seed)
        if case_weights is not None:
            self._order = WeightedOrder(_case_weights(store, case_weights), samples, share, seed)
        known = labelled_classes(spec, store.cases, labelled)
        _check_labelled(store, spec, known)
        self._outputs = Outputs(
            spec,
            image_shape(spec, store),
            store,
            targets,
            labelled=known,
            unlabelled_cases=missing_labels is not None,
        )
        boxes = region_boxes(store, spec, roi, roi_margin)
        planner = RandomPatches(store, spec, self._order, seed, weights, augment, boxes, known)
        super().__init__(PatchReader(store, spec, made, planner, self._outputs))

    def __len__(self) -> int:
        """The number of patches in an epoch."""
        return len(self._order)

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        """Patch `number` as NumPy arrays, in the structure of a batch without its first axis."""
        arrays = self._reader.read([self._checked_number(number)])
        return self._outputs.packed([self._reader.engine.to_numpy(array)[0] for array in arrays])

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """The patches of the first epoch."""
        return (self[number] for number in range(len(self)))

    def plan(self, number: int) -> PatchPlan:
        """The case, position and drawn parameters of patch `number`."""
        return self._reader.planned(self._checked_number(number)).plan

    def _maker(
        self, batch_size: int, patches: range | Position, shard: tuple[int, int]
    ) -> BatchMaker:
        outputs = self._outputs
        return BatchMaker(self._reader, batch_size, patches, outputs.slots, outputs.packed, shard)

    def _checked_number(self, number: int) -> int:
        number = operator.index(number)
        if number < -len(self) or (number >= len(self) and not self._endless):
            raise IndexError(f"there is no patch {number}: an epoch has {len(self)}")
        return number + len(self) if number < 0 else number


def _checked_weights(weights: Any, num_classes: int) -> dict[int, float]:
    if weights is None:
        return {}
    if not isinstance(weights, Mapping) or not all(
        1 <= whole("a class in class_weights", number, 0) < num_classes for number in weights
    ):
        raise ValueError(
            f"class_weights must be a dict from the classes 1 to {num_classes - 1} to weights, not "
            f"{weights!r}. The background's share is set by foreground_fraction."
        )
    return {int(number): real("a class weight", weight, 0) for number, weight in weights.items()}


def _case_weights(store: Store, column: str) -> list[float]:
    if not isinstance(column, str):
        raise TypeError(f"case_weights takes the name of a column, not {column!r}")
    weights = Column(column)._values(store.cases, False)[:, 0].astype(float).tolist()
    if min(weights) < 0 or not any(weights):
        case = store.cases[weights.index(min(weights))]
        raise DataError(
            f"case {case.id} has {min(weights):g} for {column}. Weights must be 0 or more, and "
            "not all 0."
        )
    return weights


def _check_maps_can_follow(recipe: Augmentation, targets: Any) -> None:
    functions = [step for step in flattened(recipe.image) if not isinstance(step, ImageStep)]
    listed = targets.values() if isinstance(targets, Mapping) else ()
    if functions and any(isinstance(target, Map) for target in listed):
        raise ValueError(
            f"a Map cannot follow the SimpleITK step {name_of(functions[0])}, which may move "
            "voxels. Use built-in image steps such as Elastic, or make it an array step."
        )


def _check_masks_have_no_sides(recipe: Augmentation, spec: PatchSpec, store: Store) -> None:
    for channel, normaliser in enumerate(channel_normalisers(spec, store)):
        several = any(summary.maximum[channel] > 1 for summary in store.summaries)
        if isinstance(normaliser, Mask) and several and swaps_classes(recipe):
            raise ValueError(
                "Flip swaps classes in the label, but cannot know which values to swap in the "
                "Mask "
                f"of channel {channel}. Give a mask of 0 and 1, or do not mirror left and right."
            )


def _check_labelled(store: Store, spec: PatchSpec, labelled: np.ndarray | None) -> None:
    if labelled is None:
        return
    classes, doubts = classes_of(spec), []
    for case, summary, row in zip(store.cases, store.summaries, labelled, strict=True):
        present = {classes.of(value) for value in summary.label_values}
        if stray := [classes.name(n) for n in np.flatnonzero(~row).tolist() if n in present]:
            text = f"holds {', '.join(stray)}, which it is said to lack, so that is left out."
            doubts.append((case.id, f"{label_title(case)} {text}"))
    if doubts:
        warn_of_cases(doubts, len(store.cases))
