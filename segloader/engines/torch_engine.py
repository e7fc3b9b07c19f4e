"""The engines "torch" and "cuda": plans run through `ops.grid_sample_3d`, on one device."""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from segloader._core.checks import real
from segloader._core.proxy import Part
from segloader.decoding.summary import Voxels
from segloader.engines import torch_operations
from segloader.engines.base import SPLINE_MARGIN, Engine, Labels
from segloader.ops import bridge, grid_sample_3d
from segloader.sampling.plan import VoxelMap
from segloader.spec.normalisers import Curve

_Volumes = tuple[torch.Tensor, torch.Tensor | None]


class TorchEngine(Engine):
    backend = torch_operations

    def __init__(self, device: str, gpu_memory: float | None) -> None:
        super().__init__()
        self._arguments = device, gpu_memory
        self._place = torch.device(device)
        self._resident: Resident | None = None
        if self._place.type == "cuda":
            number, count = self._place.index or 0, torch.cuda.device_count()
            if not torch.cuda.is_available() or number >= count:
                raise RuntimeError(
                    f"engine={device!r} needs CUDA device {number}, but torch {torch.__version__} "
                    f"finds {count}. Install a CUDA build of torch, or use engine='numba'."
                )
            self.device = f"cuda:{number}"
            self._place = torch.device(self.device)
            bridge.warn_if_tensorflow_takes_all(number)
            if gpu_memory is None:
                budget = torch.cuda.mem_get_info(number)[0] / 4
            else:
                budget = real("gpu_memory", gpu_memory, 0) * 2**30
            self._resident = Resident(self._place, budget)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return TorchEngine, self._arguments

    def release(self) -> None:
        if self._resident:
            self._resident.clear()

    def volumes(self, voxels: Voxels, case: Hashable) -> _Volumes:
        if self._resident and case is not None:
            return self._resident.get(voxels, case)
        return _on_device(voxels, self._place, copy=False)

    def resample(
        self,
        mapping: VoxelMap,
        source: torch.Tensor,
        curve: Curve,
        cubic: bool,
        out: torch.Tensor,
        labels: Labels | None,
    ) -> None:
        cubic = cubic and not mapping.keeps_voxels_whole()
        box = mapping.box(out.shape, source.shape, SPLINE_MARGIN if cubic else 1)
        source = source[*box]
        grid = self._grid(mapping.within(box), out.shape)
        last = torch.tensor(source.shape[::-1], device=self._place) - 1
        outside = ((grid < -0.5) | (grid >= last + 0.5)).any(dim=-1)
        if labels is not None:
            codes = grid_sample_3d(labels.codes[*box][None], grid, mode="nearest")[0]
            classes = codes if labels.table is None else self.look_up(codes, labels.table)
            labels.out[...] = classes.masked_fill_(outside, 0)
        if cubic or curve.knots or curve != Curve(curve.shift, curve.scale):
            source, curve = _normalised(source, curve), Curve()
        if cubic:
            values = _cubic(torch_operations.coefficients(source), grid)
        else:
            values = grid_sample_3d(source[None], torch.minimum(grid.clamp_(min=0), last))[0]
        out[...] = values.sub_(curve.shift).mul_(curve.scale).masked_fill_(outside, 0)

    def _grid(self, mapping: VoxelMap, shape: tuple[int, ...]) -> torch.Tensor:
        """Scan indices as (*shape, 3) in (x, y, z). Each axis's part is worked out in float64."""
        voxels = [np.arange(size) for size in shape]
        parts = [np.outer(along, mapping.affine[::-1, axis]) for axis, along in enumerate(voxels)]
        # The offset joins whichever part moves most, so an unrotated plan's halves stay exact.
        for row, axis in enumerate(np.abs(mapping.affine[::-1, :3]).argmax(axis=1)):
            parts[axis][:, row] += mapping.affine[2 - row, 3]
        z, y, x = (self.from_numpy(part.astype(np.float32)) for part in parts)
        grid = z[:, None, None] + y[:, None] + x
        for field in mapping.fields:
            taps = [field.taps(axis, along) for axis, along in enumerate(voxels)]
            for row, control in enumerate(field.control[::-1]):
                grid[..., row] += torch_operations.mix(torch_operations.like(grid, control), *taps)
        return grid

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), device=self._place)

    def to_numpy(self, array: torch.Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def from_numpy(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self._place)

    def channels_last(self, planes: torch.Tensor) -> torch.Tensor:
        return planes.movedim(1, -1).contiguous()

    def look_up(self, classes: torch.Tensor, table: np.ndarray) -> torch.Tensor:
        return self.from_numpy(table)[classes.int()]


class Resident:
    """Cases kept on a device as stored, within a budget; the least recently used ones go first.

    The case in use always stays, even if it alone is over the budget.
    """

    def __init__(self, place: torch.device, budget: float) -> None:
        self._place, self._budget = place, budget
        self._kept: OrderedDict[Hashable, tuple[_Volumes, int]] = OrderedDict()  # with its bytes
        self._lock = threading.Lock()
        self.bytes = 0

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()
            self.bytes = 0

    def get(self, voxels: Voxels, case: Hashable) -> _Volumes:
        with self._lock:
            if case not in self._kept:
                size = sum(part.nbytes for part in (voxels.image, voxels.label) if part is not None)
                while self._kept and self.bytes + size > self._budget:
                    self.bytes -= self._kept.popitem(last=False)[1][1]
                try:
                    self._kept[case] = _on_device(voxels, self._place, copy=True), size
                except torch.cuda.OutOfMemoryError as error:
                    raise torch.cuda.OutOfMemoryError(self._no_room(size)) from error
                self.bytes += size
            self._kept.move_to_end(case)
            return self._kept[case][0]

    def _no_room(self, size: int) -> str:
        text = (
            f"{self._place} has no room for a case of {size / 2**30:.2f} GiB, beside the "
            f"{self.bytes / 2**30:.2f} GiB of cases that it holds."
        )
        if bridge.tensorflow_takes_all(self._place.index or 0):
            return f"{text} TensorFlow claims nearly all its memory. {bridge.ADVICE}"
        return f"{text} Lower gpu_memory, or use engine='numba'."


def _on_device(voxels: Voxels, place: torch.device, copy: bool) -> _Volumes:
    def moved(volume: Any) -> Any:
        if isinstance(volume, Part):
            return Part(moved(volume.data), volume.corner, volume.shape)
        return torch.from_dlpack(volume).to(place, copy=copy)

    return moved(voxels.image), None if voxels.label is None else moved(voxels.label)


def _normalised(part: torch.Tensor, curve: Curve) -> torch.Tensor:
    values = part.to(torch.float32, copy=True)
    if curve.knots is not None:
        knots, levels = curve.knots
        mapped = torch.full_like(values, levels[0])
        for low, high, rise in zip(knots, knots[1:], np.diff(levels), strict=False):
            mapped += (values.clamp(low, high) - low) * (rise / max(high - low, 1e-30))
        return mapped
    result = (values.clamp(curve.low, curve.high) - curve.shift) * curve.scale
    return result.masked_fill_(values == 0, 0) if curve.keep_zero else result


def _cubic(coefficients: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    """Four taps along an axis are two linear look-ups (Sigg and Hadwiger, GPU Gems 2, 2005)."""
    low = grid.floor()
    t = grid - low
    s = 1 - t
    inner, outer = 2 / 3 - t * t * (1 + s) / 2, t**3 / 6
    near = inner + s**3 / 6
    sides = [(low + 1 + inner / near, near), (low + 3 + outer / (1 - near), 1 - near)]
    axes = 2 if len(coefficients) == 1 else 3
    values = torch.zeros_like(grid[..., 0])
    for picks in itertools.product(sides, repeat=axes):
        points = torch.zeros_like(grid)
        for axis, (position, _) in enumerate(picks):
            points[..., axis] = position[..., axis]
        weight = math.prod(share[..., axis] for axis, (_, share) in enumerate(picks))
        values += grid_sample_3d(coefficients[None], points)[0] * weight
    return values
