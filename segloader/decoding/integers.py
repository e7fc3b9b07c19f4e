"""A label's voxels as integers, in the smallest type that holds them."""

import numpy as np

from segloader.images.scan import Scan, Source

_WHOLE = 0.01  # how far from a whole number a float may be
_CHUNK = 1 << 18


def whole_numbers(scan: Scan, source: Source) -> Scan:
    """The label as one channel of integers, or a DataError."""
    voxels = scan.voxels
    if len(voxels) > 1:
        colours = voxels[: 1 if len(voxels) == 2 else 3]  # without alpha
        if scan.placed or len(voxels) > 4:
            raise source.error(
                f"has {len(voxels)} layers or channels, which may overlap, but a label has one "
                "class per voxel. Merge them into one label map, or save each as a mask of its own "
                "and list their folder."
            )
        advice = "Save it as a grey or palette image of class numbers."
        if (colours != colours[0]).any():
            raise source.error(f"is in colour. {advice}")
        if len(voxels) in (2, 4) and np.ptp(voxels[-1]) and not np.ptp(voxels[0]):
            raise source.error(f"has its shapes only in its transparency (alpha). {advice}")
        voxels = voxels[:1]
    if voxels.dtype == np.uint8:
        return scan.holding(voxels)
    low, high = float(voxels.min()), float(voxels.max())
    if not -(2**53) <= low <= high <= 2**53:
        raise source.error("holds NaN, infinite or huge values. Replace them with classes.")
    dtype = smallest_type(round(low), round(high))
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


def smallest_type(low: int, high: int) -> np.dtype:
    types = (np.uint8, np.int16, np.uint16, np.int32, np.int64)
    return np.dtype(next(t for t in types if np.iinfo(t).min <= low <= high <= np.iinfo(t).max))
