"""Compressed voxels, of which a patch unpacks only the bricks that it touches."""

import hashlib
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from segloader._core.buffers import aligned
from segloader._core.proxy import ArrayProxy, Box, Region, Volume, Wait
from segloader.errors import DataError

_ROWS = _ROW_BYTES = 64  # of a brick, as the kernels have it
_KEYS = np.frombuffer(hashlib.shake_128(b"bricks").digest(8192), "<u4") | np.uint32(1)


class DamagedBrick(DataError):
    """A brick fails its checksum, and there is nothing to restore it from."""


def brick_shape(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, int, int]:
    """The (z, y, x) voxels of a brick, in a volume of that shape."""
    depth = 4 if shape[-3] >= 4 else 1
    return depth, _ROWS // depth, _ROW_BYTES // dtype.itemsize


def brick_counts(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """How many there are along channels, z, y and x."""
    sides = zip((1, *shape)[-4:], (1, *brick_shape(shape, dtype)), strict=True)
    return tuple(-(-size // side) for size, side in sides)


class Bricks(ArrayProxy):
    """`starts` says where among the `words` each brick begins, and where the last one ends.

    If a brick is damaged, `restore` gives the volume that is read from then on.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        starts: np.ndarray,
        words: np.ndarray,
        restore: Callable[[], Any] | None = None,
    ) -> None:
        self.shape, self.dtype, self.starts, self.words = shape, dtype, starts, words
        self._brick, self._counts = brick_shape(shape, dtype), brick_counts(shape, dtype)
        self._restore = restore
        self._restored: Volume | None = None

    @classmethod
    def of(cls, volume: np.ndarray) -> "Bricks":
        """Compress a C-contiguous array."""
        from segloader._kernels.storage.bricks import (  # numba starts slowly
            MOST_WORDS,
            SPARE_WORDS,
            pack,
        )

        depth, height, _ = brick_shape(volume.shape, volume.dtype)
        channels, layers, rows, columns = brick_counts(volume.shape, volume.dtype)
        sizes = np.empty((layers, rows * columns * channels), np.int64)
        room, pieces = np.empty(sizes.shape[1] * MOST_WORDS + SPARE_WORDS, np.int32), []
        for number, own in enumerate(sizes):
            layer = volume.reshape(-1, *volume.shape[-3:])[:, number * depth : (number + 1) * depth]
            given = layer.ctypes.data, layer.itemsize, layer.shape, layer.strides[0], height
            pieces.append(room[: pack(*given, number * len(own), _KEYS, room, own)].copy())
        starts = np.append(0, sizes.cumsum())
        words = np.concatenate([*pieces, np.zeros(SPARE_WORDS, np.int32)])
        starts.flags.writeable = words.flags.writeable = False  # as when they are mapped
        return cls(volume.shape, volume.dtype, starts, words)

    def read(self, box: Box, out: np.ndarray) -> None:
        self._fill(Region(box), out)

    def request(self, region: Region, out: np.ndarray) -> Wait:
        return partial(self._fill, region, out)

    def layers(self) -> Iterator[np.ndarray]:
        """All voxels in their order, a few slices of one channel at a time."""
        depth, (nz, ny, nx) = self._brick[0], self.shape[-3:]
        for channel in range(self._counts[0]):
            for z in range(0, nz, depth):
                bands = self._bands(Region((slice(z, z + 1), slice(0, ny), slice(0, nx))))[channel]
                bands[:, 2] = 0
                if not self._unpack(
                    bands, out := np.empty((min(depth, nz - z), ny, nx), self.dtype)
                ):
                    raise DamagedBrick
                yield out

    def pages(self, region: Region) -> Iterator[np.ndarray]:
        """The addresses that a region reads, as rows of a start and a stop.

        Those in `starts` come first, since they must be read to find the others.
        """
        first, count = self._bands(region)[0].T[:2]
        ends = np.column_stack([first, first + count * self._counts[0]])
        yield _pages(self.starts, np.add(ends, (0, 1)))
        yield _pages(self.words, np.add(self.starts[ends], (0, _ROW_BYTES // 2)))

    def _fill(self, region: Region, out: np.ndarray) -> None:
        if self._restored is None:
            if self._unpack(self._bands(region).reshape(-1, 6), out):
                return
            if self._restore is None:
                raise DamagedBrick(
                    "a compressed case was damaged just after it was checked. Check the cache's "
                    "disk and this machine's memory, and run `segloader cache verify`."
                )
            self._restored = self._restore()
        out[...] = self._restored[(slice(None),) * (self.ndim - 3) + region.box]

    def _bands(self, region: Region) -> np.ndarray:
        """The rows of bricks that a region touches, as `unpack` takes them, for each channel."""
        needed, (channels, _, ny, nx) = region.touches(self._brick), self._counts
        corner = np.array([side.start for side in region.box])
        z, y = np.nonzero(needed.any(axis=2))
        rows = needed[z, y]
        x = rows.argmax(axis=1)
        places = np.column_stack([z, y, x]) + corner // self._brick
        bands, channel = np.empty((channels, len(z), 6), np.int64), np.arange(channels)[:, None]
        bands[..., 0] = places @ (ny * nx, nx, 1) * channels + channel
        bands[..., 1] = rows.shape[1] - rows[:, ::-1].argmax(axis=1) - x
        bands[..., 2], bands[..., 3:] = channel, places * self._brick - corner
        return bands

    def _unpack(self, bands: np.ndarray, out: np.ndarray) -> bool:
        from segloader._kernels.storage.bricks import unpack

        vectors = (out.shape[-1] // self._brick[2] + 3) | 1  # so rows do not share the cache's sets
        room = aligned(_ROWS * vectors * _ROW_BYTES).view(np.int32).reshape(_ROWS, -1)
        box = out.ctypes.data, out.itemsize, out.shape[-3:], room
        layout = self._counts[0], self._brick[1]
        return bool(unpack(self.words, self.starts, _KEYS, bands, *layout, *box))


def _pages(array: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """The runs of pages that hold these rising spans of elements."""
    addresses = array.ctypes.data + spans.clip(0, len(array)) * array.itemsize
    runs = np.add(addresses, (0, mmap.PAGESIZE - 1)) & -mmap.PAGESIZE
    runs[1:, 0] = np.maximum(runs[1:, 0], runs[:-1, 1])
    return runs[runs[:, 0] < runs[:, 1]]
