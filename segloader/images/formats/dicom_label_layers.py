"""Packing structures that may overlap into a few layers of values."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from segloader.images.grid import Grid
from segloader.images.scan import Scan, Segment, Source

Box = tuple[slice, ...]
Piece = tuple[Box, np.ndarray]  # a part of the grid, and which of its voxels are in a structure


def cut(corner: Iterable[int], block: np.ndarray, shape: tuple[int, ...]) -> Piece | None:
    """The part of a block that lies within a grid, when its first voxel is at `corner`."""
    box, kept = [], []
    for start, length, size in zip(corner, block.shape, shape, strict=True):
        low, high = max(start, 0), min(start + length, size)
        if low >= high:
            return None
        box.append(slice(low, high))
        kept.append(slice(low - start, high - start))
    return tuple(box), block[tuple(kept)]


def renumbered(source: Source, segments: list[Segment]) -> list[Segment]:
    """Some programs count from 0, which here is the background."""
    result, highest = [], max([0, *(segment.value for segment in segments)])
    for segment in segments:
        if segment.value < 1:
            highest += 1
            source.doubt(
                f"gives {title(segment)} the number {segment.value}, which is read as {highest} "
                "because 0 is the background. With class_names, its name decides its class."
            )
            segment = replace(segment, value=highest)
        result.append(segment)
    return result


def title(segment: Segment) -> str:
    return f'"{segment.name}"' if segment.name else f"structure {segment.value}"


def titles(segments: list[Segment]) -> str:
    more = f" and {len(segments) - 4} more" if len(segments) > 4 else ""
    return ", ".join(map(title, segments[:4])) + more


class Layers:
    """Each structure goes into the first layer in which all its voxels are free."""

    def __init__(self, source: Source, grid: Grid, segments: list[Segment]) -> None:
        self._source, self._grid = source, grid
        self._dtype = np.min_scalar_type(max([1, *(segment.value for segment in segments)]))
        self._layers: list[np.ndarray] = []
        self._segments: list[Segment] = []
        self._grow()

    def _grow(self) -> None:
        z, y, x = self._grid.shape
        self._source.check_size((len(self._layers) + 1) * z * y * x)
        self._layers.append(np.zeros((z, y, x), self._dtype))

    def add(self, segment: Segment, pieces: list[Piece]) -> None:
        index = 0
        while any(self._layers[index][box].any(where=mask) for box, mask in pieces):
            if (index := index + 1) == len(self._layers):
                self._grow()
        for box, mask in pieces:
            np.copyto(self._layers[index][box], segment.value, where=mask)
        self._segments.append(replace(segment, layer=index))

    def scan(self) -> Scan:
        if len(self._layers) == 1:
            return Scan(self._layers[0][None], self._grid, segments=tuple(self._segments))
        voxels = np.zeros((len(self._layers), *self._grid.shape), self._dtype)
        for layer in voxels[::-1]:  # each is freed once copied, and empty slices take no memory
            for z, plane in enumerate(self._layers.pop()):
                if plane.any():
                    layer[z] = plane
        return Scan(voxels, self._grid, segments=tuple(self._segments))
