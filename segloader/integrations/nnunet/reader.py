"""From patch numbers to images with channels first, and their labels' codes."""

import math
from collections.abc import Sequence

import numpy as np

from segloader.decoding.statistics import Voxels
from segloader.engines.numba_engine import NumbaEngine
from segloader.integrations.nnunet.planner import WindowPlanner, is_interpolated
from segloader.integrations.nnunet.preprocessed import OFFSET, RIM
from segloader.loaders.outputs import Outputs
from segloader.loaders.patch_reader import PatchReader, Planned
from segloader.sampling.plan import PatchPlan, moved
from segloader.spec.patch_spec import PatchSpec


class _PlanarEngine(NumbaEngine):
    """Leaves channels in planes, as torch wants them, and only shows them as the last axis."""

    keeps_planes = True

    def channels_last(self, planes: np.ndarray) -> np.ndarray:
        return np.moveaxis(planes, 1, -1)


class WindowReader(PatchReader):
    """As in nnU-Net, a turned or zoomed patch is blank where it reaches beyond its window."""

    planner: WindowPlanner

    @classmethod
    def of(cls, planner: WindowPlanner, highest_label: int) -> "WindowReader":
        store, codes = planner.store, highest_label + OFFSET + 1
        spec = PatchSpec(planner.shape, codes, normalize=None, orientation=None, labels="sparse")
        outputs = Outputs(spec, (*spec.shape, store.summaries[0].channels), store, None)
        return cls(store, spec, _PlanarEngine(), planner, outputs)

    def images_and_codes(self, numbers: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """(patches, channels, *shape) and (patches, *shape)."""
        images, codes = self.read(numbers)
        return np.moveaxis(images, -1, 1), codes

    def planned(self, number: int) -> Planned:
        case, voxels, plan = patch = super().planned(number)
        if not is_interpolated(plan):
            return patch
        box, edges = _cut_by_window(plan, self.planner.window, voxels.image.shape[1:])
        if not edges:
            return patch
        assert voxels.label is not None
        image, codes = voxels.image[:, *box].copy(), voxels.label[*box].copy()
        for axis, end in edges:
            image.swapaxes(0, axis)[end], codes.swapaxes(0, axis)[end] = 0, RIM
        image.flags.writeable = codes.flags.writeable = False  # as the kernels were compiled
        # No stored code is 0, so the case's label box starts at 0 and holds any part of it.
        return Planned(case, Voxels(image, codes, {}), moved(plan, [-side.start for side in box]))


def _cut_by_window(
    plan: PatchPlan, window: tuple[int, ...], extent: tuple[int, ...]
) -> tuple[list[slice], list[tuple[int, int]]]:
    """The part of the scan that a patch reads, up to a rim round its window.

    With it come the part's faces that are that rim, each as an axis and the index 0 or -1.
    """
    box = [slice(round(plan.centre[0]), round(plan.centre[0]) + 1)] if plan.ndim == 2 else []
    edges = []
    for axis in range(-plan.ndim, 0):
        centre, steps = plan.centre[axis], zip(plan.matrix[axis], plan.shape, strict=True)
        reach = sum(abs(step) * (n - 1) / 2 for step, n in steps)
        low = max(math.floor(centre - reach), 0)
        high = min(math.ceil(centre + reach), extent[axis] - 1)
        before, after = (round(centre + side * (window[axis] + 1) / 2) for side in (-1, 1))
        edges += [(axis, 0)] * (before >= low) + [(axis, -1)] * (after <= high)
        box.append(slice(max(low, before), min(high, after) + 1))
    return box, edges
