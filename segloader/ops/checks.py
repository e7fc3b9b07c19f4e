"""Argument checks that torch and TensorFlow tensors share."""

import sys
from collections.abc import Sequence
from typing import Any

Shape = Sequence[int | None]  # None: not known while TensorFlow traces a graph

VOLUME_DTYPES = ("uint8", "int16", "uint16", "float16", "float32")
MODES = ("linear", "nearest")


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_tensorflow(value: object) -> bool:
    """Whether `value` is a dense TensorFlow tensor or variable. Never imports TensorFlow."""
    tf, keras = sys.modules.get("tensorflow"), sys.modules.get("keras")
    if is_torch(value) or tf is None:
        return False
    if keras is not None and isinstance(value, keras.Variable):
        value = value.value
    return isinstance(value, tf.Tensor | tf.Variable)


def uses_tensorflow(tensors: dict[str, Any], others: dict[str, Any]) -> bool:
    """Find the call's one framework. `tensors` must be tensors of it; `others` may be."""
    for name, value in tensors.items():
        if not (is_torch(value) or is_tensorflow(value)):
            raise TypeError(
                f"{name} must be a torch or TensorFlow tensor, not {type(value).__name__}. "
                "Convert it with torch.as_tensor or tf.convert_to_tensor."
            )
    given = tensors | others
    of_torch = [name for name, value in given.items() if is_torch(value)]
    of_tensorflow = [name for name, value in given.items() if is_tensorflow(value)]
    if of_torch and of_tensorflow:
        raise TypeError(
            f"{of_torch[0]} is a torch tensor but {of_tensorflow[0]} is a TensorFlow tensor. "
            "Convert one with segloader.ops.to_torch or segloader.ops.to_tensorflow."
        )
    return bool(of_tensorflow)


def check_one_device(tensors: dict[str, Any]) -> None:
    """Refuse torch tensors on different devices. Other values are passed over."""
    devices = {name: value.device for name, value in tensors.items() if is_torch(value)}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"{places}. Move them to one device.")


def dtype_name(tensor: Any) -> str:
    """The dtype of a tensor of either framework, as NumPy names it."""
    dtype = tensor.dtype
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


def check_dtypes(volume: Any, grid: Any) -> None:
    if dtype_name(volume) not in VOLUME_DTYPES:
        raise TypeError(
            f"volume has dtype {dtype_name(volume)}. Cast it to one of {', '.join(VOLUME_DTYPES)}."
        )
    if dtype_name(grid) != "float32":
        raise TypeError(f"grid has dtype {dtype_name(grid)}. Cast it to float32.")


def voxel_axes(volume: Shape, channels_last: bool) -> Shape:
    """The sizes (Z, Y, X) in a volume's shape."""
    return volume[-4:-1] if channels_last else volume[-3:]


def sampled_shape(volume: Shape, grid: Shape, channels_last: bool) -> Shape:
    if channels_last:
        return (*volume[:-4], *grid[-4:-1], volume[-1])
    return (*volume[:-3], *grid[-4:-1])


def check_shapes(volume: Shape, grid: Shape, channels_last: bool = False) -> None:
    volume, grid = tuple(volume), tuple(grid)
    if len(volume) not in (4, 5):
        axes = "Z, Y, X, C" if channels_last else "C, Z, Y, X"
        raise ValueError(f"volume must be ({axes}) or (N, {axes}), not {volume}.")
    if len(grid) not in (4, 5) or grid[-1] not in (3, None):
        raise ValueError(f"grid must be (D, H, W, 3) or (N, D, H, W, 3), not {grid}.")
    if len(volume) != len(grid):
        raise ValueError(
            f"volume has shape {volume} and grid {grid}. Give a batch axis to both or to neither."
        )
    if len(grid) == 5 and None not in (volume[0], grid[0]) and volume[0] != grid[0]:
        raise ValueError(
            f"volume has a batch of {volume[0]} but grid has a batch of {grid[0]}. "
            "Give one grid for each volume."
        )
    if 0 in voxel_axes(volume, channels_last):
        raise ValueError(f"volume of shape {volume} has no voxels to sample.")


def check_triple(name: str, shape: Shape, grid: Shape) -> None:
    """Check the shape of `offset` or `inv_scale`."""
    shape = tuple(shape)
    if shape in ((), (3,), (None,)):
        return
    per_item = len(grid) == 5 and len(shape) == 2 and shape[1] in (3, None)
    if not per_item or (None not in (shape[0], grid[0]) and shape[0] != grid[0]):
        raise ValueError(
            f"{name} must be one number, three numbers (x, y, z) or, with a batch axis, "
            f"(N, 3), but its shape is {shape}."
        )
