"""Many kernel calls in one, so that a thread gives up and retakes the GIL once for a batch."""

from typing import Any, NamedTuple

import numba
import numpy as np

from segloader._kernels.array_operations import add_noise, extremes, gamma_between
from segloader._kernels.clock import nanoseconds
from segloader._kernels.compiling import inlined, kernel
from segloader._kernels.samplers.copy import copy_patch
from segloader._kernels.samplers.linear import interpolate_linear
from segloader._kernels.simd import pointer_at

NOISE, GAMMA, COPY, LINEAR = range(4)
KERNELS = add_noise, gamma_between, copy_patch, interpolate_linear
"""What each kind of job calls."""


class Job(NamedTuple):
    """The arguments of one call. Arrays go by their addresses, so the caller keeps them alive."""

    kind: int
    out: int
    shape: tuple[int, ...]
    # NOISE and GAMMA
    amount: float = 0.0
    seed: int = 0
    invert: bool = False
    # COPY and LINEAR; `codes` is 0 without labels
    source: int = 0
    extent: tuple[int, ...] = (0,) * 3
    affine: int = 0
    curve: tuple[float, ...] = (0.0,) * 5
    codes: int = 0
    table: int = 0
    label: int = 0
    box: tuple[int, ...] = (0,) * 6
    nanoseconds: int = 0  # what it took, which `run_jobs` fills in if it has a clock


JOB = np.dtype(
    [
        ("kind", np.int64),
        ("out", np.intp),
        ("shape", np.int64, 3),
        ("amount", np.float64),
        ("seed", np.int64),
        ("invert", np.bool_),
        ("source", np.intp),
        ("extent", np.int64, 3),
        ("affine", np.intp),
        ("curve", np.float64, 5),
        ("codes", np.intp),
        ("table", np.intp),
        ("label", np.intp),
        ("box", np.int64, 6),
        ("nanoseconds", np.int64),
    ],
    align=True,
)
"""A `Job` as the kernel reads it."""


@inlined
def _array(address: int, shape: Any, like: Any) -> Any:
    return numba.carray(pointer_at(address, like), shape)


@kernel
def run_jobs(
    jobs: np.ndarray,
    clock: int,
    like_out: np.ndarray,
    like_source: np.ndarray,
    like_affine: np.ndarray,
    solid: bool | None,
    like_codes: np.ndarray,
    like_table: np.ndarray | None,
    like_label: np.ndarray,
) -> None:
    """The `like` arguments give the types of the arrays at the jobs' addresses.

    `clock` is `clock_address()` to time each job, and otherwise 0.
    """
    known, low, high = 0, np.float32(0), np.float32(0)  # the last job's output, and its extremes
    for job in jobs:
        began = nanoseconds(clock) if clock else 0
        shape = job["shape"][0], job["shape"][1], job["shape"][2]
        out = _array(job["out"], shape, like_out)
        if job["kind"] == NOISE:
            low, high = add_noise(out, job["amount"], job["seed"])
        elif job["kind"] == GAMMA:
            if job["out"] != known:
                low, high = extremes(out)
            gamma_between(out, job["amount"], job["invert"], low, high)
        else:
            e, c, b = job["extent"], job["curve"], job["box"]
            extent, curve = (e[0], e[1], e[2]), (c[0], c[1], c[2], c[3], c[4])
            source = _array(job["source"], extent, like_source)
            affine = _array(job["affine"], (3, 4), like_affine)
            codes = _array(job["codes"], extent if job["codes"] else (0, 0, 0), like_codes)
            table = like_table
            if like_table is not None:
                table = _array(job["table"], like_table.shape, like_table)
            label = _array(job["label"], shape, like_label)
            if job["kind"] == COPY:
                copy_patch(source, affine, curve, out, codes, table, label)
            else:
                box = b[0], b[1], b[2], b[3], b[4], b[5]
                interpolate_linear(
                    source, extent, affine, None, None, solid, curve, out, codes, table, label, box
                )
        known = job["out"] if job["kind"] == NOISE else 0
        if clock:
            job["nanoseconds"] = nanoseconds(clock) - began
