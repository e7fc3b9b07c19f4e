"""Launch the Triton kernels: on torch's current CUDA stream, or in Triton's interpreter."""

import subprocess
import threading
import warnings
from typing import Any

import torch
from torch import Tensor

try:
    import triton.language as tl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "grid_sample_3d needs Triton on a GPU. It comes with torch's CUDA builds for Linux; "
        "otherwise run `pip install triton`.",
        name="triton",
    ) from error

from segloader.ops.sampling import triton_kernels as kernels

BLOCK = 256  # two points for each thread of four warps

# The interpreter keeps its state in globals. On a GPU a launch only queues work, so is brief.
_launching = threading.Lock()


def forward(volume: Tensor, grid: Tensor, frame: Tensor | None, nearest: bool, out: Tensor) -> None:
    _launch(kernels.forward, (volume, grid, frame, out), volume, grid, NEAREST=nearest)


def grid_gradient(
    upstream: Tensor, volume: Tensor, grid: Tensor, frame: Tensor | None, out: Tensor
) -> None:
    _launch(kernels.grid_gradient, (volume, grid, frame, upstream, out), volume, grid)


def volume_gradient(
    upstream: Tensor, grid: Tensor, frame: Tensor | None, nearest: bool, out: Tensor
) -> None:
    if out.is_cuda and torch.are_deterministic_algorithms_enabled():
        message = (
            "grid_sample_3d sums the volume's gradient in no fixed order on a GPU, but "
            "torch.use_deterministic_algorithms is on. Detach the volume, or sample on the CPU."
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=1)
    _launch(kernels.volume_gradient, (grid, frame, upstream, out), out, grid, NEAREST=nearest)


def _launch(
    kernel: Any, tensors: tuple[Tensor | None, ...], volume: Tensor, grid: Tensor, **constants: bool
) -> None:
    """Run `kernel` over the points of `grid`, addressing voxels as they lie in `volume`."""
    items, channels, nz, ny, nx = volume.shape
    sn, sc, sz, sy, sx = volume.stride()
    count = grid.numel() // (3 * items)
    # A corner's index lies in [-2, size + 1], whether or not it is read.
    reach = max((nz + 2) * sz + (ny + 2) * sy + (nx + 2) * sx, 2 * max(nz, ny, nx))
    index = tl.int32 if reach < 2**31 else tl.int64
    numbers = (count, channels, nz, ny, nx, sn, sc, sz, sy, sx)
    programs = items * -(-count // BLOCK)
    # Triton takes the current device and its current stream from torch.
    with _launching, torch.cuda.device(volume.get_device()):
        try:
            kernel[(programs,)](*tensors, *numbers, INDEX=index, BLOCK=BLOCK, **constants)
        except (RuntimeError, FileNotFoundError, subprocess.CalledProcessError) as error:
            if isinstance(error, RuntimeError) and "C compiler" not in str(error):
                raise
            raise RuntimeError(
                "Triton builds a small C module at its first launch, and could not. It needs a C "
                "compiler (gcc or clang on the PATH, or the one that CC names) and Python.h: on "
                "Debian or Ubuntu, `apt install gcc python3-dev`. Or use engine='numba', and "
                f"sample on the CPU. Triton's error was: {error}"
            ) from error
