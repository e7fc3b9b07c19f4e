"""The spec and the batch size that a training takes for a network of either size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from segloader.cache.store import Store
from segloader.cases.case_list import CaseList
from segloader.spec.lattice import Lattice
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.proposal import proposed_spec
from segloader.spec.stores import Reading, fitted_normalisers
from segloader.training._levels import levels_of

_PATCH = {"small": {2: 256**2, 3: 64**3}, "large": {2: 512**2, 3: 128**3}}  # voxels at most
_BATCH = {"small": {2: 2 * 256**2, 3: 2 * 32**3}, "large": {2: 12 * 512**2, 3: 2 * 128**3}}
_SMALL_SCAN = {2: 1024**2, 3: 200**3}  # the most voxels of a scan that a CPU predicts quickly
_SUPERVISED = 3  # lower levels


def proposed_patches(
    listed: CaseList, reading: Reading, size: str, shape: Sequence[int] | None, *, own_model: bool
) -> tuple[PatchSpec, list[str]]:
    """A fitted spec, and the reasons for it."""

    def proposal(ndim: int, **given: Any) -> tuple[PatchSpec, Store, list[str]]:
        given |= {"shape": tuple(shape)} if shape else {}
        return proposed_spec(PatchSpec, listed, reading, given, ndim, _PATCH[size][ndim])

    spec, store, reasons = proposal(3)
    changes = {"spacing": coarser} if size == "small" and (coarser := _coarser(spec, store)) else {}
    if changes or (spec.ndim == 2 and not shape):
        turned = [why for why in reasons if why.startswith("orientation")]
        spec, store, reasons = proposal(spec.ndim, orientation=spec.orientation, **changes)
        reasons += turned + [
            "spacing: coarser than the files', so that a small patch shows enough and a CPU "
            "predicts a scan in seconds; --size large keeps the files'"
        ] * bool(changes)
    if size == "small" and not shape and (inner := _within_the_scans(spec, store)) != spec.shape:
        spec = replace(spec, shape=inner)
        reasons.append("shape: then rounded down into the median scan, as padding slows a CPU")
    spec = replace(spec, normalize=fitted_normalisers(spec, store))
    if not spec.regions:
        spec = replace(spec, labels="sparse")
    if size == "large" and not own_model:
        factors = [level.factor for level in levels_of(spec, _SUPERVISED + 1)[1:-1]]
        fitting = [one for one in factors if not any(map(int.__mod__, spec.shape, one))]
        spec = replace(spec, deep_supervision=fitting or 0)
    return spec, reasons


def batch_size_for(spec: PatchSpec, size: str, devices: int) -> int:
    """From 2 to 16 patches for each device."""
    return min(max(_BATCH[size][spec.ndim] // math.prod(spec.shape), 2), 16) * max(devices, 1)


def _median_scan(spec: PatchSpec, store: Store) -> np.ndarray:
    sizes = [Lattice.of(s.grid, spec.spacing).shape[-spec.ndim :] for s in store.summaries]
    return np.median(sizes, axis=0)


def _within_the_scans(spec: PatchSpec, store: Store) -> tuple[int, ...]:
    """Sides stay multiples of 8, which models of the user's own may need."""
    return tuple(
        int(scan) // 8 * 8 if side > scan >= 16 else side
        for side, scan in zip(spec.shape, _median_scan(spec, store), strict=True)
    )


def _coarser(spec: PatchSpec, store: Store) -> tuple[float, ...] | None:
    """The spacing at which the median scan is small enough, with its finest axes raised first."""
    if spec.spacing is None:
        return None
    spacing = np.array(spec.spacing, float)
    extent, least = _median_scan(spec, store) * spacing, spacing.min()
    while np.prod(extent / np.maximum(spacing, least)) > _SMALL_SCAN[spec.ndim]:
        least *= 1.02
    if least < 1.1 * spacing.min():  # not worth the interpolation
        return None
    return tuple(float(f"{least:.3g}") if mm < least else float(mm) for mm in spacing)
