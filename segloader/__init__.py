"""Fast, repeatable tf.data loaders for medical image segmentation."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from segloader._lazy import lazy_attributes
from segloader.errors import DataError, DataWarning

if TYPE_CHECKING:
    from segloader import augment, inference, io, normalize, ops, profiling, targets, training
    from segloader.io import Case, Volume, load_case, read_cases
    from segloader.loaders import TestLoader, TrainLoader, ValidationLoader
    from segloader.profiling import preview
    from segloader.sampling import PatchPlan, PatchSpec

__version__ = "0.1.0"
__all__ = [
    "Case",
    "DataError",
    "DataWarning",
    "PatchPlan",
    "PatchSpec",
    "TestLoader",
    "TrainLoader",
    "ValidationLoader",
    "Volume",
    "augment",
    "inference",
    "io",
    "load_case",
    "normalize",
    "ops",
    "preview",
    "profiling",
    "read_cases",
    "targets",
    "training",
]
if find_spec("torch") is None:  # or `help` and `import *` would fail
    __all__.remove("ops")
__getattr__ = lazy_attributes(
    __name__,
    {
        **dict.fromkeys(["augment", "inference", "io", "normalize", "ops"]),
        **dict.fromkeys(["profiling", "targets", "training"]),
        **dict.fromkeys(["Case", "Volume", "load_case", "read_cases"], "io"),
        **dict.fromkeys(["PatchPlan", "PatchSpec"], "sampling"),
        **dict.fromkeys(["TestLoader", "TrainLoader", "ValidationLoader"], "loaders"),
        "preview": "profiling",
    },
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
