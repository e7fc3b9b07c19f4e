"""A stream's batches, planned a block of many patches at a time.

The code that plans one patch and queues its jobs runs once for a block, on columns of numbers, and
is recorded as a table. A batch is then one call without the GIL. Its patches are the same, bit for
bit, as those that are made one by one, which is the way of any patch that a table cannot hold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain
from operator import add
from typing import Any, NamedTuple

import numpy as np

from segloader._core.columns import columns_of, rounded
from segloader._core.probe import CONVERT, LOAD, PLAN, SAMPLE
from segloader._kernels.compiling import address
from segloader._kernels.job_table import Recorder, Scanned, Table
from segloader.augment.augmentation import drawn, record_array_steps
from segloader.augment.running import run_array_steps
from segloader.augment.step import flattened, step_failure, takes_columns
from segloader.cache.store import Store, current_batch
from segloader.decoding.summary import Voxels
from segloader.engines.base import Array, Labels
from segloader.engines.numba_engine import NumbaEngine, is_huge
from segloader.engines.sampler_jobs import queue_rows
from segloader.loaders.outputs import Outputs, Span, spans_of
from segloader.loaders.patch_reader import PatchReader
from segloader.loaders.planners import RandomPatches, remember
from segloader.sampling.plan import PatchPlan, affine_of, changed, swaps_of
from segloader.sampling.seeding import Uniforms
from segloader.spec.normalisers import Curve

_MOST_PATCHES, _MOST_VOXELS = 1024, 2**29  # of a block; with more, two threads gain less
_KEPT = 4  # blocks
_MOST_TABLES = 16  # of classes, which differ between partly labelled cases; each has its own jobs
_LAST = 2**62  # patch numbers must fit a column


class _Key(NamedTuple):
    """A block's first patch, and its stream. Each stream opens its cases, and so checks them."""

    first: int
    stride: int
    batch_size: int
    since: float


class _Block(NamedTuple):
    """`labels` has the place of each of `Outputs.labels` among the arrays that the table fills.

    The table holds addresses in `opened`.
    """

    cases: list[int]
    is_left: list[bool]
    table: Table | None = None
    plan: Any = None
    spans: Sequence[Span] = ()  # of the arrays that encoding the labels takes
    labels: Sequence[int] = ()
    opened: Sequence[Voxels] = ()


class _Memory:
    """A copy starts empty, since tables hold this process's addresses."""

    def __init__(self) -> None:
        self.has_begun = False
        self.blocks: dict[_Key, _Block] = {}
        self.facts: dict[int, tuple[Any, ...]] = {}
        self.tables: dict[bytes, int] = {}  # the first case with each table of classes

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memory, ()


def _addresses(voxels: Voxels) -> tuple[int, int]:
    """Of the image and the label, if both are in memory."""
    if isinstance(voxels.image, np.ndarray) and isinstance(voxels.label, np.ndarray):
        return address(voxels.image), address(voxels.label)
    return 0, 0


