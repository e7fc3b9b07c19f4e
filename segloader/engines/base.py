"""What all engines share: a patch as a set of single-channel resamplings, and NumPy storage."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from segloader._core.buffers import BufferPool
from segloader._core.probe import Probe
from segloader._kernels.array_operations import ArrayOperations
from segloader._kernels.samplers import coefficients
from segloader.augment.array_step import Operations
from segloader.decoding.summary import Voxels
from segloader.sampling.plan import VoxelMap
from segloader.spec.normalisers import Curve

Array = Any
"""A NumPy array, or a tensor for the engines that use torch. A volume may be a `Part` of one."""

SPLINE_MARGIN = coefficients.MARGIN
"""Voxels beyond which a value's weight in a cubic B-spline is below float32 rounding."""


class Labels(NamedTuple):
    """A label volume, the class of each number in it, and the patch that the classes go to.

    `table` is None if the numbers are the classes already. `box` is a start and a stop for z, y
    and x, outside which all numbers are 0.
    """

    codes: Array
    table: np.ndarray | None
    out: Array
    box: tuple[int, ...]

    def within(self, z: slice, y: slice, x: slice) -> "Labels":
        """For that part of the volume."""
        starts = z.start, z.start, y.start, y.start, x.start, x.start
        box = tuple([int(edge - start) for edge, start in zip(self.box, starts, strict=True)])
        return self._replace(codes=np.ascontiguousarray(self.codes[z, y, x]), box=box)


class Engine(ABC):
    """Every engine keeps ITK's meaning of edges.

    A point is inside the volume from -0.5 up to, not including, size - 0.5. Outside, image and
    label are 0. Between the outer voxels' centres and that edge, linear interpolation repeats
    them and cubic mirrors about them. Labels take the nearest voxel, and halves round up.
    """

    backend: Operations = ArrayOperations()
    """What runs the array steps."""
    device: str | None = None
    """The torch device that batches stay on; None if they reach TensorFlow as NumPy arrays."""
    keeps_planes = True
    """Whether a batch's channels wait in planes for `channels_last`, and not for `interleave`."""

    def __init__(self, pool: BufferPool | None = None) -> None:
        self._pool = pool or BufferPool()

    def release(self) -> None:
        """Let go of spare buffers, and of volumes on a device."""
        self._pool.release()
        self.part_buffers.release()

    @cached_property
    def part_buffers(self) -> BufferPool:
        """Room for the boxes that a batch reads of voxels that are not in memory."""
        return BufferPool(spares=256, headroom=0.25)

    def sample(
        self,
        mapping: VoxelMap,
        middle: int | None,
        volume: Array,
        curves: tuple[Curve, ...],
        cubic: bool,
        out: Array,
        labels: Labels | None,
    ) -> None:
        """Fill `out`, (channels, z, y, x); in 2D, z runs over the slices round `middle`."""
        parts = [(volume, out, labels)]
        if middle is not None:
            parts = self._slices(middle, volume, out, labels)
        for source, target, wanted in parts:
            for channel, curve in enumerate(curves):
                own = wanted if channel == 0 else None
                if own is not None or not curve.nearest:
                    self.resample(mapping, source[channel], curve, cubic, target[channel], own)
                if curve.nearest:
                    self.nearest(mapping, source[channel], target[channel])

    def _slices(
        self, middle: int, volume: Array, out: Array, labels: Labels | None
    ) -> list[tuple[Array, Array, Labels | None]]:
        """A 2D patch's slices, each as a volume and a patch. Those beyond the scan are cleared."""
        if labels is not None:
            codes, table, classes, box = labels
            box = box[0] - middle, box[1] - middle, *box[2:]
            labels = Labels(codes[middle : middle + 1], table, classes[None], box)
        parts, context = [], out.shape[1] // 2
        for k, z in enumerate(range(middle - context, middle + context + 1)):
            if 0 <= z < volume.shape[1]:
                wanted = labels if z == middle else None
                parts.append((volume[:, z : z + 1], out[:, k : k + 1], wanted))
            else:
                self.backend.clear(out[:, k])  # after any work that still waits on it
        return parts

    def nearest(self, mapping: VoxelMap, source: Array, out: Array) -> None:
        """Take a channel's voxels by the very rule that labels are taken by."""
        whole = tuple(edge for size in source.shape for edge in (0, size))
        unused = self.empty(tuple(out.shape), np.float32)
        self.resample(mapping, source, Curve(), False, unused, Labels(source, None, out, whole))
        self.finish()

    @abstractmethod
    def resample(
        self,
        mapping: VoxelMap,
        source: Array,
        curve: Curve,
        cubic: bool,
        out: Array,
        labels: Labels | None,
    ) -> None:
        """Normalise and interpolate one (z, y, x) channel, and the labels if they are given."""

    def for_one_batch(self, probe: Probe | None) -> "Engine":
        """An engine for one thread, which may put work off until `finish`."""
        return self

    def finish(self) -> None:  # noqa: B027
        """Call this before touching arrays that the engine or its backend was given, or made."""

    def volumes(self, voxels: Voxels, case: Hashable) -> tuple[Array, Array]:
        """The image, (channels, z, y, x), and the label or None, where the engine reads them.

        It may keep them under the key `case`; None is for voxels that serve one patch.
        """
        return voxels.image, voxels.label

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._pool.empty(shape, dtype)

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray) -> Array:
        return array

    def channels_last(self, planes: Array) -> Array:
        """(batch, channels, *shape) as a contiguous (batch, *shape, channels)."""
        batch, channels, *shape = planes.shape
        if channels == 1:
            return planes.reshape(batch, *shape, 1)
        out = self.empty((batch, *shape, channels), np.float32)
        for patch, place in zip(planes, out, strict=True):
            self.interleave(patch, place)
        return out

    def interleave(self, planes: Array, out: Array) -> None:
        """The same for one patch, into `out`. Its planes may be in any shape."""
        out[...] = planes.reshape(out.shape[-1], -1).T.reshape(out.shape)

    def shrunk(self, classes: Array, factors: tuple[int, ...]) -> Array:
        """A batch's labels at the voxel nearest to each coarser one's centre; halves round up."""
        picked = classes[:, *(slice(factor // 2, None, factor) for factor in factors)]
        level = self.empty(tuple(picked.shape), np.uint8 if picked.itemsize == 1 else np.int32)
        level[...] = picked
        return level

    def look_up(self, classes: Array, table: np.ndarray) -> Array:
        """`table[classes]`, for a table of float32 rows or values, or of classes."""
        out = self.empty((*classes.shape, *table.shape[1:]), table.dtype)
        return np.take(table, classes, axis=0, out=out)
