"""Keep the largest connected component of each class or region."""

from collections.abc import Container, Sequence

import numpy as np
from scipy import ndimage

from segloader.decoding.label_loss import box_round
from segloader.inference.model_outputs import painting_order


def keep_largest_components(
    classes: np.ndarray, chosen: Container[int], regions: Sequence[Sequence[int]] | None = None
) -> None:
    """Remove the other components of the chosen classes, in place. Corners connect.

    With `regions`, a class stands for the region that is painted as it.
    """
    if regions:
        painted = [(set(regions[channel]) - {0}, n) for channel, n in painting_order(regions)]
        for region, number in painted:
            if number in chosen:
                _keep_largest_of_region(classes, region, [p for p in painted if p[0] > region])
        return
    for number, box in enumerate(ndimage.find_objects(classes), start=1):
        if box is not None and number in chosen:
            classes[box][_lesser_parts(classes[box] == number) > 0] = 0


def _keep_largest_of_region(
    classes: np.ndarray, region: set[int], around: list[tuple[set[int], int]]
) -> None:
    """A part that is removed joins the innermost region `around` that it touches."""
    if not (mask := _members(classes, region)).any():
        return
    box = tuple(slice(max(0, side.start - 1), side.stop + 1) for side in box_round(mask))
    classes, mask = classes[box], mask[box]
    parts = _lesser_parts(mask)
    if not (removed := parts > 0).any():
        return
    becomes = np.zeros(parts.max() + 1, classes.dtype)
    for outer, number in sorted(around, key=lambda pair: -len(pair[0])):
        touching = ndimage.maximum_filter(_members(classes, outer - region), 3)
        becomes[parts[touching & removed]] = number
    classes[removed] = becomes[parts[removed]]


def _members(classes: np.ndarray, numbers: set[int]) -> np.ndarray:
    mask = np.zeros(classes.shape, bool)
    for number in numbers:
        mask |= classes == number
    return mask


def _lesser_parts(mask: np.ndarray) -> np.ndarray:
    """A number for each component but the largest, which is 0 like the outside."""
    parts, _ = ndimage.label(mask, np.ones((3,) * mask.ndim, bool))
    parts[parts == np.bincount(parts[mask]).argmax()] = 0
    return parts
