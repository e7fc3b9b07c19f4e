"""The array steps' operations on NumPy arrays."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from segloader._core.buffers import BufferPool
from segloader._core.columns import greatest
from segloader._kernels import filters, noise
from segloader._kernels.batch_layout import MOST_TONES, Planes, finish_channels
from segloader._kernels.filters import blur, room_for_blur
from segloader._kernels.jobs import JobQueue, Routine
from segloader._kernels.pointwise import intensities
from segloader._kernels.pointwise.colours import recolourer
from segloader._kernels.samplers.aligned import Aligned, interpolate_separably, room_for_separable
from segloader._kernels.samplers.common import read_rows
from segloader._kernels.taps import Taps

_UNCHANGED = 0.0, 1.0, -np.inf, np.inf, 0.0  # as a sampler's curve
_WRITE_TONES = intensities.apply_gamma, intensities.stretch, intensities.rescale


class ArrayOperations:
    """Given a queue, the commonest wait in it, and the others first run all that waits."""

    def __init__(self, queue: JobQueue | None = None) -> None:
        self._queue = queue

    def add_noise(self, x: np.ndarray, sigma: float, seed: int) -> None:
        self._add(x, noise.add_noise, (sigma, seed))

    def apply_gamma(self, x: np.ndarray, gamma: float, invert: bool, keep_stats: bool) -> None:
        given = finish_channels.address(), gamma, invert, keep_stats, 0
        self._add(x, intensities.apply_gamma, given)

    def stretch(self, x: np.ndarray, factor: float) -> None:
        self._add(x, intensities.stretch, (finish_channels.address(), factor, 0))

    def rescale(
        self, x: np.ndarray, origin: float, scale: float, shift: float, low: float, high: float
    ) -> None:
        given = finish_channels.address(), origin, scale, shift, low, high, 0
        self._add(x, intensities.rescale, given)

    def turn_hue(
        self, rgb: Sequence[np.ndarray], curves: Any, degrees: float, factor: float
    ) -> None:
        self._recolour(recolourer(False), rgb, (*chain(*curves), degrees, factor))

    def restain(self, rgb: Sequence[np.ndarray], curves: Any, white: float, changes: Any) -> None:
        self._recolour(recolourer(True), rgb, (*chain(*curves), white, *changes))

    def convolve(self, x: np.ndarray, weights: Sequence[Sequence[float]]) -> None:
        queue, radii = self._open(), [sum(w != 0 for w in half[1:]) for half in weights]
        at, room = queue.hold(x), queue.room(room_for_blur(*x.shape, *map(greatest, radii)))
        numbers = list(chain.from_iterable(zip_longest(*weights, fillvalue=0.0)))
        queue.add(blur, (at, *x.shape, *radii, room), numbers, (at, x.size))
        self._close(queue)

    def coarsen(self, x: np.ndarray, sizes: Sequence[int]) -> None:
        queue, (depth, height, width) = self._open(), x.shape
        numbers: list[float] = []
        for kept, size in zip(sizes, x.shape, strict=True):
            numbers += (kept / size - 1) / 2, kept / size
        at, room = queue.hold(x), queue.room(room_for_separable(depth, height, width, width))
        source = read_rows.address(x.dtype), at, 4, depth, height, width, height * width, width, 1
        job = Aligned(*source, at, depth, height, width, room)
        queue.add(interpolate_separably, job, (*numbers, *_UNCHANGED, *sizes), (at, x.size))
        self._close(queue)

    def interleave(self, planes: np.ndarray, out: np.ndarray) -> None:
        """Channels last, into `out`. That pass applies each one's last tone."""
        queue, channels = self._open(), out.shape[-1]
        at, size, tones = queue.hold(planes), out.size // channels, 0
        if 2 <= channels <= MOST_TONES:
            tones = queue.zeros(4 * intensities.TONE * channels)
            for n in range(channels):
                tone = tones + 4 * intensities.TONE * n
                queue.amend_last((at + 4 * size * n, size), _WRITE_TONES, tone)
        queue.add(finish_channels, Planes(at, channels, size, tones, queue.hold(out)))
        self._close(queue)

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
        return filters.mix(x, z, y, along_x)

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

    def _add(self, x: np.ndarray, routine: Routine, rest: tuple[float, ...]) -> None:
        """For a routine whose fields are the address and size of `x`, and then the `rest`."""
        queue = self._queue or self._open()
        plane = queue.hold(x), x.size
        queue.add(routine, plane + rest, (), plane)
        if not self._queue:
            queue.run()

    def _recolour(self, routine: Routine, rgb: Sequence[np.ndarray], numbers: Any) -> None:
        queue = self._open()
        queue.add(routine, (*map(queue.hold, rgb), rgb[0].size), numbers)
        self._close(queue)

    def _close(self, queue: JobQueue) -> None:
        if queue is not self._queue:
            queue.run()

    def _catch_up(self) -> None:
        if self._queue:
            self._queue.run()
