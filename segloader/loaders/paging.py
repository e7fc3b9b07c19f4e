"""Reading from disk just what a patch needs, while the cache is not in memory.

Left alone, the system reads a mapped file as it is touched: one piece after another, each with
much that lies round it. A plan says beforehand which rows will be touched, so all can be asked
for at once. It is only advice. Whatever it misses is still read in the usual way.
"""

import mmap
import sys
from time import perf_counter
from typing import Any

import numpy as np

from segloader._kernels.paging import page_runs, will_need
from segloader.augment.running import margin_of, sitk_steps
from segloader.decoding.statistics import Voxels
from segloader.engines.base import SPLINE_MARGIN
from segloader.sampling.plan import PatchPlan, VoxelMap
from segloader.spec.patch_spec import PatchSpec

ASK = "ask for pages"  # the step, as the profiler hears of it
_SMALL = 2**18  # bytes that the system reads in a piece or two anyway
_GAP = 2**14  # bytes between two runs that are quicker to read than to pass over
_CREDIT = 4  # further batches that are asked for, for each that read from disk: one may be chance
_PATIENCE = 32  # and at most
_QUICK = 5e-4  # seconds for a batch, below which the next is not worth the cost of watching
_NEIGHBOURS = 1.01  # voxels that linear interpolation reaches, with room for rounding
_Before = tuple[float, tuple[int, int] | None]

if sys.platform != "win32" and hasattr(mmap, "MADV_WILLNEED"):
    import resource

    def _reading() -> tuple[int, int]:
        """This thread's bytes from disk, and its waits for a page. Not all disks count bytes."""
        used = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
        return used.ru_inblock * 512, used.ru_majflt

else:

    def _reading() -> tuple[int, int]:
        return 0, 0


class Pager:
    """Asks for patches' pages for as long as batches are seen to read from disk."""

    def __init__(self) -> None:
        self.is_on, self._left, self._was_quick = False, 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Pager, ()

    def before_batch(self) -> _Before:
        return perf_counter(), None if self._was_quick else _reading()

    def after_batch(self, before: _Before) -> None:
        began, reading = before
        if reading:
            read, waits = _reading()
            is_cold = read - reading[0] >= _SMALL or waits - reading[1] > 1
            self._left = min(self._left + _CREDIT, _PATIENCE) if is_cold else max(self._left - 1, 0)
            self.is_on = self._left > 0
        self._was_quick = not self.is_on and perf_counter() - began < _QUICK

    def ask(self, voxels: Voxels, plan: PatchPlan, spec: PatchSpec, boxed: bool) -> None:
        if voxels.image.nbytes > _SMALL:
            will_need(pages_of(voxels, plan, spec, boxed))


def pages_of(
    voxels: Voxels, plan: PatchPlan, spec: PatchSpec, boxed: bool, gap: int = _GAP
) -> np.ndarray:
    """The addresses that a patch reads, as rows of a start and a stop.

    `boxed` says that it is made from a copy of the whole box round it, as it also is with cubic
    interpolation or SimpleITK steps.
    """
    mapping, shape, extent = VoxelMap.of(plan), (1, *plan.shape)[-3:], voxels.image.shape[1:]
    steps, cubic = sitk_steps(plan), spec.interpolation == "cubic"
    margin = sum(margin_of(draw.step) for draw in steps)
    if boxed or cubic or steps:
        box = mapping.box(shape, extent, margin + (SPLINE_MARGIN if cubic else 1))
        centre = [(side.start + side.stop - 1) / 2 for side in box]
        edges, reach = np.zeros((3, 3)), [(side.stop - side.start - 1) / 2 for side in box]
    else:
        centre, edges = list(plan.centre), mapping.affine[:, :3] * (np.array(shape) - 1)
        reach = (_NEIGHBOURS + mapping.reach()).tolist()
    if plan.ndim == 2:
        centre[0], reach[0] = round(plan.centre[0]), spec.context + margin
    arrays = [*voxels.image, *([] if voxels.label is None else [voxels.label])]
    volumes = np.array([(array.ctypes.data, array.itemsize) for array in arrays], np.int64)
    where = tuple(map(float, centre)), np.ascontiguousarray(edges), tuple(map(float, reach))
    return page_runs(volumes, extent, *where, mmap.PAGESIZE, gap)
