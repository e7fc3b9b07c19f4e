"""Remove connected parts of each class or region: the small ones, or all but the largest."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage

from segloader._core.checks import entries, real
from segloader.decoding.alignment import box_round
from segloader.decoding.names import plain
from segloader.inference.predict.models import painting_order
from segloader.inference.scores.metrics import mask_of
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec, class_number

Rule = Callable[[np.ndarray], np.ndarray]
"""From the parts' numbers of voxels to whether each is removed."""


def cleaned(
    classes: np.ndarray,
    spec: PatchSpec,
    *,
    voxel_ml: float,
    largest: Collection[int],
    min_volume: Mapping[int, float],
) -> np.ndarray:
    """A copy of (z, y, x) class numbers without the unwanted parts. Corners connect.

    Parts below their class's `min_volume`, in ml, go first. Then each class in `largest` keeps
    only its largest part. With regions, a class stands for the region that is painted as it.
    """
    classes = classes.copy()
    # Files keep spacing in float32: a part of exactly the least volume must still stay.
    least = {number: ml / voxel_ml * (1 - 1e-6) for number, ml in min_volume.items()}
    small = {number: partial(np.greater, voxels) for number, voxels in least.items() if voxels > 1}
    _remove(classes, small, spec.regions)
    lesser = dict.fromkeys(largest, lambda sizes: np.arange(len(sizes)) != sizes.argmax())
    _remove(classes, lesser, spec.regions)
    return classes


def largest_classes(spec: PatchSpec, chosen: bool | Collection[int]) -> tuple[int, ...]:
    """`predict`'s `largest_component` as class numbers."""
    if isinstance(chosen, bool):
        return tuple(range(1, spec.num_classes)) if chosen else ()
    name = "largest_component"
    return tuple(sorted({class_number(spec, name, number) for number in entries(name, chosen)}))


def least_volumes(spec: PatchSpec, min_volume: Any) -> dict[int, float]:
    """`predict`'s `min_volume` as millilitres by class number, for the classes that have one."""
    if not isinstance(min_volume, Mapping):
        ml = real("min_volume", min_volume, 0)
        return dict.fromkeys(range(1, spec.num_classes), ml) if ml else {}
    classes = classes_of(spec)
    numbers = {name: target.number for name, target in classes.naming().names.items()}
    numbers |= {plain(classes.name(number)): number for number in range(classes.count)}
    volumes: dict[int, float] = {}
    for key, ml in min_volume.items():
        if not isinstance(key, str):
            number = class_number(spec, "min_volume", key)
        elif (number := numbers.get(plain(key), classes.count)) == classes.count:
            names = ", ".join(classes.name(each) for each in range(1, classes.count))
            raise ValueError(f"min_volume has the name {key!r}, but the classes are {names}")
        if number == 0:
            raise ValueError(f"min_volume cannot remove background: leave out {key!r}")
        if number in volumes:
            raise ValueError(f"min_volume has class {number} twice, once as {key!r}")
        volumes[number] = real(f"min_volume[{key!r}]", ml, 0)
    return {number: ml for number, ml in sorted(volumes.items()) if ml}


def _remove(
    classes: np.ndarray, rules: Mapping[int, Rule], regions: Sequence[Sequence[int]] | None
) -> None:
    """Apply each class's rule, in place."""
    if regions:
        painted = [(set(regions[channel]) - {0}, n) for channel, n in painting_order(regions)]
        for region, number in painted:
            if number in rules:
                around = [pair for pair in painted if pair[0] > region]
                _remove_from_region(classes, region, around, rules[number])
    elif rules:
        for number, box in enumerate(ndimage.find_objects(classes), start=1):
            if box is not None and number in rules:
                mask = classes[box] == number
                classes[box][mask] = np.where(_unwanted(mask, rules[number]), 0, number)


def _remove_from_region(
    classes: np.ndarray, region: set[int], around: list[tuple[set[int], int]], rule: Rule
) -> None:
    """A part that is removed joins the innermost region `around` that it touches."""
    if not (mask := mask_of(classes, region)).any():
        return
    box = tuple(slice(max(0, side.start - 1), side.stop + 1) for side in box_round(mask))
    classes, mask = classes[box], mask[box]
    if not (parts := _unwanted(mask, rule)).any():
        return
    becomes = np.zeros(int(parts.max()) + 1, classes.dtype)
    for outer, number in sorted(around, key=lambda pair: -len(pair[0])):
        touching = ndimage.maximum_filter(mask_of(classes, outer - region), 3)
        becomes[parts[touching[mask]]] = number
    classes[mask] = np.where(parts, becomes[parts], classes[mask])


def _unwanted(mask: np.ndarray, rule: Rule) -> np.ndarray:
    """For each voxel of the mask, the number of its part if that is to go, and else 0."""
    parts = ndimage.label(mask, np.ones((3,) * mask.ndim, bool))[0][mask]
    goes = np.append(False, rule(np.bincount(parts)[1:]))
    parts[~goes[parts]] = 0
    return parts
