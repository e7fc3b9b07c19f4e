"""Lists of cases, and checked reading, writing and resampling of medical images."""

from typing import TYPE_CHECKING

from segloader._lazy import lazy_attributes

if TYPE_CHECKING:
    from segloader.io.case import Case
    from segloader.io.lists import read_cases
    from segloader.io.reading import read_image
    from segloader.io.resampling import resample
    from segloader.io.splits import k_fold
    from segloader.io.volume import Volume, load_case
    from segloader.io.writing import write_image

__all__ = [
    "Case",
    "Volume",
    "k_fold",
    "load_case",
    "read_cases",
    "read_image",
    "resample",
    "write_image",
]
__getattr__ = lazy_attributes(
    __name__,
    {
        "Case": "case",
        "Volume": "volume",
        "k_fold": "splits",
        "load_case": "volume",
        "read_cases": "lists",
        "read_image": "reading",
        "resample": "resampling",
        "write_image": "writing",
    },
)


def __dir__() -> list[str]:
    return __all__
