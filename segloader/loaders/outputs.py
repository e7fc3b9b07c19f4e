"""The arrays of a labelled batch, and the structure that Keras gets them in."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from segloader.cache.store import Store
from segloader.engines.base import Array
from segloader.loaders.heads import REAL, Made, Slot, checked_targets, head_for
from segloader.loaders.targets import FromLabel, Image, SignedDistance, Target
from segloader.sampling.plan import swaps_of
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec, pyramid_of


class Outputs:
    """A batch is `(image, y)`, or `(image, y, weights)` if some voxels or classes are unlabelled.

    `y` is the label; a tuple of labels with deep supervision; or, with targets, a dict of
    "label", any lower levels as "label_1" and so on, and the targets. `weights` is shaped alike.

    Args:
        labelled: Booleans (cases, classes), if the cases are partly labelled. A label's weights
            then have a last axis of classes.
        unlabelled_cases: Whether a case may have no label. All its voxels are then ignored.
    """

    def __init__(
        self,
        spec: PatchSpec,
        image_shape: tuple[int, ...],
        store: Store,
        targets: Mapping[str, Target] | None,
        *,
        labelled: np.ndarray | None = None,
        unlabelled_cases: bool = False,
    ) -> None:
        count, class_type = spec.num_classes, classes_of(spec).dtype
        self._factors = [(1,) * spec.ndim, *pyramid_of(spec)]
        self._names = ["label", *(f"label_{level}" for level in range(1, len(self._factors)))]
        image, wanted = Slot(image_shape, REAL, True), checked_targets(targets, self._names)
        self._of_label = {n for n, t in wanted.items() if isinstance(t, FromLabel | SignedDistance)}
        if self._of_label and labelled is not None:
            raise ValueError(
                f"the target {min(self._of_label)!r} is made from the label, and would take a "
                "class that nobody labelled for background. Use it with fully labelled cases."
            )
        self._heads = {name: head_for(name, t, spec, store, image) for name, t in wanted.items()}
        self.needs_clean_image = Image(clean=True) in wanted.values()
        self.labelled = labelled
        self.ignores = spec.ignore_label is not None or unlabelled_cases

        # Ignored voxels hold the extra class `count`. They are delivered as background.
        numbers = np.arange(max(count + 1, 256))  # no byte can index past the tables
        delivered = np.where(numbers < count, numbers, 0)
        self._weights = (numbers < count).astype(np.float32)
        self._table: np.ndarray | None
        if spec.labels == "sparse":
            self._table = delivered.astype(class_type) if self.ignores else None
            tail, label_type = (), class_type
        else:
            groups = spec.regions or [[number] for number in range(count)]
            table = np.stack([np.isin(delivered, group) for group in groups], axis=1)
            self._table = table.astype(np.float32)
            tail, label_type = self._table.shape[1:], self._table.dtype

        y, weights = {}, {}
        for name, level in zip(self._names, self._factors, strict=True):
            shape = tuple(n // f for n, f in zip(spec.shape, level, strict=True))
            y[name], weights[name] = (
                Slot((*shape, *tail), label_type, bool(tail)),
                Slot(shape, REAL),
            )
            if labelled is not None:
                weights[name] = Slot(
                    (*(shape if self.ignores else [1] * spec.ndim), count), REAL, True
                )
        for name, head in self._heads.items():
            y[name], per_voxel = head.slot, head.slot.shape[: spec.ndim] == spec.shape
            weights[name] = Slot(spec.shape if per_voxel else (), REAL)
        self._weight_slots = weights
        self.slots = self._flat(image, y, weights)

    @property
    def _has_weights(self) -> bool:
        return self.ignores or self.labelled is not None

    def arrays(self, made: Made) -> list[Array]:
        """The batch's arrays, in the order of `slots`."""
        y, weights, engine = {}, {}, made.engine
        flags = None if self.labelled is None else engine.from_numpy(self._flags(made))
        for name, factors in zip(self._names, self._factors, strict=True):
            level = made.classes if name == "label" else engine.shrunk(made.classes, factors)
            y[name] = level if self._table is None else engine.look_up(level, self._table)
            weights[name] = flags
            if self.ignores:
                known = engine.look_up(level, self._weights)
                weights[name] = known if flags is None else known[..., None] * flags
        engine.finish()
        for name, head in self._heads.items():
            y[name] = head.make(made)
            if self._has_weights:
                weights[name] = self._head_weights(name, made, weights["label"])
        return self._flat(made.image, y, weights)

    def _flags(self, made: Made) -> np.ndarray:
        """1 for each class that a patch has, shaped to go with its voxels."""
        assert self.labelled is not None
        flags = self.labelled[made.cases].astype(np.float32)
        for row, plan in zip(flags, made.plans, strict=True):
            for a, b in swaps_of(plan):
                row[a], row[b] = row[b], row[a]
        return flags.reshape(len(flags), *[1] * len(self._factors[0]), -1)

    def _head_weights(self, name: str, made: Made, of_label: Array) -> Array:
        """1, but for what is made from voxels that are ignored."""
        shape = self._weight_slots[name].shape
        weights = made.engine.empty((len(made.cases), *shape), np.float32)
        if name not in self._of_label:
            weights[...] = 1
        else:
            weights[...] = of_label if shape else of_label.reshape(len(weights), -1).any(1)
        return weights

    def packed(self, flat: Sequence[Any]) -> tuple[Any, ...]:
        """The batch's structure, filled with items in the order of `slots`."""
        names = self._order()
        parts = [flat[start : start + len(names)] for start in range(1, len(flat), len(names))]
        if self._heads:
            return flat[0], *(dict(zip(names, part, strict=True)) for part in parts)
        return flat[0], *(tuple(part) if len(names) > 1 else part[0] for part in parts)

    def _order(self) -> list[str]:
        """As `tf.nest` flattens them."""
        return sorted([*self._names, *self._heads]) if self._heads else self._names

    def _flat(self, image: Any, y: Mapping[str, Any], weights: Mapping[str, Any]) -> list[Any]:
        parts = [y, weights] if self._has_weights else [y]
        return [image, *(part[name] for part in parts for name in self._order())]
