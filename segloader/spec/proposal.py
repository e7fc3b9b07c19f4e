"""Choosing a spec's arguments from a data set, with the reason for each."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from segloader._core.checks import entries, whole
from segloader.cache.store import Store
from segloader.cases.reading import Cases
from segloader.decoding.statistics import Summary
from segloader.errors import DataError
from segloader.spec.classes import classes_of
from segloader.spec.lattice import Lattice
from segloader.spec.normalisers import CT, ZScore
from segloader.spec.stores import Described, Reading, open_store, quantile_levels

_ANISOTROPY = 3  # nnU-Net's threshold for "much coarser"
_AIR = -900  # Hounsfield units that only a CT reaches
_MASKED = 0.25  # the share of zeros from which a scan counts as masked

Spec = TypeVar("Spec", bound=Described)


def proposed_spec(
    build: Callable[..., Spec],
    cases: Cases,
    reading: Reading,
    given: Mapping[str, Any],
    ndim: int,
    budget: int | None,
) -> tuple[Spec, Store, list[str]]:
    """A spec that is not yet fitted, the cases as it needs them, and the reasons for it."""
    store = Store(cases, orientation=given.get("orientation", "LPS"), **reading._asdict())
    arguments, reasons = _arguments(store, given, ndim, budget)
    spec = build(**arguments)
    problems = map(classes_of(spec).problem, store.cases, store.summaries)
    if quantile_levels(spec) or any(problems):  # reading them as the spec needs lists the problems
        store = open_store(spec, store.cases, reading)
    return spec, store, reasons


def _arguments(
    store: Store, given: Mapping[str, Any], ndim: int, budget: int | None
) -> tuple[dict[str, Any], list[str]]:
    """`PatchSpec`'s arguments, with those `given` as they are, and the reasons for the others."""
    if ndim not in (2, 3):
        raise ValueError(f"ndim must be 2 or 3, not {ndim!r}")
    summaries, chosen, reasons = store.summaries, dict(given), []
    for name in ("shape", "spacing"):
        if given.get(name) is not None:
            chosen[name] = entries(name, given[name])
    if fixed := chosen.get("shape") or chosen.get("spacing"):
        ndim = len(fixed)
    elif given.get("context") or all(summary.grid.shape[0] == 1 for summary in summaries):
        ndim = 2
    if "num_classes" not in given:
        chosen["num_classes"], chosen["label_map"], why = _classes(store, given)
        reasons.append(f"classes: {why}")
    if "spacing" not in given:
        chosen["spacing"], why = _spacing(summaries, ndim)
        reasons.append(f"spacing: {why}")
    if "normalize" not in given:
        picks, whys = zip(
            *(_normaliser(summaries, c) for c in range(summaries[0].channels)), strict=True
        )
        chosen["normalize"] = picks[0] if len(set(picks)) == 1 else picks
        reasons += [f"normalize, channel {channel}: {why}" for channel, why in enumerate(whys)]
    if "shape" not in given:
        budget = {2: 512**2, 3: 128**3}[ndim] if budget is None else whole("voxel_budget", budget)
        chosen["shape"], why = _shape(
            summaries, chosen["spacing"], _multiples(given.get("deep_supervision", 0), ndim), budget
        )
        reasons.append(f"shape: {why}")
    return chosen, reasons


def _classes(store: Store, given: Mapping[str, Any]) -> tuple[int, Any, str]:
    label_map = given.get("label_map")
    present = {value for summary in store.summaries for value in summary.label_values}
    values = sorted(present - {0, given.get("ignore_label")})
    if not values:
        raise DataError(
            f"{store.cases[0].label} and the other labels hold only background, so there are no "
            "classes to propose. Check the label column."
        )
    if label_map is not None:
        highest = max(*label_map.values(), *(label_map.get(value, value) for value in values), 1)
        return highest + 1, label_map, f"with your label_map, the highest class is {highest}"
    numbered = {value: number for number, value in enumerate(values, 1)}
    if list(numbered) == list(numbered.values()):
        return len(values) + 1, None, f"the labels hold the values 0 to {len(values)}"
    return len(values) + 1, numbered, "the labels' values have gaps, so label_map numbers them"


