"""The default engine: compiled kernels that read the scan as stored, without the GIL."""

import numpy as np

from segloader._core.buffers import BufferPool
from segloader._core.probe import Probe
from segloader._kernels.histogram_match import map_histogram
from segloader._kernels.samplers.cubic import interpolate_cubic
from segloader._kernels.samplers.linear import interpolate_linear
from segloader._kernels.taps import unchanged
from segloader.engines import spline
from segloader.engines.base import SPLINE_MARGIN, Engine, Labels
from segloader.engines.job_queue import JobQueue
from segloader.sampling.field import Field
from segloader.sampling.voxel_map import VoxelMap
from segloader.spec.curve import Curve

_NO_LABELS = Labels(
    np.frombuffer(b"", np.uint8).reshape(0, 0, 0), None, np.empty((0, 0, 0), np.uint8), (0,) * 6
)
_INT32 = 2**31 - 1


class NumbaEngine(Engine):
    def __init__(self, pool: BufferPool | None = None, probe: Probe | None = None) -> None:
        super().__init__(pool)
        self.backend = self._queue = JobQueue(probe)

    def for_one_batch(self, probe: Probe | None) -> "NumbaEngine":
        return NumbaEngine(self._pool, probe)

    def finish(self) -> None:
        self._queue.run()

    def resample(
        self,
        mapping: VoxelMap,
        source: np.ndarray,
        curve: Curve,
        cubic: bool,
        out: np.ndarray,
        labels: Labels | None,
    ) -> None:
        whole = mapping.keeps_voxels_whole()
        cubic = cubic and not whole
        if cubic or curve.knots or source.size > _INT32:
            # These work on a copy of just the part that the patch reads.
            box = mapping.box(out.shape, source.shape, SPLINE_MARGIN if cubic else 1)
            mapping, source = mapping.within(box), _normalised(source[*box], curve)
            labels = labels and labels.within(*box)
            curve = Curve()
            if source.size > _INT32 // 2:
                raise ValueError(f"a patch spans {source.shape} voxels of its scan: too many")
        shift, scale, low, high, keep_zero = curve[:5]
        numbers = shift, scale, low, high, shift if keep_zero else min(max(0.0, low), high)
        labels = labels or _NO_LABELS
        solid = len(source) > 1 or mapping.leaves_slice() or None
        if whole or not (cubic or mapping.fields or source.shape[2] == 1):
            self._queue.sample(whole, solid, source, mapping.affine, numbers, out, labels)
            return
        bend = self._bend(mapping.fields, out.shape) if mapping.fields else (None, None)
        where = source.shape, mapping.affine, *bend
        if labels.codes.size or not cubic:
            wide, codes = source, labels.codes
            if source.shape[2] == 1:  # the sampler reads voxels in pairs along x
                wide, codes = source.repeat(2, axis=2), codes.repeat(2, axis=2)
            interpolate_linear(wide, *where, solid, numbers, out, codes, *labels[1:])
        if cubic:
            interpolate_cubic(spline.coefficients(source, self.backend), *where, out)

    def nearest(self, mapping: VoxelMap, source: np.ndarray, out: np.ndarray) -> None:
        """The samplers fetch labels as integers, so floats go through them as their bits."""
        is_float = source.dtype == np.float32
        whole = tuple(edge for size in source.shape for edge in (0, size))
        picked = self.empty(out.shape, np.int32)
        labels = Labels(source.view(np.int32) if is_float else source, None, picked, whole)
        self.resample(mapping, source, Curve(), False, out, labels)
        self.finish()
        out[...] = picked.view(np.float32) if is_float else picked

    def _bend(self, fields: tuple[Field, ...], shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
        """The fields evaluated along z and x; the samplers do y as they go."""
        z, y, x = map(np.arange, shape)
        rows, weights = [], []
        for field in fields:
            control = np.ascontiguousarray(field.control.transpose(1, 2, 0, 3), np.float32)
            depth, points, _, width = control.shape
            flat = control.reshape(depth, points * 3, width)
            mixed = self.backend.mix(
                flat, field.taps(0, z), unchanged(points * 3), field.taps(2, x)
            )
            rows.append(mixed.reshape(len(z), points, 3, len(x)))
            weights.append(field.basis(1, y))
        joined = rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)
        return joined, np.concatenate(weights, axis=1, dtype=np.float32)


def _normalised(part: np.ndarray, curve: Curve) -> np.ndarray:
    if curve.knots is None:
        return curve(part)
    values = part.astype(np.float32, order="C")
    map_histogram(values, *curve.knots)
    return values
