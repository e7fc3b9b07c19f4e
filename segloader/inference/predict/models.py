"""Calling models, and what their channels mean under a spec."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle
import numpy as np
import xxhash
from scipy import special

from segloader._core.checks import one_of
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.sides import left_right_axis, sided_classes

Model = Callable[..., Any]


class ScoreError(ValueError):
    """A model's output cannot be used."""


class Predictor:
    """Averages the scores of several models, and of their mirrored inputs.

    Args:
        models: Keras models, torch modules or any callables on a NumPy batch.
        mirror: The axes to mirror, such as "yx".
        framework: What all but Keras's models are called with; see `TestLoader.predict`.
    """

    def __init__(
        self,
        models: Sequence[Model],
        spec: PatchSpec,
        mirror: str = "",
        from_logits: bool = False,
        framework: str | None = None,
    ) -> None:
        if framework is not None:
            one_of("framework", framework, ("numpy", "torch"))
        if not models or not all(map(callable, models)):
            raise TypeError(
                f"model must be a Keras model, a callable or a list of them, not {models!r}. "
                "Load a saved one with keras.saving.load_model."
            )
        self.models, self.spec, self.decoder = models, spec, Decoder(spec, from_logits)
        self.calls = [_call_of(model, framework) for model in models]
        axes = [1 + i for i, name in enumerate("zyx"[-spec.ndim :]) if name in mirror]
        self._flips = [f for n in range(len(axes) + 1) for f in itertools.combinations(axes, n)]
        # Another callable may use one buffer for every output, which the next call overwrites.
        is_keras = hasattr(models[0], "predict_on_batch")
        self.owns_scores = len(models) * len(self._flips) > 1 or is_keras

    def __call__(self, images: np.ndarray) -> np.ndarray:
        runs, shape = list(itertools.product(self.calls, self._flips)), images.shape[:-1]
        if len(runs) == 1:
            return self.decoder.scores(self.calls[0](images), shape)
        each = (  # each run gets a copy, in case a model writes to its input
            np.flip(self.decoder.scores(call(np.flip(images, axes).copy()), shape), axes)
            for call, axes in runs
        )
        total = next(each).astype(np.float32, order="C")
        for scores in each:
            total += scores
        total /= len(runs)
        return total


def _call_of(model: Any, framework: str | None) -> Model:
    """The model as a function of NumPy batches with their channels last."""
    if hasattr(model, "predict_on_batch"):  # it is compiled, and runs with training=False
        return model.predict_on_batch
    if framework == "torch" or (_is_module(model) and framework is None):
        return _on_tensors(model)
    return _evaluating(model)(lambda images: model(images)) if _is_module(model) else model


def _is_module(model: object) -> bool:
    """Without importing torch: if nobody has, nothing is a module."""
    torch: Any = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def _on_tensors(model: Any) -> Model:
    """It runs where its weights are, in their type, with its channels first."""
    import torch

    held = itertools.chain(model.parameters(), model.buffers()) if _is_module(model) else ()
    like = next((tensor for tensor in held if tensor.is_floating_point()), torch.empty(0))

    def call(images: np.ndarray) -> np.ndarray:
        planes = torch.from_numpy(np.ascontiguousarray(np.moveaxis(images, -1, 1)))
        with torch.no_grad(), _evaluating(model):
            scores = main_output(model(planes.to(like.device, like.dtype)))
        if scores.ndim != images.ndim:
            return scores  # to be refused as it came
        return np.ascontiguousarray(np.moveaxis(scores, 1, -1))

    return call


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Each layer gets its own mode back, as some may be frozen during training."""
    layers = model.modules() if _is_module(model) else ()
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


@dataclass(frozen=True)
class ModelIdentity:
    """What tells one model's predictions from another's.

    `digest` covers the specs, the settings and the weights. A plain function shows no weights, so
    `response` sums up its scores for a fixed window of noise.
    """

    digest: str
    response: Sequence[float] = ()

    @classmethod
    def of(cls, predictors: Sequence[Predictor], channels: Sequence[int], settings: Any) -> Self:
        """`channels` are those of each predictor's windows. `settings` count by their repr."""
        digest, response = xxhash.xxh3_128(ascii(settings).encode()), []
        for predictor, count in zip(predictors, channels, strict=True):
            digest.update(ascii(predictor.spec).encode())
            for model, call in zip(predictor.models, predictor.calls, strict=True):
                for part in (parts := _stated_parts(model)):
                    digest.update(part)
                try:
                    response += [] if parts else _response(call, predictor.spec, count)
                except Exception:  # noise is outside its domain
                    digest.update(_pickled(model))
        return cls(digest.hexdigest(), response)

    def matches(self, stored: Mapping[str, Any]) -> bool:
        """Responses may differ by rounding, as they do between machines."""
        theirs = stored.get("response", ())
        if stored.get("digest") != self.digest or len(theirs) != len(self.response):
            return False
        return np.allclose(theirs, self.response, rtol=1e-3, atol=1e-12, equal_nan=True)


