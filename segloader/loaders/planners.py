"""From a patch's number to its case and its plan."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from segloader._core.columns import columns_of
from segloader._core.probe import PLAN, Probe
from segloader.augment.augmentation import Augmentation, augmented, moved_together
from segloader.cache.store import Store
from segloader.decoding.summary import Voxels
from segloader.images.grid import Grid
from segloader.sampling.order import Order
from segloader.sampling.placement import Placement, holding_foreground, placed
from segloader.sampling.plan import PatchPlan, changed, plan_on
from segloader.sampling.seeding import Uniforms
from segloader.spec.classes import Classes, classes_of
from segloader.spec.lattice import Box, Lattice, lattice_for
from segloader.spec.normalisers import Mask
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import channel_normalisers

if TYPE_CHECKING:  # it brings SciPy, which training does without
    from segloader.inference.predict.stitching import Layout

T = TypeVar("T")
_REMEMBERED = 2**16  # cases' placements, and lattices, of a kilobyte or two each
_VOXEL, _CORNER, _STEPS = range(3)  # branches of a patch's generator


class Planner(Protocol):
    """Both methods are pure functions of the number. Cases go by their place in the store."""

    def case(self, number: int) -> int: ...
    def plan(self, number: int, case: int, voxels: Voxels, probe: Probe | None) -> PatchPlan: ...


@dataclass(frozen=True)
class RandomPatches:
    """The endless stream of the train and validation loaders."""

    store: Store
    spec: PatchSpec
    order: Order
    seed: int
    class_weights: Mapping[int, float]
    recipe: Augmentation | None
    boxes: Sequence[Box | None] | None = None
    labelled: np.ndarray | None = None
    placements: dict[int, Placement] = field(default_factory=dict)
    lattices: dict[object, Lattice] = field(default_factory=dict)

    def case(self, number: int) -> int:
        return self.order.case(number)

    def plan(self, number: int, case: int, voxels: Voxels, probe: Probe | None) -> PatchPlan:
        rng = Uniforms.of(self.seed, b"patch", number)
        plan = self._placed(number, case, voxels, rng)
        if probe:
            probe.lap(PLAN, "place patch")
        plan = holding_foreground(self._augmented(plan, case, rng.branch(_STEPS), probe))
        if probe:
            probe.lap(PLAN, "keep foreground")
        return plan

    def plan_together(
        self,
        numbers: np.ndarray,
        opened: Mapping[int, Voxels],
        index: np.ndarray,
        probe: Probe | None,
    ) -> tuple[PatchPlan, Uniforms, np.ndarray]:
        """`plan` for a column of numbers, up to the array steps. `index` counts in `opened`.

        Also returns the generator for those, and the patches that must be planned one by one,
        apart from those whose voxels are not in memory.
        """
        rng = Uniforms.of(self.seed, b"patch", numbers.astype(np.uint64))
        placements, volumes = list(map(self._placement, opened)), list(opened.values())
        *flat, is_partial = columns_of((one.numbers for one in placements), index)
        lattice = Lattice(*(tuple(flat[k : k + 3]) for k in range(0, 12, 3)))
        is_foreground, is_left = self.order.is_foreground(numbers), np.zeros(len(numbers), bool)
        found, own = np.zeros((5, len(numbers)), np.int64), rng.branch(_VOXEL)
        held: list[tuple[int, ...] | None] = [None] * len(numbers)
        places, on_class = index.tolist(), is_foreground.tolist()
        for row in np.flatnonzero(is_foreground | is_partial).tolist():
            placement, voxels = placements[places[row]], volumes[places[row]]
            if drawn := voxels.in_memory and placement.voxel(voxels, on_class[row], own.row(row)):
                found[:, row], held[row] = (
                    (*drawn[0], drawn[1], True),
                    drawn[0] if drawn[1] else None,
                )
        voxel, is_held, is_found = tuple(found[:3]), found[3] > 0, found[4] > 0
        plan = placed(lattice, "", self.spec.shape, voxel, is_found, rng.branch(_CORNER))
        names = [self.store.cases[case].id for case in opened]
        plan = changed(plan, case=list(map(names.__getitem__, places)), foreground=held)
        if probe:
            probe.lap(PLAN, "place patch")
        if self.recipe is not None:
            plan, is_left = moved_together(plan, self.recipe, rng.branch(_STEPS), probe)
        if is_held.any():
            plan = holding_foreground(changed(plan, foreground=voxel), is_held)
        if probe:
            probe.lap(PLAN, "keep foreground")
        return plan, rng.branch(_STEPS), is_left

    def view(self, number: int, case: int, voxels: Voxels, name: str, aligned: bool) -> PatchPlan:
        """The plan of another view of that patch, whose draws go by its name."""
        plan = self._placed(number, case, voxels, Uniforms.of(self.seed, b"patch", number))
        rng = Uniforms.of(self.seed, b"view " + name.encode(errors="replace"), number)
        plan = self._augmented(plan, case, rng, None)
        if aligned:
            return changed(self.plan(number, case, voxels, None), array_steps=plan.array_steps)
        return holding_foreground(plan)

    def _placed(self, number: int, case: int, voxels: Voxels, rng: Uniforms) -> PatchPlan:
        placement, name = self._placement(case), self.store.cases[case].id
        drawn = placement.voxel(voxels, self.order.is_foreground(number), rng.branch(_VOXEL))
        voxel, is_held = drawn or ((0, 0, 0), False)
        plan = placed(
            placement.lattice, name, self.spec.shape, voxel, bool(drawn), rng.branch(_CORNER)
        )
        return changed(plan, foreground=voxel) if is_held else plan

    def _placement(self, case: int) -> Placement:
        return self.placements.get(case) or remember(
            self.placements, case, self._new_placement(case)
        )

    def _new_placement(self, case: int) -> Placement:
        summary, box = self.store.summaries[case], self.boxes[case] if self.boxes else None
        weights = self.class_weights
        if self.labelled is not None:
            lacking = np.flatnonzero(~self.labelled[case]).tolist()
            weights = {**weights, **dict.fromkeys(lacking, 0.0)}
        return Placement(
            summary,
            lattice_for(self.spec, summary.grid, box) if box else self._lattice(summary.grid),
            self._classes,
            weights,
            box=box,
            resized=self.spec.resize is not None,
        )

    def _lattice(self, grid: Grid) -> Lattice:
        """Pictures mostly share one."""
        key = grid.shape, grid.spacing
        return self.lattices.get(key) or remember(self.lattices, key, lattice_for(self.spec, grid))

    @cached_property
    def _classes(self) -> Classes:
        return classes_of(self.spec)

    def _augmented(
        self, plan: PatchPlan, case: int, rng: Uniforms, probe: Probe | None
    ) -> PatchPlan:
        if self.recipe is None:
            return plan
        summary = self.store.summaries[case]
        fixed = {*self._masks, *summary.absent} if summary.absent else self._masks
        return augmented(plan, self.recipe, summary.channels, rng, probe, fixed)

    @cached_property
    def _masks(self) -> list[int]:
        normalisers = channel_normalisers(self.spec, self.store)
        return [n for n, normaliser in enumerate(normalisers) if isinstance(normaliser, Mask)]


def remember(memory: dict[Any, T], key: object, value: T) -> T:
    if len(memory) >= _REMEMBERED:
        memory.clear()
    memory[key] = value
    return value


class SlidingWindows:
    """The test loader's windows, numbered on from one case to the next."""

    def __init__(self, store: Store, layouts: Sequence["Layout"], ndim: int) -> None:
        self._store, self._layouts, self._ndim = store, layouts, ndim
        self._firsts = [0, *accumulate(len(layout.windows) for layout in layouts)]

    def numbers(self, case: int) -> range:
        return range(self._firsts[case], self._firsts[case + 1])

    def shape(self, case: int) -> tuple[int, ...]:
        return self._layouts[case].windows.shape[-self._ndim :]

    def case(self, number: int) -> int:
        return bisect(self._firsts, number) - 1

    def plan(self, number: int, case: int, voxels: Voxels, probe: Probe | None) -> PatchPlan:
        layout = self._layouts[case]
        corner = layout.windows.corner(number - self._firsts[case])
        plan = plan_on(layout.lattice, self._store.cases[case].id, corner, self.shape(case))
        if probe:
            probe.lap(PLAN, "place window")
        return plan
