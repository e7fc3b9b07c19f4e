"""Fast, repeatable tf.data loaders for medical image segmentation."""

from segloader._lazy import lazy_attributes
from segloader.errors import DataError, DataWarning

__all__ = ["DataError", "DataWarning"]
__getattr__ = lazy_attributes(
    __name__,
    {
        **dict.fromkeys(["augment", "io", "ops", "profiling", "training"]),
        **dict.fromkeys(["Case", "Volume", "load_case", "read_cases"], "io"),
        **dict.fromkeys(["PatchPlan", "PatchSpec", "normalize"], "sampling"),
        **dict.fromkeys(["TestLoader", "TrainLoader", "ValidationLoader"], "loaders"),
    },
)
