"""Kernels that bring patches into the form that Keras takes."""

import numpy as np

from segloader._kernels.compiling import kernel
from segloader._kernels.simd import LANES, load, pointer, store


@kernel
def interleave_channels(planes: np.ndarray, out: np.ndarray) -> None:
    batch, channels, size = planes.shape
    source, target = pointer(planes), pointer(out)
    if channels == 2:  # with a constant stride, LLVM vectorises the loop
        for b in range(batch):
            for i in range(2 * b * size, (2 * b + 1) * size):
                target[2 * (i - b * size)] = source[i]
                target[2 * (i - b * size) + 1] = source[i + size]
        return
    for b in range(batch):
        for start in range(0, size, 512):  # a block whose output stays in the first-level cache
            for c in range(channels):
                first, into = (b * channels + c) * size, b * size * channels + c
                for i in range(start, min(start + 512, size)):
                    target[into + i * channels] = source[first + i]


@kernel
def look_up_values(classes: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    numbers, values, target = pointer(classes), pointer(table), pointer(out)
    for i in range(classes.size):
        target[i] = values[numbers[i]]


@kernel
def encode_one_hot(classes: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Copy each voxel's row in whole vectors; the next voxel overwrites what went too far."""
    rows, width = table.shape
    padded = np.zeros(rows * width + LANES, np.float32)
    for i in range(rows * width):
        padded[i] = pointer(table)[i]
    _copy_rows(classes, padded, width, out)


@kernel
def _copy_rows(classes: np.ndarray, table: np.ndarray, width: int, out: np.ndarray) -> None:
    numbers, values, target, size = pointer(classes), pointer(table), pointer(out), out.size
    if width <= 4:
        for i in range(classes.size - 3):
            row = numbers[i] * width
            a, b, c, d = values[row], values[row + 1], values[row + 2], values[row + 3]
            at = i * width
            target[at], target[at + 1], target[at + 2], target[at + 3] = a, b, c, d
    for i in range(max(classes.size - 3, 0) if width <= 4 else 0, classes.size):
        for j in range(0, width, LANES):
            start = i * width + j
            store(target, start, load(values, numbers[i] * width + j, LANES), size - start)
