"""Reading the boxes that a batch's patches need, for voxels that are not in memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from segloader._core.proxy import ArrayProxy, Part, Region, Volume, request, sizes_of
from segloader._kernels.simd import LANES
from segloader.engines.base import SPLINE_MARGIN, Engine
from segloader.errors import DataError
from segloader.sampling.plan import VoxelMap

_NEIGHBOURS = 2  # voxels that linear interpolation reaches, with room for rounding
_PADDING = 128  # bytes; the samplers load whole vectors from the end of a row
_MOST_VOXELS = 2**31 - 1


class Wanted(NamedTuple):
    """What one patch reads of a case. The label is 0 outside `label_box`."""

    case: str
    region: Region
    image: Volume
    label: Volume | None = None
    label_box: tuple[int, ...] = ()

    @property
    def misses_label(self) -> bool:
        edges = zip(self.region.box, self.label_box[::2], self.label_box[1::2], strict=False)
        return any(side.stop <= low or high <= side.start for side, low, high in edges)

    def expect(self) -> None:
        for volume in self.image, None if self.misses_label else self.label:
            if isinstance(volume, ArrayProxy):
                volume.expect(self.region.box)


def region_of(
    mapping: VoxelMap,
    middle: int | None,
    shape: tuple[int, ...],
    extent: tuple[int, ...],
    cubic: bool,
    margin: int | None = None,
) -> Region:
    """All that an engine reads for a patch of that (z, y, x) shape, as in `Engine.sample`.

    `margin` is that of the SimpleITK steps, if there are any.
    """
    near = _NEIGHBOURS + (max(extent) >> 20)  # positions are float32
    reach = near + SPLINE_MARGIN * cubic + (margin or 0)
    box = mapping.box((*shape[:2], max(shape[2], LANES)), extent, reach)
    # Past a face of the scan, the last two voxels are read.
    box = [slice(max(min(s.start, s.stop - 2), 0), max(s.stop, 2)) for s in box]
    if middle is not None:
        slices = shape[0] // 2 + (margin or 0)
        box[0] = slice(max(min(middle - slices, extent[0] - 1), 0), max(middle + slices + 1, 1))
    box = [slice(s.start, min(s.stop, size)) for s, size in zip(box, extent, strict=True)]
    if extent[2] == 1:  # the samplers widen a copy of such a scan
        box = [slice(0, size) for size in extent]
    if cubic or margin is not None:
        return Region(tuple(box))
    return Region(tuple(box), _slabs(mapping, shape, middle is not None, near))


def _slabs(mapping: VoxelMap, shape: tuple[int, ...], flat: bool, near: int) -> np.ndarray | None:
    """Between each two faces of a turned patch."""
    linear = mapping.affine[:, :3]
    if np.count_nonzero(abs(linear) > 1e-9) <= 3 - flat:
        return None
    (a, d, g), (b, e, h), (c, f, i) = linear.T.tolist()
    a = 1.0 if flat else a
    faces = [
        (e * i - h * f, h * c - b * i, b * f - e * c),
        (f * g - i * d, i * a - c * g, c * d - f * a),
        (d * h - g * e, g * b - a * h, a * e - d * b),
    ]
    normals = np.array(faces[flat:])
    spans = (normals @ linear) * (np.array(shape) - 1)
    start, reach = normals @ mapping.affine[:, 3], abs(normals) @ (near + mapping.reach())
    low, high = np.minimum(spans, 0).sum(axis=1), np.maximum(spans, 0).sum(axis=1)
    return np.column_stack([normals, start + low - reach, start + high + reach])


def read_parts(wanted: Sequence[Wanted], engine: Engine) -> list[tuple[Any, Any]]:
    """Each one's image and label, as `Part`s. All are requested before any is waited for."""
    if not wanted:
        return []
    for one in wanted:
        if math.prod(sizes := sizes_of(one.region.box)) > _MOST_VOXELS:
            raise DataError(
                f"a patch of {one.case} spans {'×'.join(map(str, sizes))} of its voxels, which is "
                "too many to read. Give the spec a finer spacing or a smaller shape."
            )
    volumes = [(one, volume) for one in wanted for volume in (one.image, one.label)]
    shapes = [(*v.shape[:-3], *sizes_of(one.region.box)) for one, v in volumes if v is not None]
    types = [volume.dtype for _, volume in volumes if volume is not None]
    lengths = [math.prod(s) * dtype.itemsize for s, dtype in zip(shapes, types, strict=True)]
    starts = np.cumsum([0, *(length + -length % 64 + _PADDING for length in lengths)]).tolist()
    block = engine.part_buffers.allocate_at_least(starts[-1])
    outs = (np.ndarray(s, t, block, at) for s, t, at in zip(shapes, types, starts, strict=False))
    parts: list[Any] = []
    waits = []
    for one, volume in volumes:
        if volume is None:
            parts.append(None)
            continue
        out, region, is_label = next(outs), one.region, volume is not one.image
        is_blank = is_label and one.misses_label
        # What is left out must still be a valid index into a table, or a finite number.
        if is_blank or (region.slabs is not None and (is_label or out.dtype.kind == "f")):
            out.fill(0)
        if not is_blank:
            waits.append(request(volume, region, out))
        corner = (0, *(side.start for side in region.box))[-out.ndim :]
        parts.append(out if out.shape == volume.shape else Part(out, corner, volume.shape))
    for wait in waits:
        wait()
    return list(zip(parts[::2], parts[1::2], strict=True))
