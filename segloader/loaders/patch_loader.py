"""What the train and validation loaders share: a numbered stream of labelled patches."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from segloader._core.checks import real, whole
from segloader.augment.augmentation import Augmentation
from segloader.augment.drawing import check_fits_channels, fitted_to
from segloader.cases.reading import Cases
from segloader.engines import make_engine
from segloader.loaders.base import Loader, check_spec, checked_store, image_shape
from segloader.loaders.batch_maker import BatchMaker, Position
from segloader.loaders.outputs import Outputs
from segloader.loaders.patch_reader import PatchReader
from segloader.loaders.planners import RandomPatches
from segloader.loaders.targets import Column, Image
from segloader.sampling.order import Order
from segloader.sampling.plan import PatchPlan
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading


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
        reading: Reading,
        engine: str,
        gpu_memory: float | None,
        augment: Augmentation | None = None,
    ) -> None:
        samples = whole("samples_per_volume", samples_per_volume)
        share = real("foreground_fraction", foreground_fraction, 0, 1)
        seed = whole("seed", seed, None)
        check_spec(spec)
        weights = _checked_weights(class_weights, spec.num_classes)
        if augment is not None:
            if not isinstance(augment, Augmentation):
                raise TypeError(
                    f"augment takes an Augmentation(image=[...], array=[...]), not {augment!r}"
                )
            augment = fitted_to(augment, spec)
        made = make_engine(engine, gpu_memory)
        store = checked_store(cases, spec, reading, labelled=True)
        if augment is not None:
            check_fits_channels(augment, store.summaries[0].channels)
        self._order = Order(len(store.cases), samples, share, seed)
        self._outputs = Outputs(spec, image_shape(spec, store), store.cases, targets)
        planner = RandomPatches(store, spec, self._order, seed, weights, augment)
        super().__init__(PatchReader(store, spec, made, planner, self._outputs))

    def __len__(self) -> int:
        """The number of patches in an epoch."""
        return len(self._order)

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        """Patch `number` as NumPy arrays, in the structure of a batch without its first axis."""
        arrays = self._reader.read([self._checked_number(number)])
        return self._outputs.packed([self._reader.engine.to_numpy(array)[0] for array in arrays])

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """The patches of the first epoch."""
        return (self[number] for number in range(len(self)))

    def plan(self, number: int) -> PatchPlan:
        """The case, position and drawn parameters of patch `number`."""
        return self._reader.planned(self._checked_number(number)).plan

    def _maker(
        self, batch_size: int, patches: range | Position, shard: tuple[int, int]
    ) -> BatchMaker:
        outputs = self._outputs
        return BatchMaker(self._reader, batch_size, patches, outputs.slots, outputs.packed, shard)

    def _checked_number(self, number: int) -> int:
        number = operator.index(number)
        if number < -len(self) or (number >= len(self) and not self._endless):
            raise IndexError(f"there is no patch {number}: an epoch has {len(self)}")
        return number + len(self) if number < 0 else number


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
