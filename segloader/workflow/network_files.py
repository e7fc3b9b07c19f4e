"""Storing a Keras model as a config and weights, and building it again on any backend.

Keras's `safe_mode` refuses stored lambdas, but `keras.config.enable_unsafe_deserialization`
overrides it, it lets a config name most public functions of Keras, and what it stops differs from
version to version. So a config is first held against our own list of what a network is made of,
before Keras is imported.
"""

import inspect
import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from segloader.errors import DataError
from segloader.inference.predict.models import Decoder, ScoreError, main_output
from segloader.spec.patch_spec import PatchSpec

# How far a rebuilt model's output may lie from the original's, as a share of its usual size.
_ROUNDING, _MIXED_ROUNDING = 5e-3, 0.2
_VALUES = {
    f"__{kind}__"
    for kind in ("keras_tensor", "tensor", "numpy", "bytes", "ellipsis", "slice", "tuple")
}
_CODE = "holds or calls code of its own"
_FILES = "reads other files"
_REFUSED = {
    **dict.fromkeys(
        ("__lambda__", "__typespec__", "Lambda", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"),
        _CODE,
    ),
    **dict.fromkeys(("TFSMLayer", "StringLookup", "IntegerLookup", "TextVectorization"), _FILES),
}
_OF_CLASSES = re.compile(
    r"keras(\.(layers|initializers|regularizers|constraints|dtype_policies|quantizers"
    r"|src\.models\.functional|src\.(ops|applications)\.\w+))?"
)
_OF_FUNCTIONS = re.compile(r"builtins|keras\.(activations|ops(\.nn|\.numpy)?)")
_MIXED = ("mixed_float16", "mixed_bfloat16")


def refused_part(config: Any) -> str | None:
    """The first part that no model folder may hold, as "a Lambda, which ..."."""
    for part in _parts(config):
        kind = str(part["class_name"])
        if kind in _REFUSED:
            return f"a {kind.strip('_')}, which {_REFUSED[kind]}"
        if kind not in _VALUES and "module" not in part:
            return f"a {kind} in a format from before Keras 3"
    return None


def for_prediction(config: Any) -> Any:
    """Without optimizer, loss and metrics, and with float32 in place of mixed precision.

    A CPU computes slowly in 16 bits, and each kind of device rounds in its own way. The weights
    are float32 under either policy.
    """
    if isinstance(config, list | tuple):
        return [for_prediction(one) for one in config]
    if isinstance(config, dict):
        return {k: for_prediction(v) for k, v in config.items() if k != "compile_config"}
    return "float32" if isinstance(config, str) and config in _MIXED else config


def _parts(config: Any) -> Iterator[dict[str, Any]]:
    """Every dict that Keras would turn into an object."""
    pending = [config]
    while pending:
        one = pending.pop()
        if isinstance(one, dict):
            if "class_name" in one:
                yield one
            pending += one.values()
        elif isinstance(one, list):
            pending += one


def save(model: Any, spec: PatchSpec, channels: int, config_file: Path, weights: Path) -> None:
    """Write both files, and make sure that they give a model which computes the same."""
    import keras

    if not isinstance(model, keras.Model):
        raise TypeError(f"only Keras models can be saved in a model folder, not {model!r}")
    if not model.built:
        raise ValueError(f"the model {model.name} has no weights yet. Train it, or build it.")
    refusal = f"the model {model.name} cannot be saved, as it could not be loaded again:"
    try:
        original = json.loads(model.to_json())
    except (TypeError, ValueError, NotImplementedError, OSError) as error:
        raise ValueError(f"{refusal} {_gist(error)}") from error
    config = for_prediction(original)
    if part := refused_part(config):
        raise ValueError(f"{refusal} it has {part}. Write that as a subclass of keras.Layer.")
    own = own_objects(model)
    if lacking := _resolved(config, own)[1]:
        raise ValueError(f"{refusal} it has {lacking[0]}, which is no layer. Put that in one.")
    try:
        copy = _built(config, own)  # which has no optimizer to save
        copy.set_weights(model.get_weights())
    except Exception as error:
        raise ValueError(
            f"{refusal} {_gist(error)} Own layers need `get_config`, and own models `build`."
        ) from error
    config_file.write_bytes(json.dumps(config).encode())
    copy.save_weights(weights)
    copy = _built(config, own)
    copy.load_weights(weights)

    shape = (1, *spec.shape, channels * (2 * spec.context + 1))
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    try:
        found = Decoder(spec, False).scores(_output(copy, noise), shape[:-1])
    except ScoreError as error:
        raise ValueError(f"the model {model.name} does not fit the spec. {error}") from None
    rounding = _MIXED_ROUNDING if any(name in str(original) for name in _MIXED) else _ROUNDING
    wanted = _output(model, noise)
    is_off = np.abs(found - wanted).mean() > rounding * max(np.abs(wanted).mean(), 0.25)
    if is_off and np.allclose(wanted, _output(model, noise), atol=1e-4):  # or it draws at random
        raise ValueError(
            f"{refusal} built from its config, it gives other scores. Have `get_config` of each "
            "own layer return all of its arguments."
        )


def load(config: Any, config_file: Path, weights: Path, custom_objects: Mapping[str, Any]) -> Any:
    """`config` has passed `refused_part`."""
    import keras

    own, lacking = _resolved(config, custom_objects)
    if lacking:
        raise DataError(
            f"{config_file} needs {', '.join(lacking)}, which is no layer of Keras, and a model "
            f"folder holds no code. Get it from the model's author, and pass custom_objects={{\""
            f'{lacking[0]}": {lacking[0]}}}, or --custom-object FILE.py:{lacking[0]}.'
        )
    file = config_file
    try:
        model = _built(config, own)
        file = weights
        model.load_weights(Path(weights))
    except Exception as error:
        raise DataError(
            f"{file} cannot be loaded by Keras {keras.version()}: {_gist(error)} Install the "
            "versions that model.json names beside it, and check any layers of the model's own."
        ) from error
    return model


def _resolved(config: Any, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Its objects that are not Keras's, and the names of those neither given nor registered."""
    import keras

    import segloader.training  # noqa: F401 (it registers the U-Net's layers)

    own, lacking = dict(given), []
    for part in _parts(config):
        if (name := str(part["class_name"])) in _VALUES:
            continue
        key, modules = str(part.get("registered_name")), _OF_CLASSES
        if name == "function":
            name = key = str(part.get("config"))
            modules = _OF_FUNCTIONS
        if not (name.isidentifier() and modules.fullmatch(str(part.get("module")))):
            name = name.rpartition(">")[2]
            own[key] = given.get(key) or keras.saving.get_registered_object(key) or given.get(name)
            lacking += [name] * (own[key] is None)
    return own, list(dict.fromkeys(lacking))


def _built(config: Any, own: Mapping[str, Any]) -> Any:
    """In float32, also where an own layer leaves the type of its inner layers to the program."""
    import keras

    with dtype_policy("float32"):
        model = keras.saving.deserialize_keras_object(deepcopy(config), dict(own), safe_mode=True)
    if not isinstance(model, keras.Model):
        raise ValueError("it is no model.")
    return model


@contextmanager
def dtype_policy(name: str) -> Iterator[None]:
    """Build models in here. Keras has no other way to set a whole model's precision."""
    import keras

    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def own_objects(model: Any) -> dict[str, Any]:
    """The classes and functions within a model that are not Keras's, by their registered names."""
    import keras

    found, seen, pending = {}, {}, [model]
    while pending:
        if id(one := pending.pop()) in seen:
            continue
        seen[id(one)] = one
        if isinstance(one, dict | list | tuple):
            pending += one.values() if isinstance(one, dict) else one
        elif inspect.isfunction(one) or (hasattr(one, "get_config") and not inspect.isclass(one)):
            kind = one if inspect.isfunction(one) else type(one)
            if str(kind.__module__).partition(".")[0] != "keras":
                found[keras.saving.get_registered_name(kind)] = kind
            pending += getattr(one, "__dict__", {}).values()
    return found


def _output(model: Any, batch: np.ndarray) -> np.ndarray:
    import keras

    if keras.backend.backend() == "torch":  # where a plain call would keep all for the gradients
        output = model.predict_on_batch(batch)
    else:  # one call does not repay compiling
        output = model(keras.ops.convert_to_tensor(batch), training=False)
    return main_output(keras.tree.map_structure(keras.ops.convert_to_numpy, output)).astype("f4")


def _gist(error: BaseException) -> str:
    """Keras's messages quote whole configs, and end with the cause."""
    text = str(error).rpartition("Exception encountered: ")[2].partition("Full object config")[0]
    return " ".join(text.split())[:300].rstrip(".") + "."


@contextmanager
def tracing_in_silence() -> Iterator[None]:
    """TensorFlow mistakes five folds, each compiled once, for one that is compiled too often."""
    logger = logging.getLogger("tensorflow")

    def passes(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in str(record.msg)

    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)
