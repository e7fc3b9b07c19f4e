"""Calling an ordinary torch module, which takes and gives tensors with their channels first."""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

Call = Callable[[np.ndarray], Any]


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


class EitherWay:
    """A module that gets NumPy batches if it takes the first one, and tensors otherwise."""

    def __init__(self, module: Call, on_tensors: Call) -> None:
        self._module, self._on_tensors = module, on_tensors
        self._chosen: Call | None = None

    def __call__(self, images: np.ndarray) -> Any:
        if self._chosen is not None:
            return self._chosen(images)
        try:
            output, self._chosen = self._module(images.copy()), self._module
        except Exception as error:
            refusal = error
        else:
            if images.shape[1] == images.shape[-1]:
                warnings.warn(
                    f"the module took a NumPy batch of {images.shape} with its channels last, but "
                    'that fits channels first too. Pass framework="numpy" or "torch".',
                    stacklevel=2,
                )
            return output
        try:
            output, self._chosen = self._on_tensors(images), self._on_tensors
            return output
        except Exception as error:
            if "ndarray" in str(refusal):
                raise
            refusal.add_note(
                f"On a tensor with its channels first, the module failed too: {error!r}. "
                'Pass framework="numpy" or "torch" to say which it takes.'
            )
        raise refusal


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Each layer gets its own mode back, as some may be frozen during training."""
    modes = [(layer, layer.training) for layer in model.modules()] if is_module(model) else []
    if any(training for _, training in modes):
        model.eval()
    try:
        yield
    finally:
        for layer, training in modes:  # parents come first
            if layer.training != training:
                layer.train(training)
