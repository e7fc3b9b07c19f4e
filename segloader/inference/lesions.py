"""Count the lesions that a prediction finds, misses and makes up."""

import math

import numpy as np
from scipy import ndimage


def lesion_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Compare two masks part by part. A lesion is a connected part, and corners connect.

    A predicted and a true lesion that share a voxel can be a pair, and none is in two pairs. Those
    with the highest intersection over union are paired first.
    """
    both = predicted & true
    (predicted_sizes, ours), (true_sizes, theirs) = (_parts(m, both) for m in (predicted, true))
    found = _pairs(ours, theirs, predicted_sizes, true_sizes)
    total = len(predicted_sizes) + len(true_sizes)
    return {
        "lesions_found": found,
        "lesions_missed": len(true_sizes) - found,
        "lesions_false": len(predicted_sizes) - found,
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
