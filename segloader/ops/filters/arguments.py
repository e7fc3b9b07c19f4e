"""What the filters share: SciPy's conventions for arguments, and running in either framework."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from segloader.ops import checks

EDGE_MODES = (
    *("reflect", "constant", "nearest", "mirror", "wrap"),
    *("grid-mirror", "grid-constant", "grid-wrap"),
)


def count_axes(input: Any, **others: Any) -> int:
    """Check that `input` is a tensor, and of the framework of any in `others`."""
    if checks.uses_tensorflow({"input": input}, others):
        from segloader.ops.graph import known_shape

        return len(known_shape("input", input))
    checks.check_one_device({"input": input} | others)
    return input.ndim


def chosen_axes(axes: int | Iterable[int] | None, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    given = [operator.index(axis) for axis in (axes if isinstance(axes, Iterable) else [axes])]
    if any(not -ndim <= axis < ndim for axis in given) or (
        len({axis % ndim for axis in given}) < len(given)
    ):
        raise ValueError(f"axes must be distinct axes of a {ndim}D input, not {axes}.")
    return [axis % ndim for axis in given]


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    if is_tensor(value) or isinstance(value, np.ndarray):
        value = on_host(name, value).tolist()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value] * count
    values = list(value)
    if len(values) != count:
        raise ValueError(f"{name} must be one value, or {count}: one per axis. It is {value}.")
    return values


def on_host(name: str, value: Any) -> np.ndarray:
    """A small argument as an array, whatever it came as."""
    if checks.is_torch(value):
        return value.numpy(force=True)
    if checks.is_tensorflow(value):
        import tensorflow as tf

        value = tf.get_static_value(tf.convert_to_tensor(value))
        if value is None:
            raise TypeError(f"{name} must be known when the graph is traced. Pass a constant.")
    return np.asarray(value)


def check_edge_mode(mode: str) -> None:
    if mode not in EDGE_MODES:
        raise ValueError(f"mode must be one of {', '.join(EDGE_MODES)}, not {mode!r}.")


def check_same_shape(name: str, tensor: Any, input: Any) -> None:
    given, wanted = tuple(tensor.shape), tuple(input.shape)
    if len(given) != len(wanted) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(given, wanted, strict=True)
    ):
        raise ValueError(f"{name} has shape {given}, but must have the input's, {wanted}.")


def is_tensor(value: Any) -> bool:
    return checks.is_torch(value) or checks.is_tensorflow(value)


def result_dtype(input: Any, output: Any) -> torch.dtype:
    """The dtype that `output` has or names; the input's if it is None."""
    if output is None or is_tensor(output):
        name = checks.dtype_name(input if output is None else output)
    elif isinstance(output, torch.dtype):
        return output
    else:
        try:
            name = np.dtype(getattr(output, "as_numpy_dtype", output)).name
        except (TypeError, ValueError) as error:
            raise TypeError(
                "output must be a dtype or a tensor of the input's framework, "
                f"not {type(output).__name__}."
            ) from error
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"A tensor of {name} cannot be filtered. Use a number type.")
    return dtype


def run(
    function: Callable[..., torch.Tensor], inputs: list[Any], dtype: torch.dtype, output: Any
) -> Any:
    """Return `function(*inputs)`, a new tensor of `dtype`; in `output`, if that is a tensor."""
    if not is_tensor(output):
        output = None
    else:
        check_same_shape("output", output, inputs[0])
    if checks.is_tensorflow(inputs[0]):
        from segloader.ops import graph

        return graph.filter_with_gradient(function, inputs, dtype, output)
    result = function(*inputs)
    return result if output is None else output.copy_(result)
