"""Choosing a spec's arguments from a data set, with the reason for each."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from segloader._core.checks import entries, whole
from segloader._core.proxy import sample_of
from segloader.cache.store import Store
from segloader.cases.case import Declared, details_of
from segloader.cases.reading import Cases, case_list
from segloader.decoding.decode import BQ_PER_ML, SUV
from segloader.decoding.names import distinct, plain
from segloader.decoding.summary import Summary
from segloader.images.formats.dicom.folders import modality_in
from segloader.spec.lattice import Lattice
from segloader.spec.normalisers import AIR, CT, DENSEST, PET, Normaliser, ZScore, unlike_ct
from segloader.spec.proposal.classes import holds_id, proposed_classes
from segloader.spec.sides import sided_classes
from segloader.spec.stores import Reading, in_order, open_store

if TYPE_CHECKING:
    from segloader.spec.patch_spec import PatchSpec

_ANISOTROPY = 3  # nnU-Net's threshold for "much coarser"
_SLICED = 2  # times the spacing in plane, from which an axis counts as the one across the slices
_LOWEST = -3100  # below this lies a CT's padding, or else signed MR
_MASKED = 0.25  # the share of zeros from which a scan counts as masked
_SUV = 10  # a body's mean SUV is about 1; in Bq/ml, counts or grey levels it is above this
_LOOKED_AT = 5  # cases
_NOT_CT = re.compile(r"zscore|nonorm|.*to01|(mr|t1|t2|flair|adc|dwi|swi|pet|suv).*")


def proposed_spec(
    build: Callable[..., PatchSpec],
    cases: Cases,
    reading: Reading,
    given: Mapping[str, Any],
    ndim: int,
    budget: int | None,
) -> tuple[PatchSpec, Store, list[str]]:
    """A spec that is not yet fitted, the cases as it needs them, and the reasons for it."""
    if ndim not in (2, 3):
        raise ValueError(f"ndim must be 2 or 3, not {ndim!r}")
    listed = case_list(cases, missing_channels=reading.missing_channels)
    ordered = replace(listed, warnings=[])
    if given.get("channel_names") is not None:
        ordered = in_order(ordered, entries("channel_names", given["channel_names"]))
    survey = partial(Store, ordered, surveying=True, **reading.for_store())
    store = survey(orientation=given.get("orientation", "LPS"))
    reasons = []
    is_free = given.get("shape") is given.get("spacing") is None and "orientation" not in given
    if is_free and (turn := _orientation(store.summaries)):
        code, plane, sideways = turn
        given = {**given, "orientation": code}
        why = f"the scans are {plane}, so z is turned to cross their slices"
        reasons.append(f"orientation: {why}; left and right lie along {sideways}")
        store = survey(orientation=code)
    arguments, whys = _arguments(store, given, ndim, budget)
    spec = build(**arguments)
    is_oriented = "orientation" in given or any(one.has_orientation for one in store.summaries)
    if not is_oriented and sided_classes(spec):
        spec = replace(spec, orientation=None)
        whys.append("orientation: no scan states one, so all must be stored alike")
    return spec, open_store(spec, listed, reading), reasons + whys


def _arguments(
    store: Store, given: Mapping[str, Any], ndim: int, budget: int | None
) -> tuple[dict[str, Any], list[str]]:
    """`PatchSpec`'s arguments, with those `given` as they are, and the reasons for the others."""
    summaries, details = store.summaries, details_of(store.cases[0])
    declared = details.declared or Declared()
    chosen, reasons = proposed_classes(store.cases, summaries, given, declared)
    chosen |= given
    if "channel_names" not in given:
        chosen["channel_names"] = _channel_names(store, declared)
    units = {unit for summary in summaries for unit in summary.units if unit}
    if "suv" not in given and BQ_PER_ML in units:
        lacking = [case.id for case, s in zip(store.cases, summaries, strict=True) if s.lacks_suv]
        chosen["suv"] = not lacking and units <= {BQ_PER_ML, SUV}
        if lacking:
            reasons.append(f"suv: PET stays in Bq/ml, as {lacking[0]} lacks a weight, dose or time")
        else:
            reasons.append("suv: PET is converted from Bq/ml to SUV by body weight")
    for name in ("shape", "spacing"):
        if given.get(name) is not None:
            chosen[name] = entries(name, given[name])
    if fixed := chosen.get("shape") or chosen.get("spacing"):
        ndim = len(fixed)
    elif given.get("context") or all(summary.grid.shape[0] == 1 for summary in summaries):
        ndim = 2
    if "spacing" not in given and not given.get("resize"):
        chosen["spacing"], why = _spacing(summaries, ndim)
        reasons.append(f"spacing: {why}")
    if "normalize" not in given:
        channels = range(summaries[0].channels)
        pairs = (_for_pet(store, c, chosen) or _normaliser(store, c, declared) for c in channels)
        picks, whys = zip(*pairs, strict=True)
        chosen["normalize"] = picks[0] if len(set(picks)) == 1 else picks
        reasons += [f"normalize, channel {channel}: {why}" for channel, why in enumerate(whys)]
    if "shape" not in given:
        budget = {2: 512**2, 3: 128**3}[ndim] if budget is None else whole("voxel_budget", budget)
        multiples = _multiples(given.get("deep_supervision", 0), ndim)
        chosen["shape"], why = _shape(summaries, chosen.get("spacing"), multiples, budget)
        reasons.append(f"shape: {why}")
    return chosen, reasons


