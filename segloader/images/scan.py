"""The contents of one image file, whatever its format, and where its voxels are put."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from segloader._core.files import settled_stamp
from segloader._core.palette import Colour as Colour
from segloader.errors import DataError
from segloader.images.grid import Grid

if TYPE_CHECKING:
    import SimpleITK as sitk

MAX_VOXELS = 2**30
_MANY = 8  # more volumes than this along a fourth axis are hardly contrasts
Allocate = Callable[[int], np.ndarray]  # from a size to as many uninitialised bytes
Reader: TypeAlias = Callable[[Path], "sitk.Image | None"]
"""A user's function that reads a file of their own format, or gives None for any other."""


class DamageError(ValueError):
    """What is wrong with a file, where its name is not at hand. With no detail, it is cut short."""

    @property
    def cause(self) -> str:
        """The rest of a sentence that starts with the file's name."""
        if not self.args:
            return "ends before its contents do. Copy the file again."
        last = str(self).strip().rpartition("\n")[2]
        detail = last.rpartition("): ")[2]  # ITK starts with its source file and an address
        return f"is damaged ({detail[:200].rstrip('. ')}). Copy or export it again."


@contextmanager
def parsing() -> Iterator[None]:
    """Put this round a library's work on a file's bytes, where any error means damage."""
    try:
        yield
    except (DamageError, DataError, MemoryError, ImportError):
        raise
    except EOFError:
        raise DamageError from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise DamageError(str(error) or type(error).__name__) from error


@dataclass(frozen=True)
class Segment:
    """A structure that a label file names or colours: the voxels of one layer with one value."""

    value: int
    name: str | None = None
    colour: Colour | None = None
    layer: int = 0


@dataclass(frozen=True)
class Series:
    """The DICOM series that a scan came from. Text that its files do not state is "".

    Attributes:
        uid: SeriesInstanceUID.
        frame_of_reference: FrameOfReferenceUID. Series that share it share their coordinates.
        frames: One for each index along z.
        patient: PatientID.
        modality: Such as "CT", "MR" or "PT".
        description: SeriesDescription.
        steps: The vectors (x, y, z), in mm, to a slice's next row and next column; None if the
            series has no place in the patient.
        units: A PET's units, such as "BQML".
        suv_factor: What a PET's voxels are multiplied by to give SUV by body weight.
        suv_problem: Why a PET has no such factor, as a clause such as "it lacks PatientWeight".
    """

    uid: str
    frame_of_reference: str
    frames: tuple[Frame, ...]
    patient: str = ""
    modality: str = ""
    description: str = ""
    steps: np.ndarray | None = field(default=None, compare=False)
    units: str = ""
    suv_factor: float | None = None
    suv_problem: str = ""


@dataclass(frozen=True)
class Frame:
    """One slice of a series.

    `number` counts from 1 in a multi-frame file, and is else None. `position` is DICOM's
    (x, y, z). `converted_from` is the UID of the single slice that a multi-frame file took it from.
    """

    path: Path
    sop_class: str
    sop_instance: str
    number: int | None = None
    position: tuple[float, ...] | None = None
    converted_from: str = ""


