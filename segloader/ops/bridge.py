"""Hand tensors between torch and TensorFlow by DLPack, without a copy where that is safe.

Both frameworks let go of a tensor as soon as its last kernel is queued, and reuse the memory at
once, which is safe on their own stream only. So memory that crosses the bridge is held here until
the borrower has let go of it and the borrower's stream has then been waited for.

The borrower's tensor always rests on a torch storage of its own. torch keeps a storage's Python
object alive as long as anything uses the storage, so a weak reference tells when it is let go.
"""

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from segloader.ops import checks


class Loan(NamedTuple):
    owner: object  # keeps the memory alive
    borrowed: weakref.ref[torch.UntypedStorage]
    wait: Callable[[], object]  # returns when the borrower's queued work is done


class Loans:
    def __init__(self) -> None:
        self._open: list[Loan] = []
        self._lock = threading.Lock()

    def lend(self, tensor: torch.Tensor, wait: Callable[[], object]) -> torch.Tensor:
        """Return an alias of `tensor` to export, and hold the memory for longer than the alias."""
        alias = torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))
        self.hold(tensor, alias, wait)
        return alias

    def hold(self, owner: object, imported: torch.Tensor, wait: Callable[[], object]) -> None:
        """Hold `owner` for longer than `imported`, which shares its memory, or any view of that."""
        loan = Loan(owner, weakref.ref(imported.untyped_storage()), wait)
        with self._lock:
            self._open.append(loan)

    def settle(self) -> None:
        """Release the memory that its borrower has let go of."""
        returned: list[Loan] = []
        with self._lock:
            loans, self._open = self._open, []
            for loan in loans:
                (returned if loan.borrowed() is None else self._open).append(loan)
        for loan in returned:
            loan.wait()


ADVICE = (
    "Set TF_FORCE_GPU_ALLOW_GROWTH=true before Python starts, or give TensorFlow a memory_limit "
    "with tf.config.set_logical_device_configuration (see docs/ops.md)."
)


def tensorflow_takes_all(index: int) -> bool:
    """Whether TensorFlow, if it is imported, claims that whole GPU. This does not start it."""
    tf = sys.modules.get("tensorflow")
    forced = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")  # it overrules tf.config either way
    if tf is None or forced == "true":
        return False
    for gpu in tf.config.get_visible_devices("GPU"):
        if gpu.name.endswith(f":{index}"):
            if shares := tf.config.get_logical_device_configuration(gpu):
                return any(share.memory_limit is None for share in shares)
            return forced == "false" or not tf.config.experimental.get_memory_growth(gpu)
    return False


def warn_if_tensorflow_takes_all(index: int) -> None:
    if tensorflow_takes_all(index):
        warnings.warn(
            f"TensorFlow is set to claim nearly all the memory of GPU {index}, so engine='cuda' "
            f"and segloader.ops, which use torch's memory, are likely to run out. {ADVICE}",
            RuntimeWarning,
            stacklevel=1,  # one place, so that it is shown once
        )


ALIGNMENT = 64  # bytes; TensorFlow's kernels abort the process on less

DTYPES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)

_loans = Loans()


def to_tensorflow(tensor: torch.Tensor) -> Any:
    """Return a TensorFlow tensor that shares the memory of a torch tensor, on the same device.

    A tensor that is strided, or not aligned to 64 bytes, is copied first. On a GPU, this waits for
    torch's current stream. Gradients do not cross. TensorFlow takes its tensors never to change,
    so do not write to `tensor` while the result is in use.
    """
    import tensorflow as tf

    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"to_tensorflow takes a torch tensor, not {type(tensor).__name__}.")
    if tensor.layout != torch.strided:
        raise TypeError(f"A {tensor.layout} tensor cannot be shared. Call .to_dense() first.")
    dtype = _shareable(checks.dtype_name(tensor))
    device = tensorflow_device(tensor.device)
    if tensor.numel() == 0:  # it has no memory to share
        with tf.init_scope(), tf.device(device):
            return tf.zeros(tuple(tensor.shape), dtype)
    source = tensor.detach().resolve_conj().resolve_neg()
    if not source.is_contiguous() or source.data_ptr() % ALIGNMENT:
        source = source.clone(memory_format=torch.contiguous_format)
    source = source.view(-1).view(source.shape).detach()  # usual strides on axes of size 1 too
    _loans.settle()
    if source.is_cuda:
        torch.cuda.current_stream(source.device).synchronize()
        source = _loans.lend(source, partial(_wait_for_tensorflow, device))
    return tf.experimental.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(source))


