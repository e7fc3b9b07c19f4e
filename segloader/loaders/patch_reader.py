"""The whole way of a patch, from its number to its place in a batch's arrays."""

import math
import mmap
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from segloader._core.probe import CONVERT, LOAD, PLAN, SAMPLE, Probe
from segloader._core.process import keeping_denormals
from segloader._core.urls import is_url
from segloader._kernels.storage.paging import page_runs, will_need
from segloader.augment.running import margin_of, run_array_steps, run_sitk_steps, sitk_steps
from segloader.augment.step import step_failure
from segloader.cache.bricks import Bricks
from segloader.cache.store import BatchScope, Store, current_batch
from segloader.cases.case import files_of
from segloader.decoding.decode import is_blended
from segloader.decoding.summary import Voxels
from segloader.engines.base import SPLINE_MARGIN, Array, Engine, Labels
from segloader.engines.numba_engine import NumbaEngine
from segloader.images.grid import Grid
from segloader.images.scan import Scan
from segloader.loaders.outputs import Outputs, RenderedBatch
from segloader.loaders.parts import Wanted, read_parts, region_of
from segloader.loaders.planners import Planner, RandomPatches
from segloader.sampling.plan import Draw, PatchPlan, VoxelMap, swaps_of
from segloader.spec.classes import Classes, classes_of
from segloader.spec.normalisers import Curve
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import curves_of


class Planned(NamedTuple):
    case: int
    voxels: Voxels
    plan: PatchPlan


class _ImageBatch:
    """A batch's images. Each is made in planes, (channels, z, y, x), and ends with channels last.

    Where the engine can, all patches reuse one set of planes, which then stays in the CPU's
    cache. A channel's neighbouring slices lie together.
    """

    def __init__(
        self, engine: Engine, count: int, planes: tuple[int, ...], shape: tuple[int, ...]
    ) -> None:
        channels = math.prod(planes) // math.prod(shape)
        self._engine, self._shape = engine, (count, channels, *shape)
        self._reuses_planes = channels > 1 and not engine.keeps_planes
        self._planes = engine.empty((1 if self._reuses_planes else count, *planes), np.float32)
        if self._reuses_planes:
            self._out = engine.empty((count, *shape, channels), np.float32)
        self.arrays = [self._planes, self._out] if self._reuses_planes else [self._planes]

    def planes(self, place: int) -> Array:
        return self._planes[0 if self._reuses_planes else place]

    def close(self, place: int, probe: Probe | None) -> None:
        if self._reuses_planes:
            self._engine.interleave(self._planes, self._out[place])
            if probe:
                probe.lap(CONVERT, "channels last")

    def batch(self) -> Array:
        if self._reuses_planes:
            return self._out
        return self._engine.channels_last(self._planes.reshape(self._shape))


def _swapped(table: np.ndarray, swaps: Sequence[tuple[int, int]]) -> np.ndarray:
    for a, b in swaps:
        table = np.where(table == a, b, np.where(table == b, a, table))
    return table


