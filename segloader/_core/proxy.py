"""Voxels that are not in memory, and are read a box at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Box = tuple[slice, ...]
"""A start and a stop for z, y and x. It lies within its array, and is not empty."""
Wait = Callable[[], object]
LARGE = 2**28  # voxels of a channel beyond which statistics come from a sample of boxes
_SAMPLED_BOXES, _SAMPLED_VOXELS = 32, 2**18


class Region(NamedTuple):
    """A box, of which only the voxels between some pairs of planes are needed.

    A row of `slabs` is a normal (z, y, x), and the lowest and highest product with a needed index.
    """

    box: Box
    slabs: np.ndarray | None = None

    def touches(self, chunk: Sequence[int]) -> np.ndarray:
        """Which chunks of that (z, y, x) shape are needed, among those that the box meets."""
        z, y, x = (
            np.arange(side.start // size, (side.stop - 1) // size + 1) * size + (size - 1) / 2
            for side, size in zip(self.box, chunk, strict=True)
        )
        needed = np.ones((len(z), len(y), len(x)), bool)
        for a, b, c, low, high in () if self.slabs is None else self.slabs.tolist():
            half = (abs(a) * chunk[0] + abs(b) * chunk[1] + abs(c) * chunk[2]) / 2
            along = (a * z)[:, None, None] + (b * y)[:, None] + (c * x - (low + high) / 2)
            needed &= abs(along) <= (high - low) / 2 + half
        return needed


class ArrayProxy(ABC):
    """An image (c, z, y, x) or a label (z, y, x). Integers and slices read it as a NumPy array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_remote = False  # whether its voxels come from a server

    @abstractmethod
    def read(self, box: Box, out: np.ndarray) -> None:
        """Fill the C-contiguous `out` with all channels of a box. Any thread may call this."""

    def request(self, region: Region, out: np.ndarray) -> Wait:
        """Begin to fill `out`, in which chunks that the region does not touch may be left out.

        All of a batch's regions are requested before any is waited for.
        """
        self.expect(region.box)
        return partial(self.read, region.box, out)

    def expect(self, box: Box) -> None:  # noqa: B027
        """If it is remote, begin to fetch a box that will soon be read."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        raise TypeError("these voxels are not in memory. Index them to read a box.")

    def __getitem__(self, key: Any) -> np.ndarray:
        picks = _picks(key, self.shape)
        spans = [range(pick, pick + 1) if isinstance(pick, int) else pick for pick in picks]
        if not all(spans):
            return np.empty([len(pick) for pick in picks if isinstance(pick, range)], self.dtype)
        box = tuple(slice(min(s[0], s[-1]), max(s[0], s[-1]) + 1) for s in spans[-3:])
        out = np.empty((*self.shape[:-3], *sizes_of(box)), self.dtype)
        self.read(box, out)
        within = [0 if isinstance(p, int) else slice(None, None, p.step) for p in picks[-3:]]
        channels = [p if isinstance(p, int) else _as_slice(p) for p in picks[:-3]]
        return out[*channels, *within]


Volume: TypeAlias = np.ndarray | ArrayProxy


class Part:
    """A volume of `shape`, of which only the box `data` is at hand. That begins at `corner`.

    Engines sample it by the indices of the whole volume, so that positions round as they would
    there. Indexing gives a plain array where all that it takes is at hand, and else a `Part`.
    """

    def __init__(self, data: Any, corner: Sequence[int], shape: Sequence[int]) -> None:
        self.data, self.corner, self.shape = data, tuple(corner), tuple(shape)
        self.dtype, self.itemsize, self.size = data.dtype, data.itemsize, math.prod(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def view(self, dtype: Any) -> "Part":
        return Part(self.data.view(dtype), self.corner, self.shape)

    def __getitem__(self, key: Any) -> Any:
        if key is None:
            return Part(self.data[None], (0, *self.corner), (1, *self.shape))
        within: list[int | slice] = []
        corner, shape = [], []
        for pick, first in zip(_picks(key, self.shape), self.corner, strict=True):
            if isinstance(pick, int):  # a channel
                within.append(pick)
            else:
                within.append(slice(max(pick.start - first, 0), max(pick.stop - first, 0)))
                corner.append(max(first - pick.start, 0))
                shape.append(len(pick))
        data = self.data[*within]
        return data if list(data.shape) == shape else Part(data, corner, shape)


def _picks(key: Any, shape: tuple[int, ...]) -> list[int | range]:
    keys = () if key is Ellipsis else key if isinstance(key, tuple) else (key,)
    keys += (slice(None),) * (len(shape) - len(keys))
    return [range(size)[one] for one, size in zip(keys, shape, strict=True)]


def _as_slice(span: range) -> slice:
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step)


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def request(volume: Volume, region: Region, out: np.ndarray) -> Wait:
    """`ArrayProxy.request`, for an array in memory too."""
    if isinstance(volume, ArrayProxy):
        return volume.request(region, out)
    return partial(np.copyto, out, volume[(slice(None),) * (volume.ndim - 3) + region.box])


def read_round(volume: Volume, places: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Boxes of that shape round these flat (z, y, x) indices: (places, [channels,] z, y, x)."""
    extent = volume.shape[-3:]
    centres = np.column_stack(np.unravel_index(places, extent))
    corners = np.clip(centres - np.array(shape) // 2, 0, np.subtract(extent, shape))
    boxes = [tuple(map(slice, corner.tolist(), (corner + shape).tolist())) for corner in corners]
    out = np.empty((len(boxes), *volume.shape[:-3], *shape), volume.dtype)
    for wait in [request(volume, Region(box), one) for box, one in zip(boxes, out, strict=True)]:
        wait()
    return out


def sample_of(volume: Volume, places: np.ndarray | None = None) -> np.ndarray:
    """The volume, or if it is `LARGE` some boxes of it, stacked along z.

    They lie round some of `places`, or anywhere.
    """
    extent = volume.shape[-3:]
    if (size := math.prod(extent)) <= LARGE:
        return volume[...]
    rng, side = np.random.default_rng(0), round(_SAMPLED_VOXELS ** (1 / (2 + (extent[0] > 1))))
    count = _SAMPLED_BOXES if places is None else min(len(places), _SAMPLED_BOXES)
    chosen = rng.choice(size if places is None else places, count, replace=False)
    return np.concatenate(read_round(volume, chosen, [min(n, side) for n in extent]), axis=-3)
