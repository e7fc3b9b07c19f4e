"""Linear filters that work along one axis after another."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from segloader.ops import _filtering

HALF_PRECISION = (torch.float16, torch.bfloat16)


class LineFilter(Protocol):
    """A filter of the lines along one axis. `fill` is the value beyond a constant edge."""

    def with_scipy(self, values: np.ndarray, axis: int, fill: float, out: np.ndarray) -> None: ...

    def with_torch(self, values: torch.Tensor, axis: int, fill: float) -> torch.Tensor:
        """The same on any device, from float64 to float64."""


Passes = Sequence[tuple[int, LineFilter]]


def apply(input: Any, passes: Passes, output: Any, fill: complex = 0.0) -> Any:
    """Run each (axis, filter) of `passes` in turn, with SciPy's meaning of `output`."""
    dtype = _filtering.result_dtype(input, output)
    function: Callable[[torch.Tensor], torch.Tensor]
    if _filtering.result_dtype(input, None).is_complex:
        if _filtering.is_tensor(output) and not dtype.is_complex:
            raise TypeError(f"output has dtype {dtype}, but must be complex, as the input is.")
        dtype = torch.promote_types(dtype, torch.complex64)

        def function(values: torch.Tensor) -> torch.Tensor:
            parts = (values.real, fill.real), (values.imag, fill.imag)
            return torch.complex(*(_real(part, passes, dtype.to_real(), at) for part, at in parts))

    else:
        if fill.imag:
            raise ValueError(f"cval is {fill}, but must be real, as the input is.")

        def function(values: torch.Tensor) -> torch.Tensor:
            return _real(values, passes, dtype, fill.real)

    return _filtering.run(function, [input], dtype, output)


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
