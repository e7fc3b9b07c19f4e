"""The default engine: compiled kernels that read the scan as stored, without the GIL."""

from functools import lru_cache

import numpy as np

from segloader._core.buffers import BufferPool
from segloader._core.probe import Probe
from segloader._kernels import batch_layout
from segloader._kernels.array_operations import ArrayOperations
from segloader._kernels.jobs import JobQueue
from segloader._kernels.pointwise.intensities import map_histogram
from segloader._kernels.simd import LANES
from segloader.engines.base import SPLINE_MARGIN, Engine, Labels
from segloader.engines.sampler_jobs import queue_patch, queue_shrinking
from segloader.sampling.plan import VoxelMap
from segloader.spec.normalisers import Curve

_INT32 = 2**31 - 1
_MOST_THREADS = 256


class NumbaEngine(Engine):
    keeps_planes = False

    def __init__(
        self,
        pool: BufferPool | None = None,
        rooms: BufferPool | None = None,
        queue: JobQueue | None = None,
    ) -> None:
        super().__init__(pool)
        self._rooms = rooms or BufferPool(spares=_MOST_THREADS, headroom=0.25)
        self.queue = queue or JobQueue(self._rooms)
        self.backend = self._operations = ArrayOperations(self.queue)

    def for_one_batch(self, probe: Probe | None) -> "NumbaEngine":
        engine = type(self)(self._pool, self._rooms, JobQueue(self._rooms, probe))
        engine.part_buffers = self.part_buffers
        return engine

    def release(self) -> None:
        super().release()
        self._rooms.release()

    def finish(self) -> None:
        self.queue.run()

    def sample(
        self,
        mapping: VoxelMap,
        middle: int | None,
        volume: np.ndarray,
        curves: tuple[Curve, ...],
        cubic: bool,
        out: np.ndarray,
        labels: Labels | None,
    ) -> None:
        if is_huge(volume.size // len(volume)) or [c for c in curves if c.knots or c.nearest]:
            super().sample(mapping, middle, volume, curves, cubic, out, labels)
        else:
            queue_patch(self.queue, mapping, middle, volume, curves, cubic, out, labels)

    def resample(
        self,
        mapping: VoxelMap,
        source: np.ndarray,
        curve: Curve,
        cubic: bool,
        out: np.ndarray,
        labels: Labels | None,
    ) -> None:
        if curve.knots or is_huge(source.size):
            # These work on a copy of just the part that the patch reads.
            box = mapping.box(out.shape, source.shape, SPLINE_MARGIN if cubic else 1)
            mapping, source = mapping.within(box), _normalised(source[*box], curve)
            labels = labels and labels.within(*box)
            curve = Curve()
            if source.size > _INT32 // 2:
                raise ValueError(f"a patch spans {source.shape} voxels of its scan: too many")
        queue_patch(self.queue, mapping, None, source[None], (curve,), cubic, out[None], labels)

    def nearest(self, mapping: VoxelMap, source: np.ndarray, out: np.ndarray) -> None:
        """The samplers fetch labels as integers, so floats go through them as their bits."""
        is_float = source.dtype == np.float32
        whole = tuple(edge for size in source.shape for edge in (0, size))
        picked = self.empty(out.shape, np.int32)
        labels = Labels(source.view(np.int32) if is_float else source, None, picked, whole)
        self.resample(mapping, source, Curve(), False, out, labels)
        self.finish()
        out[...] = picked.view(np.float32) if is_float else picked

    def interleave(self, planes: np.ndarray, out: np.ndarray) -> None:
        self._operations.interleave(planes, out)

    def shrunk(self, classes: np.ndarray, factors: tuple[int, ...]) -> np.ndarray:
        small = [size // factor for size, factor in zip(classes.shape[1:], factors, strict=True)]
        level = self.empty((len(classes), *small), classes.dtype)
        queue_shrinking(self.queue, classes, factors, level)
        return level

    def look_up(self, classes: np.ndarray, table: np.ndarray) -> np.ndarray:
        queue, out = self.queue, self.empty((*classes.shape, *table.shape[1:]), table.dtype)
        source, target = queue.hold(classes), queue.hold(out)
        if table.ndim == 1:
            words = queue.hold(table if table.itemsize == 4 else table.astype(np.int32))
            values = source, classes.itemsize, classes.size, words, target, out.itemsize
            queue.add(batch_layout.look_up_values, values)
            return out
        width = table.shape[1]
        if classes.itemsize == 1 and width <= 4 and (members := _members(table.tobytes(), width)):
            job = batch_layout.Memberships._make((source, classes.size, width, *members, target))
            queue.add(batch_layout.encode_memberships, job)
        else:
            rows = queue.hold(np.append(table, np.zeros(LANES, np.float32)))
            encoding = source, classes.itemsize, classes.size, rows, width, target
            queue.add(batch_layout.encode_rows, batch_layout.Encoding(*encoding))
        return out


def is_huge(voxels: int) -> bool:
    """Whether the samplers' int32 indices cannot reach them all."""
    return voxels > _INT32


@lru_cache(16)
def _members(rows: bytes, width: int) -> tuple[int, ...] | None:
    """A table's columns as `Memberships` has them, if it can hold them."""
    table, count = np.frombuffer(rows, np.float32).reshape(-1, width), batch_layout.MOST_MEMBERS
    if not np.isin(table, (0, 1)).all() or (table[count:] != table[count - 1]).any():
        return None
    return *(table[:count].T.astype(np.int64) @ 2 ** np.arange(count)).tolist(), *[0] * (4 - width)


def _normalised(part: np.ndarray, curve: Curve) -> np.ndarray:
    if curve.knots is None:
        return curve(part)
    values = part.astype(np.float32, order="C")
    map_histogram(values, *curve.knots)
    return values
