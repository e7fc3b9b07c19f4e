"""Many kernel calls in one, so that a thread gives up and retakes the GIL once for a batch.

A job is a row of `WIDTH` float64 numbers, which hold addresses and seeds exactly:

    kind, output's address, depth, height, width, then for
    NOISE         sigma, seed
    GAMMA         gamma, invert
    COPY, LINEAR  source's address and shape, affine's address, curve, and the addresses of codes
                  (0 without labels), table and out_label, and the label's box
"""

from typing import Any

import numba
import numpy as np

from segloader._kernels.array_operations import add_noise, extremes, gamma_between
from segloader._kernels.compiling import inlined, kernel
from segloader._kernels.samplers.copy import copy_patch
from segloader._kernels.samplers.linear import interpolate_linear
from segloader._kernels.simd import pointer_at

NOISE, GAMMA, COPY, LINEAR = range(4)
WIDTH = 24


@inlined
def _array(address: float, shape: Any, like: Any) -> Any:
    return numba.carray(pointer_at(np.int64(address), like), shape)


@kernel
def run_jobs(
    jobs: np.ndarray,
    like_out: np.ndarray,
    like_source: np.ndarray,
    solid: bool | None,
    like_codes: np.ndarray,
    like_table: np.ndarray | None,
    like_label: np.ndarray,
) -> None:
    """The `like` arguments give the types of the arrays at the jobs' addresses."""
    known, low, high = 0.0, np.float32(0), np.float32(0)  # the last job's output, and its extremes
    for job in jobs:
        shape = int(job[2]), int(job[3]), int(job[4])
        out = _array(job[1], shape, like_out)
        if job[0] == NOISE:
            low, high = add_noise(out, job[5], int(job[6]))
        elif job[0] == GAMMA:
            if job[1] != known:
                low, high = extremes(out)
            gamma_between(out, job[5], job[6] != 0, low, high)
        else:
            extent = int(job[6]), int(job[7]), int(job[8])
            source, affine = _array(job[5], extent, like_source), _array(job[9], (3, 4), jobs)
            curve = job[10], job[11], job[12], job[13], job[14]
            codes = _array(job[15], extent if job[15] else (0, 0, 0), like_codes)
            table = like_table
            if like_table is not None:
                table = _array(job[16], like_table.shape, like_table)
            label = _array(job[17], shape, like_label)
            if job[0] == COPY:
                copy_patch(source, affine, curve, out, codes, table, label)
            else:
                box = (
                    int(job[18]),
                    int(job[19]),
                    int(job[20]),
                    int(job[21]),
                    int(job[22]),
                    int(job[23]),
                )
                interpolate_linear(
                    source, extent, affine, None, None, solid, curve, out, codes, table, label, box
                )
        known = job[1] if job[0] == NOISE else 0.0
