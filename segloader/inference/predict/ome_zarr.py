"""Writing a label as an OME-Zarr 0.5 pyramid, block by block and from several processes.

A block is one chunk. Once it is written, a file in the folder `MARKS` names it and its voxels'
digest, and holds its tally. The group's metadata comes last, so no reader opens an unfinished one.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
import zarr
from zarr.codecs import BytesCodec, ZstdCodec

from segloader._core import files
from segloader._core.palette import completed
from segloader._core.urls import for_each
from segloader._core.zarr_store import zarr_store
from segloader.decoding.summary import Summary
from segloader.images.grid import Grid
from segloader.images.scan import Segment
from segloader.inference.blocks import block_shape, blocks_of, slices_of, with_bar
from segloader.inference.prediction_files import GROUP, MARKS
from segloader.spec.classes import looked_up

_MICROSCOPIC = 0.1  # mm, below which lengths are in micrometres, as such scans' own mostly are
_SMALLEST = 64  # voxels along the longest side of the last level, at most


class LabelPyramid:
    """Opens or creates the levels at `path`. Each takes every second voxel of the one before.

    Args:
        table: The value to write for each class.
        owner: Says which model and scan these blocks are from. Others' count as damaged.
    """

    def __init__(
        self,
        path: Path,
        summary: Summary,
        table: np.ndarray,
        segments: Sequence[Segment],
        owner: str,
    ) -> None:
        self._path, self._summary, self._table, self._segments = path, summary, table, segments
        self._seed, self._ndim = xxhash.xxh3_64_intdigest(owner.encode()), summary.file_ndim
        self.tallies: dict[str, np.ndarray] = {}  # of the blocks that were written or checked
        self._steps = _steps(summary.file_grid)
        self._shapes = [(-(-np.array(summary.file_grid.shape) // s)).tolist() for s in self._steps]
        self._levels = [
            zarr.open_array(
                zarr_store(path / str(number), read_only=False),
                mode="a",
                shape=tuple(shape[-self._ndim :]),
                chunks=block_shape(shape)[-self._ndim :],
                dtype=table.dtype,
                fill_value=0,
                codecs=[BytesCodec(), ZstdCodec(level=1, checksum=True)],
                dimension_names=[*"zyx"[-self._ndim :]],
                zarr_format=3,
            )
            for number, shape in enumerate(self._shapes)
        ]

    def missing(self, boxes: np.ndarray) -> np.ndarray:
        """Those of the boxes that have no mark by now."""
        self._marks = {mark.name for mark in (self._path / MARKS).glob("*")}
        written = {mark.partition("-")[0] for mark in self._marks}
        return boxes[np.array([_name(box) not in written for box in boxes], bool)]

    def write(self, box: np.ndarray, classes: np.ndarray, tally: np.ndarray) -> None:
        values = looked_up(classes, self._table)
        self._levels[0][slices_of(box)[-self._ndim :]] = values if self._ndim == 3 else values[0]
        (self._path / MARKS).mkdir(exist_ok=True)
        (self._path / MARKS / self._mark(box, values)).write_text(json.dumps(tally.tolist()))
        self.tallies[_name(box)] = tally

    def damaged(self, boxes: np.ndarray, progress: bool) -> np.ndarray:
        """Those that do not hold what `missing` found marked, as after a power cut."""

        @files.downloading()
        def read(mark: str) -> np.ndarray | None:
            with suppress(OSError, ValueError):
                return np.array(json.loads((self._path / MARKS / mark).read_bytes()))
            return None

        marks = [*self._marks]
        tallies = dict(zip(marks, for_each(read, marks, [self._path]), strict=True))

        def is_damaged(box: np.ndarray) -> bool:
            try:
                values = np.asarray(self._levels[0][slices_of(box)[-self._ndim :]])
            except (RuntimeError, ValueError):  # the codecs' words for it
                return True
            if (tally := tallies.get(self._mark(box, values))) is not None:
                self.tallies[_name(box)] = tally
            return tally is None

        return boxes[[is_damaged(box) for box in with_bar(boxes, "Checking", progress)]]

    def complete(self, progress: bool) -> None:
        """Fill the coarser levels, and write the group's metadata."""
        blocks = [(n, box) for n, shape in enumerate(self._shapes) if n for box in blocks_of(shape)]
        for n, box in with_bar(blocks, "Building the pyramid", progress):
            step = self._steps[n] // self._steps[n - 1]
            finer = tuple(map(slice, *(box * step).tolist(), step.tolist()))[-self._ndim :]
            self._levels[n][slices_of(box)[-self._ndim :]] = self._levels[n - 1][finer]
        group = {"zarr_format": 3, "node_type": "group", "attributes": self._attributes()}
        with files.drafted(self._path / GROUP) as draft:
            draft.write_text(json.dumps(group, indent=2))

    def _attributes(self) -> dict[str, Any]:
        """OME-Zarr 0.5 cannot state a direction, so that stands beside it."""
        grid, axes = self._summary.file_grid, slice(-self._ndim, None)
        is_fine = self._summary.has_spacing and min(grid.spacing) < _MICROSCOPIC
        name, factor = ("micrometer", 1000.0) if is_fine else ("millimeter", 1.0)
        unit = {"unit": name} if self._summary.has_spacing else {}
        spacing, origin = factor * np.array([grid.spacing, grid.origin])
        datasets = [
            {
                "path": str(number),
                "coordinateTransformations": [
                    {"type": "scale", "scale": (step * spacing).tolist()[axes]},
                    {"type": "translation", "translation": origin.tolist()[axes]},
                ],
            }
            for number, step in enumerate(self._steps)
        ]
        multiscales = {
            "name": self._path.name.removesuffix(".ome.zarr"),
            "type": "nearest",
            "axes": [{"name": name, "type": "space", **unit} for name in "zyx"[axes]],
            "datasets": datasets,
        }
        colours = zip(self._segments, completed([s.colour for s in self._segments]), strict=True)
        label = {
            "colors": [{"label-value": s.value, "rgba": [*rgb, 255]} for s, rgb in colours],
            "properties": [{"label-value": s.value, "name": s.name} for s in self._segments],
        }
        return {
            "ome": {"version": "0.5", "multiscales": [multiscales], "image-label": label},
            "segloader": {"version": 1, "direction": grid.direction},
        }

    def _mark(self, box: np.ndarray, values: np.ndarray) -> str:
        digest = xxhash.xxh3_64_hexdigest(np.ascontiguousarray(values).data, self._seed)
        return f"{_name(box)}-{digest}"


def _steps(grid: Grid) -> list[np.ndarray]:
    """Each level's voxel size, in the first level's voxels. The finest axes are halved first."""
    steps = [np.ones(3, np.int64)]
    while (shape := np.ceil(grid.shape / steps[-1])).max() > _SMALLEST:
        sizes = np.where(shape > 1, steps[-1] * grid.spacing, np.inf)
        steps.append(steps[-1] * np.where(sizes < 1.5 * sizes.min(), 2, 1))
    return steps


def _name(box: np.ndarray) -> str:
    return "_".join(map(str, box[0].tolist()))
