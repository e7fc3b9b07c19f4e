"""From a batch's codes to what nnU-Net's losses take."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from segloader._core.buffers import BufferPool
from segloader.integrations.nnunet.preprocessed import OFFSET


def blank_outside_body(images: np.ndarray, codes: np.ndarray, channels: Sequence[int]) -> None:
    """Set those channels back to 0 where nnU-Net's label is -1, after the augmentation."""
    if channels:
        inside = codes >= OFFSET
        for channel in channels:
            images[:, channel] *= inside


@dataclass(frozen=True)
class Targets:
    """Labels as int16 (patches, 1, *shape), or regions as booleans (patches, regions, *shape).

    Args:
        regions: The labels of each region, if there are regions. An ignore label is the last.
        scales: For each level of deep supervision, its size along each axis as a share of the
            patch's.
    """

    regions: Sequence[Collection[int]] | None
    scales: Sequence[Sequence[float]]
    pool: BufferPool = field(default_factory=lambda: BufferPool(smallest=2**16))

    def __call__(self, codes: np.ndarray) -> list[np.ndarray]:
        """A target for each level. The codes are used up."""
        labels = np.maximum(codes, OFFSET, out=codes)  # -1 and what is outside become background
        labels -= OFFSET
        return [self._encoded(_shrunk(labels, scale)) for scale in self.scales]

    def _encoded(self, labels: np.ndarray) -> np.ndarray:
        count, *shape = labels.shape
        if self.regions is None:
            target = self.pool.empty((count, 1, *shape), np.int16)
            target[:, 0] = labels
            return target
        labels = np.ascontiguousarray(labels)
        target = self.pool.empty((count, len(self.regions), *shape), np.bool_)
        for channel, (first, *others) in enumerate(self.regions):
            np.equal(labels, first, out=target[:, channel])
            for label in others:
                target[:, channel] |= labels == label
        return target


def _shrunk(labels: np.ndarray, scale: Sequence[float]) -> np.ndarray:
    """The nearest voxel to each coarser one's centre; halves round up."""
    for axis, share in enumerate(scale, start=1):
        size = labels.shape[axis]
        small = round(size * share)
        if size % small:
            labels = labels.take((2 * np.arange(small) + 1) * size // (2 * small), axis)
        else:
            step = size // small
            labels = labels[(*[slice(None)] * axis, slice(step // 2, None, step))]
    return labels
