"""Noise of three kinds, from counted variates."""

import math
from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import kernel
from segloader._kernels.jobs import routine
from segloader._kernels.simd import (
    LANES,
    any_lane,
    exp2,
    floats,
    floor,
    fma,
    load,
    maximum,
    normal_pair,
    on_circle,
    pair_bits,
    pair_radius,
    pointer,
    pointer_at,
    prefetch,
    put,
    scratch,
    select,
    sqrt,
    store,
    uniforms,
    whole,
)

FEW_PHOTONS = 32  # below this mean, counts are drawn exactly; above it, from a corrected normal
_AHEAD, _BLOCK = 1024, 512  # elements
_LOG2_E = 1 / math.log(2)


class NoiseJob(NamedTuple):
    x: int
    size: int
    sigma: float
    seed: int


@routine(NoiseJob)
def add_noise(given: Any, _: Any) -> None:
    """A block goes through three loops, since a CPU overlaps short chains of steps better."""
    job = given[0]
    bits, radii = scratch(np.int32, _BLOCK), scratch(np.float32, _BLOCK)
    for start in range(0, job.size, _BLOCK):
        data, count = pointer_at(job.x + 4 * start, np.float32), min(job.size - start, _BLOCK)
        for i in range(0, count, 2 * LANES):
            first, second = pair_bits(start + i, job.seed)
            put(bits, i, first)
            put(bits, i + LANES, second)
        for i in range(0, count, 2 * LANES):
            put(radii, i, pair_radius(whole(bits, i)))
        for i in range(0, count, 2 * LANES):
            normals = on_circle(whole(radii, i), whole(bits, i), whole(bits, i + LANES))
            for half in range(2):
                k = i + half * LANES
                prefetch(data, k + _AHEAD)
                store(data, k, fma(normals[half], job.sigma, load(data, k, count - k)), count - k)


@kernel
def add_rician_noise(x: np.ndarray, origin: float, sigma: float, seed: int) -> None:
    data, size = pointer(x), x.size
    for i in range(0, size, LANES):
        first, second = normal_pair(2 * i, seed)
        real, imaginary = fma(first, sigma, load(data, i, size - i) - origin), second * sigma
        store(data, i, sqrt(fma(real, real, imaginary * imaginary)) + origin, size - i)


@kernel
def count_photons(x: np.ndarray, origin: float, gain: float, seed: int) -> None:
    """Replace x by origin + Poisson((x - origin) * gain) / gain."""
    data, size = pointer(x), x.size
    for i in range(0, size, LANES):
        mean = maximum((load(data, i, size - i) - origin) * gain, 0)
        z = normal_pair(2 * i, seed)[0]
        many = maximum(floor(mean + sqrt(mean) * z + (z * z - 1) * (1 / 6) + 0.5), 0)
        # Exactly: take terms off a uniform variate until it is used up, or they no longer count.
        term, few, k = exp2(mean * -_LOG2_E), floats(0), 0
        rest = select(mean < FEW_PHOTONS, uniforms(2 * i, seed) - term, 0)
        going = rest > 0
        while any_lane(going):
            k += 1
            few = select(going, few + 1, few)
            term = select(going, term * mean * (1 / k), 0)
            rest -= term
            going &= (rest > 0) & ((term > 1e-7) | (mean > k))
        store(data, i, fma(select(mean < FEW_PHOTONS, few, many), 1 / gain, origin), size - i)