def to_torch(tensor: Any) -> torch.Tensor:
    """Return a torch tensor that shares the memory of an eager TensorFlow tensor or variable.

    On a GPU, this waits for TensorFlow's stream. Gradients do not cross. Other TensorFlow tensors
    may share that memory too, so clone the result before writing to it.
    """
    import tensorflow as tf

    if not checks.is_tensorflow(tensor):
        raise TypeError(f"to_torch takes a dense TensorFlow tensor, not {type(tensor).__name__}.")
    if not isinstance(tensor, tf.Tensor):
        tensor = tf.convert_to_tensor(tensor)
    if tf.is_symbolic_tensor(tensor):
        raise TypeError(
            "A tensor has no memory while tf.function or Dataset.map is traced. "
            "Call to_torch inside tf.py_function."
        )
    dtype = getattr(torch, _shareable(tensor.dtype.name))
    device = _torch_device(tensor.backing_device)
    if 0 in tensor.shape:
        return torch.empty(tuple(tensor.shape), dtype=dtype, device=device)
    _loans.settle()
    # A capsule, because TensorFlow refuses the stream that torch passes to __dlpack__.
    result = torch.from_dlpack(tf.experimental.dlpack.to_dlpack(tensor))
    if result.is_cuda:
        _loans.hold(tensor, result, torch.cuda.current_stream(device).synchronize)
    return result


def tensorflow_device(device: torch.device) -> str:
    """TensorFlow's name for a torch device. An error unless both frameworks can use it."""
    if device.type == "cpu":
        return "/device:CPU:0"
    if device.type != "cuda":
        raise ValueError(f"Tensors on {device} cannot be shared. Move them to the CPU or to CUDA.")
    index = device.index or 0
    _check_gpu(index)
    return f"/device:GPU:{index}"


def _torch_device(name: str) -> torch.device:
    import tensorflow as tf

    spec = tf.DeviceSpec.from_string(name)
    if spec.device_type == "CPU":
        return torch.device("cpu")
    if spec.device_type != "GPU":
        raise ValueError(f"Tensors on {name} cannot be shared. Move them to the CPU or to a GPU.")
    _check_gpu(spec.device_index)
    return torch.device("cuda", spec.device_index)


@cache
def _check_gpu(index: int) -> None:
    """DLPack names a GPU by its number alone, so that must mean the same in both frameworks."""
    import tensorflow as tf

    logical = tf.config.list_logical_devices("GPU")
    for framework, count in (("torch", torch.cuda.device_count()), ("TensorFlow", len(logical))):
        if index >= count:
            raise RuntimeError(
                f"GPU {index} is needed, but {framework} sees {count} GPUs. Install the CUDA "
                "builds of both frameworks (see docs/ops.md), or work on the CPU."
            )
    visible = [int(gpu.name.rsplit(":", 1)[1]) for gpu in tf.config.get_visible_devices("GPU")]
    if visible != list(range(len(logical))):
        raise RuntimeError(
            "TensorFlow and torch number the GPUs differently. Choose GPUs with "
            "CUDA_VISIBLE_DEVICES instead of tf.config, and keep one logical device on each."
        )
    warn_if_tensorflow_takes_all(index)


def _wait_for_tensorflow(device: str) -> None:
    """Exporting a tensor waits for its device's stream, and for no other."""
    import tensorflow as tf

    tf.experimental.dlpack.to_dlpack(_token(device))


@cache
def _token(device: str) -> Any:
    import tensorflow as tf

    with tf.init_scope(), tf.device(device):
        return tf.zeros([1])


def _shareable(dtype: str) -> str:
    if dtype not in DTYPES:
        raise TypeError(f"A tensor of {dtype} cannot be shared. Cast it to a common number type.")
    return dtype
