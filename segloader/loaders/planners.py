"""From a patch's number to its case and its plan."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import numpy as np

from segloader._core.probe import PLAN, Probe
from segloader.augment.augmentation import Augmentation, augmented
from segloader.cache.store import Store
from segloader.decoding.summary import Voxels
from segloader.images.grid import Grid
from segloader.inference.predict.stitching import Layout
from segloader.sampling.order import Order
from segloader.sampling.placement import Placement, holding_foreground
from segloader.sampling.plan import PatchPlan, changed, plan_on
from segloader.sampling.seeding import generator
from segloader.spec.classes import Classes, classes_of
from segloader.spec.lattice import Box, Lattice, lattice_for
from segloader.spec.normalisers import Mask
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import channel_normalisers

T = TypeVar("T")
_REMEMBERED = 2**16  # cases' placements, and lattices, of a kilobyte or two each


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
        rng = generator(self.seed, b"patch", number)
        plan = self._placed(number, case, voxels, rng)
        if probe:
            probe.lap(PLAN, "place patch")
        plan = holding_foreground(self._augmented(plan, case, rng, probe))
        if probe:
            probe.lap(PLAN, "keep foreground")
        return plan

    def view(self, number: int, case: int, voxels: Voxels, name: str, aligned: bool) -> PatchPlan:
        """The plan of another view of that patch, whose draws go by its name."""
        plan = self._placed(number, case, voxels, generator(self.seed, b"patch", number))
        rng = generator(self.seed, b"view " + name.encode(errors="replace"), number)
        plan = self._augmented(plan, case, rng, None)
        if aligned:
            return changed(self.plan(number, case, voxels, None), array_steps=plan.array_steps)
        return holding_foreground(plan)

    def _placed(
        self, number: int, case: int, voxels: Voxels, rng: np.random.Generator
    ) -> PatchPlan:
        placement = self.placements.get(case) or _remember(
            self.placements, case, self._placement(case)
        )
        return placement.draw(voxels, self.order.is_foreground(number), rng)

    def _placement(self, case: int) -> Placement:
        summary, box = self.store.summaries[case], self.boxes[case] if self.boxes else None
        weights = self.class_weights
        if self.labelled is not None:
            lacking = np.flatnonzero(~self.labelled[case]).tolist()
            weights = {**weights, **dict.fromkeys(lacking, 0.0)}
        return Placement(
            self.store.cases[case].id,
            summary,
            lattice_for(self.spec, summary.grid, box) if box else self._lattice(summary.grid),
            self.spec.shape,
            self._classes,
            weights,
            box=box,
            resized=self.spec.resize is not None,
        )

    def _lattice(self, grid: Grid) -> Lattice:
        """Pictures mostly share one."""
        key = grid.shape, grid.spacing
        return self.lattices.get(key) or _remember(self.lattices, key, lattice_for(self.spec, grid))

    @cached_property
    def _classes(self) -> Classes:
        return classes_of(self.spec)

    def _augmented(
        self, plan: PatchPlan, case: int, rng: np.random.Generator, probe: Probe | None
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


def _remember(memory: dict[Any, T], key: object, value: T) -> T:
    if len(memory) >= _REMEMBERED:
        memory.clear()
    memory[key] = value
    return value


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
