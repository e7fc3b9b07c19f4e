"""Sample a volume at arbitrary points, in torch or in TensorFlow."""

from typing import Any

from segloader._core.checks import one_of
from segloader.ops import checks
from segloader.ops.sampling import torch_op


def grid_sample_3d(
    volume: Any, grid: Any, offset: Any = None, inv_scale: Any = None, *, mode: str = "linear"
) -> Any:
    """Sample `volume` at the voxel indices `(grid - offset) * inv_scale`.

    The volume is read as it is stored, whatever its strides, and is never copied. Voxel centres
    lie at whole indices, and the volume is surrounded by zeros. A point with a NaN or infinite
    coordinate gives 0 and has no gradient. The result is differentiable, once, in `grid`,
    `offset`, `inv_scale` and a float `volume`.

    Args:
        volume: A torch or TensorFlow tensor `(C, Z, Y, X)` or `(N, C, Z, Y, X)`, of uint8, int16,
            uint16, float16 or float32, on the CPU or a CUDA device.
        grid: The points `(D, H, W, 3)` or `(N, D, H, W, 3)`, float32, each in the order (x, y, z)
            and in any unit. Same framework and device as `volume`.
        offset: Where the centre of the first voxel lies, in the grid's unit: one number, three
            (x, y, z), or `(N, 3)`. None is 0.
        inv_scale: Voxels per unit of the grid, in the same forms. None is 1.
        mode: "linear" is trilinear. "nearest" takes the nearest voxel; halves round up.

    Returns:
        A float32 tensor `(C, D, H, W)` or `(N, C, D, H, W)` of the same framework and device.

    Examples:
        >>> import torch
        >>> volume = torch.arange(8, dtype=torch.uint8).reshape(1, 2, 2, 2)
        >>> sl.ops.grid_sample_3d(volume, torch.full((1, 1, 1, 3), 0.5)).item()
        3.5
    """
    one_of("mode", mode, checks.MODES)
    if checks.uses_tensorflow(
        {"volume": volume, "grid": grid}, {"offset": offset, "inv_scale": inv_scale}
    ):
        from segloader.ops.sampling import tensorflow_op

        return tensorflow_op.sample(volume, grid, offset, inv_scale, mode)
    return torch_op.sample(volume, grid, offset, inv_scale, mode)
