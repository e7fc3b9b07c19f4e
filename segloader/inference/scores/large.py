"""Labels and predictions that are read by region, and counted a block at a time."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from segloader.cases.case import Case
from segloader.decoding.large.in_place import InPlace, in_place
from segloader.decoding.large.views import LabelFile
from segloader.decoding.names import Naming
from segloader.decoding.options import DecodeOptions
from segloader.errors import DataError
from segloader.images.grid import Grid
from segloader.images.large import is_container, open_pyramid
from segloader.images.large.chunked import LARGE
from segloader.images.scan import Scan, Source
from segloader.inference.blocks import blocks_of, slices_of, with_bar


def is_large(path: Path, max_voxels: int = LARGE) -> bool:
    """Whether its header shows a large array. If that is damaged, reading the file will say so."""
    with suppress(DataError):
        pyramid = open_pyramid(Source(path))
        return pyramid is not None and is_too_large(pyramid.header.grid, max_voxels)
    return False


def is_too_large(grid: Grid, max_voxels: int) -> bool:
    """Whether a case that is read in place is never held whole. A small pyramid may be."""
    return math.prod(grid.shape) > min(LARGE, max_voxels)


def finest(case: Case, options: DecodeOptions) -> InPlace | None:
    """A case that is read in place, on its file's own grid."""
    return in_place(case, replace(options, orientation=None, shrinking=None))


def prediction_file(path: Path, case: Case, options: DecodeOptions) -> LabelFile:
    """The prediction of a case that is read in place, on the grid that `options` give the case."""
    options = replace(options, naming=Naming()) if is_container(path) else options
    opened = in_place(Case(case.id, case.images, path, columns=case.columns), options)
    if opened is None or opened.label_file is None:
        raise DataError(f"{path} does not lie on {case.images[0]}. Predict that case again.")
    return opened.label_file


def values_of(file: LabelFile, box: tuple[slice, ...]) -> np.ndarray:
    return file.numbers(file.aligned.read(box))


def tallied(
    path: Path, case: Case, opened: InPlace, options: DecodeOptions, progress: bool
) -> tuple[Scan, Scan | None, np.ndarray]:
    """A prediction and its label, cut down to one voxel for each pair of values that they hold.

    Also returns how many voxels each of those stands for.
    """
    options, label = replace(options, orientation=None, shrinking=None), opened.label_file
    prediction, totals = prediction_file(path, case, options), Counter[tuple[int, int]]()
    for box in map(slices_of, with_bar(blocks_of(opened.grid.shape), "Scoring", progress)):
        ours = values_of(prediction, box).ravel()
        theirs = values_of(label, box).ravel() if label else ours
        starts = np.flatnonzero(np.r_[True, (ours[1:] != ours[:-1]) | (theirs[1:] != theirs[:-1])])
        runs = pd.Series(np.diff(starts, append=len(ours)))
        totals.update(runs.groupby([ours[starts], theirs[starts]]).sum().to_dict())
    pairs = [Scan(values[None, None, None], opened.grid) for values in np.array([*totals]).T]
    return pairs[0], pairs[1] if label else None, np.array([[[*totals.values()]]])