ASK = "ask for pages"  # the step's name in a profile
_SMALL = 2**18  # bytes that the system reads in a piece or two anyway
_GAP = 2**14  # bytes between two runs that are quicker to read than to pass over
_CREDIT = 4  # batches for which paging stays on after each one that read from disk
_MOST_CREDIT = 32
_QUICK = 5e-4  # seconds; after a quicker batch, the next is not worth a system call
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
    """Asks the system for just the rows that a patch needs, while batches read from disk.

    Left alone, the system reads a mapped file piece by piece as it is touched, with much that lies
    round each piece. A plan names all its rows beforehand. A row that is missed is read as usual.
    """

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
            self._left = (
                min(self._left + _CREDIT, _MOST_CREDIT) if is_cold else max(self._left - 1, 0)
            )
            self.is_on = self._left > 0
        self._was_quick = not self.is_on and perf_counter() - began < _QUICK

    def ask(self, voxels: Voxels, plan: PatchPlan, spec: PatchSpec, boxed: bool) -> None:
        if voxels.in_memory and voxels.image.nbytes > _SMALL:
            will_need(pages_of(voxels, plan, spec, boxed))

    def ask_for_bricks(self, wanted: Iterable[Wanted]) -> None:
        both = [(volume, one.region) for one in wanted for volume in (one.image, one.label)]
        pages = [volume.pages(region) for volume, region in both if isinstance(volume, Bricks)]
        for _ in range(2):  # every index, and then the bricks that they point to
            for runs in map(next, pages):
                will_need(runs)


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
    assert isinstance(voxels.image, np.ndarray) and isinstance(voxels.label, np.ndarray | None)
    arrays = [*voxels.image, *([] if voxels.label is None else [voxels.label])]
    volumes = np.array([(array.ctypes.data, array.itemsize) for array in arrays], np.int64)
    where = tuple(map(float, centre)), np.ascontiguousarray(edges), tuple(map(float, reach))
    return page_runs(volumes, extent, *where, mmap.PAGESIZE, gap)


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
    def read(self, numbers: Sequence[int], since: float = math.inf, stride: int = 0) -> list[Array]:
        """A batch's arrays, as the engine holds them, in the order of the outputs' slots.

        A stream passes the time at which it began, so that it checks each cache entry only once.
        If its numbers are consecutive, it also passes the `stride` from one batch to its next.
        """
        before, probe = self.pager.before_batch(), self.probe
        with BatchScope(since):
            arrays = (
                probe.batch(self._read, numbers, stride) if probe else self._read(numbers, stride)
            )
        if self._is_worth_paging:
            self.pager.after_batch(before)
        return arrays

    @cached_property
    def _is_worth_paging(self) -> bool:
        """Otherwise a read from disk is of something else, such as a kernel."""
        sizes = (
            math.prod(s.grid.shape) * s.channels * s.dtype.itemsize for s in self.store.summaries
        )
        return self.store.settings["cache"] is not False and max(sizes) > _SMALL

    def _read(self, numbers: Sequence[int], stride: int) -> list[Array]:
        engine = self.engine.for_one_batch(self.probe)
        patches = [self.planned(number) for number in numbers]
        made = self._rendered(patches, engine)
        if self.outputs is None:
            engine.finish()
            return [made[0]]
        cases, plans = [patch.case for patch in patches], [patch.plan for patch in patches]
        return self._completed(
            numbers, cases, plans, made, self.outputs.labels(made[2], engine), engine
        )

    def _completed(
        self,
        numbers: Sequence[int],
        cases: list[int],
        plans: list[PatchPlan] | None,
        made: tuple[Array, Array, Array],
        labels: list[Array],
        engine: Engine,
    ) -> list[Array]:
        """All of a labelled batch's arrays. Without `plans`, they are made if a target asks."""

        def all_plans() -> list[PatchPlan]:
            nonlocal plans
            return (plans := plans or [self.planned(number).plan for number in numbers])

        def view(name: str, aligned: bool) -> Array:
            assert isinstance(self.planner, RandomPatches)
            again = [
                Planned(case, voxels, self.planner.view(number, case, voxels, name, aligned))
                for number, case, voxels in zip(
                    numbers, cases, map(self.store.open, cases), strict=True
                )
            ]
            return self._rendered(list(map(self._paged, again)), engine)[0]

        assert self.outputs is not None
        arrays = self.outputs.arrays(RenderedBatch(cases, all_plans, *made, engine, view), labels)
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

    def _rendered(self, patches: list[Planned], engine: Engine) -> tuple[Array, Array, Array]:
        """The images, those before the array steps, and the classes; None if not wanted.

        They are whole after the engine's `finish`.
        """
        count, shape, probe = len(patches), patches[0].plan.shape, self.probe
        (images, classes), clean = self._allocate(engine, count, shape), None
        if self.outputs and self.outputs.needs_clean_image:
            clean = _ImageBatch(engine, count, self._planes(shape), shape)
        if probe:
            probe.lap(CONVERT, "allocate")
        self._render(dict(enumerate(patches)), engine, images, classes, clean)
        made = images.batch(), clean and clean.batch(), classes
        if probe:
            probe.lap(CONVERT, "channels last")
        return made

    def _planes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A patch's channels, z, y and x. In 2D, z holds the context."""
        return self.store.summaries[0].channels, *(2 * self.spec.context + 1, *shape)[-3:]

    def _allocate(
        self, engine: Engine, count: int, shape: tuple[int, ...]
    ) -> tuple[_ImageBatch, Array]:
        images = _ImageBatch(engine, count, self._planes(shape), shape)
        return images, self.outputs and engine.empty((count, *shape), self._classes.dtype)

    def _render(
        self,
        patches: dict[int, Planned],
        engine: Engine,
        images: _ImageBatch,
        classes: Array,
        clean: _ImageBatch | None = None,
    ) -> None:
        """Each patch into its place in the batch."""
        parts, probe = self._parts(patches, tuple(images.planes(0).shape[1:])), self.probe
        for place, patch in patches.items():
            image, label = images.planes(place), None if classes is None else classes[place]
            self._sample(engine, patch, image, label, parts.get(place))
            if clean is not None:
                engine.finish()
                clean.planes(place)[...] = image
                clean.close(place, probe)
            curves = self._curves(patch.case)
            run_array_steps(patch.plan, image, curves, label, self._highest, engine, probe)
            images.close(place, probe)

    def _parts(self, patches: dict[int, Planned], shape: tuple[int, ...]) -> dict[int, Voxels]:
        """By place in the batch, what the patches read of voxels that are not in memory."""
        items = patches.items()
        wanted = {n: self._wanted(one, shape) for n, one in items if not one.voxels.in_memory}
        if not wanted:
            return {}
        if self.pager.is_on:
            self.pager.ask_for_bricks(wanted.values())
        parts = read_parts(list(wanted.values()), self.engine)
        if self.probe:
            self.probe.lap(LOAD, "read boxes")
        return {place: Voxels(*part, {}) for place, part in zip(wanted, parts, strict=True)}

    def _wanted(self, patch: Planned, shape: tuple[int, ...]) -> Wanted:
        (case, voxels, plan), cubic = patch, self.spec.interpolation == "cubic"
        summary, steps = self.store.summaries[case], sitk_steps(plan)
        margin = sum(margin_of(draw.step) for draw in steps) if steps else None
        middle = round(plan.centre[0]) if plan.ndim == 2 else None
        region = region_of(VoxelMap.of(plan), middle, shape, summary.grid.shape, cubic, margin)
        label = voxels.label if self.outputs or steps else None
        return Wanted(plan.case, region, voxels.image, label, summary.label_box)

    @cached_property
    def reads_remotely(self) -> bool:
        pairs = zip(self.store.cases, self.store.summaries, strict=True)
        return any(one.in_place and any(map(is_url, files_of(case))) for case, one in pairs)

    def expect(self, numbers: Sequence[int]) -> None:
        """Have servers begin on these patches. What fails here does so again when they are made."""
        with suppress(Exception):
            for number in numbers:
                if self.store.summaries[case := self.planner.case(number)].in_place:
                    voxels = self.store.open(case)
                    plan = self.planner.plan(number, case, voxels, None)
                    self._wanted(Planned(case, voxels, plan), self._planes(plan.shape)[1:]).expect()

    @cached_property
    def _classes(self) -> Classes:
        return classes_of(self.spec)

    @cached_property
    def _highest(self) -> int:
        """Ignored voxels hold one class more than there are."""
        return self.spec.num_classes - (not (self.outputs and self.outputs.ignores))

    @cached_property
    def _is_partial(self) -> bool:
        return self.outputs is not None and self.outputs.labelled is not None

    def _table(self, case: int) -> np.ndarray:
        """The class of each number in a case's label, without those that it is said to lack."""
        table = self._classes.table(self.store.summaries[case])
        if self.outputs is None or self.outputs.labelled is None:
            return table
        return table * np.append(self.outputs.labelled[case], True)[table]

    def _label_table(self, case: int, swaps: Sequence[tuple[int, int]]) -> np.ndarray | None:
        """`_table` with a patch's swaps; None if the numbers are the classes."""
        is_indexed = self.store.summaries[case].label_is_indexed
        if swaps or self._classes.renumbers or is_indexed or self._is_partial:
            return _swapped(self._table(case), swaps)
        return None

    def _curves(self, case: int) -> tuple[Curve, ...]:
        if (curves := self.curves.get(case)) is None:
            curves = self.curves[case] = curves_of(self.spec, self.store, case)
        return curves

    def _sample(
        self, engine: Engine, patch: Planned, planes: Array, classes: Array, part: Voxels | None
    ) -> None:
        """Interpolate one patch into `planes`, and its label into `classes` unless that is None."""
        case, voxels, plan = patch = patch._replace(voxels=part) if part else patch
        summary, curves = self.store.summaries[case], self._curves(case)
        mapping = VoxelMap.of(plan)
        middle = round(plan.centre[0]) if len(plan.shape) == 2 else None
        swaps, box, table = swaps_of(plan), summary.label_box, None
        if classes is not None and voxels.label is None:
            classes[...], classes = self._classes.count, None  # nobody labelled any of it
        if steps := sitk_steps(plan):
            voxels, mapping, middle = self._stepped(steps, patch, mapping, middle)
            box = tuple(edge for size in voxels.image.shape[1:] for edge in (0, size))
            if swaps or not self._classes.fits_a_byte:
                table = np.arange(max(self._classes.count + 1, 256), dtype=self._classes.dtype)
                table = _swapped(table, swaps)
        elif classes is not None:
            table = self._label_table(case, swaps)
        image, codes = engine.volumes(voxels, None if steps or part else case)
        if self.probe:
            self.probe.lap(LOAD, "open case")
        labels = None if classes is None else Labels(codes, table, classes, box)
        cubic = self.spec.interpolation == "cubic"
        engine.sample(mapping, middle, image, curves, cubic, planes, labels)
        if self.probe:
            self.probe.lap(SAMPLE, "interpolate")

    def _stepped(
        self, steps: list[Draw], patch: Planned, mapping: VoxelMap, middle: int | None
    ) -> tuple[Voxels, VoxelMap, int | None]:
        """The part of the scan that a patch reads, after the SimpleITK steps, with classes.

        Also returns the map and a 2D patch's `middle` slice, both within that part.
        """
        voxels, summary = patch.voxels, self.store.summaries[patch.case]
        margin, grid = sum(margin_of(draw.step) for draw in steps), summary.grid
        reach = SPLINE_MARGIN if self.spec.interpolation == "cubic" else 1
        box = mapping.box((1, *patch.plan.shape)[-3:], grid.shape, reach + margin)
        if middle is None:
            mapping = mapping.within(box)
        else:
            mapping, reach = mapping.within([slice(0, 1), *box[1:]]), self.spec.context + margin
            box[0] = slice(max(middle - reach, 0), middle + reach + 1)
            middle -= box[0].start
        image = voxels.image[:, *box]
        origin = (grid.affine @ [*(side.start for side in box), 1])[:3]
        flat = summary.file_ndim == 2 and grid.shape[0] == 1
        part = Scan(image, Grid(image.shape[1:], grid.spacing, origin, grid.direction), 3 - flat)
        if voxels.label is None:
            classes = np.full(image.shape[1:], self._classes.count, self._classes.dtype)
        else:
            classes = self._table(patch.case)[voxels.label[*box]]
        classes = classes if self._classes.fits_a_byte else classes.astype(np.uint16)
        image, classes = run_sitk_steps(
            steps, patch.plan.case, part, classes, self._highest, self.probe
        )
        masks = [n for n, curve in enumerate(self.curves[patch.case]) if curve.nearest]
        if masks and is_blended(part.voxels[masks], image[masks]):
            cause = ValueError(
                "a Mask channel has come back with fractions. Leave it as it is, or resample it "
                "by nearest voxel."
            )
            raise step_failure(steps[-1].step, patch.plan.case, cause)
        image[list(summary.absent)] = 0
        image.flags.writeable = classes.flags.writeable = False  # as the kernels were compiled
        return Voxels(image, classes, {}), mapping, middle
