"""The torch custom ops `segloader::grid_sample_3d` and `segloader::grid_sample_3d_backward`.

They take a batch axis, and a `frame` of shape (N, 6) with each item's offset and inv_scale.
`torch.library.custom_op` is not used because its first call imports torch's compiler.
"""

import os
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segloader.ops import checks

_Gradients = tuple[Tensor, Tensor]  # of the volume and the grid

_library = torch.library.Library("segloader", "DEF")
_library.define(
    "grid_sample_3d(Tensor volume, Tensor grid, Tensor? frame, bool nearest) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(
    "grid_sample_3d_backward(Tensor upstream, Tensor volume, Tensor grid, Tensor? frame, "
    "bool nearest, bool for_volume, bool for_grid) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
forward_op = torch.ops.segloader.grid_sample_3d.default
backward_op = torch.ops.segloader.grid_sample_3d_backward.default


def sample(
    volume: Tensor,
    grid: Tensor,
    offset: Any,
    inv_scale: Any,
    mode: str,
    channels_last: bool = False,
) -> Tensor:
    """`grid_sample_3d` on torch tensors."""
    checks.check_shapes(volume.shape, grid.shape, channels_last)
    if channels_last:  # a view: the kernels read any strides
        return sample(volume.movedim(-1, -4), grid, offset, inv_scale, mode).movedim(-4, -1)
    checks.check_one_device(
        {"volume": volume, "grid": grid, "offset": offset, "inv_scale": inv_scale}
    )
    frame = make_frame(offset, inv_scale, grid)
    batched = volume.ndim == 5
    if not batched:
        volume, grid = volume[None], grid[None]
    if frame is not None and frame.requires_grad:  # leave these two gradients to autograd
        checks.check_dtypes(volume, grid)
        per_item = frame[:, None, None, None]
        finite = grid.isfinite()  # or 0 × NaN would reach the gradient of inv_scale
        moved = (grid.where(finite, 0) - per_item[..., :3]) * per_item[..., 3:]
        grid, frame = moved.where(finite, torch.nan), None
    out = forward_op(volume, grid, frame, mode == "nearest")
    return out if batched else out.squeeze(0)


def make_frame(offset: Any, inv_scale: Any, grid: Tensor) -> Tensor | None:
    if offset is None and inv_scale is None:
        return None
    items = len(grid) if grid.ndim == 5 else 1
    halves = []
    for name, value, default in (("offset", offset, 0.0), ("inv_scale", inv_scale, 1.0)):
        if not isinstance(value, Tensor):
            value = constant(name, default if value is None else value)
            value = value.to(grid.device, non_blocking=True)
        checks.check_triple(name, value.shape, grid.shape)
        halves.append(value.float().expand(items, 3))
    return torch.cat(halves, dim=1)


def constant(name: str, value: Any) -> Tensor:
    try:
        value = value.tolist() if isinstance(value, np.ndarray) else value
        return torch.tensor(value, dtype=torch.float32, device="cpu")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be numbers or a tensor, not {value!r}.") from error


def _backend(volume: Tensor) -> ModuleType:
    if volume.is_cuda or os.environ.get("TRITON_INTERPRET") == "1":
        from segloader.ops.sampling import cuda

        return cuda
    if volume.device.type != "cpu":
        raise ValueError(f"grid_sample_3d runs on the CPU or on CUDA, not on {volume.device}.")
    from segloader.ops.sampling import cpu

    return cpu


def _result_shape(volume: Tensor, grid: Tensor, frame: Tensor | None) -> tuple[int, ...]:
    """Check all that the kernels rely on, since the ops can be called without `sample`."""
    checks.check_dtypes(volume, grid)
    checks.check_shapes(volume.shape, grid.shape)
    checks.check_one_device({"volume": volume, "grid": grid, "frame": frame})
    if volume.ndim != 5:
        raise ValueError("The op needs a batch axis. Call segloader.ops.grid_sample_3d instead.")
    if frame is not None and (frame.shape != (grid.shape[0], 6) or frame.dtype != torch.float32):
        raise ValueError(f"frame must be float32 of shape ({grid.shape[0]}, 6).")
    return (*volume.shape[:2], *grid.shape[1:4])


def _forward(volume: Tensor, grid: Tensor, frame: Tensor | None, nearest: bool) -> Tensor:
    out = _forward_fake(volume, grid, frame, nearest)
    if out.numel():
        _backend(volume).forward(volume, *_contiguous(grid, frame), nearest, out)
    return out


def _contiguous(grid: Tensor, frame: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return grid.contiguous(), None if frame is None else frame.detach().contiguous()


def _forward_fake(volume: Tensor, grid: Tensor, frame: Tensor | None, nearest: bool) -> Tensor:
    return grid.new_empty(_result_shape(volume, grid, frame))


def _backward(
    upstream: Tensor,
    volume: Tensor,
    grid: Tensor,
    frame: Tensor | None,
    nearest: bool,
    for_volume: bool,
    for_grid: bool,
) -> _Gradients:
    """A gradient that is not asked for is empty."""
    shape = _result_shape(volume, grid, frame)
    checks.check_one_device({"upstream": upstream, "volume": volume})
    if upstream.shape != shape or upstream.dtype != torch.float32:
        raise ValueError(f"upstream must be float32 of shape {shape}.")
    has_slope = for_grid and not nearest and upstream.numel() > 0
    to_volume = grid.new_zeros(volume.shape if for_volume else 0)
    to_grid = (grid.new_empty if has_slope else grid.new_zeros)(grid.shape if for_grid else 0)
    upstream, points = upstream.contiguous(), _contiguous(grid, frame)
    if has_slope:
        _backend(volume).grid_gradient(upstream, volume, *points, to_grid)
    if for_volume and upstream.numel():
        _backend(volume).volume_gradient(upstream, *points, nearest, to_volume)
    return to_volume.to(volume.dtype), to_grid


def _backward_fake(upstream: Tensor, volume: Tensor, grid: Tensor, *options: Any) -> _Gradients:
    for_volume, for_grid = options[-2:]
    to_volume = volume.new_empty(volume.shape if for_volume else 0)
    return to_volume, grid.new_empty(grid.shape if for_grid else 0)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.nearest = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    for_volume, for_grid = ctx.needs_input_grad[:2]
    to_volume, to_grid = backward_op(
        upstream, *ctx.saved_tensors, ctx.nearest, for_volume, for_grid
    )
    return to_volume if for_volume else None, to_grid if for_grid else None, None, None


def _no_second_derivative(ctx: Any, *upstream: Tensor) -> None:
    raise NotImplementedError("grid_sample_3d has no second derivative.")


_library.impl("grid_sample_3d", _forward, "CompositeExplicitAutograd")
_library.impl("grid_sample_3d_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(forward_op, _forward_fake, lib=_library)
torch.library.register_fake(backward_op, _backward_fake, lib=_library)
torch.library.register_autograd(forward_op, _gradients, setup_context=_remember, lib=_library)
torch.library.register_autograd(backward_op, _no_second_derivative, lib=_library)
