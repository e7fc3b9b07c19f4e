"""Batches in nnU-Net's form, with the targets that its losses take, made ahead on threads."""

from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch

from segloader._core.buffers import BufferPool
from segloader.integrations.nnunet.patches import WindowReader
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


class TrainerBatches:
    """Gives `{"data", "target", "keys"}`, the same for any number of threads.

    Args:
        masked: The channels that stay 0 outside the body.
        deep_supervision: Whether the target is a list of levels, and not the first alone.
        first: The number of the first batch.
        threads: How many make batches ahead. With 0, a batch is made when it is asked for.
        device: For a CUDA device, batches come in pinned memory.
    """

    def __init__(
        self,
        reader: WindowReader,
        targets: Targets,
        *,
        masked: Sequence[int],
        deep_supervision: bool,
        first: int,
        threads: int,
        device: torch.device,
    ) -> None:
        self._reader, self._targets, self._masked = reader, targets, masked
        self._deep_supervision, self._device = deep_supervision, device
        self._steps, self._threads = count(first), threads
        self._pool = ThreadPoolExecutor(threads, "segloader") if threads else None
        self._ahead: deque[Future[dict[str, Any]]] = deque()

    def __repr__(self) -> str:
        """nnU-Net notes this in debug.json."""
        planner = self._reader.planner
        return f"segloader on {self._threads} threads, seed {planner.seed}: {planner.recipe}"

    def __iter__(self) -> "TrainerBatches":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._pool is None:
            return self._batch(next(self._steps))
        while len(self._ahead) < self._threads + 2:
            self._ahead.append(self._pool.submit(self._batch, next(self._steps)))
        return self._ahead.popleft().result()

    def close(self) -> None:
        """Stop the threads, and free the batches that they made ahead."""
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._ahead.clear()
        self._reader.engine.release()
        self._targets.pool.release()

    def _batch(self, step: int) -> dict[str, Any]:
        planner = self._reader.planner
        size = planner.oversampling.batch_size
        numbers = range(step * size, (step + 1) * size)
        images, codes = self._reader.images_and_codes(numbers)
        blank_outside_body(images, codes, self._masked)
        levels = [self._tensor(level) for level in self._targets(codes)]
        return {
            "data": self._tensor(images),
            "target": levels if self._deep_supervision else levels[0],
            "keys": np.array([planner.store.cases[planner.case(n)].id for n in numbers]),
        }

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type != "cuda":
            return tensor
        with torch.cuda.device(self._device):  # a new thread would claim memory on the first GPU
            return tensor.pin_memory()
