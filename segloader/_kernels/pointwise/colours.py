"""Changes of red, green and blue together, in the file's units."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.jobs import Routine, variant
from segloader._kernels.simd import (
    LANES,
    exp2,
    floor,
    fma,
    load,
    log2_factors,
    log2_parts,
    maximum,
    minimum,
    pointer_at,
    scaled_log2,
    select,
    store,
)

# Ruifrok and Johnston, "Quantification of histochemical staining by color deconvolution", 2001
_DENSITIES = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
STAINS = _DENSITIES / np.linalg.norm(_DENSITIES, axis=1, keepdims=True)
"""The optical density in red, green and blue of a unit of haematoxylin, and of eosin."""
UNMIX = np.linalg.pinv(STAINS).T
"""From those densities to each stain's amount."""
DARKEST = 1 / 255
"""The share of white that is added to all light, so that black has a density."""
_HAEMATOXYLIN, _EOSIN, _TO_HAEMATOXYLIN, _TO_EOSIN = map(tuple, [*STAINS.tolist(), *UNMIX.tolist()])
_BITS = math.log2(10)  # in a unit of density


class Colours(NamedTuple):
    """Its numbers are each one's shift, scale, low and high, and then the step's own."""

    red: int
    green: int
    blue: int
    size: int


@inlined
def _share(sixths: Any) -> Any:
    """Of the chroma, that a colour lacks when the hue is so far from its own."""
    apart = sixths - 6 * floor(fma(sixths, 1 / 6, 0.5))
    return minimum(maximum(maximum(apart, 0 - apart) - 1, 0), 1)


@inlined
def _turned(r: Any, g: Any, b: Any, degrees: float, factor: float) -> Any:
    top = maximum(maximum(r, g), b)
    chroma = top - minimum(minimum(r, g), b)
    rise = select(top == r, g - b, select(top == g, fma(chroma, 2, b - r), fma(chroma, 4, r - g)))
    hue = rise / maximum(chroma, 1e-30) + degrees / 60
    chroma = minimum(chroma * factor, maximum(top, chroma))
    return (
        top - chroma * _share(hue),
        top - chroma * _share(hue - 2),
        top - chroma * _share(hue - 4),
    )


@inlined
def _dot(a: Any, b: Any) -> Any:
    return fma(a[0], b[0], fma(a[1], b[1], a[2] * b[2]))


@inlined
def _light(value: Any, white: float) -> Any:
    return fma(maximum(value, 0), 1 / (white * (1 + DARKEST)), DARKEST / (1 + DARKEST))


@inlined
def _density(light: Any) -> Any:
    """In bits."""
    return scaled_log2(*log2_parts(light), log2_factors(-1.0))


@inlined
def _dimmed(light: Any, bits: Any, white: float) -> Any:
    value = fma(light * exp2(0 - bits), white * (1 + DARKEST), -white * DARKEST)
    return minimum(maximum(value, 0), white)


@inlined
def _restained(r: Any, g: Any, b: Any, own: Any) -> Any:
    """`own` is white, the two stains' factors, and their shifts."""
    white = own[0]
    r, g, b = _light(r, white), _light(g, white), _light(b, white)
    densities = _density(r), _density(g), _density(b)
    h = fma(_dot(densities, _TO_HAEMATOXYLIN), own[1] - 1, own[3] * _BITS)
    e = fma(_dot(densities, _TO_EOSIN), own[2] - 1, own[4] * _BITS)
    return (
        _dimmed(r, fma(h, _HAEMATOXYLIN[0], e * _EOSIN[0]), white),
        _dimmed(g, fma(h, _HAEMATOXYLIN[1], e * _EOSIN[1]), white),
        _dimmed(b, fma(h, _HAEMATOXYLIN[2], e * _EOSIN[2]), white),
    )


@inlined
def _plane(address: int) -> Any:
    return pointer_at(address, np.float32)


@inlined
def _four(numbers: Any, at: int) -> Any:
    return numbers[at], numbers[at + 1], numbers[at + 2], numbers[at + 3]


@cache
def recolourer(stains: bool) -> Routine:
    """It changes the stains, or else hue and saturation."""

    def recolour(given: Any, numbers: Any) -> None:
        job, size = given[0], given[0].size
        planes = _plane(job.red), _plane(job.green), _plane(job.blue)
        curves = _four(numbers, 0), _four(numbers, 4), _four(numbers, 8)
        own = (*_four(numbers, 12), numbers[16]) if stains else (numbers[12], numbers[13])
        for i in range(0, size, LANES):
            r, g = load(planes[0], i, size - i), load(planes[1], i, size - i)
            b = load(planes[2], i, size - i)
            is_blank = (r == 0) & (g == 0) & (b == 0)
            r = fma(r, 1 / curves[0][1], curves[0][0])
            g = fma(g, 1 / curves[1][1], curves[1][0])
            b = fma(b, 1 / curves[2][1], curves[2][0])
            changed = _restained(r, g, b, own) if stains else _turned(r, g, b, *own)
            for c in range(3):
                shift, scale, low, high = curves[c]
                value = (minimum(maximum(changed[c], low), high) - shift) * scale
                store(planes[c], i, select(is_blank, 0, value), size - i)

    return variant(Colours, recolour, stains)