def _stated_parts(model: Any) -> list[bytes]:
    """A network's kinds of layers and its weights, or the `version` that a function was given."""
    if hasattr(model, "predict_on_batch"):
        weights, layers = model.get_weights(), model.layers
    elif _is_module(model):
        tensors = itertools.chain(model.parameters(), model.buffers())
        weights, layers = list(map(main_output, tensors)), model.modules()
    else:
        return [ascii(model.version).encode()] if hasattr(model, "version") else []
    kinds = ascii([type(layer).__name__ for layer in layers]).encode()
    return [kinds, *(np.asarray(one).tobytes() for one in weights)] if weights else []


def _response(call: Model, spec: PatchSpec, channels: int) -> list[float]:
    """The means of the positive and of the negative scores, by channel, in 16 parts of a window."""
    rng, shape = np.random.default_rng(0), (1, *spec.shape, channels)
    noise = rng.standard_normal(shape) * 10 ** rng.uniform(-1, 1 if spec.normalize else 3, shape)
    with np.errstate(all="ignore"):
        scores = main_output(call(noise.astype(np.float32)))
    rows = scores.reshape(-1, scores.shape[-1]).astype(np.float32)
    parts = np.array_split(np.hstack([rows, -rows]).clip(0), min(16, len(rows)))
    return np.ravel([part.mean(axis=0, dtype=float) for part in parts]).tolist()


def _pickled(model: Model) -> bytes:
    """A function that cannot be pickled either never counts as the same."""
    with suppress(Exception):
        return cloudpickle.dumps(model)
    return os.urandom(16)


def main_output(output: Any) -> np.ndarray:
    """The full-resolution segmentation among a model's outputs: the first, or that of "label"."""
    while isinstance(output, Mapping | list | tuple):
        if not isinstance(output, Mapping):
            output = output[0] if output else None
        elif "label" in output or len(output) == 1:
            output = output.get("label", next(iter(output.values())))
        else:
            raise ScoreError(
                f"The model's outputs are named {list(output)}. Name the segmentation 'label'."
            )
    if hasattr(output, "requires_grad"):  # NumPy refuses torch's gradients, GPUs and bfloat16
        output = output.detach().cpu().float()
    return np.asarray(output)


def mirror_axes(spec: PatchSpec, mirror: bool | str) -> str:
    """`predict`'s `mirror` as letters. True leaves out any axis that would exchange the sides."""
    names, sided = "zyx"[-spec.ndim :], list(sided_classes(spec).values())
    sideways = "" if not sided else left_right_axis(spec.orientation) if spec.orientation else names
    if isinstance(mirror, bool):
        return "".join(axis for axis in names if mirror and axis not in sideways)
    if not isinstance(mirror, str) or not set(mirror) <= set(names):
        raise ValueError(f"mirror must be True, False or letters of {names!r}, not {mirror!r}")
    if wrong := [axis for axis in mirror if axis in sideways]:
        raise ValueError(
            f"mirror along {wrong[0]} can exchange the patient's sides, which would put {sided[0]} "
            f"on the wrong one. Leave out {wrong[0]}."
        )
    return "".join(axis for axis in names if axis in mirror)


@dataclass
class Decoder:
    """Checks a model's outputs against a spec. All must have as many `channels` as the first."""

    spec: PatchSpec
    from_logits: bool
    channels: int = 0

    def scores(self, output: Any, shape: tuple[int, ...]) -> np.ndarray:
        """A model's output for windows of `shape` (batch, *window), as an array of scores."""
        scores, spec = main_output(output), self.spec
        if spec.regions:
            allowed, meaning = [len(spec.regions)], "region"
        else:  # two classes may also be one sigmoid
            allowed, meaning = [spec.num_classes, *[1] * (spec.num_classes == 2)], "class"
        allowed = [self.channels] if self.channels else allowed
        if scores.shape not in [(*shape, n) for n in allowed] or scores.dtype.kind in "OSUc":
            advice = f"It must keep the window's size and give one channel per {meaning}, last."
            if scores.shape == (shape[0], allowed[0], *shape[1:]):
                advice = "Its channels come first: move them last."
            elif scores.shape == shape:
                advice = f"Return a score for each {meaning}, not their argmax."
            raise ScoreError(
                f"The model's output has the shape {scores.shape} and type {scores.dtype}, but "
                f"numbers of shape {(*shape, allowed[0])} are needed. {advice}"
            )
        self.channels = scores.shape[-1]
        if not self.from_logits:
            return scores
        logits = scores.astype(np.float32, copy=False)
        return special.expit(logits) if self.paint else special.softmax(logits, -1)

    @property
    def paint(self) -> list[tuple[int, int]]:
        """(channel, class) for sigmoid channels, in the order of painting; else empty."""
        if self.spec.regions:
            return painting_order(self.spec.regions)
        return [(0, 1)] if self.channels == 1 and self.spec.num_classes == 2 else []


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
