"""Log-probabilities of a model's output, taken from its logits where those can be found."""

from typing import Any

import keras
from keras import ops

_LEAST = 1e-30  # its inverse, times a loss scale, still fits float32
_LEAST_HALF = 2.0**-25  # just under the least float16, and the least gap between a float32 and 1
_LARGEST_LOGIT = 1e9
_SAME = 0.02  # more than bfloat16 rounds by


def logits_behind(output: Any, sigmoid: bool) -> Any:
    """What went into the activation that gave `output`, as float32 in its shape; else None.

    Keras's activations note their input on their result, where the backend lets them. In
    TensorFlow's graphs, as in `fit`, it is also found through the casts and reshapes that end many
    models.
    """
    logits = getattr(output, "_keras_logits", None)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if tf.is_symbolic_tensor(tensor := output):
            while tensor.op.type in ("Cast", "Identity", "Reshape"):
                tensor = tensor.op.inputs[0]
            fits = tensor.op.type == ("Sigmoid" if sigmoid else "Softmax")
            logits = tensor.op.inputs[0] if fits else None
    return None if logits is None else ops.reshape(ops.cast(logits, "float32"), ops.shape(output))


def logs_of_logits(logits: Any, sigmoid: bool) -> Any:
    """log p in each channel; for sigmoids, log (1 - p) follows in as many channels again."""
    logits = ops.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT)
    if sigmoid:
        return -ops.softplus(ops.concatenate([-logits, logits], axis=-1))
    return ops.log_softmax(logits)


def logs_of_probabilities(output: Any, logits: Any, sigmoid: bool, half: bool) -> Any:
    """As `logs_of_logits`. `logits` are used if they give `output`, as p may have rounded to 0."""
    logs = ops.log(ops.maximum(output, _LEAST_HALF if half else _LEAST))
    if sigmoid:
        logs = ops.concatenate([logs, ops.log(ops.maximum(1 - output, _LEAST_HALF))], axis=-1)
    if logits is None:
        return logs
    exact = logs_of_logits(logits, sigmoid)
    agree = ops.all(ops.abs(ops.exp(exact[..., : output.shape[-1]]) - output) < _SAME)
    return ops.where(agree, exact, logs)
