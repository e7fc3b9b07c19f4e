"""How coarse the small network's voxels may be, which depends on how thick the classes are.

Coarser voxels let a patch show more, and a CPU learn from more of each scan in the same time.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from segloader._core.proxy import sample_of
from segloader.cache.store import Store
from segloader.spec.classes import classes_of
from segloader.spec.lattice import Lattice
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import classes_in

_QUICK_SCAN = {2: 1024**2, 3: 200**3}  # the most voxels of a scan that a CPU predicts in seconds
_LEAST_SCAN = {2: 208**2, 3: 48**3}  # below which a scan is not shrunk
_THICK = {2: 32, 3: 12}  # voxels across, from which finer ones add little to a class's Dice
_THIN = 3  # voxels across, below which a class begins to get lost
_WHOLE_PICTURE = 384**2  # pixels of a patch that holds one
_CASES, _VOXELS = 24, 2**21  # that are measured, and that are looked at along each axis of one


def coarser(spec: PatchSpec, store: Store, *, has_shape: bool) -> tuple[dict[str, Any], str]:
    """The arguments of the spec that change, and why. The finest axes are raised first."""
    ndim, scan = spec.ndim, median_scan(spec, store)
    if scan.prod() <= (_QUICK_SCAN if has_shape else _LEAST_SCAN)[ndim]:
        return {}, ""
    spacing, widths = np.array(spec.spacing or [1] * ndim, float), thicknesses(spec, store)

    def size_for(voxels: int) -> float:
        size = spacing.min()
        while np.prod(scan * spacing / np.maximum(spacing, size)) > voxels:
            size *= 1.02
        return float(size)

    quick = min(size_for(_QUICK_SCAN[ndim]), float(np.median(widths)) / _THIN)
    ample = 0 if has_shape else min(size_for(_LEAST_SCAN[ndim]), min(widths) / _THICK[ndim])
    why = f"as the thinnest class is {min(widths):.3g} {'mm' if spec.spacing else 'pixels'} across"
    if spec.spacing is None:
        if ample < 1.1 or scan.prod() / ample**ndim > _WHOLE_PICTURE:
            return {}, ""
        shape = tuple(max(round(side / ample / 16), 1) * 16 for side in scan)
        return {"resize": "pad", "shape": shape}, f"shape: a patch holds a whole picture, {why}"
    if (size := max(quick, ample)) < 1.1 * spacing.min():  # not worth the interpolation
        return {}, ""
    why = why if ample > quick else "so that a CPU predicts a scan in seconds"
    changes: dict[str, Any] = {
        "spacing": tuple(float(f"{size:.3g}") if mm < size else float(mm) for mm in spacing)
    }
    if scan.prod() <= _QUICK_SCAN[ndim]:  # the cache holds smoothed scans as floats
        changes["antialias"] = True
    return changes, f"spacing: coarser than the files', {why}; the large network keeps the files'"


def median_scan(spec: PatchSpec, store: Store) -> np.ndarray:
    """Its sides, in the spec's voxels."""
    sizes = [Lattice.of(s.grid, spec.spacing).shape[-spec.ndim :] for s in store.summaries]
    return np.median(sizes, axis=0)


def thicknesses(spec: PatchSpec, store: Store) -> list[float]:
    """For each class, the median over cases of how far a line along an axis runs inside it.

    That is two thirds of a ball's diameter. It is in mm, or in pixels if the spec has no spacing.
    """
    classes, found = classes_of(spec), defaultdict(list)
    holds, numbers = classes_in(store, spec), {case.id: n for n, case in enumerate(store.cases)}
    ids = sorted(holds)
    first_holders = {number: name for name in reversed(ids) for number in holds[name]}
    for name in sorted({*ids[:: -(-len(ids) // _CASES)], *first_holders.values()}):
        summary, voxels = store.summaries[numbers[name]], store.open(numbers[name])
        held = holds[name]
        if not held or voxels.label is None:
            continue
        places = [at for value, at in voxels.locations.items() if classes.of(value) in held]
        label, table = sample_of(voxels.label, np.concatenate(places)), classes.table(summary)
        stride = math.ceil((label.size / _VOXELS) ** (1 / (1 + (label.shape[0] > 1))))
        ends = np.zeros(classes.count + 1)  # for each mm inside a class, summed over the axes
        for axis in range(3 - spec.ndim, 3):
            lines = table[np.moveaxis(label, axis, -1)[::stride, ::stride]]
            lines = np.pad(lines, [(0, 0), (0, 0), (1, 0)])
            starts = lines[..., 1:][lines[..., 1:] != lines[..., :-1]]
            runs, inside = (np.bincount(a.ravel(), minlength=len(ends)) for a in (starts, lines))
            mm = summary.grid.spacing[axis] if spec.spacing else 1
            ends += np.where(inside, runs / np.maximum(inside, 1), 1) / mm
        for number in held:
            found[number].append(spec.ndim / ends[number])
    return [float(np.median(each)) for each in found.values()] or [0.0]
