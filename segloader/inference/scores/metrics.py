"""Overlap, surface distances, volumes and lesion counts of one prediction."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial import KDTree

if TYPE_CHECKING:
    from segloader.spec.patch_spec import PatchSpec

# In the table's order. Users pick columns by `filter(like="dice")` and the like, so a new measure
# must not have an older one's name within its own.
MEASURES = (
    *("dice", "hd95", "nsd", "volume", "label_volume"),
    *("precision", "recall", "assd"),
    *("lesions_found", "lesions_missed", "lesions_false", "lesion_f1"),
)
CONFIDENCE = "confidence"  # of a whole case, from its prediction alone

Box = tuple[slice, ...]


class Units(NamedTuple):
    """What a case is measured in. A table has a column of 0 and 1 for each field that it needs.

    Attributes:
        in_pixels: The files state no spacing, so distances are in pixels and volumes count them.
        in_2d: The image has no thickness, so its volumes are areas, in mm² unless `in_pixels`.
    """

    in_pixels: bool = False
    in_2d: bool = False

    @classmethod
    def of(cls, summary: Any) -> "Units":
        """Of a decoded case, or its `Summary`."""
        return cls(not summary.has_spacing, summary.file_ndim == 2)

    @property
    def length(self) -> str:
        return "mm" if not self.in_pixels else "pixels" if self.in_2d else "voxels"

    @property
    def volume(self) -> str:
        return self.length if self.in_pixels else "mm²" if self.in_2d else "ml"

    def voxel(self, spacing: Sequence[float]) -> float:
        """One voxel's volume."""
        if self.in_pixels:
            return 1
        return math.prod(spacing[-2:]) if self.in_2d else math.prod(spacing) / 1000

    def volume_text(self, ml: float) -> str:
        """A `min_volume`, for which a length that a file does not state counts as 1 mm."""
        return f"{ml * 1000 if any(self) else ml:g} {self.volume}"


MILLIMETRES = Units()


def judged_structures(
    num_classes: int, regions: Sequence[Sequence[int]] | None
) -> Sequence[Sequence[int]]:
    """What a model's mean Dice is taken over: its regions, or else each class above 0."""
    return regions or [(number,) for number in range(1, num_classes)]


def structure_name(classes: Sequence[int]) -> str:
    """How a column names a class ("2") or a region ("1+2")."""
    return "+".join(str(number) for number in sorted(classes))


def dice_columns(scores: pd.DataFrame, spec: "PatchSpec") -> list[str]:
    """Those that make up a mean Dice: the regions' if the spec has any, and else the classes'."""
    structures = judged_structures(spec.num_classes, spec.regions)
    names = dict.fromkeys(f"dice_{structure_name(classes)}" for classes in structures)
    return [name for name in names if name in scores]


def score_arrays(
    prediction: np.ndarray,
    truth: np.ndarray | None,
    spacing: Sequence[float],
    structures: Iterable[Sequence[int]],
    *,
    tolerance: float | None = 1.0,
    ignored: np.ndarray | None = None,
    units: Units = MILLIMETRES,
    direction: ArrayLike | None = None,
    counts: np.ndarray | None = None,
) -> dict[str, float]:
    """Return `{"dice_1": ..., ...}` for each structure, which is one class or several.

    Args:
        prediction: Class numbers.
        truth: Class numbers on the same grid; with None, only volumes are measured.
        spacing: Millimetres per voxel along each axis.
        structures: The classes of each structure.
        tolerance: The surface Dice's, in millimetres. None leaves out the slow measures: surface
            distances and lesion counts.
        ignored: True where the truth is unknown.
        direction: The grid's, whose axes need not be at right angles.
        counts: How many voxels each element stands for, if not one. `tolerance` is then None.
    """

    def size(mask: np.ndarray) -> int:
        return int(np.count_nonzero(mask) if counts is None else counts[box][mask].sum())

    axes = np.eye(len(spacing)) if direction is None else np.asarray(direction)
    voxel = units.voxel(spacing) * round(abs(np.linalg.det(axes)), 5)
    steps = axes * (1 if units.in_pixels else np.asarray(spacing))
    found = [ndimage.find_objects(array) for array in (prediction, truth) if array is not None]
    scores = {name: 1.0 for name, holds in units._asdict().items() if holds}
    for classes in structures:
        box = _box(found, classes, prediction.shape)
        predicted = mask_of(prediction[box], classes)
        row: dict[str, Any] = {"volume": size(predicted) * voxel}
        if truth is not None:
            true = mask_of(truth[box], classes)
            unknown = None if ignored is None else ignored[box]
            if unknown is not None:
                predicted &= ~unknown
                true &= ~unknown
            ours, theirs, both = map(size, (predicted, true, predicted & true))
            row["label_volume"] = theirs * voxel
            row["dice"] = 2 * both / (ours + theirs) if ours or theirs else math.nan
            row["precision"] = both / ours if ours else math.nan
            row["recall"] = both / theirs if theirs else math.nan
            if tolerance is not None:
                distances = _distances(predicted, true, unknown, steps, tolerance)
                row["hd95"], row["nsd"], row["assd"] = distances
                row |= lesion_scores(predicted, true)
        scores.update({f"{key}_{structure_name(classes)}": float(row[key]) for key in row})
    return scores


