"""Channels that are no ordinary intensities: absent ones, and masks."""

import numpy as np

from segloader.cases.case import Case, image_columns


def with_absent(case: Case, parts: list[np.ndarray]) -> tuple[list[np.ndarray], tuple[int, ...]]:
    """Each file's (c, z, y, x), with a channel of zeros for each absent one; and their numbers."""
    present, absent = iter(parts), []
    filled: list[np.ndarray] = []
    for path in image_columns(case):
        if path is None:
            absent.append(sum(map(len, filled)))
        filled.append(np.zeros_like(parts[0][:1]) if path is None else next(present))
    return filled, tuple(absent)


def first_channels(case: Case, counts: list[int]) -> list[int]:
    """The number of each file's first channel, given how many each has."""
    present, number, firsts = iter(counts), 0, []
    for path in image_columns(case):
        firsts += [] if path is None else [number]
        number += 1 if path is None else next(present)
    return firsts


def is_blended(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether a mask of whole numbers has come to hold fractions."""
    return bool((after != np.rint(after)).any() and (before == np.rint(before)).all())
