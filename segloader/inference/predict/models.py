"""Calling models, and what their channels mean under a spec."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from scipy import special

from segloader._core.checks import one_of
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec

Call = Callable[[np.ndarray], Any]
Convert = Callable[[Any, tuple[int, ...]], np.ndarray]


class ScoreError(ValueError):
    """A model's output cannot be used."""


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


class Decoder:
    """Checks a model's outputs against a spec."""

    def __init__(self, spec: PatchSpec, from_logits: bool) -> None:
        self._spec = spec
        self._from_logits = from_logits
        self._channels: int | None = None  # every output must have as many as the first

    def scores(self, output: Any, shape: tuple[int, ...]) -> np.ndarray:
        """A model's output for windows of `shape` (batch, *window), as an array of scores."""
        scores, spec = main_output(output), self._spec
        if spec.regions:
            allowed, meaning = [len(spec.regions)], "region"
        else:  # two classes may also be one sigmoid
            allowed, meaning = [spec.num_classes, *[1] * (spec.num_classes == 2)], "class"
        allowed = [self._channels] if self._channels else allowed
        if scores.shape not in [(*shape, n) for n in allowed] or scores.dtype.kind in "OSUc":
            expected = (*shape, allowed[0])
            advice = f"It must keep the window's size and give one channel per {meaning}, last."
            if scores.shape == (shape[0], allowed[0], *shape[1:]):
                advice = "Its channels come first: move them last."
            elif scores.shape == shape:
                advice = f"Return a score for each {meaning}, not their argmax."
            raise ScoreError(
                f"The model's output has the shape {scores.shape} and type {scores.dtype}, but "
                f"numbers of shape {expected} are needed. {advice}"
            )
        self._channels = scores.shape[-1]
        return activate(scores, bool(self.paint(self._channels))) if self._from_logits else scores

    def paint(self, channels: int) -> list[tuple[int, int]]:
        """(channel, class) for sigmoid channels, in the order of painting; else empty."""
        if self._spec.regions:
            return painting_order(self._spec.regions)
        return [(0, 1)] if channels == 1 and self._spec.num_classes == 2 else []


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


def class_values(spec: PatchSpec) -> list[int]:
    """The value that stands for each class in a prediction: that of the label files, if it has one.

    `label_map` can leave a class none. It then gets one that means no other class.
    """
    classes = classes_of(spec)
    values = classes.file_values()
    free = (v for v in itertools.count(classes.count) if classes.of(v) is None and v not in values)
    return [
        value if classes.of(value) in (number, None, classes.count) else next(free)
        for number, value in enumerate(values)
    ]


def value_table(values: Sequence[int]) -> np.ndarray:
    """The values in the smallest integer type that holds them all."""
    types = (np.uint8, np.uint16, np.int16, np.int32, np.int64)
    dtype = next(
        t for t in types if np.iinfo(t).min <= min(values) <= max(values) <= np.iinfo(t).max
    )
    return np.array(values, dtype)


def file_values(classes: np.ndarray, spec: PatchSpec) -> np.ndarray:
    """Undo `label_map`."""
    return looked_up(classes, value_table(class_values(spec)))


def looked_up(indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table[indices]`, a slice at a time, as NumPy would first widen every index to 8 bytes."""
    if indices.dtype == table.dtype and np.array_equal(table, np.arange(len(table))):
        return indices
    result = np.empty(indices.shape, table.dtype)
    for source, target in zip(indices, result, strict=True):
        np.take(table, source, out=target)
    return result
