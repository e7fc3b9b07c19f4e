"""FreeSurfer's .mgh, and its gzipped form .mgz. nibabel parses the header."""

import math
from typing import Any

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader

from segloader.images.geometry import RAS_TO_LPS, placed, sizes
from segloader.images.scan import Scan, Source, warn_of_time
from segloader.images.voxel_blocks import encoding_of, head_of, read_voxels

_TYPES = {0: "u1", 1: ">i4", 3: ">f4", 4: ">i2", 10: ">u2"}


def read(source: Source) -> Scan:
    if len(block := head_of(source.path, DATA_OFFSET)) < DATA_OFFSET:
        raise source.error("ends before its header does. Copy the file again.")
    header: Any = MGHHeader(block, check=False)
    x, y, z, frames = dims = header["dims"].tolist()
    if min(dims) < 1:
        raise source.damaged(f"its header gives the dimensions {sizes(dims)}")
    if (code := int(header["type"])) not in _TYPES:
        raise source.error(f"holds voxels of FreeSurfer's type {code}. Save it as floats.")
    if int.from_bytes(block[28:30], "big", signed=True) <= 0:  # goodRASFlag, which nibabel resets
        raise source.error(
            "does not say how it lies in the patient, nor its voxel size. Set both with "
            "mri_convert, or convert it to NIfTI."
        )
    how: Any = {"skip": DATA_OFFSET, "encoding": encoding_of(source.path), "footer": True}
    voxels = read_voxels(source, source.path, math.prod(dims), np.dtype(_TYPES[code]), **how)
    warn_of_time(source, frames, stated=False)
    return placed(source, voxels.reshape(frames, z, y, x), RAS_TO_LPS @ header.get_affine())
