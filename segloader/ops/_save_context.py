"""Tell whether TensorFlow is writing a SavedModel. It has no public call for that."""

import warnings
from collections.abc import Callable
from functools import cache

import tensorflow as tf


def is_saving() -> bool | None:
    """Whether this thread is inside `tf.saved_model.save`; None if TensorFlow does not say.

    TensorFlow traces every `tf.function` anew there, and keeps those traces apart from the others.
    """
    ask = _private_call()
    return None if ask is None else bool(ask())


@cache
def _private_call() -> Callable[[], bool] | None:
    try:
        from tensorflow.python.saved_model.save_context import in_save_context
    except ImportError:
        warnings.warn(
            f"segloader cannot tell when TensorFlow {tf.__version__} is saving a model, so "
            "grid_sample_3d uses plain TensorFlow ops in every graph. The values are the same, "
            "but it is slower. TensorFlow 2.22 has the fast path.",
            stacklevel=2,
        )
        return None
    return in_save_context
