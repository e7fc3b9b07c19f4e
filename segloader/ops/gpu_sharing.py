"""Noticing that TensorFlow will leave torch no memory on a GPU. No setting is changed."""

import os
import sys
import warnings

ADVICE = (
    "Set TF_FORCE_GPU_ALLOW_GROWTH=true before Python starts, or give TensorFlow a memory_limit "
    "with tf.config.set_logical_device_configuration (see docs/ops.md)."
)


def tensorflow_takes_all(index: int) -> bool:
    """Whether TensorFlow, if it is imported, claims that whole GPU. This does not start it."""
    tf = sys.modules.get("tensorflow")
    forced = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")  # it overrules tf.config either way
    if tf is None or forced == "true":
        return False
    for gpu in tf.config.get_visible_devices("GPU"):
        if gpu.name.endswith(f":{index}"):
            if shares := tf.config.get_logical_device_configuration(gpu):
                return any(share.memory_limit is None for share in shares)
            return forced == "false" or not tf.config.experimental.get_memory_growth(gpu)
    return False


def warn_if_tensorflow_takes_all(index: int) -> None:
    if tensorflow_takes_all(index):
        warnings.warn(
            f"TensorFlow is set to claim nearly all the memory of GPU {index}, so engine='cuda' "
            f"and segloader.ops, which use torch's memory, are likely to run out. {ADVICE}",
            RuntimeWarning,
            stacklevel=1,  # one place, so that it is shown once
        )
