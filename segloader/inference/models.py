"""Turn what a user passes as a model into one function from a batch to its scores."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from segloader._core.checks import one_of
from segloader.inference.stitching import ScoreError
from segloader.inference.torch_modules import Convert, EitherWay, is_module, on_arrays, on_tensors

Model = Callable[..., Any]


class Predictor:
    """Averages the scores of several models, and of their mirrored inputs.

    Args:
        models: A Keras model, a torch module, any callable on a NumPy batch, or a list of them.
        ndim: 2 or 3, the windows' number of axes.
        mirror: The axes to mirror, such as "yx"; True for all.
        convert: Checks one output, given the batch's shape without channels, and returns scores.
        framework: What all but Keras's models are called with; see `TestLoader.predict`.
    """

    def __init__(
        self,
        models: Model | Sequence[Model],
        ndim: int,
        mirror: bool | str,
        convert: Convert,
        framework: str | None = None,
    ) -> None:
        if framework is not None:
            one_of("framework", framework, ("numpy", "torch"))
        listed = list(models) if isinstance(models, list | tuple) else [models]
        if not listed or not all(callable(model) for model in listed):
            raise TypeError(
                f"model must be a Keras model, a callable or a list of them, not {models!r}. "
                "Load a saved one with keras.saving.load_model."
            )
        self._calls = [_call_of(model, framework, convert) for model in listed]
        axes = _mirror_axes(mirror, ndim)
        self._flips = [f for n in range(len(axes) + 1) for f in itertools.combinations(axes, n)]
        self._convert = convert
        # Another callable may use one buffer for every output, which the next call overwrites.
        is_keras = hasattr(listed[0], "predict_on_batch")
        self.owns_scores = len(listed) * len(self._flips) > 1 or is_keras

    def __call__(self, images: np.ndarray) -> np.ndarray:
        runs = list(itertools.product(self._calls, self._flips))
        if len(runs) == 1:
            return self._convert(self._calls[0](images), images.shape[:-1])
        total = None
        for call, axes in runs:
            # Each run gets a copy, in case a model writes to its input.
            scores = self._convert(call(np.flip(images, axes).copy()), images.shape[:-1])
            if total is None:
                total = np.zeros(scores.shape, np.float32)
            total += np.flip(scores, axes)
        assert total is not None
        total /= len(runs)
        return total


def _call_of(model: Any, framework: str | None, convert: Convert) -> Model:
    if hasattr(model, "predict_on_batch"):  # it is compiled, and runs with training=False
        return model.predict_on_batch
    if framework == "torch":
        return on_tensors(model, main_output)
    if not is_module(model):
        return model
    if framework == "numpy":
        return on_arrays(model)
    return EitherWay(on_arrays(model), on_tensors(model, main_output), convert)


def main_output(output: Any) -> np.ndarray:
    """The full-resolution segmentation among a model's outputs: the first, or that of "label"."""
    while isinstance(output, Mapping | list | tuple):
        if isinstance(output, Mapping):
            if "label" not in output and len(output) != 1:
                raise ScoreError(
                    f"The model's outputs are named {list(output)}. Name the segmentation 'label'."
                )
            output = output["label"] if "label" in output else next(iter(output.values()))
        else:
            output = output[0] if output else None
    if hasattr(output, "requires_grad"):  # NumPy refuses torch's gradients, GPUs and bfloat16
        output = output.detach().cpu().float()
    return np.asarray(output)


def activate(logits: np.ndarray, sigmoid: bool) -> np.ndarray:
    """Turn logits into probabilities."""
    logits = logits.astype(np.float32, copy=False)
    return special.expit(logits) if sigmoid else special.softmax(logits, axis=-1)


def _mirror_axes(mirror: bool | str, ndim: int) -> list[int]:
    names = "zyx"[-ndim:]
    if isinstance(mirror, bool):
        mirror = names if mirror else ""
    if not isinstance(mirror, str) or not set(mirror) <= set(names):
        raise ValueError(f"mirror must be True, False or letters of {names!r}, not {mirror!r}")
    return [1 + i for i, name in enumerate(names) if name in mirror]
