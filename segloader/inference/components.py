"""Keep each class's largest connected component."""

from collections.abc import Container

import numpy as np
from scipy import ndimage


def keep_largest_components(classes: np.ndarray, chosen: Container[int]) -> None:
    """Set the other components of the chosen classes to 0, in place. Corners connect."""
    neighbours = np.ones((3,) * classes.ndim, bool)
    for number, box in enumerate(ndimage.find_objects(classes), start=1):
        if box is None or number not in chosen:
            continue
        mask = classes[box] == number
        components, count = ndimage.label(mask, neighbours)
        if count > 1:
            largest = np.bincount(components[mask]).argmax()
            classes[box][mask & (components != largest)] = 0
