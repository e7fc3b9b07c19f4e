"""What the train and validation loaders share: a numbered stream of labelled patches."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from segloader._core.checks import entries, real, whole
from segloader._core.probe import CONVERT, LOAD, PLAN
from segloader.augment.augmentation import Augmentation
from segloader.cases.reading import Cases
from segloader.engines.base import Array
from segloader.loaders.array_steps import run_array_steps
from segloader.loaders.base import Loader
from segloader.loaders.outputs import Outputs
from segloader.loaders.targets import Column, Image
from segloader.sampling.foreground import holding_foreground
from segloader.sampling.order import Order
from segloader.sampling.placement import Placement
from segloader.sampling.plan import PatchPlan
from segloader.sampling.seeding import generator
from segloader.spec.patch_spec import PatchSpec

if TYPE_CHECKING:
    import tensorflow as tf


class PatchLoader(Loader):
    _endless = False

    def __init__(
        self,
        cases: Cases,
        spec: PatchSpec,
        *,
        samples_per_volume: int,
        foreground_fraction: float,
        seed: int,
        class_weights: Mapping[int, float] | None,
        targets: Mapping[str, Column | Image] | None,
        augment: Augmentation | None = None,
        **options: Any,
    ) -> None:
        samples = whole("samples_per_volume", samples_per_volume)
        share = real("foreground_fraction", foreground_fraction, 0, 1)
        self._seed = whole("seed", seed, None)
        if isinstance(spec, PatchSpec):
            self._class_weights = _checked_weights(class_weights, spec.num_classes)
            if isinstance(augment, Augmentation):
                augment._check_fits(spec)
        if augment is not None and not isinstance(augment, Augmentation):
            raise TypeError(
                f"augment takes an Augmentation(image=[...], array=[...]), not {augment!r}"
            )
        self._augment = augment
        super().__init__(cases, spec, **options)
        self._order = Order(len(self.cases), samples, share, self._seed)
        self._outputs = Outputs(spec, self.image_shape, self.cases, targets)
        self._placements: dict[int, Placement] = {}

    def __len__(self) -> int:
        """The number of patches in an epoch."""
        return len(self._order)

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        """Patch `number` as NumPy arrays, in the structure of a batch without its first axis."""
        arrays = self._batch([self._checked_number(number)])
        return self._outputs.packed([self._engine.to_numpy(array)[0] for array in arrays])

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """The patches of the first epoch."""
        return (self[number] for number in range(len(self)))

    def plan(self, number: int) -> PatchPlan:
        """The case, position and drawn parameters of patch `number`."""
        return self._plan(self._checked_number(number))

    def _checked_number(self, number: int) -> int:
        number = operator.index(number)
        if number < -len(self) or (number >= len(self) and not self._endless):
            raise IndexError(f"there is no patch {number}: an epoch has {len(self)}")
        return number + len(self) if number < 0 else number

    def _plan(self, number: int) -> PatchPlan:
        probe, case = self._probe, self._order.case(number)
        placement = self._placements.get(case)
        if placement is None:
            placement = self._placements[case] = Placement(
                self.cases[case].id,
                self._store.summaries[case],
                self._lattice(case),
                self.spec.shape,
                self._classes,
                self._class_weights,
            )
        if probe:
            probe.lap(PLAN, "choose case")
        foreground = self._order.is_foreground(number)
        voxels = self._store.open(case) if placement.needs_voxels(foreground) else None
        if probe:
            probe.lap(LOAD, "open case")
        rng = generator(self._seed, b"patch", number)
        plan = placement.draw(voxels, foreground, rng)
        if probe:
            probe.lap(PLAN, "place patch")
        if self._augment is not None:
            plan = self._augment._draw(plan, self._channels, rng, probe)
        plan = holding_foreground(plan)
        if probe:
            probe.lap(PLAN, "keep foreground")
        return plan

    def _batch(self, numbers: Sequence[int]) -> list[Array]:
        engine, spec, probe = self._batch_engine(), self.spec, self._probe
        plans = [self._plan(number) for number in numbers]
        planes = self._empty_planes(len(plans), spec.shape)
        clean = (
            self._empty_planes(len(plans), spec.shape) if self._outputs.needs_clean_image else None
        )
        classes = engine.empty((len(plans), *spec.shape), self._classes.dtype)
        highest = spec.num_classes - (spec.ignore_label is None)
        if probe:
            probe.lap(CONVERT, "allocate")
        for place, plan in enumerate(plans):
            patch, label = planes[place], classes[place]
            self._sample(engine, plan, patch, label)
            if clean is not None:
                engine.finish()
                clean[place] = patch
            run_array_steps(plan, patch, label, highest, engine, probe)
        engine.finish()
        arrays = self._outputs.arrays(
            self._image_batch(planes),
            None if clean is None else self._image_batch(clean),
            classes,
            [self._numbers[plan.case] for plan in plans],
            engine,
        )
        if probe:
            probe.lap(CONVERT, "encode labels")
        return arrays

    def _batches(
        self, steps: "tf.data.Dataset", batch_size: int, read_threads: int
    ) -> "tf.data.Dataset":
        """Step n is the patches from n × `batch_size` on."""
        import tensorflow as tf

        batch_size = int(batch_size)

        def make(step: int) -> list[Array]:
            first, end = step * batch_size, (step + 1) * batch_size
            return self._batch(range(first, end if self._endless else min(end, len(self))))

        size = batch_size if self._endless or len(self) % batch_size == 0 else None
        specs = [tf.TensorSpec((size, *slot.shape), slot.dtype) for slot in self._outputs.slots]
        return self._pipeline(steps, make, self._outputs.packed(specs), read_threads)


def checked_shard(shard: Any) -> tuple[int, int]:
    pair = entries("shard", shard)
    if len(pair) != 2 or whole("a shard's rank", pair[0], 0) >= whole("the shard count", pair[1]):
        raise ValueError(f"shard must be (rank, count), with rank below count, not {shard!r}")
    return int(pair[0]), int(pair[1])


def replica_batch_size(strategy: "tf.distribute.Strategy", batch_size: int) -> int:
    size, rest = divmod(whole("batch_size", batch_size), strategy.num_replicas_in_sync)
    if rest:
        raise ValueError(
            f"batch_size counts the patches of all {strategy.num_replicas_in_sync} replicas, so it "
            f"must be a multiple of that, not {batch_size}"
        )
    return size


def _checked_weights(weights: Any, num_classes: int) -> dict[int, float]:
    if weights is None:
        return {}
    if not isinstance(weights, Mapping) or not all(
        1 <= whole("a class in class_weights", number, 0) < num_classes for number in weights
    ):
        raise ValueError(
            f"class_weights must be a dict from the classes 1 to {num_classes - 1} to weights, not "
            f"{weights!r}. The background's share is set by foreground_fraction."
        )
    return {int(number): real("a class weight", weight, 0) for number, weight in weights.items()}
