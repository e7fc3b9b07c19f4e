"""The train and validation loaders' arguments on what is drawn, and their checks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from segloader._core.checks import real, warn_of_cases, whole
from segloader.augment.augmentation import (
    Augmentation,
    fitted_to,
    swaps_classes,
)
from segloader.augment.spatial import ImageStep
from segloader.augment.step import flattened, name_of
from segloader.cache.store import Store
from segloader.cases.case import label_title
from segloader.errors import DataError
from segloader.loaders.targets import Column, Map, Target
from segloader.spec.classes import classes_of
from segloader.spec.normalisers import Mask
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import channel_normalisers


class Sampling(NamedTuple):
    """The arguments that say which labelled patches are drawn, and what comes with each."""

    samples_per_volume: int
    foreground_fraction: float
    seed: int
    class_weights: Mapping[int, float] | None
    targets: Mapping[str, Target] | None
    augment: Augmentation | None = None
    case_weights: str | None = None
    missing_labels: str | None = None


def checked_weights(weights: Any, num_classes: int) -> dict[int, float]:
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


def weights_of_cases(store: Store, column: str) -> list[float]:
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


def checked_recipe(sampling: Sampling, spec: PatchSpec) -> Augmentation | None:
    if sampling.augment is None:
        return None
    if not isinstance(sampling.augment, Augmentation):
        raise TypeError(
            f"augment takes an Augmentation(image=[...], array=[...]), not {sampling.augment!r}"
        )
    recipe = fitted_to(sampling.augment, spec)
    functions = [step for step in flattened(recipe.image) if not isinstance(step, ImageStep)]
    listed = sampling.targets.values() if isinstance(sampling.targets, Mapping) else ()
    if functions and any(isinstance(target, Map) for target in listed):
        raise ValueError(
            f"a Map cannot follow the SimpleITK step {name_of(functions[0])}, which may move "
            "voxels. Use built-in image steps such as Elastic, or make it an array step."
        )
    return recipe


def check_masks_have_no_sides(recipe: Augmentation, spec: PatchSpec, store: Store) -> None:
    for channel, normaliser in enumerate(channel_normalisers(spec, store)):
        several = any(summary.maximum[channel] > 1 for summary in store.summaries)
        if isinstance(normaliser, Mask) and several and swaps_classes(recipe):
            raise ValueError(
                "Flip swaps classes in the label, but cannot know which values to swap in the "
                f"Mask of channel {channel}. Give a mask of 0 and 1, or do not mirror left and "
                "right."
            )


def check_labelled(store: Store, spec: PatchSpec, labelled: np.ndarray | None) -> None:
    if labelled is None:
        return
    classes, findings = classes_of(spec), []
    for case, summary, row in zip(store.cases, store.summaries, labelled, strict=True):
        present = {classes.of(value) for value in summary.label_values}
        if stray := [classes.name(n) for n in np.flatnonzero(~row).tolist() if n in present]:
            text = f"holds {', '.join(stray)}, which it is said to lack, so that is left out."
            findings.append((case.id, f"{label_title(case)} {text}"))
    if findings:
        warn_of_cases(findings, len(store.cases))
