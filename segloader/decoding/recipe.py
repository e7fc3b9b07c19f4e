"""The settings that decide how a case's files become its arrays."""

from dataclasses import dataclass

from segloader.cases.case import Case, details_of, label_files, series_of
from segloader.decoding.naming import Naming
from segloader.decoding.preprocess import Preprocess, steps_of
from segloader.decoding.smoothing import Shrinking
from segloader.images.formats import READ, ending_of
from segloader.images.geometry import axes_of
from segloader.images.scan import MAX_VOXELS, Reader
from segloader.images.user_reader import check_reader

NO_NAMING = Naming()
_NAMELESS = {"NIfTI", "MetaImage"}  # formats that neither name nor colour their segments


@dataclass(frozen=True)
class Recipe:
    """How files become arrays.

    `surveying` is for finding out which names and colours there are, before a spec has them. Labels
    that need them are then let through. `masks` says of each channel, or with one entry of all,
    whether it holds classes, which are never blended. `smoothing` asks for a guard against
    aliasing.
    """

    orientation: str | None = "LPS"
    preprocess: Preprocess = None
    resample: bool = False
    max_voxels: int = MAX_VOXELS
    reader: Reader | None = None
    calibration: bool = True
    naming: Naming = NO_NAMING
    surveying: bool = False
    masks: tuple[bool, ...] = (False,)
    smoothing: Shrinking | None = None

    def is_mask(self, channel: int) -> bool:
        return self.masks[channel] if channel < len(self.masks) else self.masks == (True,)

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
    naming = naming_for(recipe, case)
    classes = sorted(naming.names.items()), sorted(naming.colours.items()), sorted(naming.values)
    blends = recipe.resample or recipe.preprocess or recipe.smoothing
    channels = (
        details_of(case).absent,
        recipe.smoothing,
        recipe.masks if blends and any(recipe.masks) else (),
    )
    return masks, series_of(case), recipe.calibration, classes, naming.background, channels


def naming_for(recipe: Recipe, case: Case) -> Naming:
    """As much of the naming as can bear on this case, so that other specs share its entry."""
    naming, files = recipe.naming, label_files(case)
    if not files or not (naming.names or naming.colours):
        return NO_NAMING
    ending = case.label and ending_of(case.label.name)
    if ending and (READ[ending].name in _NAMELESS or (READ[ending].picture and not naming.colours)):
        return NO_NAMING
    return naming
