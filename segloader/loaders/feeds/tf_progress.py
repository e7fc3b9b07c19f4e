"""How far each loader's stream has gone when a tf.data pipeline over them reaches an epoch."""

from collections import Counter

import tensorflow as tf

from segloader.loaders.batch_maker import Position
from segloader.loaders.feeds.tensorflow.dataset import position_of, positions_of
from segloader.loaders.feeds.tf_internals import inputs_of, step_of

_ENDLESS = tf.data.INFINITE_CARDINALITY
_ONE_TO_ONE = (
    "AssertCardinality",
    "CopyToDevice",
    "Map",
    "Options",
    "ParallelMap",
    "Prefetch",
    "Restructured",
)


class UnknownProgress(ValueError):
    """The pipeline's structure does not tell how many of a loader's batches it has taken."""


def restarts(dataset: tf.data.Dataset, steps: int | None) -> bool:
    """Whether each epoch of `steps` steps is a new pass over the dataset."""
    return steps is None or 0 <= length_of(dataset) <= steps


def steps_before(dataset: tf.data.Dataset, epoch: int, steps: int | None) -> Counter[Position]:
    """The steps that each position has gone by the start of `epoch`, in an unbroken `fit`."""
    if steps is None or restarts(dataset, steps):
        return _times(_one_pass(dataset, None), epoch)
    if (length := length_of(dataset)) < 0:
        return _after(dataset, epoch * steps)
    # Keras ends an epoch early where the pass ends.
    passes, epochs = divmod(epoch, -(-length // steps))
    return _after(dataset, passes * length + epochs * steps)


def in_step(dataset: tf.data.Dataset) -> bool:
    """Whether element n, counted over all passes, is made of batch n of each loader."""
    if position_of(dataset) is not None:
        return True
    step, inputs, positions = step_of(dataset), _inputs(dataset), positions_of(dataset)
    if step in ("Zip", "Take"):
        even = all(length_of(each) == length_of(dataset) for each in inputs)
        return even and len(set(positions)) == len(positions) and all(map(in_step, inputs))
    return step in (*_ONE_TO_ONE, "Repeat") and all(map(in_step, inputs))


def _after(dataset: tf.data.Dataset, count: int) -> Counter[Position]:
    """The steps gone once `count` elements have been taken, in one pass after another."""
    positions, step, length = positions_of(dataset), step_of(dataset), length_of(dataset)
    if in_step(dataset):
        return Counter(dict.fromkeys(positions, count))
    if length > 0 and count % length == 0:
        return _times(_one_pass(dataset, None), count // length)
    side_by_side = step == "Zip" and length == _ENDLESS and len(set(positions)) == len(positions)
    if side_by_side or step in (*_ONE_TO_ONE, "Repeat"):
        return sum((_after(each, count) for each in _inputs(dataset)), Counter())
    raise UnknownProgress(f"an epoch ends in the middle of a pass over its {step} step")


def _one_pass(dataset: tf.data.Dataset, wanted: int | None) -> Counter[Position]:
    """The steps gone in a pass that stops after `wanted` elements. Each pass begun counts whole."""
    if (position := position_of(dataset)) is not None:
        return Counter({position: position.length})
    step, inputs, length = step_of(dataset), _inputs(dataset), length_of(dataset)
    if length >= 0:
        wanted = length if wanted is None else min(wanted, length)
    if step == "Repeat":
        if wanted is None or (each := length_of(inputs[0])) <= 0:
            raise UnknownProgress("a loader's dataset is repeated an unknown number of times")
        return _times(_one_pass(inputs[0], None), -(-wanted // each))
    if step not in (*_ONE_TO_ONE, "Zip", "Take"):
        wanted = None
    return sum((_one_pass(each, wanted) for each in inputs), Counter())


def _inputs(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The inputs that have a loader behind them."""
    return [each for each in inputs_of(dataset) if positions_of(each)]


def length_of(dataset: tf.data.Dataset) -> int:
    """The elements in a pass; negative if that is endless or unknown."""
    position = position_of(dataset)
    return int(dataset.cardinality()) if position is None else position.length


def _times(steps: Counter[Position], factor: int) -> Counter[Position]:
    return Counter({position: count * factor for position, count in steps.items()})