@dataclass(frozen=True)
class Scan:
    """Voxels (c, z, y, x), of any type and strides, on a grid.

    Attributes:
        ndim: 2 for a picture, and else 3.
        placed: False for pictures and arrays, which do not say where they lie.
        has_spacing: False if the file states no true voxel size, so that lengths are in pixels.
        has_orientation: False for a NIfTI or NRRD volume that does not tell left from right.
        cropped: True for a format that may leave out the empty margins of a label.
        segments: The structures that a label names or colours. It then has a layer in place of
            each channel, and segments overlap only across layers. A palette's entries are
            segments with a colour and no name.
        series: Set for DICOM images.
        dots_per_inch: Set where the grid's spacing is only a picture's print size.
        lossy: True for JPEG compression, which changes a label's values.
        white: A picture's full-scale value, such as 1, 255 or 65535; 0 for other files.
        calibrated: True where the spacing or the channels come from what SimpleITK ignores: a
            microscope's tags, a side file, ultrasound regions, or pixdim beside a unit sform.
        as_viewed: Turns a photograph as its EXIF orientation says, if it has one.
    """

    voxels: np.ndarray
    grid: Grid
    ndim: int = 3
    placed: bool = True
    cropped: bool = False
    segments: tuple[Segment, ...] = ()
    series: Series | None = None
    dots_per_inch: float | None = None
    as_viewed: Callable[[Scan], Scan] | None = None
    has_spacing: bool = True
    has_orientation: bool = True
    lossy: bool = False
    white: int = 0
    calibrated: bool = False

    @classmethod
    def of(cls, image: sitk.Image) -> Scan:
        import SimpleITK as sitk

        grid = Grid.of(image)
        array = sitk.GetArrayFromImage(image)
        if image.GetDimension() > 3:
            return cls(array.reshape(-1, *grid.shape), grid)
        return cls(np.moveaxis(array.reshape(*grid.shape, -1), -1, 0), grid, image.GetDimension())

    def to_image(self) -> sitk.Image:
        return self.grid.to_image(np.moveaxis(self.voxels, 0, -1), self.ndim)

    def holding(self, voxels: np.ndarray) -> Scan:
        return replace(self, voxels=voxels)


@dataclass
class Source:
    """A file being read: what is asked of it, and what is noticed on the way.

    `finite` holds voxels that were seen to be finite while they were read. `read_by` is the
    name of the user's function that read the file, if one did.

    `onto` is, for a label, its case's first image as the file stores it, and `onto_name` what
    messages call that. `series` is the user's choice among a folder's DICOM series, and
    `channel` the name of the channel, such as "pet", which chooses if `series` does not.
    `wanted` says whether the spec gives a segment a class; it is None if the spec names none.
    """

    path: Path
    max_voxels: int = MAX_VOXELS
    is_label: bool = False
    warnings: list[str] = field(default_factory=list)
    companions: dict[str, str] = field(default_factory=dict)
    allocate: Allocate = field(default_factory=lambda: fresh)
    finite: np.ndarray | None = None
    read_by: str | None = None
    onto: Scan | None = None
    onto_name: str = "its scan"
    series: str | None = None
    channel: str | None = None
    wanted: Callable[[Segment], bool] | None = None
    resample: bool = False  # whether a label may come from another series, or other slices

    @property
    def title(self) -> str:
        """What messages call the file."""
        return f"{self.path} (read by {self.read_by})" if self.read_by else str(self.path)

    def error(self, cause: str) -> DataError:
        return DataError(f"{self.title} {cause}")

    def damaged(self, detail: object) -> DataError:
        return self.error(DamageError(detail).cause)

    def apart_from(self, scan: object) -> DataError:
        return self.error(f"does not overlap {scan} in space. Check that they belong together.")

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        """Turn a `DamageError` into a `DataError` with this file's name."""
        try:
            yield
        except DamageError as damage:
            raise self.error(damage.cause) from damage

    def warn(self, cause: str) -> None:
        self.warnings.append(f"{self.title} {cause}")

    def check_size(self, voxels: int) -> None:
        if voxels > self.max_voxels:
            raise self.error(
                f"claims {voxels:,} voxels, more than the limit of {self.max_voxels:,}. "
                "If that is its true size, raise max_voxels."
            )

    def companion(self, name: str) -> Path:
        """Find the file that holds a detached header's voxels, and note its state."""
        path = self.path.parent / name
        if not path.is_file():
            raise self.error(f"keeps its voxels in {path}, which is missing. Copy that file too.")
        self.companions[str(path)] = settled_stamp(path)
        return path


def warn_of_time(source: Source, frames: int, *, stated: bool = True) -> None:
    """Unless the header has `stated` that the axis is time, only many frames give a warning."""
    if source.is_label or frames <= (1 if stated else _MANY):
        return
    source.warn(
        f"{'is' if stated else 'looks like'} a time series, whose {frames} frames become "
        f"{frames} channels. To segment each frame, save it as a file of its own. If they are "
        "meant as channels, save them as a vector image, or list a file for each."
    )


def fresh(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)
