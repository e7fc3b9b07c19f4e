"""The arrays of a labelled batch, and the structure that Keras gets them in."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from segloader.cases.case import Case
from segloader.engines.base import Array, Engine
from segloader.loaders.targets import Column, Image
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec, pyramid_of


class Slot(NamedTuple):
    """One array of a batch, without the batch axis."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Outputs:
    """A batch is `(image, y)`, or `(image, y, weights)` with an ignore label.

    `y` is the label; a tuple of labels with deep supervision; or, with targets, a dict of
    "label", any lower levels as "label_1" and so on, and the targets. `weights` is shaped alike.
    """

    def __init__(
        self,
        spec: PatchSpec,
        image_shape: tuple[int, ...],
        cases: Sequence[Case],
        targets: Mapping[str, Column | Image] | None,
    ) -> None:
        count, class_type = spec.num_classes, classes_of(spec).dtype
        self._factors = [(1,) * spec.ndim, *pyramid_of(spec)]
        self._names = ["label", *(f"label_{level}" for level in range(1, len(self._factors)))]
        self._targets = _checked(targets, self._names)
        self._columns = {
            name: target._values(cases, spec.labels == "one_hot")
            for name, target in self._targets.items()
            if isinstance(target, Column)
        }
        self.needs_clean_image = Image(clean=True) in self._targets.values()

        # Ignored voxels hold the extra class `count`. They are delivered as background.
        numbers = np.arange(max(count + 1, 256))  # no byte can index past the tables
        delivered = np.where(numbers < count, numbers, 0)
        self._weights = None
        if spec.ignore_label is not None:
            self._weights = (numbers < count).astype(np.float32)
        self._table: np.ndarray | None
        if spec.labels == "sparse":
            self._table = None if self._weights is None else delivered.astype(class_type)
            tail, label_type = (), class_type
        else:
            groups = spec.regions or [[number] for number in range(count)]
            table = np.stack([np.isin(delivered, group) for group in groups], axis=1)
            self._table = table.astype(np.float32)
            tail, label_type = self._table.shape[1:], self._table.dtype

        real = np.dtype(np.float32)
        shapes = [
            tuple(n // f for n, f in zip(spec.shape, level, strict=True)) for level in self._factors
        ]
        y = {
            name: Slot((*shape, *tail), label_type)
            for name, shape in zip(self._names, shapes, strict=True)
        }
        weights = {name: Slot(shape, real) for name, shape in zip(self._names, shapes, strict=True)}
        for name in self._targets:
            column = self._columns.get(name)
            y[name] = (
                Slot(image_shape, real) if column is None else Slot(column.shape[1:], column.dtype)
            )
            weights[name] = Slot(spec.shape if column is None else (), real)
        self._weight_slots = weights
        self.slots = self._flat(Slot(image_shape, real), y, weights)

    def arrays(
        self, image: Array, clean: Array, classes: Array, cases: list[int], engine: Engine
    ) -> list[Array]:
        """The batch's arrays, in the order of `slots`."""
        y, weights = {}, {}
        for name, factors in zip(self._names, self._factors, strict=True):
            level = classes if name == "label" else _shrunk(classes, factors, engine)
            y[name] = level if self._table is None else engine.look_up(level, self._table)
            if self._weights is not None:
                weights[name] = engine.look_up(level, self._weights)
        for name, target in self._targets.items():
            if isinstance(target, Column):
                y[name] = engine.from_numpy(self._columns[name][cases])
            else:
                y[name] = clean if target.clean else image
            if self._weights is not None:
                weights[name] = engine.empty(
                    (len(cases), *self._weight_slots[name].shape), np.float32
                )
                weights[name][...] = 1
        return self._flat(image, y, weights)

    def packed(self, flat: Sequence[Any]) -> tuple[Any, ...]:
        """The batch's structure, filled with items in the order of `slots`."""
        names = self._order()
        parts = [flat[start : start + len(names)] for start in range(1, len(flat), len(names))]
        if self._targets:
            return flat[0], *(dict(zip(names, part, strict=True)) for part in parts)
        return flat[0], *(tuple(part) if len(names) > 1 else part[0] for part in parts)

    def _order(self) -> list[str]:
        """As `tf.nest` flattens them."""
        return sorted([*self._names, *self._targets]) if self._targets else self._names

    def _flat(self, image: Any, y: Mapping[str, Any], weights: Mapping[str, Any]) -> list[Any]:
        parts = [y] if self._weights is None else [y, weights]
        return [image, *(part[name] for part in parts for name in self._order())]


def _shrunk(classes: Array, factors: tuple[int, ...], engine: Engine) -> Array:
    """The nearest voxel to each coarser one's centre; halves round up."""
    picked = classes[:, *(slice(factor // 2, None, factor) for factor in factors)]
    level = engine.empty(tuple(picked.shape), np.uint8 if picked.itemsize == 1 else np.int32)
    level[...] = picked
    return level


def _checked(targets: Any, taken: Sequence[str]) -> dict[str, Column | Image]:
    if targets is None:
        return {}
    if not isinstance(targets, Mapping) or not all(
        isinstance(name, str) and isinstance(target, Column | Image)
        for name, target in targets.items()
    ):
        raise ValueError(
            f"targets must be a dict such as {{'age': segloader.targets.Column('age')}}, "
            f"not {targets!r}"
        )
    if clash := set(targets) & set(taken):
        raise ValueError(f"{clash.pop()!r} is the label's name: give that target another")
    return dict(targets)
