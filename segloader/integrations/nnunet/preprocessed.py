"""nnU-Net's preprocessed cases, in our cache.

nnU-Net's interpolation fades a scan to 0 over the voxel beyond its edge. So each is kept with a
*rim* of one blank voxel, along the axes that its patches have.

nnU-Net labels with -1 what lies outside the body or the scan, and our engines have no negative
classes. So a label is kept as *codes*: nnU-Net's values plus `OFFSET`, and `RIM` on the rim. Beyond
the rim, the engines give 0.
"""

from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from segloader.cache.store import Store
from segloader.cases.case import Case
from segloader.decoding.summary import Summary
from segloader.errors import DataError

RIM, OFFSET = 1, 3
_AGAIN = "Run nnUNetv2_preprocess again."


def rim_widths(ndim: int) -> tuple[int, int, int]:
    """Along z, y and x, for patches with that many axes."""
    return ndim - 2, 1, 1


def open_cases(folder: Path, names: Iterable[str], labels: Collection[int], ndim: int) -> Store:
    """Those cases of a configuration's folder. `labels` are the values that dataset.json lists."""
    if not any(folder.glob("*.b2nd")):
        raise DataError(
            f"{folder} holds no .b2nd files. The .npz files of older nnU-Net versions are not "
            f"read. {_AGAIN}"
        )

    def check(case: Case, summary: Summary) -> str | None:
        stray = sorted(
            {code - OFFSET for code in summary.label_values if code != RIM} - {-1, *labels}
        )
        if not stray:
            return None
        return (
            f"{case.label} holds the label {stray[0]}, which dataset.json does not list. List it "
            "or take it out of the label file, then run nnUNetv2_plan_and_preprocess again."
        )

    cases = [Case(name, folder / f"{name}.b2nd", folder / f"{name}_seg.b2nd") for name in names]
    reader = partial(read_preprocessed, ndim=ndim)
    vars(reader)["version"] = RIM, OFFSET, rim_widths(ndim)  # what its own code does not show
    # nnU-Net has held each case in memory, so none is too large.
    return Store(cases, orientation=None, reader=reader, max_voxels=2**62, check=check)


def read_preprocessed(path: Path, ndim: int) -> sitk.Image:
    """An image, or a label's codes. The spacing is 1, since nnU-Net augments in voxels."""
    import blosc2

    try:
        array = blosc2.open(str(path), mode="r")[:]
    except (RuntimeError, ValueError) as error:
        raise DataError(f"it is damaged ({error}). {_AGAIN}") from error
    rim = [(width, width) for width in rim_widths(ndim)]
    if path.name.endswith("_seg.b2nd"):
        wide = np.int16 if array.dtype == np.int8 else np.int32
        codes = np.pad(np.add(array[0], OFFSET, dtype=wide), rim, constant_values=RIM)
        return sitk.GetImageFromArray(codes, isVector=False)
    if len(array) == 1:
        return sitk.GetImageFromArray(np.pad(array[0], rim), isVector=False)
    return sitk.GetImageFromArray(np.pad(np.moveaxis(array, 0, -1), [*rim, (0, 0)]), isVector=True)