def _spacing(summaries: Sequence[Summary], ndim: int) -> tuple[tuple[float, ...], str]:
    spacings = np.array([summary.grid.spacing[-ndim:] for summary in summaries])
    spacing, why = np.median(spacings, axis=0), f"the median of {len(summaries)} cases"
    coarsest = int(spacing.argmax())
    others = np.delete(spacing, coarsest).max()
    if spacing[coarsest] > _ANISOTROPY * others:
        spacing[coarsest] = max(np.percentile(spacings[:, coarsest], 10), others)
        why += f", but the 10th percentile along {'zyx'[-ndim:][coarsest]}, which is much coarser"
    return tuple(float(f"{size:.6g}") for size in spacing), why


def _normaliser(summaries: Sequence[Summary], channel: int) -> tuple[Any, str]:
    lowest = float(np.median([summary.minimum[channel] for summary in summaries]))
    if -3100 <= lowest <= _AIR:
        return CT(), f"the values go down to {lowest:.0f}, as air or padding does in a CT"
    zeros = float(np.median([_share_of_zeros(summary, channel) for summary in summaries]))
    if zeros > _MASKED:
        return ZScore(nonzero=True), f"{zeros:.0%} of the voxels are 0, as in a masked scan"
    return ZScore(), "the values have no fixed scale, as in MR"


def _share_of_zeros(summary: Summary, channel: int) -> float:
    """Zeros add nothing to the sum of squares, so they alone lower its mean."""
    overall = math.hypot(summary.mean[channel], summary.std[channel])
    nonzero = math.hypot(summary.nonzero_mean[channel], summary.nonzero_std[channel])
    return 1 - (overall / nonzero) ** 2 if nonzero else 1.0


def _shape(
    summaries: Sequence[Summary], spacing: Sequence[float] | None, multiples: list[int], budget: int
) -> tuple[tuple[int, ...], str]:
    ndim = len(multiples)
    sizes = np.median([Lattice.of(s.grid, spacing).shape[-ndim:] for s in summaries], axis=0)
    millimetres = spacing or np.median([s.grid.spacing[-ndim:] for s in summaries], axis=0)
    strides = [
        math.lcm(_stride(size), multiple) for size, multiple in zip(sizes, multiples, strict=True)
    ]
    shape = [math.ceil(size / stride) * stride for size, stride in zip(sizes, strides, strict=True)]
    fate = "fits" if math.prod(shape) <= budget else "is cut, longest side in mm first, to fit"
    while math.prod(shape) > budget and shape != multiples:
        axis = max(range(ndim), key=lambda a: (shape[a] > multiples[a]) * shape[a] * millimetres[a])
        step = math.lcm(_stride(shape[axis]), multiples[axis])
        shape[axis] = max((shape[axis] - 1) // step * step, multiples[axis])
    median = "×".join(f"{size:.0f}" for size in sizes)
    return tuple(
        shape
    ), f"the median scan, {median}, rounded up for pooling, {fate} {budget:,} voxels"


def _multiples(levels: Any, ndim: int) -> list[int]:
    """What deep supervision needs each side to be a multiple of."""
    if not isinstance(levels, Sequence):
        return [2 ** whole("deep_supervision", levels, 0)] * ndim
    if any(len(entries("a level of deep_supervision", level)) != ndim for level in levels):
        raise ValueError(f"each level of deep_supervision needs {ndim} factors, not {levels!r}")
    return [math.lcm(*(whole("a factor", level[a]) for level in levels)) for a in range(ndim)]


def _stride(size: float) -> int:
    """What a side must be a multiple of: longer sides are pooled more often."""
    return 16 if size > 64 else 8 if size > 16 else 4 if size > 4 else 1
