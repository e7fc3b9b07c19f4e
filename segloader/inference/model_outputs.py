"""What a model's channels mean under a spec, and which values they become in a file."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from segloader.inference.models import activate, main_output
from segloader.inference.stitching import ScoreError
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec


class Decoder:
    """Checks a model's outputs against a spec."""

    def __init__(self, spec: PatchSpec, from_logits: bool) -> None:
        self._spec = spec
        self._from_logits = from_logits
        self._channels: int | None = None  # every output must have as many as the first

    def scores(self, output: Any, shape: tuple[int, ...]) -> np.ndarray:
        """A model's output for windows of `shape` (batch, *window), as an array of scores."""
        scores, spec = main_output(output), self._spec
        if spec.regions:
            allowed, meaning = [len(spec.regions)], "region"
        else:  # two classes may also be one sigmoid
            allowed, meaning = [spec.num_classes, *[1] * (spec.num_classes == 2)], "class"
        allowed = [self._channels] if self._channels else allowed
        if scores.shape not in [(*shape, n) for n in allowed] or scores.dtype.kind in "OSUc":
            expected = (*shape, allowed[0])
            advice = f"It must keep the window's size and give one channel per {meaning}, last."
            if scores.shape == (shape[0], allowed[0], *shape[1:]):
                advice = "Its channels come first: move them last."
            elif scores.shape == shape:
                advice = f"Return a score for each {meaning}, not their argmax."
            raise ScoreError(
                f"The model's output has the shape {scores.shape} and type {scores.dtype}, but "
                f"numbers of shape {expected} are needed. {advice}"
            )
        self._channels = scores.shape[-1]
        return activate(scores, bool(self.paint(self._channels))) if self._from_logits else scores

    def paint(self, channels: int) -> list[tuple[int, int]]:
        """(channel, class) for sigmoid channels, in the order of painting; else empty."""
        if self._spec.regions:
            return painting_order(self._spec.regions)
        return [(0, 1)] if channels == 1 and self._spec.num_classes == 2 else []


def painting_order(regions: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """Each region paints, over those before it, its lowest class that no later one has.

    If that leaves a region with no class of its own, larger regions go first.
    """
    listed = list(range(len(regions)))
    for order in (listed, sorted(listed, key=lambda i: -len(set(regions[i])))):
        own = [
            set(regions[channel]).difference(*(regions[later] for later in order[place + 1 :]))
            for place, channel in enumerate(order)
        ]
        if all(own):
            break
    return [(i, min(classes or regions[i])) for i, classes in zip(order, own, strict=True)]


def class_values(spec: PatchSpec) -> list[int]:
    """The value that stands for each class in a prediction: that of the label files, if it has one.

    `label_map` can leave a class none. It then gets one that means no other class.
    """
    classes = classes_of(spec)
    values = classes.file_values()
    free = (v for v in itertools.count(classes.count) if classes.of(v) is None and v not in values)
    return [
        value if classes.of(value) in (number, None, classes.count) else next(free)
        for number, value in enumerate(values)
    ]


def value_table(values: Sequence[int]) -> np.ndarray:
    """The values in the smallest integer type that holds them all."""
    types = (np.uint8, np.uint16, np.int16, np.int32, np.int64)
    dtype = next(
        t for t in types if np.iinfo(t).min <= min(values) <= max(values) <= np.iinfo(t).max
    )
    return np.array(values, dtype)


def file_values(classes: np.ndarray, spec: PatchSpec) -> np.ndarray:
    """Undo `label_map`."""
    return looked_up(classes, value_table(class_values(spec)))


def looked_up(indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table[indices]`, a slice at a time, as NumPy would first widen every index to 8 bytes."""
    if indices.dtype == table.dtype and np.array_equal(table, np.arange(len(table))):
        return indices
    result = np.empty(indices.shape, table.dtype)
    for source, target in zip(indices, result, strict=True):
        np.take(table, source, out=target)
    return result
