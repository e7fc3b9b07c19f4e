"""The whole way of a patch, from its number to its place in a batch's arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from segloader._core.probe import CONVERT, LOAD, PLAN, Probe
from segloader._core.process import keeping_denormals
from segloader.cache.store import BatchScope, Store, current_batch
from segloader.engines.base import Array, Engine
from segloader.engines.numba_engine import NumbaEngine
from segloader.loaders.heads import Made
from segloader.loaders.outputs import Outputs
from segloader.loaders.paging import ASK, Pager
from segloader.loaders.planners import Planner, RandomPatches
from segloader.loaders.rendering import Planned, Renderer
from segloader.spec.normalisers import Curve
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import curves_of


@dataclass(frozen=True)
class PatchReader:
    """Makes the patches with the given numbers. Any thread may call it, and it has no position.

    Without `outputs` it makes images alone. The profiler works on a copy with a `probe`.
    """

    store: Store
    spec: PatchSpec
    engine: Engine
    planner: Planner
    outputs: Outputs | None
    probe: Probe | None = None
    curves: dict[int, tuple[Curve, ...]] = field(default_factory=dict)
    pager: Pager = field(default_factory=Pager)

    def planned(self, number: int) -> Planned:
        probe, case = self.probe, self.planner.case(number)
        if probe:
            probe.lap(PLAN, "choose case")
        voxels = self.store.open(case)
        if probe:
            probe.lap(LOAD, "open case")
        patch = Planned(case, voxels, self.planner.plan(number, case, voxels, probe))
        return self._paged(patch) if self.pager.is_on else patch

    @keeping_denormals
    def read(self, numbers: Sequence[int], since: float = math.inf) -> list[Array]:
        """A batch's arrays, as the engine holds them, in the order of the outputs' slots.

        A stream passes the time at which it began, so that it checks each cache entry only once.
        """
        before = self.pager.before_batch()
        with BatchScope(since):
            arrays = self.probe.batch(self._read, numbers) if self.probe else self._read(numbers)
        self.pager.after_batch(before)
        return arrays

    def _read(self, numbers: Sequence[int]) -> list[Array]:
        engine = self.engine.for_one_batch(self.probe)
        patches = [self.planned(number) for number in numbers]
        image, clean, classes = self._renderer.render(patches, engine)
        if self.outputs is None:
            engine.finish()
            return [image]

        def view(name: str, aligned: bool) -> Array:
            assert isinstance(self.planner, RandomPatches)
            again = [
                Planned(case, voxels, self.planner.view(number, case, voxels, name, aligned))
                for number, (case, voxels, _) in zip(numbers, patches, strict=True)
            ]
            return self._renderer.render(list(map(self._paged, again)), engine)[0]

        cases, plans = [patch.case for patch in patches], [patch.plan for patch in patches]
        arrays = self.outputs.arrays(Made(cases, plans, image, clean, classes, engine, view))
        engine.finish()
        if self.probe:
            self.probe.lap(CONVERT, "encode labels")
        return arrays

    def _paged(self, patch: Planned) -> Planned:
        """Have the disk begin on the patch. Windows, and a device's engine, read whole cases."""
        if self.pager.is_on and self.outputs and self.engine.device is None and current_batch():
            boxed = (
                not isinstance(self.engine, NumbaEngine)
                or not isinstance(self.planner, RandomPatches)
                or any(curve.knots for curve in curves_of(self.spec, self.store, patch.case))
            )
            self.pager.ask(patch.voxels, patch.plan, self.spec, boxed)
            if self.probe:
                self.probe.lap(LOAD, ASK)
        return patch

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.store, self.spec, self.outputs, self.probe, self.curves)
