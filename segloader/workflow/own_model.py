"""Trying a user's model before hours are spent on it."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from segloader.decoding.preprocess import name_of
from segloader.errors import DataError
from segloader.spec.patch_spec import PatchSpec, pyramid_of
from segloader.workflow.segmenter import Segmenter


def gives_logits(function: Callable[..., Any], spec: PatchSpec, channels: int) -> bool:
    """Whether the model ends without its softmax or sigmoid. One that cannot serve is refused."""
    name = f"{name_of(function)}(spec, channels)"
    try:
        model = function(spec, channels)
    except Exception as error:
        raise DataError(f"{name} failed with {type(error).__name__}: {error}") from error
    if not isinstance(model, keras.Model) or not model.built:
        raise DataError(
            f"{name} must return a Keras model that has its weights, not {model!r}. Start it with "
            "keras.Input((*spec.shape, channels))."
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
    if spec.regions or scores.shape[-1] == 1:
        return bool(scores.min() < 0 or scores.max() > 1 or not scores.any())
    return bool(scores.min() < 0 or not np.allclose(scores.sum(axis=-1), 1, atol=0.02))
