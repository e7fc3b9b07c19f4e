"""Networks in ONNX, which take and give their channels first."""

import hashlib
import os
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np

from segloader._core.files import downloading
from segloader._core.process import usable_cores
from segloader.errors import DataError
from segloader.inference.predict.models import ScoreError, main_output

_OPSET = 18
_PROVIDERS = "CUDAExecutionProvider", "CPUExecutionProvider"


def _library(name: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to its makers
    try:
        return import_module(name)
    except ModuleNotFoundError:
        raise DataError(f"ONNX needs {name}. Run: pip install 'segloader[onnx]'") from None


class OnnxNetwork:
    """Runs on ONNX Runtime, as a function of batches with their channels last.

    Attributes:
        content: The bytes of an ONNX file that holds its weights.
        input_shape: As a Keras model's: channels last, and None for a size that is free.
    """

    def __init__(self, content: bytes, name: object) -> None:
        runtime = _library("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = usable_cores()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # others stitch
        providers = [one for one in _PROVIDERS if one in runtime.get_available_providers()]
        try:
            self._session = runtime.InferenceSession(content, options, providers)
        except Exception as error:  # its errors have no common base
            advice = "Upgrade onnxruntime, or export it without any operator that is named here."
            raise DataError(f"{name} cannot be run ({error}). {advice}") from error
        inputs = self._session.get_inputs()
        shape = [n if isinstance(n, int) else None for one in inputs for n in one.shape]
        is_usual = len(shape) in (4, 5) and shape[0] in (1, None)
        if [one.type for one in inputs] != ["tensor(float)"] or not is_usual:
            raise DataError(
                f"{name} takes {', '.join(f'{one.type} {one.shape}' for one in inputs)}. Export it "
                "with one float32 input (batch, channels, *window), whose batch is 1 or free."
            )
        outputs = [one.name for one in self._session.get_outputs()]
        self._input, self._output = inputs[0].name, "label" if "label" in outputs else outputs[0]
        self.input_shape = (shape[0], *shape[2:], shape[1])
        self.content, self.version = content, hashlib.sha256(content).hexdigest()

    def __call__(self, images: np.ndarray) -> np.ndarray:
        planes = np.ascontiguousarray(np.moveaxis(images, -1, 1), np.float32)
        parts = np.split(planes, len(planes) if self.input_shape[0] else 1)
        try:
            scores = [self._session.run([self._output], {self._input: one})[0] for one in parts]
        except Exception as error:
            raise ScoreError(f"The network fails on windows of {planes.shape}: {error}") from error
        if scores[0].shape[2:] != planes.shape[2:]:
            raise ScoreError(
                f"The network gives {scores[0].shape} for {parts[0].shape}. Export it with an "
                "output of (batch, classes, *window)."
            )
        return np.ascontiguousarray(np.moveaxis(np.concatenate(scores), 1, -1))

    @classmethod
    @downloading()
    def read(cls, path: Path) -> Self:
        """Also reads weights that are in a file beside it, as torch writes them."""
        onnx = _library("onnx")
        try:
            content = onnx.load(os.fspath(path), "protobuf").SerializeToString()
        except Exception as error:
            raise DataError(f"{path} is no whole ONNX file ({error}). Check the path.") from error
        return cls(content, path)

    @classmethod
    def converted(cls, model: Any, shape: tuple[int, ...]) -> Self:
        """A Keras model's main output for windows of `shape`, (*window, channels), once checked."""
        import keras
        import tensorflow as tf

        if not isinstance(model, keras.Model):
            raise TypeError(f"only Keras models can be exported, not {model!r}")
        if keras.backend.backend() != "tensorflow":
            raise DataError("Exporting needs TensorFlow. Set KERAS_BACKEND=tensorflow.")
        tf2onnx, axes = _library("tf2onnx"), range(1, len(shape))
        name = f"The ONNX of the model {model.name}"
        with tf.device("CPU"):  # a GPU rounds more coarsely
            noise = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
            outputs = model(tf.constant(noise), training=False)
            wanted, flat = main_output(outputs), keras.tree.flatten(outputs)
            number = int(main_output(keras.tree.pack_sequence_as(outputs, list(range(len(flat))))))

        def scores(image: Any) -> dict[str, Any]:
            outputs = model(tf.transpose(image, (0, *(a + 1 for a in axes), 1)), training=False)
            main = keras.tree.flatten(outputs)[number]
            return {"label": tf.transpose(main, (0, len(shape), *axes))}

        signature = [tf.TensorSpec((None, shape[-1], *shape[:-1]), name="image")]
        try:
            graph, _ = tf2onnx.convert.from_function(tf.function(scores), signature, _OPSET)
        except Exception as error:
            raise DataError(f"{name} cannot be made ({error}). Replace that layer.") from error
        network = cls(graph.SerializeToString(), name)
        # Small probabilities must agree too, as a model may find nothing in noise.
        rounding = 1e-5 if wanted.min() >= 0 else 1e-3 * np.abs(wanted).max()
        if not np.allclose(found := network(noise), wanted, rtol=0.01, atol=rounding):
            raise DataError(
                f"{name} gives scores up to {np.abs(found - wanted).max():.2g} from Keras's, so it "
                "is not written. Look for layers that draw at random or compute in 16 bits."
            )
        return network
