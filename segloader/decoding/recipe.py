"""The settings that decide how a case's files become its arrays."""

from dataclasses import dataclass

from segloader.cases.case import Case, details_of, series_of
from segloader.decoding.preprocess import Preprocess, steps_of
from segloader.images.geometry import axes_of
from segloader.images.scan import MAX_VOXELS, Reader
from segloader.images.user_reader import check_reader


@dataclass(frozen=True)
class Recipe:
    """How files become arrays."""

    orientation: str | None = "LPS"
    preprocess: Preprocess = None
    resample: bool = False
    max_voxels: int = MAX_VOXELS
    reader: Reader | None = None
    calibration: bool = True

    def __post_init__(self) -> None:
        if self.orientation is not None:
            axes_of(self.orientation)
        steps_of(self.preprocess)
        check_reader(self.reader)
        if not self.max_voxels >= 1:
            raise ValueError(f"max_voxels must be at least 1, not {self.max_voxels!r}")


def case_settings(recipe: Recipe, case: Case) -> tuple[object, ...]:
    """What decides this case's arrays beside its files, and the settings that all cases share."""
    masks = [(name, path is not None) for name, path in details_of(case).masks]
    return masks, series_of(case), recipe.calibration