def _channel_names(store: Store, declared: Declared) -> tuple[str, ...] | None:
    columns = {details_of(case).channels for case in store.cases}
    for names in (columns.pop() if len(columns) == 1 else (), declared.modalities):
        is_usable = all(map(plain, names)) and not any(holds_id(n, store.cases[0]) for n in names)
        if is_usable and len(distinct(list(names))) == len(names) == store.summaries[0].channels:
            return names
    return None


def _orientation(summaries: Sequence[Summary]) -> tuple[str, str, str] | None:
    """If slices do not lie across z in LPS: the orientation, its name and its sideways axis."""
    if any(summary.grid.shape[0] == 1 for summary in summaries):
        return None
    spacing = np.median([summary.grid.spacing for summary in summaries], axis=0)
    coarsest = int(spacing.argmax())
    if spacing[coarsest] < _SLICED * np.delete(spacing, coarsest).max():
        return None
    return {1: ("LIP", "coronal", "x"), 2: ("PIL", "sagittal", "z")}.get(coarsest)


def _spacing(summaries: Sequence[Summary], ndim: int) -> tuple[tuple[float, ...] | None, str]:
    are_bare = all(one.file_ndim == 2 and not one.has_spacing for one in summaries)
    if are_bare or any(one.dots_per_inch for one in summaries):
        return None, "each picture's own, since a print size says nothing of what it shows"
    spacings = np.array([summary.grid.spacing[-ndim:] for summary in summaries])
    spacing, why = np.median(spacings, axis=0), f"the median of {len(summaries)} cases"
    coarsest = int(spacing.argmax())
    others = np.delete(spacing, coarsest).max()
    if spacing[coarsest] > _ANISOTROPY * others:
        spacing[coarsest] = max(np.percentile(spacings[:, coarsest], 10), others)
        why += f", but the 10th percentile along {'zyx'[-ndim:][coarsest]}, which is much coarser"
    return tuple(float(f"{size:.6g}") for size in spacing), why


def _shape(
    summaries: Sequence[Summary],
    spacing: Sequence[float | None] | None,
    multiples: list[int],
    budget: int,
) -> tuple[tuple[int, ...], str]:
    ndim = len(multiples)
    sizes = np.median([Lattice.of(s.grid, spacing).shape[-ndim:] for s in summaries], axis=0)
    own = np.median([s.grid.spacing[-ndim:] for s in summaries], axis=0)
    millimetres = [new or old for new, old in zip(spacing or own, own, strict=True)]
    strides = list(map(_stride, sizes, multiples))
    shape = [math.ceil(size / stride) * stride for size, stride in zip(sizes, strides, strict=True)]
    fate = "fits" if math.prod(shape) <= budget else "is cut, longest side in mm first, to fit"
    while math.prod(shape) > budget and shape != multiples:
        axis = max(range(ndim), key=lambda a: (shape[a] > multiples[a]) * shape[a] * millimetres[a])
        step = _stride(shape[axis], multiples[axis])
        shape[axis] = max((shape[axis] - 1) // step * step, multiples[axis])
    median = "×".join(f"{size:.0f}" for size in sizes)
    why = f"the median scan, {median}, rounded up for pooling, {fate} {budget:,} voxels"
    return tuple(shape), why


def _multiples(levels: Any, ndim: int) -> list[int]:
    """What deep supervision needs each side to be a multiple of."""
    if not isinstance(levels, Sequence):
        return [2 ** whole("deep_supervision", levels, 0)] * ndim
    if any(len(entries("a level of deep_supervision", level)) != ndim for level in levels):
        raise ValueError(f"each level of deep_supervision needs {ndim} factors, not {levels!r}")
    return [math.lcm(*(whole("a factor", level[a]) for level in levels)) for a in range(ndim)]


def _stride(size: float, multiple: int) -> int:
    """What a side must be a multiple of: longer sides are pooled more often."""
    return math.lcm(16 if size > 64 else 8 if size > 16 else 4 if size > 4 else 1, multiple)


def _for_pet(store: Store, channel: int, spec: Mapping[str, Any]) -> tuple[PET, str] | None:
    """If DICOM or else the channel's name says PET, and all its scans are in SUV."""
    names = spec.get("channel_names") or ()
    is_named = channel < len(names) and modality_in(names[channel]) == "PT"
    for one in (one for one in store.summaries if channel not in one.absent):
        unit = one.units[channel] if len(one.units) == one.channels else ""
        is_converted = unit == BQ_PER_ML and spec.get("suv")
        is_positive = one.mean[channel] >= 0.01 * one.std[channel]  # unlike a standardised scan
        may_be = unit == SUV or (is_named and not unit)
        is_suv = may_be and is_positive and one.nonzero_mean[channel] < _SUV
        if not (is_converted or is_suv):
            return None
    return PET(), "it is PET in SUV, which means the same in every scan"


def _normaliser(store: Store, channel: int, declared: Declared) -> tuple[Normaliser, str]:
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
    mean = np.median([summary.mean[channel] for summary in summaries])
    if is_low and mean < DENSEST and not _NOT_CT.fullmatch(modality):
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
        voxels = sample_of(store.open(case).image)[channel].reshape(-1)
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
