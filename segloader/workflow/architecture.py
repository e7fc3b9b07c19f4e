"""A network's Keras config: which ones a model folder takes. Nothing here imports Keras.

Keras's `safe_mode` refuses stored lambdas, but `keras.config.enable_unsafe_deserialization`
overrides it, it lets a config name most public functions of Keras, and what it stops differs from
version to version. So a config is first held against this list of what a network is made of.
"""

import re
from collections.abc import Iterator
from typing import Any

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


def own_parts(config: Any) -> dict[str, str]:
    """The classes and functions that are not Keras's: for each registered name, the plain one."""
    found = {}
    for part in _parts(config):
        kind, module = str(part["class_name"]), str(part.get("module"))
        if kind == "function":
            name = str(part["config"])
            if not (name.isidentifier() and _OF_FUNCTIONS.fullmatch(module)):
                found[name] = name.rpartition(">")[2]
        elif kind not in _VALUES and not (kind.isidentifier() and _OF_CLASSES.fullmatch(module)):
            found[str(part.get("registered_name"))] = kind
    return found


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


def is_mixed(config: Any) -> bool:
    return any(name in str(config) for name in _MIXED)


def _parts(config: Any) -> Iterator[dict[str, Any]]:
    """Every dict that Keras would turn into an object."""
    pending = [config]
    while pending:
        one = pending.pop()
        if isinstance(one, dict):
            if "class_name" in one:
                yield {"config": None, **one}
            pending += one.values()
        elif isinstance(one, list):
            pending += one
