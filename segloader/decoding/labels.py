"""Checking, counting and sampling a label, through its runs of equal voxels.

Labels are mostly flat, so one pass finds few runs, and all else is done on those.
"""

from dataclasses import dataclass

import numpy as np

from segloader.images.scan import Scan, Source

LOCATIONS = 4096  # kept for each value
_ALL_LOCATIONS = 2**19  # shared out when there are many values
_WHOLE = 0.01  # how far from a whole number a float may be
_CHUNK = 1 << 18
NO_BOX: tuple[int, ...] = (0,) * 6


def whole_numbers(scan: Scan, source: Source) -> Scan:
    """The label as one channel of integers, or a DataError."""
    voxels = scan.voxels
    if len(voxels) > 1:
        colours = voxels[: 1 if len(voxels) == 2 else 3]  # without alpha
        if scan.placed or len(voxels) > 4:
            raise source.error(
                f"has {len(voxels)} layers or channels, which may overlap, but a label has one "
                "class per voxel. Merge them into one label map."
            )
        if (colours != colours[0]).any():
            raise source.error(
                "is in colour, with channels that differ, but a label has one class per pixel. "
                "Save it as a grey or palette image of class numbers."
            )
        if len(voxels) in (2, 4) and np.ptp(voxels[-1]) and not np.ptp(voxels[0]):
            raise source.error(
                "has one colour throughout, and its shapes only in its transparency (alpha). "
                "Save it as a grey or palette image of class numbers."
            )
        voxels = voxels[:1]
    if voxels.dtype == np.uint8:
        return scan.holding(voxels)
    low, high = float(voxels.min()), float(voxels.max())
    if not -(2**53) <= low <= high <= 2**53:
        raise source.error(
            "holds NaN, infinite or huge values, which are no classes. Replace them."
        )
    types = (np.uint8, np.int16, np.uint16, np.int32, np.int64)
    dtype = next(
        t for t in types if np.iinfo(t).min <= round(low) <= round(high) <= np.iinfo(t).max
    )
    if voxels.dtype.kind != "f":
        return scan.holding(voxels.astype(dtype, copy=False))
    flat = voxels.reshape(-1)
    whole = np.empty(flat.size, dtype)
    for start in range(0, flat.size, _CHUNK):
        part = flat[start : start + _CHUNK]
        whole[start : start + _CHUNK] = rounded = np.rint(part)
        if (off := np.abs(part - rounded)).max() > _WHOLE:
            raise source.error(
                f"holds fractions such as {part[off.argmax()]:.4g}, but classes are whole "
                "numbers. If it was interpolated, resample it by nearest voxel; if it is a "
                "scan or a map of probabilities, list the label instead."
            )
    return scan.holding(whole.reshape(voxels.shape))


@dataclass(frozen=True)
class Census:
    """A label's sorted values, and for each the count and some flat indices of its voxels.

    `indexed` says that the values do not fit a byte, so that their ranks are stored instead.
    `box` is a start and a stop for each axis, round the voxels that are not stored as 0.
    """

    values: np.ndarray
    counts: list[int]
    locations: list[np.ndarray]
    indexed: bool
    box: tuple[int, ...]


def census(label: np.ndarray) -> Census | None:
    """Survey a C-contiguous label. None if it has too many values for 16 bits."""
    from segloader._kernels.label_runs import run_starts  # a warm start does without numba

    flat = label.reshape(-1)
    starts = run_starts(flat)
    run_values = flat[starts]
    order = np.argsort(run_values, kind="stable")
    lengths = np.diff(starts, append=flat.size)[order]
    starts, run_values = starts[order], run_values[order]
    firsts = np.flatnonzero(np.r_[True, run_values[1:] != run_values[:-1]])
    if len(firsts) > 2**16:
        return None
    before = np.cumsum(lengths) - lengths  # each run's rank among voxels sorted by value
    counts = np.add.reduceat(lengths, firsts).tolist()
    most = min(LOCATIONS, max(_ALL_LOCATIONS // len(firsts), 16))
    locations = []
    for first, count in zip(firsts, counts, strict=True):
        ranks = before[first] + _spread(count, most)
        runs = np.searchsorted(before, ranks, side="right") - 1
        locations.append(starts[runs] + ranks - before[runs])
    values = run_values[firsts]
    indexed = bool(values[0] < 0 or values[-1] > 255)
    marked = run_values != (values[0] if indexed else 0)
    box = _box(starts[marked], lengths[marked], label.shape)
    return Census(values, counts, locations, indexed, box)


def _box(starts: np.ndarray, lengths: np.ndarray, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not len(starts):
        return NO_BOX
    box: tuple[int, ...] = ()
    first, last = starts, starts + lengths - 1
    for size in reversed(shape):
        low, high, first, last = first, last, first // size, last // size  # divmod is slower
        low, high = low - first * size, high - last * size
        wraps = (first != last).any()  # a run goes on in the next row or slice
        box = (0, size, *box) if wraps else (int(low.min()), int(high.max()) + 1, *box)
    return box


# Fixed, scrambled fractions (SplitMix64). A regular stride would beat with the rows' length.
def _fractions() -> np.ndarray:
    state = np.arange(1, LOCATIONS + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(40)) / 2**24


_FRACTIONS = _fractions()


def _spread(count: int, most: int) -> np.ndarray:
    """Distinct ranks below `count`: all of them, or one from each of `most` equal parts."""
    if count <= most:
        return np.arange(count)
    bounds = np.arange(most + 1) * count // most
    return bounds[:-1] + (np.diff(bounds) * _FRACTIONS[:most]).astype(np.int64)
