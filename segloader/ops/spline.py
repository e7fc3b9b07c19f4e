"""SciPy's spline prefilter, on tensors."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from segloader.ops import _filtering, _separable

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
    ndim = _filtering.count_axes(input, output=output)
    if order not in (2, 3, 4, 5):
        raise ValueError(f"order must be 2, 3, 4 or 5, not {order}. Lower orders need no filter.")
    _filtering.check_edge_mode(mode)
    spline = _Spline(int(order), mode)
    return _separable.apply(input, [(axis, spline) for axis in range(ndim)], output)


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
