"""From a patch's number to its case and its plan."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

from segloader._core.probe import PLAN, Probe
from segloader.augment.augmentation import Augmentation
from segloader.augment.drawing import augmented
from segloader.cache.store import Store
from segloader.decoding.statistics import Voxels
from segloader.inference.assembly import Layout
from segloader.sampling.foreground import holding_foreground
from segloader.sampling.order import Order
from segloader.sampling.placement import Placement
from segloader.sampling.plan import PatchPlan, plan_on
from segloader.sampling.seeding import generator
from segloader.spec.classes import classes_of
from segloader.spec.lattice import Lattice
from segloader.spec.patch_spec import PatchSpec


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
    placements: dict[int, Placement] = field(default_factory=dict)

    def case(self, number: int) -> int:
        return self.order.case(number)

    def plan(self, number: int, case: int, voxels: Voxels, probe: Probe | None) -> PatchPlan:
        summary, placement = self.store.summaries[case], self.placements.get(case)
        if placement is None:
            placement = self.placements[case] = Placement(
                self.store.cases[case].id,
                summary,
                Lattice.of(summary.grid, self.spec.spacing),
                self.spec.shape,
                classes_of(self.spec),
                self.class_weights,
            )
        rng = generator(self.seed, b"patch", number)
        plan = placement.draw(voxels, self.order.is_foreground(number), rng)
        if probe:
            probe.lap(PLAN, "place patch")
        if self.recipe is not None:
            plan = augmented(plan, self.recipe, summary.channels, rng, probe)
        plan = holding_foreground(plan)
        if probe:
            probe.lap(PLAN, "keep foreground")
        return plan


class SlidingWindows:
    """The test loader's windows, numbered on from one case to the next."""

    def __init__(self, store: Store, layouts: Sequence[Layout], ndim: int) -> None:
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
