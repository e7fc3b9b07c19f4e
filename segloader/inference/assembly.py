"""One case's way from batches of scores to classes on its file's grid."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from segloader.decoding.statistics import Summary
from segloader.images.grid import Grid
from segloader.inference.model_outputs import Decoder
from segloader.inference.stitching import Stitcher
from segloader.inference.windows import Windows
from segloader.spec.lattice import Lattice

Allocate = Callable[[tuple[int, ...]], np.ndarray]
IN_MEMORY: Allocate = partial(np.zeros, dtype=np.float32)


@dataclass(frozen=True)
class Layout:
    """A case's windows on its lattice. `anchor` is where its file's voxels lie in that space."""

    summary: Summary
    lattice: Lattice
    windows: Windows
    anchor: Grid

    @property
    def matrix(self) -> np.ndarray:
        """4×4, from a voxel's index in the file to its position on the lattice."""
        step = np.array(self.lattice.step)
        to_lattice = np.diag([*(1 / step), 1])
        to_lattice[:3, 3] = (0.5 - np.array(self.lattice.start)) / step - 0.5
        return to_lattice @ np.linalg.solve(self.summary.grid.affine, self.anchor.affine)


class Assembly:
    """Takes a case's checked scores batch by batch. `allocate` makes room for probabilities."""

    classes: np.ndarray

    def __init__(self, layout: Layout, decoder: Decoder, allocate: Allocate | None) -> None:
        self._layout, self._decoder, self._allocate = layout, decoder, allocate
        self._stitcher: Stitcher | None = None
        self.probabilities: np.ndarray | None = None
        self.missing = len(layout.windows)

    def add(self, scores: np.ndarray) -> None:
        stitcher = self._stitcher = self._stitcher or self._start(scores.shape[-1])
        for window in scores:
            stitcher.add(window)
        self.missing = stitcher.missing
        if not self.missing:  # its memory is free before the next case needs as much
            self.classes, self._stitcher = stitcher.classes, None

    def _start(self, channels: int) -> Stitcher:
        layout, shape = self._layout, self._layout.summary.file_grid.shape
        if self._allocate is not None:
            self.probabilities = self._allocate((*shape, channels))
        return Stitcher(
            layout.windows,
            channels,
            layout.matrix,
            shape,
            paint=self._decoder.paint(channels),
            probabilities=self.probabilities,
        )
