"""Run the CPU kernels on torch tensors, in place and on torch's number of threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segloader._kernels import grid_sample as kernels

POINTS_PER_THREAD = 1 << 18  # fewer do not repay starting a thread
IDENTITY = np.array([0, 0, 0, 1, 1, 1], np.float32)


def forward(volume: Tensor, grid: Tensor, frame: Tensor | None, nearest: bool, out: Tensor) -> None:
    kernel = kernels.nearest if nearest else kernels.linear
    for n in range(len(volume)):
        rows = _rows(out[n])
        job = partial(kernel, _in_place(volume[n]), _points(grid, frame, n), rows)
        _share_out(job, rows.shape[1])


def grid_gradient(
    upstream: Tensor, volume: Tensor, grid: Tensor, frame: Tensor | None, out: Tensor
) -> None:
    for n in range(len(volume)):
        rows, flat = _rows(upstream[n]), out[n].numpy().reshape(-1)
        inputs = _in_place(volume[n]), _points(grid, frame, n)
        _share_out(partial(kernels.grid_gradient, *inputs, rows, flat), rows.shape[1])


def volume_gradient(
    upstream: Tensor, grid: Tensor, frame: Tensor | None, nearest: bool, out: Tensor
) -> None:
    """On one thread, as points share voxels."""
    for n in range(len(out)):
        points = _points(grid, frame, n)
        kernels.volume_gradient(_in_place(out[n]), points, _rows(upstream[n]), nearest)


def _in_place(volume: Tensor) -> kernels.Volume:
    """The memory that a (C, Z, Y, X) volume spans, the table for float16, shape and strides."""
    shape: Any = tuple(volume.shape)
    strides: Any = volume.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if max(shape) < 2**30:
        shape = tuple(map(np.int32, shape))
    flat = volume.detach().as_strided((span,), (1,)).numpy()
    if volume.dtype == torch.float16:
        return flat.view(np.uint16), _float16_values(), shape, strides
    return flat, None, shape, strides


@cache
def _float16_values() -> np.ndarray:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _points(grid: Tensor, frame: Tensor | None, n: int) -> kernels.Points:
    return grid.detach().numpy()[n].reshape(-1), IDENTITY if frame is None else frame.numpy()[n]


def _rows(values: Tensor) -> np.ndarray:
    return values.detach().numpy().reshape(len(values), -1)


def _share_out(job: Callable[[int, int], None], count: int) -> None:
    """Call job(start, stop) over range(count). No pool outlives the call, so forking is safe."""
    threads = min(torch.get_num_threads(), count // POINTS_PER_THREAD)
    if threads < 2:
        job(0, count)
        return
    own, *parts = pairwise(count * i // threads for i in range(threads + 1))
    with ThreadPoolExecutor(len(parts)) as pool:
        results = [pool.submit(job, *part) for part in parts]
        job(*own)
        for result in results:
            result.result()
