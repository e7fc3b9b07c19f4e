"""SciPy's Gaussian filter and spline prefilter on tensors, one axis after another."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from scipy import ndimage

from segloader.ops.filters import arguments

HALF_PRECISION = (torch.float16, torch.bfloat16)

Passes = Sequence[tuple[int, "_Gaussian | _Spline"]]
"""An axis, and a filter of the lines along it.

Its `with_torch` does on any device, from float64 to float64, what its `with_scipy` does. Their
`fill` is the value beyond a constant edge.
"""


def apply(input: Any, passes: Passes, output: Any, fill: complex = 0.0) -> Any:
    """Run each (axis, filter) of `passes` in turn, with SciPy's meaning of `output`."""
    dtype = arguments.result_dtype(input, output)
    if arguments.result_dtype(input, None).is_complex:
        if arguments.is_tensor(output) and not dtype.is_complex:
            raise TypeError(f"output has dtype {dtype}, but must be complex, as the input is.")
        dtype = torch.promote_types(dtype, torch.complex64)
    elif fill.imag:
        raise ValueError(f"cval is {fill}, but must be real, as the input is.")

    def function(values: torch.Tensor) -> torch.Tensor:
        if not values.is_complex():
            return _real(values, passes, dtype, fill.real)
        parts = (values.real, fill.real), (values.imag, fill.imag)
        return torch.complex(*(_real(part, passes, dtype.to_real(), at) for part, at in parts))

    return arguments.run(function, [input], dtype, output)


def _real(values: torch.Tensor, passes: Passes, dtype: torch.dtype, fill: float) -> torch.Tensor:
    """As in SciPy, a pass sums in float64, and its result is stored as `dtype` for the next."""
    if not passes or values.numel() == 0:
        return values.to(dtype, copy=True)
    stored = torch.float32 if dtype in HALF_PRECISION else dtype.to_real()
    if dtype == torch.bool:
        stored = torch.uint8
    for axis, line_filter in passes:
        if _scipy_can_run(values):
            source = values.float() if values.dtype in HALF_PRECISION else values
            values = torch.empty(values.shape, dtype=stored, device="cpu")
            line_filter.with_scipy(source.numpy(force=True), axis, fill, values.numpy())
        else:
            values = line_filter.with_torch(values.double(), axis, fill)
            # By way of int64, a value out of range wraps round alike on every device.
            values = (values if stored.is_floating_point else values.long()).to(stored)
    return values.to(dtype).contiguous()


def _scipy_can_run(values: torch.Tensor) -> bool:
    return values.is_cpu and not (values.requires_grad and torch.is_grad_enabled())


# NumPy's names for the edge modes that repeat voxels
PADDING: dict[str, Literal["symmetric", "reflect", "edge", "wrap"]] = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
}


def gaussian_filter(
    input: Any,
    sigma: float | Sequence[float],
    order: int | Sequence[int] = 0,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: int | Sequence[int] | None = None,
) -> Any:
    """Smooth a torch or TensorFlow tensor as `scipy.ndimage.gaussian_filter` does, on its device.

    `sigma`, `order`, `mode` and `radius` take one value, or one for each filtered axis.

    Args:
        input: A tensor with any number of axes.
        sigma: The Gaussian's standard deviation, in voxels. An axis with 0 is left as it is.
        order: 0 smooths; n > 0 gives the nth derivative of the smoothed input, per voxel.
        output: The result's dtype (by default the input's; integers are truncated after each
            axis), or a torch tensor or `tf.Variable` to write it to, which may be `input`.
        mode: How the input continues past its edges: "reflect", "constant", "nearest", "mirror",
            "wrap", or SciPy's synonyms "grid-mirror", "grid-constant" and "grid-wrap".
        cval: The value past the edges in the mode "constant".
        truncate: The kernel's radius, in standard deviations.
        radius: The kernel's radius in voxels, instead of `truncate`.
        axes: The axes to filter; all by default.

    Returns:
        The filtered tensor, or `output`. A float result is differentiable in `input`.
    """
    chosen = arguments.chosen_axes(axes, arguments.count_axes(input, output=output))
    settings = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    columns = [arguments.per_axis(name, value, len(chosen)) for name, value in settings.items()]
    passes = []
    for axis, width, derivative, edge, reach in zip(chosen, *columns, strict=True):
        arguments.check_edge_mode(edge)
        if not math.isfinite(width):
            raise ValueError(f"sigma must be finite, not {sigma}.")
        if width > 1e-15:
            reach = int(truncate * width + 0.5) if reach is None else operator.index(reach)
            if derivative < 0 or reach < 0:
                raise ValueError("radius, truncate and order must be 0 or more.")
            passes.append((axis, _Gaussian(float(width), operator.index(derivative), edge, reach)))
    return apply(input, passes, output, cval)


