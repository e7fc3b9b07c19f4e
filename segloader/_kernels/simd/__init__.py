"""Explicit SIMD for numba kernels, whose loops LLVM does not vectorise well by itself.

A vector has `LANES` lanes whatever the CPU: LLVM splits it into the registers that there are.
Nothing here uses fast-math, so a kernel gives the same bits for the same input on one machine.
"""

from segloader._kernels.simd.maths import (
    LEAST_POWER,
    exp2,
    log2_factors,
    log2_parts,
    normal_pair,
    on_circle,
    pair_bits,
    pair_radius,
    scaled_log2,
    small_exp2,
    uniforms,
)
from segloader._kernels.simd.memory import (
    address_of,
    end_streams,
    fill_bytes,
    gather,
    gather_pairs,
    load,
    pick,
    pointer,
    pointer_at,
    prefetch,
    put,
    scratch,
    scratch_like,
    shifted,
    store,
    stream,
    whole,
)
from segloader._kernels.simd.quads import QUAD, UNIT, blend_quad, chord_quad
from segloader._kernels.simd.shuffles import (
    interleaved,
    load_quads,
    pick_bytes,
    transpose,
)
from segloader._kernels.simd.vector import (
    LANES,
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
