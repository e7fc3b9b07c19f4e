"""The options that decide how a case's files become its arrays."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from segloader.cases.case import Case, channel_of, details_of, label_files, optional_cell, series_of
from segloader.decoding.names import Naming
from segloader.decoding.preprocess import Preprocess, steps_of
from segloader.images.formats import READ, ending_of
from segloader.images.geometry import axes_of
from segloader.images.grid import Grid
from segloader.images.reading import check_reader
from segloader.images.scan import MAX_VOXELS, Reader

NO_NAMING = Naming()
# As `resample`, it is True for a case whose label lies on one of its channels, and refuses others.
AMONG_CHANNELS: Any = "among channels"
_NAMELESS = {"NIfTI", "MetaImage"}  # formats that neither name nor colour their segments


class Shrinking(NamedTuple):
    """How a spec changes a scan's voxel size: to `spacing`, or by resizing it to `shape`."""

    spacing: tuple[float | None, ...] | None
    resize: str | None
    shape: tuple[int, ...]

    def factors(self, grid: Grid) -> list[float]:
        """The scan's voxels for each of a patch's, along z, y and x."""
        wanted = self.spacing or ()
        if self.resize:
            wanted = resized_spacing(grid.shape, grid.spacing, self.resize, self.shape)
        padded = [None] * (3 - len(wanted)) + list(wanted)
        return [(new or old) / old for new, old in zip(padded, grid.spacing, strict=True)]


def resized_spacing(
    size: tuple[int, ...], spacing: tuple[float, ...], resize: str, shape: tuple[int, ...]
) -> tuple[float, ...]:
    """The voxel size at which a scan fills a patch ("stretch"), or just fits into it ("pad")."""
    ndim = len(shape)
    steps = [n * step / m for n, step, m in zip(size[-ndim:], spacing[-ndim:], shape, strict=True)]
    return tuple(steps) if resize == "stretch" else (max(steps),) * ndim


def smoothed(voxels: np.ndarray, factors: list[float], kept: set[int]) -> np.ndarray:
    """(c, z, y, x) through a Gaussian, but for the `kept` channels.

    A voxel is taken to be blurred by half its width already, and gets what is lacking to half the
    new width: σ = √(factor² − 1) / 2.
    """
    sigmas = [max(factor**2 - 1, 0) ** 0.5 / 2 for factor in factors]
    if max(sigmas) < 0.2 or len(kept) == len(voxels):  # that would change next to nothing
        return voxels
    from scipy import ndimage

    result = voxels.astype(np.float32, order="C")
    for number, channel in enumerate(result):
        if number not in kept:
            ndimage.gaussian_filter(channel, sigmas, output=channel, mode="mirror", truncate=3)
    return result


@dataclass(frozen=True)
class DecodeOptions:
    """How files become arrays.

    Attributes:
        orientation, preprocess, resample, max_voxels, reader: As for `load_case`.
        naming: The classes of segments' names and colours.
        surveying: Let labels through that need names or colours, to find out which there are.
        masks: For each channel, or with one entry for all, whether it holds classes.
        shrinking: The spec's, which chooses the level of a pyramid.
        smoothing: The shrinking against whose aliasing scans are smoothed.
        backgrounds: For each channel, what its undefined voxels become. None means its lowest
            value, or 0 if that is lower.
        suv: Whether PET becomes SUV.
    """

    orientation: str | None = "LPS"
    preprocess: Preprocess = None
    resample: bool = False
    max_voxels: int = MAX_VOXELS
    reader: Reader | None = None
    naming: Naming = NO_NAMING
    surveying: bool = False
    masks: tuple[bool, ...] = (False,)
    shrinking: Shrinking | None = None
    smoothing: Shrinking | None = None
    backgrounds: tuple[float | None, ...] = ()
    suv: bool = False

    def is_mask(self, channel: int) -> bool:
        return self.masks[channel] if channel < len(self.masks) else self.masks == (True,)

    def __post_init__(self) -> None:
        if self.orientation is not None:
            axes_of(self.orientation)
        steps_of(self.preprocess)
        check_reader(self.reader)
        if not self.max_voxels >= 1:
            raise ValueError(f"max_voxels must be at least 1, not {self.max_voxels!r}")


def case_settings(options: DecodeOptions, case: Case) -> tuple[object, ...]:
    """What decides this case's arrays beside its files, and the settings that all cases share."""
    masks = [(name, path is not None) for name, path in details_of(case).masks]
    naming = naming_for(options, case)
    classes = sorted(naming.names.items()), sorted(naming.colours.items()), sorted(naming.values)
    blends = options.resample or options.preprocess or options.smoothing
    channels = (
        details_of(case).absent,
        options.smoothing,
        options.backgrounds,
        options.suv,
        options.masks if blends and any(options.masks) else (),
    )
    own_id = case.label and not ending_of(case.label.name) and case.id  # a folder's masks lose it
    series = [  # in a folder, a channel's name may choose the series
        (series_of(case, n), not ending_of(path.name) and channel_of(case, n))
        for n, path in enumerate(case.images)
    ]
    spacing = optional_cell(case, "spacing")
    return masks, own_id, series, spacing, classes, naming.background, naming.white, channels


def naming_for(options: DecodeOptions, case: Case) -> Naming:
    """As much of the naming as can bear on this case, so that other specs share its entry."""
    naming, ending = options.naming, case.label and ending_of(case.label.name)
    if not label_files(case) or (ending and READ[ending].name in _NAMELESS):
        return NO_NAMING
    is_picture = ending and READ[ending].picture
    has_bearing = naming.colours or naming.white is not None or (naming.names and not is_picture)
    return naming if has_bearing else NO_NAMING