def score_table(rows: Mapping[str, Mapping[str, float]]) -> pd.DataFrame:
    """Join the cases' scores into a table with the index `id`, a measure's columns together."""
    table = pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name="id"), dtype=float)
    flags = [name for name in Units._fields if name in table]
    others = [*[CONFIDENCE] * (CONFIDENCE in table), *flags]
    measures = table.columns.drop(others)
    ordered = sorted(measures, key=lambda name: MEASURES.index(name.rpartition("_")[0]))
    return table[[*ordered, *others]].fillna(dict.fromkeys(flags, 0.0))


def mask_of(array: np.ndarray, classes: Iterable[int]) -> np.ndarray:
    """Where the array has one of these classes. For so few, `np.isin` is much slower."""
    mask = np.zeros(array.shape, bool)
    for number in classes:
        mask |= array == number
    return mask


def _box(found: list[list[Box | None]], classes: Sequence[int], shape: Sequence[int]) -> Box:
    """The box round these classes in all the arrays, with a margin of one voxel."""
    if 0 in classes:
        return tuple(slice(0, size) for size in shape)
    boxes = [box for each in found for c in classes if c <= len(each) and (box := each[c - 1])]
    if not boxes:
        return (slice(0, 0),) * len(shape)
    return tuple(
        slice(max(0, min(side.start for side in sides) - 1), max(side.stop for side in sides) + 1)
        for sides in zip(*boxes, strict=True)
    )


def _surface(mask: np.ndarray, unknown: np.ndarray | None) -> np.ndarray:
    """The voxels with a face on a known voxel outside the mask, or on the edge of the scan."""
    solid = mask if unknown is None else mask | unknown
    inner = mask.copy()
    for axis, size in enumerate(mask.shape):
        if size > 1:  # a single slice is a 2D image, whose surface is its outline
            target, source = np.moveaxis(inner, axis, 0), np.moveaxis(solid, axis, 0)
            target[1:] &= source[:-1]
            target[:-1] &= source[1:]
            target[[0, -1]] = False
    return mask & ~inner


def _distances(
    predicted: np.ndarray,
    true: np.ndarray,
    unknown: np.ndarray | None,
    steps: np.ndarray,
    tolerance: float,
) -> tuple[float, float, float]:
    """The 95% Hausdorff distance, the surface Dice and the mean surface distance.

    Each column of `steps` leads from a voxel to the next along one axis.
    """
    if predicted.any() != true.any():
        return math.inf, 0.0, math.inf
    surfaces = _surface(predicted, unknown), _surface(true, unknown)
    if not all(surface.any() for surface in surfaces):
        return math.nan, math.nan, math.nan
    points = [np.argwhere(surface) @ steps.T for surface in surfaces]
    both_ways = [
        KDTree(to, leafsize=32, balanced_tree=False).query(start)[0]
        for start, to in (points, points[::-1])
    ]
    pooled = np.concatenate(both_ways)
    # Files keep spacing in float32: one voxel of 1.1 mm must still be within 1.1 mm.
    close = pooled <= tolerance * (1 + 1e-5)
    hd95 = max(float(np.percentile(each, 95)) for each in both_ways)
    return hd95, float(close.mean()), float(pooled.mean())


def lesion_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Compare two masks part by part. A lesion is a connected part, and corners connect.

    A predicted and a true lesion that share a voxel can be a pair, and none is in two pairs. Those
    with the highest intersection over union are paired first.
    """
    both = predicted & true
    (our_sizes, ours), (their_sizes, theirs) = (_parts(m, both) for m in (predicted, true))
    found, total = _pairs(ours, theirs, our_sizes, their_sizes), len(our_sizes) + len(their_sizes)
    return {
        "lesions_found": found,
        "lesions_missed": len(their_sizes) - found,
        "lesions_false": len(our_sizes) - found,
        "lesion_f1": 2 * found / total if total else math.nan,
    }


def _parts(mask: np.ndarray, within: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The size of each part, and for each voxel of `within` the part that it is in, from 0."""
    if not mask.any():
        return np.zeros(0, np.int64), np.zeros(0, np.int32)
    for axis in range(mask.ndim):  # one empty plane keeps parts apart as well as many do
        filled = np.asarray(mask.any(axis=tuple(n for n in range(mask.ndim) if n != axis)))
        needed = filled | np.append(False, filled[:-1])
        if needed.mean() < 0.8:
            mask, within = mask.compress(needed, axis), within.compress(needed, axis)
    parts = ndimage.label(mask, np.ones((3,) * mask.ndim, bool))[0]
    return np.bincount(parts[mask])[1:], parts[within] - 1


def _pairs(
    ours: np.ndarray, theirs: np.ndarray, our_sizes: np.ndarray, their_sizes: np.ndarray
) -> int:
    """`ours` and `theirs` give each shared voxel's part on either side."""
    if not len(ours):
        return 0
    starts = np.flatnonzero(np.append(True, (ours[1:] != ours[:-1]) | (theirs[1:] != theirs[:-1])))
    runs = ours[starts].astype(np.int64) * len(their_sizes) + theirs[starts]
    codes, which = np.unique(runs, return_inverse=True)
    shared = np.bincount(which, np.diff(starts, append=len(ours)))
    ours, theirs = np.divmod(codes, len(their_sizes))
    order = np.argsort(shared / (shared - our_sizes[ours] - their_sizes[theirs]), kind="stable")
    our_paired, their_paired = set(), set()
    for our, their in zip(ours[order].tolist(), theirs[order].tolist(), strict=True):
        if our not in our_paired and their not in their_paired:
            our_paired.add(our)
            their_paired.add(their)
    return len(our_paired)
