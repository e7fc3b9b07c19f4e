"""SciPy's Gaussian filter, on tensors."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from scipy import ndimage

from segloader.ops import _filtering, _separable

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
    chosen = _filtering.chosen_axes(axes, _filtering.count_axes(input, output=output))
    settings = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    columns = [_filtering.per_axis(name, value, len(chosen)) for name, value in settings.items()]
    passes = []
    for axis, width, derivative, edge, reach in zip(chosen, *columns, strict=True):
        _filtering.check_edge_mode(edge)
        if not math.isfinite(width):
            raise ValueError(f"sigma must be finite, not {sigma}.")
        if width > 1e-15:
            reach = int(truncate * width + 0.5) if reach is None else operator.index(reach)
            passes.append((axis, _Gaussian(float(width), operator.index(derivative), edge, reach)))
    return _separable.apply(input, passes, output, cval)


@dataclass(frozen=True)
class _Gaussian:
    sigma: float
    order: int
    mode: str
    radius: int

    def __post_init__(self) -> None:
        if self.order < 0:
            raise ValueError(f"order must be 0 or more, not {self.order}.")
        if self.radius < 0:
            raise ValueError("radius and truncate must be 0 or more.")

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
