"""The sampler as a Keras layer."""

from typing import Any

import keras

from segloader.ops import _checks, _sample_op
from segloader.ops.sampler import grid_sample_3d


@keras.saving.register_keras_serializable(package="segloader")
class GridSample3D(keras.layers.Layer):
    """`grid_sample_3d` as a layer: `GridSample3D()(volume, grid)`.

    It takes a volume `(N, C, Z, Y, X)` and a grid `(N, D, H, W, 3)`, and gives float32
    `(N, C, D, H, W)` under any dtype policy. A model that holds it is not compiled by XLA.
    Import this class before loading such a model.

    Args:
        offset: Where the centre of the first voxel lies, in the grid's unit: one number or three
            (x, y, z). None is 0.
        inv_scale: Voxels per unit of the grid, in the same forms. None is 1.
        mode: "linear" or "nearest".
    """

    def __init__(
        self, *, offset: Any = None, inv_scale: Any = None, mode: str = "linear", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})  # half precision would move the points
        _checks.check_mode(mode)
        self.offset = _plain("offset", offset)
        self.inv_scale = _plain("inv_scale", inv_scale)
        self.mode = mode
        self.supports_jit = False

    def build(self, volume_shape: _checks.Shape, grid_shape: _checks.Shape) -> None:
        _checks.check_shapes(volume_shape, grid_shape)

    def call(self, volume: Any, grid: Any) -> Any:
        if _checks.dtype_name(volume) == "bfloat16":
            volume = keras.ops.cast(volume, "float32")
        if _checks.dtype_name(grid) in ("float16", "bfloat16"):
            grid = keras.ops.cast(grid, "float32")
        return grid_sample_3d(volume, grid, self.offset, self.inv_scale, mode=self.mode)

    def compute_output_shape(
        self, volume_shape: _checks.Shape, grid_shape: _checks.Shape
    ) -> _checks.Shape:
        _checks.check_shapes(volume_shape, grid_shape)
        return (*volume_shape[:-3], *grid_shape[-4:-1])

    def compute_output_spec(self, volume: Any, grid: Any) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(volume.shape, grid.shape), "float32")

    def get_config(self) -> dict[str, Any]:
        own = {"offset": self.offset, "inv_scale": self.inv_scale, "mode": self.mode}
        return super().get_config() | own


def _plain(name: str, value: Any) -> tuple[float, ...] | None:
    """Three numbers that a model's file can hold."""
    if value is None:
        return None
    numbers = _sample_op.constant(name, value)
    _checks.check_triple(name, numbers.shape, ())
    return tuple(numbers.expand(3).tolist())
