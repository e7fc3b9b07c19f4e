"""Arrays in their files, seen as a decoded case's image and label would be."""

from abc import abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from segloader._core.proxy import ArrayProxy, Box
from segloader.decoding.decode import KEPT
from segloader.decoding.integers import whole_numbers
from segloader.decoding.options import smoothed
from segloader.errors import DataError
from segloader.images.grid import Grid
from segloader.images.large.chunked import CHANGED, Chunked, Index
from segloader.images.scan import MAX_VOXELS, Scan, Source


class Aligned:
    """An array that lies at `own`, by nearest voxel on a `grid` with axes parallel to its own."""

    def __init__(self, array: Chunked, own: Grid, grid: Grid) -> None:
        self.array, self.shape = array, grid.shape
        matrix = np.linalg.solve(own.affine, grid.affine)
        self.order = np.abs(matrix[:3, :3]).argmax(axis=0).tolist()  # the array's axis for each
        self._lines = [(matrix[old, 3], matrix[old, new]) for new, old in enumerate(self.order)]

    def picks(self, axis: int, indices: np.ndarray) -> np.ndarray:
        """The array's indices for these of the grid's."""
        (start, step), size = self._lines[axis], self.array.shape[1 + self.order[axis]]
        return np.floor(start + step * indices + 0.500001).astype(np.int64).clip(0, size - 1)

    def chunk_numbers(self, axis: int, indices: np.ndarray) -> np.ndarray:
        return self.picks(axis, indices) // self.array.chunks[1 + self.order[axis]]

    def take(self, at: Sequence[np.ndarray], only: Container[Index] | None = None) -> np.ndarray:
        """The voxels (c, z, y, x) at these ascending indices along z, y and x."""
        signs = [slice(None, None, -1 if step < 0 else 1) for _, step in self._lines]
        picks = [self.picks(new, at[new])[signs[new]] for new in map(self.order.index, range(3))]
        voxels = self.array.take([np.arange(len(self.array)), *picks], only=only)
        return voxels.transpose(0, *(old + 1 for old in self.order))[:, *signs]

    def read(self, box: Sequence[slice]) -> np.ndarray:
        return self.take([np.arange(side.start, side.stop) for side in box])

    def part(self, box: Sequence[slice]) -> tuple[Chunked, tuple[slice, ...]]:
        """The array, and the box (c, z, y, x) in it that `read` reads."""
        ends = [self.picks(n, np.array([side.start, side.stop - 1])) for n, side in enumerate(box)]
        sides = (ends[self.order.index(old)].tolist() for old in range(3))
        return self.array, (slice(0, len(self.array)), *(slice(min(s), max(s) + 1) for s in sides))


def edges_of(numbers: np.ndarray) -> np.ndarray:
    """Where each run of equal numbers starts, and where the last ends."""
    return np.r_[0, np.flatnonzero(np.diff(numbers)) + 1, len(numbers)]


def _check_region(source: Source, out: np.ndarray) -> None:
    if out.size > (limit := max(source.max_voxels, MAX_VOXELS)):
        raise source.error(
            f"is read by region, and one of {out.size:,} voxels is more than the limit of "
            f"{limit:,}. Give the spec a finer spacing, or the file coarser levels."
        )


class _View(ArrayProxy):
    @abstractmethod
    def parts(self, box: Box) -> list[tuple[Chunked, tuple[slice, ...]]]:
        """What `read` reads of each array."""

    def expect(self, box: Box) -> None:
        for array, part in self.parts(box) if self.is_remote else ():
            array.fetch(array.indices(part))


