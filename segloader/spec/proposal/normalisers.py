"""Choosing a normaliser for each channel of a data set."""

import math
import re

import numpy as np

from segloader.cache.store import Store
from segloader.cases.case import Declared
from segloader.decoding.labels.names import plain
from segloader.decoding.statistics import Summary
from segloader.spec.normalisers import AIR, CT, Normaliser, ZScore, unlike_ct

_LOWEST = -3100  # below this lies a CT's padding, or else signed MR
_MASKED = 0.25  # the share of zeros from which a scan counts as masked
_LOOKED_AT = 5  # cases
_NOT_CT = re.compile(r"zscore|nonorm|.*to01|(mr|t1|t2|flair|adc|dwi|swi|pet|suv).*")


def proposed_normaliser(store: Store, channel: int, declared: Declared) -> tuple[Normaliser, str]:
    """A normaliser, and the reason for it."""
    summaries, modalities = store.summaries, declared.modalities
    modality = plain(modalities[channel]) if len(modalities) == summaries[0].channels else ""
    if others := unlike_ct(store.cases, dict(enumerate(summaries)), channel):
        return ZScore(), f"some scans are CT, but not all, such as {store.cases[others[0]].id}"
    if modality == "ct":
        return CT(), "dataset.json says that it is CT"
    summaries = [summary for summary in summaries if channel not in summary.absent] or summaries
    lowest = float(np.median([summary.minimum[channel] for summary in summaries]))
    is_low = _LOWEST <= lowest <= AIR or (lowest < _LOWEST and _is_padded_ct(store, channel))
    if is_low and not _NOT_CT.fullmatch(modality):
        return CT(), f"the values go down to {lowest:.0f}, as air or padding does in a CT"
    zeros = float(np.median([_share_of_zeros(summary, channel) for summary in summaries]))
    if zeros > _MASKED:
        return ZScore(nonzero=True), f"{zeros:.0%} of the voxels are 0, as in a masked scan"
    return ZScore(), "the values have no fixed scale, as in MR"


def _is_padded_ct(store: Store, channel: int) -> bool:
    """Whether what lies far below air is a value or two, and the rest looks like a CT."""
    low = [n for n, summary in enumerate(store.summaries) if summary.minimum[channel] < _LOWEST]
    votes = []
    for case in low[:_LOOKED_AT]:
        voxels = store.open(case).image[channel].reshape(-1)
        sample = voxels[np.random.default_rng(0).integers(voxels.size, size=100_000)]
        values, counts = np.unique(sample[sample < -1200], return_counts=True)
        rest = sample[~np.isin(sample, values[counts > len(sample) / 1000])]
        first, middle = np.percentile(rest, [2, 50]) if len(rest) else (-math.inf, 0)
        votes.append(len(rest) < len(sample) and first > -1200 and middle < 400)
    return sum(votes) > len(votes) / 2


def _share_of_zeros(summary: Summary, channel: int) -> float:
    """Zeros add nothing to the sum of squares, so they alone lower its mean."""
    overall = math.hypot(summary.mean[channel], summary.std[channel])
    nonzero = math.hypot(summary.nonzero_mean[channel], summary.nonzero_std[channel])
    return 1 - (overall / nonzero) ** 2 if nonzero else 1.0