@dataclass(frozen=True)
class BlockReader(PatchReader):
    planner: RandomPatches
    outputs: Outputs

    @cached_property
    def _memory(self) -> _Memory:
        return _Memory()

    @cached_property
    def _has_tables(self) -> bool:
        """Planning ahead opens cases ahead, which must be cheap."""
        is_plain = isinstance(self.store, Store) and not self.store.decodes_again
        return is_plain and type(self.engine) is NumbaEngine and not self.outputs.needs_clean_image

    @cached_property
    def is_compiled(self) -> bool:
        """Whether no step of a batch runs in Python, and no patch needs a copy of its box.

        A batch holds all such copies at once, and each may be far larger than its patch.
        """
        if self.probe or not (self._has_tables and self.store.is_plain):
            return False
        recipe, sizes = self.planner.recipe, (one.grid.shape for one in self.store.summaries)
        steps = flattened([*recipe.image, *recipe.array] if recipe else [])
        copies = is_huge(max(map(math.prod, sizes))) or any(one.knots for one in self._curves(0))
        return not copies and all(map(takes_columns, steps))

    def _read(self, numbers: Sequence[int], stride: int) -> list[Array]:
        """The first batch waits for no block, nor for kernels that only later ones need."""
        memory, arrays = self._memory, None
        is_due = (memory.has_begun or self.probe) and not self.pager.is_on
        if stride and is_due and self._has_tables and numbers[0] + _MOST_PATCHES * stride < _LAST:
            arrays = self._from_table(numbers, stride)
        arrays = arrays or super()._read(numbers, stride)
        memory.has_begun = True
        return arrays

    def _from_table(self, numbers: Sequence[int], stride: int) -> list[Array] | None:
        count, probe, store = len(numbers), self.probe, self.store
        patches = min(_MOST_PATCHES, _MOST_VOXELS // math.prod(self.spec.shape))
        batches = max(patches // count, 1)
        turn = numbers[0] // stride % batches
        scope, rows = current_batch(), range(turn * count, (turn + 1) * count)
        key = _Key(numbers[0] - turn * stride, stride, count, scope.since if scope else math.inf)
        if (block := self._memory.blocks.get(key)) is None:
            in_memory = any(store.open(self.planner.case(number)).in_memory for number in numbers)
            if probe:
                probe.lap(LOAD, "open case")
            if not in_memory:
                return None
            block = self._plan_block(key, batches)
        elif turn == batches // 2:  # or several threads would find it missing, and all plan it
            self._plan_block(key._replace(first=key.first + batches * stride), batches)
        cases, is_left = block.cases[rows.start : rows.stop], block.is_left[rows.start : rows.stop]
        if block.table is None or all(is_left):
            return None
        if probe:
            probe.lap(PLAN, "choose case")
        engine = self.engine.for_one_batch(probe)
        assert isinstance(engine, NumbaEngine)
        images, classes = self._allocate(engine, count, self.spec.shape)
        arrays = [*images.arrays, classes]
        if probe:
            probe.lap(CONVERT, "allocate")
        if block.spans:
            memory = engine.empty((block.spans[-1].stop,), np.uint8)
            arrays += [span.within(memory) for span in block.spans]
        if probe:
            probe.lap(CONVERT, "encode labels")
        if any(is_left):
            left = {place: self.planned(numbers[place]) for place in range(count) if is_left[place]}
            self._render(left, engine, images, classes)
        for row, (step, rng) in block.table.queued(engine.queue, rows, arrays, probe):
            place = row - rows.start
            plan = changed(block.plan, case=block.plan.case[row])
            try:
                draws = drawn(step, rng.row(row), plan.shape, store.summaries[0].channels)
            except Exception as error:
                raise step_failure(step, plan.case, error) from error
            plan, planes = changed(plan, array_steps=draws), images.planes(place)
            curves = self._curves(cases[place])
            run_array_steps(plan, planes, curves, classes[place], self._highest, engine, probe)
        made = images.batch(), None, classes
        return self._completed(
            numbers, cases, None, made, [arrays[n] for n in block.labels], engine
        )

    def _plan_block(self, key: _Key, batches: int) -> _Block:
        (first, stride, count, _), probe = key, self.probe
        if block := self._memory.blocks.get(key):
            return block
        firsts = range(first, first + batches * stride, stride)
        runs = [(first, batches * count)] if stride == count else [(n, count) for n in firsts]
        cases = list(
            chain.from_iterable(self.planner.order.cases(range(a, a + n)) for a, n in runs)
        )
        distinct, index = np.unique(cases, return_inverse=True)
        numbers = np.add.outer(firsts, np.arange(count)).ravel()
        if probe:
            probe.lap(PLAN, "choose case")
        opened = {case: one for case in distinct.tolist() if (one := self.store.at_hand(case))}
        if probe:
            probe.lap(LOAD, "open case")
        if len(opened) < len(distinct):  # restored all at once, they might fill the memory
            block = _Block(cases, [True] * len(cases))
        else:
            facts = [_addresses(voxels) + self._facts(case) for case, voxels in opened.items()]
            with np.errstate(all="ignore"):  # what goes wrong for a patch is raised when it is made
                planned = self.planner.plan_together(numbers, opened, index, probe)
                block = self._recorded(cases, count, *planned, columns_of(facts, index))
            block = block._replace(opened=list(opened.values()))
        if probe:
            probe.lap(PLAN, "list jobs")
        self._memory.blocks = dict([*list(self._memory.blocks.items())[1 - _KEPT :], (key, block)])
        return block

    def _facts(self, case: int) -> tuple[Any, ...]:
        """What the samplers must know of a case, beginning with whether a table cannot hold it."""
        if facts := self._memory.facts.get(case):
            return facts
        summary, curves = self.store.summaries[case], self._curves(case)
        extent = summary.grid.shape
        is_left = (
            any(curve.knots or curve.nearest for curve in curves)
            or bool(summary.absent or summary.label_is_indexed)
            or is_huge(math.prod(extent))
            or extent[2] == 1
        )
        tables, table = self._memory.tables, b"" if is_left else self._table(case).tobytes()
        is_left = is_left or (table not in tables and len(tables) >= _MOST_TABLES)
        like = case if is_left else tables.setdefault(table, case)
        numbers = chain(extent, summary.label_box, *(curve[:5] for curve in curves))
        return remember(self._memory.facts, case, (is_left, summary.dtype.char, like, *numbers))

    def _recorded(
        self,
        cases: list[int],
        count: int,
        plan: PatchPlan,
        rng: Uniforms,
        is_left: Any,
        facts: list[Any],
    ) -> _Block:
        image, label, is_odd, kind, like, *numbers = facts
        extent, box = tuple(numbers[:3]), tuple(numbers[3:9])
        curves = tuple(Curve(*numbers[k : k + 5]) for k in range(9, len(numbers), 5))
        rows, pairs = affine_of(plan), swaps_of(plan)
        recorder = Recorder(
            is_left | is_odd | (label == 0) | ~np.isfinite(reduce(add, chain(*rows)))
        )
        engine = NumbaEngine(recorder, queue=recorder)
        images, classes = self._allocate(engine, 1, plan.shape)
        planes, given = images.planes(0), len(recorder.arrays)
        middle = rounded(plan.centre[0]) if plan.ndim == 2 else None
        codes = Scanned(label, extent, np.dtype(np.uint8))
        cubic = self.spec.interpolation == "cubic"

        recorder.owner = SAMPLE, "interpolate"
        for char, case, *swapped in recorder.each(kind, like, *chain(*pairs)):
            swaps = [(a, b) for a, b in zip(swapped[::2], swapped[1::2], strict=True) if a != b]
            labels = Labels(codes, self._label_table(case, swaps), classes[0], box)
            volume = Scanned(image, (len(curves), *extent), np.dtype(char))
            queue_rows(recorder, rows, (), middle, volume, curves, cubic, planes, labels)
        if recorder.is_left.all():
            return _Block(cases, recorder.is_left.tolist())
        for _ in recorder.only(~recorder.is_left):
            if self.planner.recipe is not None:
                record_array_steps(
                    self.planner.recipe, rng, plan.shape, planes, curves, engine.backend, recorder
                )
            recorder.owner = CONVERT, "channels last"
            images.close(0, None)
        recorder.owner = CONVERT, "encode labels"
        recorder.include_all()
        made = self.outputs.labels(classes, engine)
        places = [list(map(id, recorder.arrays)).index(id(array)) for array in made]
        rest = recorder.arrays[given:]
        spans = spans_of(((count, *array.shape[1:]), array.dtype) for array in rest)
        return _Block(cases, recorder.is_left.tolist(), recorder.table(), plan, spans, places)