class ImageView(_View):
    """The channels of some files, with None for one that is absent.

    `stand_ins` has for each channel what NaN, -inf and inf become. Channels that are not `sharp`
    are smoothed for shrinking by `factors`.
    """

    def __init__(
        self,
        source: Source,
        files: list[Aligned | None],
        stand_ins: Sequence[float] = (),
        factors: Sequence[float] = (1, 1, 1),
        sharp: Sequence[int] = (),
    ) -> None:
        present = [one for one in files if one]
        self._source, self._files, self._factors = source, files, list(factors)
        self._stand_ins, self._sharp = np.reshape(stand_ins, (-1, 3)).tolist(), set(sharp)
        self.shape = sum(len(one.array) if one else 1 for one in files), *present[0].shape
        self.is_remote = any(one.array.is_remote for one in present)
        types = [one.array.dtype for one in present]
        dtype = np.result_type(*types)
        dtype = dtype if all(one in KEPT for one in (dtype, *types)) else np.dtype(np.float32)
        trial = np.zeros((self.shape[0], 1, 1, 1), dtype)
        self.is_smoothed = smoothed(trial, self._factors, self._sharp) is not trial
        self.dtype = np.dtype(np.float32) if self.is_smoothed else dtype

    def _widened(self, box: Box) -> list[slice]:
        reach = [
            int(1.5 * factor + 1) * (factor > 1) * self.is_smoothed for factor in self._factors
        ]
        sides = zip(box, reach, self.shape[1:], strict=True)
        return [slice(max(side.start - n, 0), min(side.stop + n, size)) for side, n, size in sides]

    def parts(self, box: Box) -> list[tuple[Chunked, tuple[slice, ...]]]:
        return [one.part(self._widened(box)) for one in self._files if one]

    def read(self, box: Box, out: np.ndarray) -> None:
        _check_region(self._source, out)
        wide, first, voxels = self._widened(box), 0, out
        if self.is_smoothed:
            voxels = np.empty((len(out), *(side.stop - side.start for side in wide)), np.float32)
        for one in self._files:
            count = len(one.array) if one else 1
            with np.errstate(over="ignore", invalid="ignore"):
                voxels[first : first + count] = one.read(wide) if one else 0
            first += count
        for channel, (nan, low, high) in zip(voxels, self._stand_ins, strict=False):
            if not np.isfinite(channel).all():
                np.nan_to_num(channel, copy=False, nan=nan, neginf=low, posinf=high)
        if self.is_smoothed:
            pairs = zip(box, wide, strict=True)
            inner = [slice(side.start - at.start, side.stop - at.start) for side, at in pairs]
            out[...] = smoothed(voxels, self._factors, self._sharp)[:, *inner]


@dataclass(frozen=True)
class LabelFile:
    """A label on its image's grid. `binary` is its white, and the values for black and white."""

    source: Source
    aligned: Aligned
    binary: tuple[int, int, int] | None = None

    def numbers(self, voxels: np.ndarray) -> np.ndarray:
        """Stored voxels (1, z, y, x) as contiguous whole numbers (z, y, x)."""
        if self.binary is not None:
            white, outside, inside = self.binary
            if not np.isin(voxels, (0, 1, 255, white)).all():
                raise self.source.error(
                    "has greys, but the spec has binary_masks=True, and a large mask must be "
                    "purely black and white. Save it so, or give its values classes in label_map."
                )
            voxels = np.where(voxels > 0, inside, outside)
        scan = Scan(np.ascontiguousarray(voxels), self.aligned.array.grid)
        return whole_numbers(scan, self.source).voxels[0]


class LabelView(_View):
    """A label with these `values`, which it holds as they are, or `indexed`."""

    def __init__(self, file: LabelFile, values: Sequence[int], *, indexed: bool) -> None:
        self._file, self._values = file, np.array(values)
        self.is_remote = file.aligned.array.is_remote
        self.shape, self.dtype = file.aligned.shape, np.dtype(np.uint16 if indexed else np.uint8)

    def parts(self, box: Box) -> list[tuple[Chunked, tuple[slice, ...]]]:
        return [self._file.aligned.part(box)]

    def read(self, box: Box, out: np.ndarray) -> None:
        _check_region(self._file.source, out)
        numbers, values = self._file.numbers(self._file.aligned.read(box)), self._values
        if self.dtype == np.uint8:
            out[...], is_known = numbers, values[0] <= numbers.min() <= numbers.max() <= values[-1]
        else:
            out[...] = np.searchsorted(values, numbers).clip(max=len(values) - 1)
            is_known = np.array_equal(values[out], numbers)
        if not is_known:
            raise DataError(f"{self._file.source.title} {CHANGED}")
