"""Lists of cases, and checked reading, writing and resampling of medical images."""

import sys

from segloader.cases.case import Case
from segloader.cases.reading import read_cases
from segloader.cases.splits import k_fold
from segloader.decoding.decode import Volume, load_case
from segloader.images.reading import read_image
from segloader.images.resampling import resample
from segloader.images.writing import write_image

__all__ = [
    "Case",
    "Volume",
    "k_fold",
    "load_case",
    "read_cases",
    "read_image",
    "resample",
    "write_image",
]


sys.modules[f"{__name__}.case"] = sys.modules[Case.__module__]  # as pickles from 0.1.0 name it
