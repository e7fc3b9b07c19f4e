"""An endless iterator of batches in nnU-Net's form, made ahead on threads."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any

import numpy as np
import torch

from segloader.integrations.nnunet.reader import WindowReader
from segloader.integrations.nnunet.targets import Targets, blank_outside_body

Batch = dict[str, Any]


class Batches:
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
        self._ahead: deque[Future[Batch]] = deque()

    def __repr__(self) -> str:
        """nnU-Net notes this in debug.json."""
        planner = self._reader.planner
        return f"segloader on {self._threads} threads, seed {planner.seed}: {planner.recipe}"

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Batch:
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

    def _batch(self, step: int) -> Batch:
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
