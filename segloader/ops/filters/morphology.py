"""SciPy's binary erosion and dilation, on tensors."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from segloader.ops import checks
from segloader.ops.filters import arguments


def binary_erosion(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: int = 0,
    origin: int | Sequence[int] = 0,
    brute_force: bool = False,
    *,
    axes: int | Sequence[int] | None = None,
) -> Any:
    """Erode a torch or TensorFlow tensor as `scipy.ndimage.binary_erosion` does, on its device.

    Args:
        input: A tensor with any number of axes. All but zero counts as true.
        structure: The neighbourhood, as an array or tensor; by default a voxel and those that
            share a face with it.
        iterations: How often to repeat. Below 1: until nothing changes.
        mask: Of the input's shape. Only voxels where it is true may change.
        output: A torch tensor or `tf.Variable` to write the result to, which may be `input`.
        border_value: The value past the edges, 0 or 1.
        origin: The shift of the structure's centre, in voxels: one number, or one for each axis.
        brute_force: Accepted as in SciPy, where it changes the speed alone.
        axes: The axes to work along; all by default.

    Returns:
        A bool tensor, or `output`.
    """
    return _run(False, input, structure, iterations, mask, output, border_value, origin, axes)


def binary_dilation(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: int = 0,
    origin: int | Sequence[int] = 0,
    brute_force: bool = False,
    *,
    axes: int | Sequence[int] | None = None,
) -> Any:
    """Dilate a torch or TensorFlow tensor as `scipy.ndimage.binary_dilation` does, on its device.

    The arguments and the result are as for `binary_erosion`; `origin` is in voxels.
    """
    return _run(True, input, structure, iterations, mask, output, border_value, origin, axes)


def _run(
    dilate: bool,
    input: Any,
    structure: Any,
    iterations: int,
    mask: Any,
    output: Any,
    border_value: int,
    origin: int | Sequence[int],
    axes: int | Sequence[int] | None,
) -> Any:
    ndim = arguments.count_axes(input, mask=mask, output=output)
    if arguments.result_dtype(input, None).is_complex:
        raise TypeError("A complex input cannot be eroded or dilated. Pass input != 0.")
    arguments.result_dtype(input, output)  # checked only: as in SciPy, a dtype changes nothing
    offsets = _offsets(structure, origin, arguments.chosen_axes(axes, ndim), ndim, dilate)
    step = _Morphology(dilate, offsets, bool(border_value), operator.index(iterations))
    if mask is None:
        return arguments.run(step, [input], torch.bool, output)
    if arguments.is_tensor(mask):
        arguments.check_same_shape("mask", mask, input)
        return arguments.run(step, [input, mask], torch.bool, output)
    fixed = torch.from_numpy(np.array(mask, dtype=bool))
    arguments.check_same_shape("mask", fixed, input)
    return arguments.run(lambda x: step(x, fixed.to(x.device)), [input], torch.bool, output)


def _offsets(structure: Any, origin: Any, axes: list[int], ndim: int, dilate: bool) -> np.ndarray:
    """Where a voxel's neighbours lie, relative to it: (neighbours, ndim)."""
    if structure is None:
        structure = ndimage.generate_binary_structure(len(axes), 1)
    structure = arguments.on_host("structure", structure).astype(bool)
    if structure.ndim != len(axes) or structure.size == 0:
        raise ValueError(
            f"structure must be {len(axes)}D and not empty, but its shape is {structure.shape}."
        )
    shifts = [operator.index(shift) for shift in arguments.per_axis("origin", origin, len(axes))]
    if dilate:  # look through the mirrored structure, whose centre moves where its size is even
        structure = np.flip(structure)
        shifts = [
            -shift - 1 + size % 2 for shift, size in zip(shifts, structure.shape, strict=True)
        ]
    if len(axes) < ndim:
        structure = np.expand_dims(structure, [axis for axis in range(ndim) if axis not in axes])
        shifts = [shifts[axes.index(axis)] if axis in axes else 0 for axis in range(ndim)]
    centre = np.array(structure.shape, int) // 2 + np.array(shifts, int)
    if np.any((centre < 0) | (centre >= structure.shape)):
        raise ValueError(f"origin {origin} lies outside the structure. Use a smaller shift.")
    return np.argwhere(structure) - centre


@dataclass(frozen=True, eq=False)
class _Morphology:
    dilate: bool
    offsets: np.ndarray
    border: bool
    iterations: int

    def __call__(self, values: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        state = values.to(torch.bool, copy=True)
        if mask is not None:
            checks.check_one_device({"input": values, "mask": mask})  # a graph knows only now
            arguments.check_same_shape("mask", mask, values)
            mask = mask.bool()
        earlier = state
        for done in count(1):
            before, state = state, self._once(state)
            if mask is not None:
                state = (state & mask) | (before & ~mask)
            if done == self.iterations or torch.equal(state, before):
                break
            if self.iterations < 1:  # a cycle of any length comes back to a power of two's state
                if torch.equal(state, earlier):
                    raise ValueError(
                        "The result never becomes stable, as the structure's centre is false. "
                        "Pass a positive number of iterations."
                    )
                if done.bit_count() == 1:
                    earlier = state
        return state

    def _once(self, state: torch.Tensor) -> torch.Tensor:
        reach = np.abs(self.offsets).max(axis=0, initial=0)

        def window(offset: np.ndarray | int) -> tuple[slice, ...]:
            starts = (reach + offset).tolist()
            return tuple(slice(at, at + n) for at, n in zip(starts, state.shape, strict=True))

        # As bytes, for which torch's bitwise operations are vectorised.
        shape = (2 * reach + np.array(state.shape, int)).tolist()
        padded = torch.full(shape, self.border, dtype=torch.uint8, device=state.device)
        padded[window(0)] = state.view(torch.uint8)
        result = padded.new_full(state.shape, not self.dilate)
        combine = result.bitwise_or_ if self.dilate else result.bitwise_and_
        for offset in self.offsets:
            combine(padded[window(offset)])
        return result.view(torch.bool)
