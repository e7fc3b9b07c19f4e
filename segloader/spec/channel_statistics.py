"""What normalisers need to know of a volume or a data set."""

from typing import NamedTuple

import numpy as np

from segloader.cache.store import Store
from segloader.spec.classes import Classes

_FOREGROUND_VOXELS = 10**7  # over the whole data set


class ChannelStatistics(NamedTuple):
    minimum: float
    maximum: float
    mean: float
    std: float
    nonzero_mean: float
    nonzero_std: float
    quantiles: dict[float, float]

    @classmethod
    def of(cls, store: Store, case: int, channel: int) -> "ChannelStatistics":
        summary, levels = store.summaries[case], store.settings["quantiles"]
        quantiles = dict(zip(levels, summary.quantiles[channel], strict=True)) if levels else {}
        moments = {name: float(getattr(summary, name)[channel]) for name in cls._fields[:-1]}
        return cls(**moments, quantiles=quantiles)


def foreground_intensities(store: Store, channel: int, classes: Classes) -> np.ndarray:
    """Equally many values from each case's foreground, evenly spaced in rank."""
    count = min(max(_FOREGROUND_VOXELS // len(store.cases), 1000), 100_000)
    samples = [np.empty(0)]
    for case, summary in enumerate(store.summaries):
        voxels, table = store.open(case), classes.table(summary)
        if voxels.label is None or channel in summary.absent:
            continue
        is_foreground = (table > 0) & (table < classes.count)
        values = np.sort(voxels.image[channel][is_foreground[voxels.label]])
        if len(values):
            samples.append(values[((np.arange(count) + 0.5) * len(values) / count).astype(int)])
    return np.concatenate(samples)
