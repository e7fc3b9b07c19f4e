"""Trying a user's model and recipe before hours are spent on them."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from segloader.augment import Augmentation
from segloader.decoding.preprocess import name_of
from segloader.errors import DataError
from segloader.spec.patch_spec import PatchSpec, pyramid_of
from segloader.workflow.segmenter import Segmenter


class Tried(NamedTuple):
    """Whether a model ends without its softmax or sigmoid, and its layers' kinds and sizes."""

    from_logits: bool = False
    outline: tuple[Any, ...] = ()


def tried_recipe(function: Callable[..., Any], spec: PatchSpec) -> Augmentation:
    name = f"{name_of(function)}(spec)"
    if not isinstance(recipe := _called(name, function, spec), Augmentation):
        raise DataError(f"{name} must return an Augmentation, not {recipe!r}.")
    return recipe


def tried_model(function: Callable[..., Any], spec: PatchSpec, channels: int) -> Tried:
    name = f"{name_of(function)}(spec, channels)"
    model, second = (_called(name, function, spec, channels) for _ in range(2))
    if not isinstance(model, keras.Model) or not model.built:
        raise DataError(
            f"{name} must return a Keras model that has its weights, not {model!r}. Start it with "
            "keras.Input((*spec.shape, channels))."
        )
    if {*map(id, model.trainable_weights)} & {*map(id, second.trainable_weights)}:
        raise DataError(
            f"{name} gives models that share weights, so a fold would start from one that has "
            "seen its held-out cases. Build or load the whole model inside the function."
        )
    noise = 10 * np.random.default_rng(0).standard_normal((1, *spec.shape, channels), np.float32)
    try:
        with tempfile.TemporaryDirectory() as folder:
            Segmenter(model, spec).save(Path(folder, "model"))
        outputs = keras.tree.flatten(model(keras.ops.convert_to_tensor(noise), training=False))
    except ValueError as error:
        raise DataError(f"{name} cannot be used: {error}") from error
    if len(outputs) != (labels := 1 + len(pyramid_of(spec))):
        raise DataError(
            f"{name} has {len(outputs)} outputs, but the spec's deep_supervision gives {labels} "
            "labels. Give it an output for each, the finest first, or change the spec."
        )
    scores = keras.ops.convert_to_numpy(outputs[0])
    from_logits = bool(scores.min() < 0 or scores.max() > 1 or not scores.any())
    is_softmax = not spec.regions and scores.shape[-1] > 1
    if is_softmax and not from_logits and not np.allclose(scores.sum(axis=-1), 1, atol=0.02):
        raise DataError(
            f"{name} gives scores from 0 to 1 that do not add up to 1, as a sigmoid does. With a "
            "channel for each class, end it with a softmax or with no activation."
        )
    kinds = [type(layer).__name__ for layer in model.layers]
    return Tried(from_logits, (from_logits, kinds, [tuple(one.shape) for one in model.weights]))


def _called(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise DataError(f"{name} failed with {type(error).__name__}: {error}") from error
