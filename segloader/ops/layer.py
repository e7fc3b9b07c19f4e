"""The sampler as a Keras layer."""

from typing import Any

import keras

from segloader._core.checks import one_of
from segloader.ops import checks
from segloader.ops.checks import Shape
from segloader.ops.sampling import torch_op


@keras.saving.register_keras_serializable(package="segloader")
class GridSample3D(keras.layers.Layer):
    """`grid_sample_3d` as a layer: `GridSample3D()(volume, grid)`.

    It takes a volume `(N, C, Z, Y, X)` and a grid `(N, D, H, W, 3)` of points (x, y, z), and gives
    float32 `(N, C, D, H, W)` under any dtype policy. A model that holds it is not compiled by XLA.
    Import this class before loading such a model from a `.keras` file. The SavedModel that
    `model.export()` writes needs TensorFlow alone.

    Args:
        offset: Where the centre of the first voxel lies, in the grid's unit: one number or three
            (x, y, z). None is 0.
        inv_scale: Voxels per unit of the grid, in the same forms. None is 1.
        mode: "linear" or "nearest".
        data_format: "channels_last" takes `(N, Z, Y, X, C)`, as the loaders give, and returns
            `(N, D, H, W, C)`. If it is not given, a volume that looks channels last is refused.
        padding: What lies outside the volume: "zeros", or "border" for the value at its edge.
    """

    def __init__(
        self,
        *,
        offset: Any = None,
        inv_scale: Any = None,
        mode: str = "linear",
        data_format: str | None = None,
        padding: str = "zeros",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})  # half precision would move the points
        self.data_format = "channels_first" if data_format is None else data_format
        one_of("mode", mode, checks.MODES)
        one_of("data_format", self.data_format, ("channels_first", "channels_last"))
        one_of("padding", padding, ("zeros", "border"))
        self.offset = _plain("offset", offset)
        self.inv_scale = _plain("inv_scale", inv_scale)
        self.mode = mode
        self.padding = padding
        self.supports_jit = False
        self._format_stated = data_format is not None
        self._channels_last = data_format == "channels_last"

    def build(self, volume_shape: Shape, grid_shape: Shape) -> None:
        checks.check_shapes(volume_shape, grid_shape, self._channels_last)
        if not self._format_stated and _looks_channels_last(volume_shape, grid_shape):
            raise ValueError(
                f"{self.name} reads the volume {tuple(volume_shape)} as (C, Z, Y, X), with a "
                f"width of {volume_shape[-1]}, so most points may miss it and give 0. If its "
                "channels come last, as in the loaders' batches, pass data_format='channels_last' "
                "to GridSample3D. If they do come first, pass data_format='channels_first'."
            )

    def call(self, volume: Any, grid: Any) -> Any:
        if checks.dtype_name(volume) == "bfloat16":
            volume = keras.ops.cast(volume, "float32")
        if checks.dtype_name(grid) in ("float16", "bfloat16"):
            grid = keras.ops.cast(grid, "float32")
        in_tensorflow = checks.uses_tensorflow({"volume": volume, "grid": grid}, {})
        offset, inv_scale = self.offset, self.inv_scale
        if self.padding == "border":
            grid, offset, inv_scale = self._clamped_index(volume, grid), None, None
        arguments = (volume, grid, offset, inv_scale, self.mode, self._channels_last)
        if in_tensorflow:
            from segloader.ops.sampling import tensorflow_op

            return tensorflow_op.sample(*arguments)
        return torch_op.sample(*arguments)

    def _clamped_index(self, volume: Any, grid: Any) -> Any:
        """The points as voxel indices, moved onto the volume. NaN stays, and so gives 0."""
        ops = keras.ops
        checks.check_dtypes(volume, grid)
        checks.check_shapes(volume.shape, grid.shape, self._channels_last)
        index = grid
        if self.offset is not None:
            index = index - ops.convert_to_tensor(self.offset, "float32")
        if self.inv_scale is not None:
            index = index * ops.convert_to_tensor(self.inv_scale, "float32")
        sizes = checks.voxel_axes(ops.shape(volume), self._channels_last)
        last = ops.stack([ops.cast(size, "float32") for size in reversed(sizes)]) - 1
        # Not `clip`, which keeps a gradient on the edge itself. torch's sampler has none there.
        return ops.where(index <= 0, 0.0, ops.where(index >= last, last, index))

    def compute_output_shape(self, volume_shape: Shape, grid_shape: Shape) -> Shape:
        checks.check_shapes(volume_shape, grid_shape, self._channels_last)
        return checks.sampled_shape(volume_shape, grid_shape, self._channels_last)

    def compute_output_spec(self, volume: Any, grid: Any) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(volume.shape, grid.shape), "float32")

    def get_config(self) -> dict[str, Any]:
        names = ("offset", "inv_scale", "mode", "data_format", "padding")
        return super().get_config() | {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GridSample3D":
        return cls(**{"data_format": "channels_first"} | config)  # the first files do not say


def _plain(name: str, value: Any) -> tuple[float, ...] | None:
    """Three numbers that a model's file can hold."""
    if value is None:
        return None
    numbers = torch_op.constant(name, value)
    checks.check_triple(name, numbers.shape, ())
    return tuple(numbers.expand(3).tolist())


def _looks_channels_last(volume: Shape, grid: Shape) -> bool:
    """Guess from the shapes. Either reading can be right, so the caller is asked to say."""
    first, *middle, last = volume[-4:]
    points = list(grid[-4:-1])
    if last is None or points == [*middle, last]:
        return False
    if first is None or points == [first, *middle]:
        return True
    return last <= first and all(size is None or 2 * last <= size for size in middle)
