"""Calling a torch module: on tensors with their channels first, or on our NumPy batches."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from segloader.inference.stitching import ScoreError

Call = Callable[[np.ndarray], Any]
Convert = Callable[[Any, tuple[int, ...]], np.ndarray]


def is_module(model: object) -> bool:
    """Without importing torch: if nobody has, nothing is a module."""
    torch: Any = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def on_tensors(model: Any, main_output: Callable[[Any], np.ndarray]) -> Call:
    """The model as a function of NumPy batches. It runs where its weights are, in their type."""
    import torch

    held = itertools.chain(model.parameters(), model.buffers()) if is_module(model) else ()
    like = next((tensor for tensor in held if tensor.is_floating_point()), torch.empty(0))

    def call(images: np.ndarray) -> np.ndarray:
        planes = torch.from_numpy(np.ascontiguousarray(np.moveaxis(images, -1, 1)))
        with torch.no_grad(), _evaluating(model):
            scores = main_output(model(planes.to(like.device, like.dtype)))
        if scores.ndim != images.ndim:
            return scores  # to be refused as it came
        return np.ascontiguousarray(np.moveaxis(scores, 1, -1))

    return call


def on_arrays(module: Any) -> Call:
    """A module that takes NumPy batches, in evaluation mode. It may need its gradients."""

    def call(images: np.ndarray) -> Any:
        with _evaluating(module):
            return module(images)

    return call


class EitherWay:
    """A module that gets NumPy batches if it gives scores for the first one, and else tensors.

    Taking the array proves little: a compiled module turns it into a tensor as it stands, and if
    a window's first axis is as long as its channels, a convolution takes the one for the other.

    Args:
        convert: Returns an output's scores, given the batch's shape without channels, or raises.
    """

    def __init__(self, on_arrays: Call, on_tensors: Call, convert: Convert) -> None:
        self._on_arrays, self._on_tensors, self._convert = on_arrays, on_tensors, convert
        self._chosen: Call | None = None

    def __call__(self, images: np.ndarray) -> Any:
        if self._chosen is not None:
            return self._chosen(images)
        try:
            output, scores = self._tried(self._on_arrays, images)
        except Exception as error:
            refusal = error
        else:
            return self._unless_tensors_fit_too(images, output, scores)
        try:
            output, self._chosen = self._tried(self._on_tensors, images)[0], self._on_tensors
            return output
        except Exception as error:
            ran_further = isinstance(error, ScoreError) and not isinstance(refusal, ScoreError)
            if ran_further or "ndarray" in str(refusal):
                raise
            refusal.add_note(
                f"On a tensor with its channels first, the module failed too: {error!r}. "
                'Pass framework="numpy" or "torch" to say which it takes.'
            )
        raise refusal

    def _tried(self, call: Call, images: np.ndarray) -> tuple[Any, np.ndarray]:
        output = call(images.copy())
        return output, self._convert(output, images.shape[:-1])

    def _unless_tensors_fit_too(self, images: np.ndarray, output: Any, scores: np.ndarray) -> Any:
        if images.shape[1] != images.shape[-1]:
            self._chosen = self._on_arrays
            return output
        scores = scores.copy()  # the module may use one buffer for every output
        try:
            output, others = self._tried(self._on_tensors, images)
        except Exception:
            self._chosen = self._on_arrays
            return self._on_arrays(images)
        if np.allclose(scores, others, atol=1e-6, equal_nan=True):
            return output  # and the next batch is tried both ways again
        raise ValueError(
            f"the module gives scores for a batch of {images.shape} both with its channels last "
            'and with them first, and they differ. Pass framework="torch" if it takes them first, '
            'as torch\'s layers do, or else framework="numpy".'
        )


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Each layer gets its own mode back, as some may be frozen during training."""
    layers = model.modules() if is_module(model) else ()
    modes = [(layer, layer.training) for layer in layers if hasattr(layer, "training")]
    if any(training for _, training in modes):
        with suppress(NotImplementedError):  # an exported module's mode is part of its graph
            model.eval()
    try:
        yield
    finally:
        for layer, training in modes:  # parents come first
            if layer.training != training:
                layer.train(training)
