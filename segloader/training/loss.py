"""The Dice plus cross-entropy loss."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from segloader.training.labels import as_regions, flatten

_SMOOTH = 1e-5
_NEVER = 1e10  # taken off a log-probability, it leaves none
_SLACK = 0.02  # more than bfloat16 rounds by
_LEAST = 1e-30  # its inverse, times a loss scale, still fits float32
_LEAST_HALF = 2.0**-25  # just under the least float16, and the least gap between a float32 and 1
_LARGEST_LOGIT = 1e9


@keras.saving.register_keras_serializable(package="segloader")
class DiceCrossEntropy(keras.losses.Loss):
    """One minus the mean soft Dice of the foreground classes, plus the cross-entropy.

    Labels may be one-hot or sparse, in 2D or 3D. Sample weights, per voxel or per patch, count in
    both terms, so a voxel of weight 0 has no effect on the loss or its gradient. An output of one
    channel is the sigmoid of class 1.

    In a partly labelled case, a class that nobody labelled may lie anywhere in the background. It
    costs nothing there, and that case does not count in the class's Dice.

    Outputs beyond 0 to 1 without `from_logits`, and overlapping labels without `regions`, stop the
    training with an error, except under XLA, JAX and compiled torch, which drop such checks.

    Args:
        from_logits: Whether the model ends without its softmax or sigmoid.
        regions: The spec's `regions`, if it has any. Each channel is then a sigmoid of its own.
        dice_weight: The factor of the Dice term.
        cross_entropy_weight: The factor of the cross-entropy term.
        batch_dice: Take each class's Dice over the whole batch, which is steadier when many
            patches lack the class. False takes it in each patch.
        name: The loss's name.

    Examples:
        >>> labels, scores = np.array([[[0, 1]]]), np.array([[[[1.0, 0.0], [0.0, 1.0]]]])
        >>> round(float(sl.training.DiceCrossEntropy()(labels, scores)), 3)
        0.0
    """

    def __init__(
        self,
        *,
        from_logits: bool = False,
        regions: Sequence[Sequence[int]] | None = None,
        dice_weight: float = 1.0,
        cross_entropy_weight: float = 1.0,
        batch_dice: bool = True,
        name: str = "dice_cross_entropy",
    ) -> None:
        super().__init__(name=name, dtype="float32")
        if not (dice_weight >= 0 and cross_entropy_weight >= 0):
            raise ValueError("dice_weight and cross_entropy_weight must be 0 or more")
        self.from_logits = from_logits
        self.regions = as_regions(regions)
        self.dice_weight = float(dice_weight)
        self.cross_entropy_weight = float(cross_entropy_weight)
        self.batch_dice = batch_dice

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        # Keras would only multiply the result by the weights, but Dice needs them in its sums.
        # Its reduction still runs, as that is what scales a loss under tf.distribute.
        true, output, weights, unknown = flatten(y_true, y_pred, sample_weight, self.regions)
        self._check_values(true, output, weights)
        sigmoid = self._is_sigmoid(output)
        if self.from_logits:
            logs = logs_of_logits(output, sigmoid)
        else:
            logits = logits_behind(y_pred, sigmoid, ops.shape(output))
            half = ops.dtype(ops.convert_to_tensor(y_pred)) == "float16"
            logs = logs_of_probabilities(output, logits, sigmoid, half)
        return super().__call__((true, weights, *([] if unknown is None else [unknown])), logs)

    def _is_sigmoid(self, channels_last: Any) -> bool:
        return self.regions is not None or channels_last.shape[-1] == 1

    def _check_values(self, true: Any, output: Any, weights: Any) -> None:
        """Mistakes that shapes do not show. XLA leaves such checks out."""
        if not self.from_logits:
            _refuse(
                (output < -_SLACK) | (output > 1 + _SLACK),
                "The model's output leaves 0 to 1. End it with a softmax or sigmoid, or pass "
                "from_logits=True.",
            )
        if self.regions is None and output.shape[-1] > 1:
            _refuse(
                (ops.abs(ops.sum(true, axis=-1, keepdims=True) - 1) > _SLACK) & (weights > 0),
                f"A voxel is not in exactly one of the model's {output.shape[-1]} classes. Give "
                "the model a channel per class or, if the spec has regions, pass "
                "regions=spec.regions.",
            )

    def call(self, y_true: Any, y_pred: Any) -> Any:
        """Return a loss for each patch, from log-probabilities; their mean is the batch's loss."""
        true, weights, *partly = y_true
        sigmoid, channels = self._is_sigmoid(true), true.shape[-1]
        predicted = ops.exp(y_pred[..., :channels])
        if sigmoid:
            # A class that nobody labelled may lie in the background alone.
            known = 1 - partly[0] * (1 - ops.max(true, axis=-1, keepdims=True)) if partly else 1
            both = ops.concatenate([known * true, known * (1 - true)], axis=-1)
            entropy = -ops.sum(both * y_pred, axis=-1, keepdims=True) / channels
        else:
            if partly:  # the background is right if it is given to any class that nobody labelled
                merged = ops.maximum(partly[0], ops.one_hot(0, channels, dtype="float32"))
                background = ops.logsumexp(y_pred - (1 - merged) * _NEVER, axis=-1, keepdims=True)
                y_pred = ops.concatenate([background, y_pred[..., 1:]], axis=-1)
            entropy = -ops.sum(true * y_pred, axis=-1, keepdims=True)
        entropy = ops.divide_no_nan(ops.mean(entropy * weights, axis=(1, 2)), ops.mean(weights))

        if partly:
            weights = weights * (1 - partly[0])
        axes = (0, 1) if self.batch_dice else (1,)
        shared = ops.sum(weights * true * predicted, axis=axes)
        total = ops.sum(weights * (true + predicted), axis=axes)
        dice = (2 * shared + _SMOOTH) / (total + _SMOOTH)
        dice = ops.mean(dice if sigmoid else dice[..., 1:], axis=-1)
        return self.dice_weight * (1 - dice) + self.cross_entropy_weight * entropy

    def get_config(self) -> dict[str, Any]:
        """The arguments, for saving with a model."""
        return {
            "from_logits": self.from_logits,
            "regions": self.regions and [list(region) for region in self.regions],
            "dice_weight": self.dice_weight,
            "cross_entropy_weight": self.cross_entropy_weight,
            "batch_dice": self.batch_dice,
            "name": self.name,
        }


def _refuse(wrong: Any, message: str) -> None:
    """Not in JAX's or torch's compiled code, nor while Keras only works out shapes."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        tf.debugging.Assert(~ops.any(wrong), [message])
    elif keras.backend.backend() == "torch":
        import torch

        if not (torch.compiler.is_compiling() or wrong.is_meta) and ops.any(wrong):
            raise ValueError(message)


def logits_behind(output: Any, sigmoid: bool, shape: Any) -> Any:
    """What went into the activation that gave `output`, as float32 of `shape`; else None.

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
    return None if logits is None else ops.reshape(ops.cast(logits, "float32"), shape)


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
    agree = ops.all(ops.abs(ops.exp(exact[..., : output.shape[-1]]) - output) < _SLACK)
    return ops.where(agree, exact, logs)