@dataclass(frozen=True)
class _Gaussian:
    sigma: float
    order: int
    mode: str
    radius: int

    def with_scipy(self, values: np.ndarray, axis: int, fill: float, out: np.ndarray) -> None:
        ndimage.gaussian_filter1d(
            values, self.sigma, axis, self.order, out, self.mode, fill, radius=self.radius
        )

    def with_torch(self, values: torch.Tensor, axis: int, fill: float) -> torch.Tensor:
        """Sum in SciPy's order: otherwise 100 becomes 99.999..., and then 99, in other places."""
        size, radius = values.shape[axis], self.radius
        padded = self._padded(values, axis, fill)
        weights = self._weights()
        combine = torch.sub if self.order % 2 else torch.add
        total = values * weights[radius]
        for tap in range(radius):
            before = padded.narrow(axis, tap, size)
            after = padded.narrow(axis, 2 * radius - tap, size)
            total += combine(before, after).mul_(weights[tap])
        return total

    def _weights(self) -> list[float]:
        impulse = np.zeros(2 * self.radius + 1)
        impulse[self.radius] = 1
        response = ndimage.gaussian_filter1d(
            impulse, self.sigma, order=self.order, mode="constant", radius=self.radius
        )
        return response[::-1].tolist()

    def _padded(self, values: torch.Tensor, axis: int, fill: float) -> torch.Tensor:
        if self.mode in PADDING:
            index = np.pad(np.arange(values.shape[axis]), self.radius, PADDING[self.mode])
            return values.index_select(axis, torch.as_tensor(index, device=values.device))
        widths = [0, 0] * (values.ndim - 1 - axis) + [self.radius] * 2
        return torch.nn.functional.pad(values, widths, value=fill)


PIECE = 256  # voxels of a long line that one matrix product gives
MARGIN = 64  # a voxel's influence falls to 0.44 or less with each step: 1e-23 over this many


def spline_filter(
    input: Any, order: int = 3, output: Any = np.float64, mode: str = "mirror"
) -> Any:
    """Find a tensor's B-spline coefficients as `scipy.ndimage.spline_filter` does, on its device.

    Args:
        input: A torch or TensorFlow tensor with any number of axes.
        order: The spline's order, 2 to 5.
        output: The result's dtype (None: the input's), or a torch tensor or `tf.Variable` to
            write it to, which may be `input`.
        mode: The edge mode of the interpolation that will use the coefficients: "mirror",
            "reflect", "constant", "nearest", "wrap", "grid-mirror", "grid-constant" or "grid-wrap".

    Returns:
        The coefficients, or `output`. A float result is differentiable in `input`.
    """
    ndim = arguments.count_axes(input, output=output)
    if order not in (2, 3, 4, 5):
        raise ValueError(f"order must be 2, 3, 4 or 5, not {order}. Lower orders need no filter.")
    arguments.check_edge_mode(mode)
    spline = _Spline(int(order), mode)
    return apply(input, [(axis, spline) for axis in range(ndim)], output)


@dataclass(frozen=True)
class _Spline:
    order: int
    mode: str

    def with_scipy(self, values: np.ndarray, axis: int, fill: float, out: np.ndarray) -> None:
        ndimage.spline_filter1d(values, self.order, axis, out, self.mode)

    def with_torch(self, values: torch.Tensor, axis: int, fill: float) -> torch.Tensor:
        """The recursion would need a kernel launch for each voxel of a line; a matrix needs one."""
        lines, size = values.movedim(axis, -1), values.shape[axis]
        if size <= PIECE + 2 * MARGIN:
            return self._times_matrix(lines, 0, size).movedim(-1, axis)
        pieces = []
        for start in range(0, size, PIECE):
            stop = min(start + PIECE, size)
            low, high = start - MARGIN, stop + MARGIN
            if self.mode != "grid-wrap":  # the one mode in which a line's two ends meet
                low, high = max(low, 0), min(high, size)
            window = lines.index_select(-1, torch.arange(low, high, device=values.device) % size)
            pieces.append(self._times_matrix(window, start - low, stop - low))
        return torch.cat(pieces, dim=-1).movedim(-1, axis)

    def _times_matrix(self, lines: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        matrix = _responses(self, lines.shape[-1])[:, start:stop]
        return lines @ torch.tensor(matrix, device=lines.device)


@lru_cache(maxsize=16)
def _responses(spline: _Spline, size: int) -> np.ndarray:
    """Row i is SciPy's result for a line that is 1 at i and 0 elsewhere."""
    return ndimage.spline_filter1d(np.eye(size), spline.order, axis=1, mode=spline.mode)
