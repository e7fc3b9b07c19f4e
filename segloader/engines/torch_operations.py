"""The array steps' operations and the cubic prefilter, on torch tensors on any device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segloader._kernels.noise import FEW_PHOTONS
from segloader._kernels.pointwise.colours import DARKEST, STAINS, UNMIX
from segloader._kernels.simd import LANES
from segloader._kernels.simd.maths import MIX_1, MIX_2, STRIDE
from segloader._kernels.taps import Taps, convolution, down_and_up
from segloader.engines.base import SPLINE_MARGIN


def like(x: Tensor, values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=x.device)


def clear(x: Tensor) -> None:
    x.zero_()


def extremes(x: Tensor) -> tuple[float, float]:
    low, high = torch.stack(torch.aminmax(x)).tolist()
    return low, high


def _moments(x: Tensor) -> tuple[float, float]:
    std, mean = torch.stack(torch.std_mean(x.double(), correction=0)).tolist()
    return mean, std


def rescale(x: Tensor, origin: float, scale: float, shift: float, low: float, high: float) -> None:
    x.sub_(origin).mul_(scale).add_(shift).clamp_(low, high)


def stretch(x: Tensor, factor: float) -> None:
    mean = _moments(x)[0]
    rescale(x, mean, factor, mean, *extremes(x))


def apply_gamma(x: Tensor, gamma: float, invert: bool, keep_stats: bool) -> None:
    low, high = extremes(x)
    if not high - low > 1e-20:
        return
    before = _moments(x) if keep_stats else None
    origin, span = (high, low - high) if invert else (low, high - low)
    x.sub_(origin).div_(span).abs_().pow_(gamma).mul_(span).add_(origin)
    if before is not None:
        mean, std = _moments(x)
        if std > 0:
            rescale(x, mean, before[1] / std, before[0], -math.inf, math.inf)


def turn_hue(rgb: Sequence[Tensor], curves: Any, degrees: float, factor: float) -> None:
    r, g, b = colours = _colours(rgb, curves)
    top = colours.amax(0)
    chroma = top - colours.amin(0)
    others = torch.where(top == g, 2 * chroma + b - r, 4 * chroma + r - g)
    hue = torch.where(top == r, g - b, others) / chroma.clamp(min=1e-30) + degrees / 60
    chroma = torch.minimum(chroma * factor, torch.maximum(top, chroma))
    apart = [((hue - own + 3) % 6 - 3).abs() for own in (0, 2, 4)]
    _normalise(rgb, curves, [top - chroma * (sixths - 1).clamp(0, 1) for sixths in apart])


def restain(rgb: Sequence[Tensor], curves: Any, white: float, changes: Any) -> None:
    light = (_colours(rgb, curves).clamp(min=0) / white + DARKEST) / (1 + DARKEST)
    matrix, shifts = STAINS.T * np.subtract(changes[:2], 1) @ UNMIX, STAINS.T @ changes[2:]
    added = (like(light, matrix)[..., None] * -light.log10().flatten(1)).sum(1)
    light *= 10 ** -(added + like(light, shifts)[:, None]).view(light.shape)
    _normalise(rgb, curves, ((light * (1 + DARKEST) - DARKEST) * white).clamp(0, white))


def _colours(rgb: Sequence[Tensor], curves: Any) -> Tensor:
    return torch.stack([x / curve[1] + curve[0] for x, curve in zip(rgb, curves, strict=True)])


def _normalise(rgb: Sequence[Tensor], curves: Any, colours: Any) -> None:
    is_blank = (rgb[0] == 0) & (rgb[1] == 0) & (rgb[2] == 0)
    for x, colour, (shift, scale, low, high) in zip(rgb, colours, curves, strict=True):
        x[...] = torch.where(is_blank, 0, (colour.clamp(low, high) - shift) * scale)


def convolve(x: Tensor, weights: Sequence[Sequence[float]]) -> None:
    filters = (np.array([*half[:0:-1], *half]) for half in weights)
    x[...] = mix(x, *map(convolution, x.shape, filters))


def coarsen(x: Tensor, sizes: Sequence[int]) -> None:
    x[...] = mix(x, *map(down_and_up, x.shape, sizes))


def amplify(x: Tensor, origin: float, log_gain: Tensor) -> None:
    x.sub_(origin).mul_(log_gain.exp()).add_(origin)


def add_noise(x: Tensor, sigma: float, seed: int) -> None:
    normals = _variates(-(-x.numel() // 2), seed, x.device)[1:]
    x.add_(_shaped(torch.stack(normals, dim=1), x), alpha=sigma)


def add_rician_noise(x: Tensor, origin: float, sigma: float, seed: int) -> None:
    _, first, second = (_shaped(part, x) for part in _variates(x.numel(), seed, x.device))
    torch.add(torch.hypot(x - origin + sigma * first, sigma * second), origin, out=x)


def count_photons(x: Tensor, origin: float, gain: float, seed: int) -> None:
    uniform, z, _ = (_shaped(part, x) for part in _variates(x.numel(), seed, x.device))
    mean = ((x - origin) * gain).clamp_(min=0)
    many = (mean + mean.sqrt() * z + (z * z - 1) / 6 + 0.5).floor_().clamp_(min=0)
    term, few, k = (-mean).exp(), torch.zeros_like(x), 0
    rest = torch.where(mean < FEW_PHOTONS, uniform - term, 0)
    going = rest > 0
    while k % 8 or going.any():  # asking waits for the device, so it is done seldom
        k += 1
        few += going
        term = torch.where(going, term * mean / k, 0)
        rest -= term
        going &= (rest > 0) & ((term > 1e-7) | (mean > k))
    torch.add(torch.where(mean < FEW_PHOTONS, few, many) / gain, origin, out=x)


def mix(x: Tensor, *taps: Taps) -> Tensor:
    # Not as matrix products, whose precision on a GPU depends on a process-wide setting.
    for axis, (index, weights) in enumerate(taps):
        rows = torch.tensor(index, device=x.device)
        shares = like(x, weights).reshape(*weights.shape, *[1] * (2 - axis))
        mixed = x.index_select(axis, rows[0]) * shares[0]
        for row, share in zip(rows[1:], shares[1:], strict=True):
            mixed.addcmul_(x.index_select(axis, row), share)
        x = mixed
    return x


def _shaped(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1)[: x.numel()].view(x.shape)


def _signed(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _shifted(x: Tensor, bits: int) -> Tensor:
    """An unsigned right shift of int32."""
    return (x >> bits) & (2 ** (32 - bits) - 1)


def _variates(pairs: int, seed: int, device: torch.device) -> tuple[Tensor, ...]:
    """The compiled kernels' `uniforms` and `normal_pair`, each (vectors, LANES)."""
    x = torch.arange(-(-pairs // LANES) * 2 * LANES, dtype=torch.int32, device=device)
    x = x * _signed(STRIDE) + _signed(seed)
    x = ((x ^ _shifted(x, 16)) * _signed(MIX_1)) ^ (seed >> 32)
    x = (x ^ _shifted(x, 15)) * _signed(MIX_2)
    first, second = (x ^ _shifted(x, 16)).view(-1, 2, LANES).unbind(1)
    uniform = _shifted(first, 1).float() * 2.0**-31 + 2.0**-32
    radius, angle = (-2 * uniform.log()).sqrt(), second.float() * (math.pi * 2.0**-32)
    return uniform, radius * angle.cos() * (1 - 2 * (first & 1)), radius * angle.sin()


# The prefilter's impulse response, cut off where it falls below float32 rounding.
_OFFSETS = np.arange(2 - SPLINE_MARGIN, SPLINE_MARGIN - 1)
_RESPONSE = (math.sqrt(3) - 2) ** np.abs(_OFFSETS)


def coefficients(values: Tensor) -> Tensor:
    """Prefilter `values` and add a mirrored border of two voxels, but none to a single slice."""
    depth, height, width = values.shape
    return mix(values, _prefilter(depth, 2 * (depth > 1)), _prefilter(height), _prefilter(width))


def _prefilter(size: int, border: int = 2) -> Taps:
    outputs = np.arange(-border, size + border)
    if size == 1:
        return np.zeros((1, len(outputs)), np.int64), np.ones((1, len(outputs)))
    index = (outputs + _OFFSETS[:, None]) % (2 * size - 2)
    weights = np.repeat(_RESPONSE[:, None] / _RESPONSE.sum(), len(outputs), axis=1)
    return np.minimum(index, 2 * size - 2 - index), weights
