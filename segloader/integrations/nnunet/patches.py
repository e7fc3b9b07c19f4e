"""Where nnU-Net takes its patches from, and reading them.

It first cuts a *window* out of a case, larger than the patch, and then makes the patch from the
window's middle. A window may overhang the scan by as much as keeps an unturned patch inside.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from segloader._core.probe import Probe
from segloader.augment.augmentation import Augmentation, augmented
from segloader.augment.flip import Flip
from segloader.cache.store import Store
from segloader.decoding.summary import Voxels
from segloader.engines.numba_engine import NumbaEngine
from segloader.integrations.nnunet.preprocessed import OFFSET, RIM, rim_widths
from segloader.loaders.outputs import Outputs
from segloader.loaders.patch_reader import PatchReader, Planned
from segloader.sampling.plan import PatchPlan, moved, plan_on
from segloader.sampling.seeding import Uniforms, below
from segloader.spec.lattice import Lattice
from segloader.spec.patch_spec import PatchSpec

Counts = dict[int, int]
"""How many voxels of a case hold each of some codes."""


class Oversampling(NamedTuple):
    """Which patches are centred on foreground: the last `share` of each batch, or any by chance."""

    batch_size: int
    share: float
    by_chance: bool = False

    def picks(self, number: int, rng: Uniforms) -> bool:
        if self.by_chance:
            return rng.random() < self.share
        return number % self.batch_size >= round(self.batch_size * (1 - self.share))


class _Site(NamedTuple):
    """What a case offers. `annotated` is empty unless the data set has an ignore label."""

    lattice: Lattice
    first: list[int]  # the range of a window's corner along each axis
    last: list[int]
    foreground: list[Counts]
    annotated: Counts


@dataclass(frozen=True)
class WindowPlanner:
    """An endless stream of patches, each from any case with the same probability.

    Args:
        shape: The patch's, (z, y, x) or (y, x).
        window: The window's, likewise.
        foreground: The labels of each foreground class or region.
        ignore_label: If there is one, every patch is centred on a voxel that does not hold it.
        stream: Streams with the same seed and other names are independent.
    """

    store: Store
    shape: tuple[int, ...]
    window: tuple[int, ...]
    foreground: Sequence[Collection[int]]
    ignore_label: int | None
    oversampling: Oversampling
    recipe: Augmentation | None
    seed: int
    stream: bytes
    sites: dict[int, _Site] = field(default_factory=dict)

    def case(self, number: int) -> int:
        return below(len(self.store.cases), Uniforms.of(self.seed, self.stream + b" case", number))

    def plan(self, number: int, case: int, voxels: Voxels, probe: Probe | None) -> PatchPlan:
        site = self.sites.get(case) or self.sites.setdefault(case, self._site(case))
        rng = Uniforms.of(self.seed, self.stream + b" patch", number)
        sizes = list(zip((1, *self.window)[-3:], (1, *self.shape)[-3:], strict=True))
        start = self._window_corner(site, voxels, self.oversampling.picks(number, rng), rng)
        corner = [at + w // 2 - n // 2 for at, (w, n) in zip(start, sizes, strict=True)]
        plan = plan_on(site.lattice, self.store.cases[case].id, corner, self.shape)
        if self.recipe is not None:
            plan = augmented(plan, self.recipe, len(voxels.image), rng, probe)
        if is_interpolated(plan):  # it has the window's own centre, maybe half a voxel away
            plan = moved(plan, [(w % 2 - n % 2) / 2 for w, n in sizes])
        return plan

    def _window_corner(
        self, site: _Site, voxels: Voxels, on_foreground: bool, rng: Uniforms
    ) -> list[int]:
        counts = site.annotated
        if on_foreground and site.foreground:
            counts = site.foreground[below(len(site.foreground), rng)]
        if not counts:
            return [a + below(b - a + 1, rng) for a, b in zip(site.first, site.last, strict=True)]
        places = voxels.locations[_code_by_count(counts, rng)]
        _, height, width = site.lattice.shape
        rest, x = divmod(int(places[below(len(places), rng)]), width)
        # As in nnU-Net, only the near end holds the window back.
        axes = zip((*divmod(rest, height), x), (1, *self.window)[-3:], site.first, strict=True)
        return [max(at - size // 2, first) for at, size, first in axes]

    def _site(self, case: int) -> _Site:
        summary = self.store.summaries[case]
        first, last = [], []
        sizes = summary.grid.shape, (1, *self.window)[-3:], (1, *self.shape)[-3:]
        for kept, window, patch, rim in zip(*sizes, rim_widths(len(self.shape)), strict=True):
            overhang = (window - min(patch, kept - 2 * rim) + 1) // 2 - rim
            first.append(-overhang)
            last.append(kept + overhang - window)
        counts = dict(zip(summary.label_values, summary.label_counts, strict=True))
        groups = [
            {label + OFFSET: counts[label + OFFSET] for label in group if label + OFFSET in counts}
            for group in self.foreground
        ]
        annotated = {}
        if self.ignore_label is not None:
            unknown = RIM, self.ignore_label + OFFSET
            annotated = {code: n for code, n in counts.items() if code not in unknown}
        lattice = Lattice.of(summary.grid, None)
        return _Site(lattice, first, last, [group for group in groups if group], annotated)


def is_interpolated(plan: PatchPlan) -> bool:
    """Whether the patch is turned or zoomed."""
    return any(not isinstance(draw.step, Flip) for draw in plan.image_steps)


def _code_by_count(counts: Counts, rng: Uniforms) -> int:
    ends = list(accumulate(counts.values()))
    return list(counts)[bisect_right(ends, below(ends[-1], rng))]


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
