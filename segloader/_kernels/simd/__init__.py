"""Explicit SIMD for numba kernels, whose loops LLVM does not vectorise well by itself.

A vector has `LANES` lanes whatever the CPU: LLVM splits it into the registers that there are.
Nothing here uses fast-math, so a kernel gives the same bits for the same input on one machine.
"""

from segloader._kernels.simd.maths import exp2, log2, normal_pair, uniforms
from segloader._kernels.simd.memory import (
    copy_pairs,
    load,
    load_pairs,
    pick,
    pointer,
    pointer_at,
    prefetch,
    scratch,
    store,
)
from segloader._kernels.simd.vector import (
    LANES,
    all_lanes,
    any_lane,
    floats,
    floor,
    fma,
    greatest,
    ints,
    lane_numbers,
    least,
    maximum,
    minimum,
    reverse,
    select,
    sqrt,
    total,
)

__all__ = [
    "LANES",
    "all_lanes",
    "any_lane",
    "copy_pairs",
    "exp2",
    "floats",
    "floor",
    "fma",
    "greatest",
    "ints",
    "lane_numbers",
    "least",
    "load",
    "load_pairs",
    "log2",
    "maximum",
    "minimum",
    "normal_pair",
    "pick",
    "pointer",
    "pointer_at",
    "prefetch",
    "reverse",
    "scratch",
    "select",
    "sqrt",
    "store",
    "total",
    "uniforms",
]
