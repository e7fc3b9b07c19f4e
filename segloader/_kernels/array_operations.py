"""The array steps' operations on NumPy arrays."""

from collections.abc import Sequence

import numpy as np

from segloader._core.buffers import BufferPool
from segloader._kernels import intensities, mixing, noise
from segloader._kernels.blur import Blur, blur, room_for_blur
from segloader._kernels.job_queue import JobQueue
from segloader._kernels.routines import Routine
from segloader._kernels.samplers.aligned import Aligned
from segloader._kernels.samplers.rows import read_rows
from segloader._kernels.samplers.separable import interpolate_separably, room_for_separable
from segloader._kernels.taps import Taps

_UNCHANGED = 0.0, 1.0, -np.inf, np.inf, 0.0  # as a sampler's curve


class ArrayOperations:
    """Given a queue, the commonest wait in it, and the others first run all that waits."""

    def __init__(self, queue: JobQueue | None = None) -> None:
        self._queue = queue

    def add_noise(self, x: np.ndarray, sigma: float, seed: int) -> None:
        queue = self._open()
        self._add(queue, noise.add_noise, noise.Noise(queue.hold(x), x.size, sigma, seed))

    def apply_gamma(self, x: np.ndarray, gamma: float, invert: bool, keep_stats: bool) -> None:
        queue = self._open()
        job = intensities.Gamma(queue.hold(x), x.size, gamma, invert, keep_stats)
        self._add(queue, intensities.apply_gamma, job)

    def stretch(self, x: np.ndarray, factor: float) -> None:
        queue = self._open()
        self._add(queue, intensities.stretch, intensities.Contrast(queue.hold(x), x.size, factor))

    def rescale(
        self, x: np.ndarray, origin: float, scale: float, shift: float, low: float, high: float
    ) -> None:
        queue = self._open()
        job = intensities.Rescale(queue.hold(x), x.size, origin, scale, shift, low, high)
        self._add(queue, intensities.rescale, job)

    def convolve(self, x: np.ndarray, weights: Sequence[Sequence[float]]) -> None:
        queue, (z, y, along_x) = self._open(), weights
        sizes = *x.shape, len(z) - 1, len(y) - 1, len(along_x) - 1
        job = Blur._make((queue.hold(x), *sizes, queue.room(room_for_blur(*sizes))))
        self._add(queue, blur, job, (*z, *y, *along_x))

    def coarsen(self, x: np.ndarray, sizes: Sequence[int]) -> None:
        queue, (depth, height, width) = self._open(), x.shape
        numbers: list[float] = []
        for kept, size in zip(sizes, x.shape, strict=True):
            numbers += (kept / size - 1) / 2, kept / size
        at, room = queue.hold(x), queue.room(room_for_separable(depth, height, width, width))
        source = read_rows.address(x.dtype), at, 4, depth, height, width, height * width, width, 1
        job = Aligned(*source, at, depth, height, width, room)
        self._add(queue, interpolate_separably, job, (*numbers, *_UNCHANGED, *sizes))

    def like(self, x: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, np.float32)

    def clear(self, x: np.ndarray) -> None:
        self._catch_up()
        x[...] = 0

    def extremes(self, x: np.ndarray) -> tuple[float, float]:
        self._catch_up()
        return intensities.extremes(x)

    def mix(self, x: np.ndarray, z: Taps, y: Taps, along_x: Taps) -> np.ndarray:
        self._catch_up()
        return mixing.mix(x, z, y, along_x)

    def amplify(self, x: np.ndarray, origin: float, log_gain: np.ndarray) -> None:
        self._catch_up()
        intensities.amplify(x, origin, log_gain)

    def add_rician_noise(self, x: np.ndarray, origin: float, sigma: float, seed: int) -> None:
        self._catch_up()
        noise.add_rician_noise(x, origin, sigma, seed)

    def count_photons(self, x: np.ndarray, origin: float, gain: float, seed: int) -> None:
        self._catch_up()
        noise.count_photons(x, origin, gain, seed)

    def _open(self) -> JobQueue:
        return self._queue or JobQueue(BufferPool(spares=0))

    def _add(
        self, queue: JobQueue, routine: Routine, job: tuple, numbers: Sequence[float] = ()
    ) -> None:
        queue.add(routine, job, numbers)
        if queue is not self._queue:
            queue.run()

    def _catch_up(self) -> None:
        if self._queue:
            self._queue.run()
