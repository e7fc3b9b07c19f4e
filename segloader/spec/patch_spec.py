"""What a model's patches are: the one thing that training and prediction must share."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal

from segloader._core.checks import entries, one_of, real, whole
from segloader._core.files import StrPath
from segloader.cases.reading import Cases
from segloader.decoding.names import distinct, plain
from segloader.decoding.preprocess import Preprocess
from segloader.images.geometry import axes_of
from segloader.images.scan import MAX_VOXELS, Colour, Reader, Segment
from segloader.spec import spec_file
from segloader.spec.classes import LabelMap, classes_of
from segloader.spec.normalisers import Normaliser, ZScore
from segloader.spec.proposal import proposed_spec
from segloader.spec.stores import Reading, fitted_normalisers, open_store

_Z_SCORE = ZScore()


@dataclass(frozen=True, repr=False)
class PatchSpec:
    """The size, resolution, intensities and labels of patches. Save it beside the model.

    Args:
        shape: Voxels, as (z, y, x); or (y, x) for 2D patches.
        num_classes: The number of classes, with the background, which is class 0.
        spacing: Millimetres, one for each entry of `shape`. None keeps each file's own, and so
            does an entry of None along its axis.
        normalize: One normaliser for all channels, or a list with one for each. None keeps the
            file's values.
        orientation: The directions that x, y and z point to, reached by swapping and flipping
            axes. None keeps the file's order.
        labels: "one_hot" for float32 channels, or "sparse" for class numbers.
        label_map: `{key: class}`, where a key is a value in the file, a segment's name, or a
            colour `(red, green, blue)`. Unlisted values keep their number.
        ignore_label: A value in the file that marks unlabelled voxels. Batches then carry sample
            weights, which are 0 there.
        regions: Groups of classes that may overlap, such as `[(1, 2, 3), (2, 3), (3,)]`. The label
            has a channel for each, in place of one for each class.
        deep_supervision: Further labels at lower resolutions: how many halvings, or for each a
            factor per axis, such as `[(1, 2, 2), (2, 4, 4)]`.
        context: For 2D patches, how many slices on either side to add as channels.
        interpolation: "linear", or "cubic" for B-splines. Labels take the nearest voxel.
        class_names: A name for each class, the background's first. Where files name their
            segments, the name then decides the class.
        channel_names: A name for each channel. Columns such as `image_t1` are then taken by name,
            in any order.
        resize: Fit each whole scan (in 2D, each slice) into one patch, in place of a `spacing`.
            "pad" keeps its proportions in millimetres, and "stretch" fills the patch.
        antialias: Whether to smooth scans that `spacing` or `resize` shrinks. By default that is
            done for `resize` alone.
        binary_masks: Take black-and-white picture masks as two classes, cut at half of white,
            whatever their bit depth, mode or compression.
        suv: Convert DICOM PET from Bq/ml to SUV by body weight, and refuse PET that cannot be.

    Examples:
        >>> spec = sl.PatchSpec((16, 32, 32), num_classes=3, spacing=(2, 1, 1))
        >>> spec.save("spec.json")
        >>> sl.PatchSpec.load("spec.json") == spec
        True
    """

    shape: tuple[int, ...]
    num_classes: int
    _: KW_ONLY
    spacing: tuple[float | None, ...] | None = None
    normalize: Normaliser | Sequence[Normaliser | None] | None = _Z_SCORE
    orientation: str | None = "LPS"
    labels: Literal["one_hot", "sparse"] = "one_hot"
    label_map: LabelMap | None = field(default=None, hash=False)
    ignore_label: int | None = None
    regions: Sequence[Sequence[int]] | None = None
    deep_supervision: int | Sequence[Sequence[int]] = 0
    context: int = 0
    interpolation: Literal["linear", "cubic"] = "linear"
    class_names: Sequence[str] | None = None
    channel_names: Sequence[str] | None = None
    resize: Literal["pad", "stretch"] | None = None
    antialias: bool | None = None
    binary_masks: bool = False
    suv: bool = False
    # False in a spec of version 1, which refuses files whose voxel size its model never saw.
    _calibration: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        keep = self.__dict__.update
        keep(shape=tuple(whole("each entry of shape", n) for n in entries("shape", self.shape)))
        if self.ndim not in (2, 3):
            raise ValueError(f"shape must be (z, y, x) or (y, x), not {self.shape}")
        keep(num_classes=whole("num_classes, which counts the background,", self.num_classes))
        keep(context=whole("context", self.context, 0))
        if self.context and self.ndim == 3:
            raise ValueError("context adds slices to 2D patches, but shape has three entries")
        one_of("labels", self.labels, ("one_hot", "sparse"))
        one_of("interpolation", self.interpolation, ("linear", "cubic"))
        if self.spacing is not None:
            spacing = per_axis(self, "spacing", self.spacing)
            check = partial(real, "each entry of spacing", positive=True)
            keep(spacing=tuple(None if v is None else check(v) for v in spacing))
        if self.resize is not None:
            one_of("resize", self.resize, ("pad", "stretch"))
            if self.spacing is not None:
                raise ValueError("resize gives each scan a spacing of its own: leave out spacing")
        if not isinstance(self.antialias, bool | None):
            raise ValueError(f"antialias must be True, False or None, not {self.antialias!r}")
        if self.orientation is not None:
            axes_of(self.orientation)
            keep(orientation=self.orientation.upper())
        if self.class_names is not None:
            keep(class_names=_checked_names("class_names", self.class_names))
            if len(self.class_names) != self.num_classes:
                raise ValueError(
                    f"class_names needs {self.num_classes} names, the background's first, not "
                    f"{self.class_names}. To go without names, pass class_names=None."
                )
        if self.channel_names is not None:
            keep(channel_names=_checked_names("channel_names", self.channel_names))
        if self.label_map is not None:
            keep(label_map=self._checked_label_map(self.label_map))
        if self.ignore_label is not None:
            keep(ignore_label=whole("ignore_label", self.ignore_label, None))
            if self.ignore_label in (self.label_map or ()):
                raise ValueError(f"{self.ignore_label} is both the ignore_label and in label_map")
        if not isinstance(self.binary_masks, bool) or not isinstance(self.suv, bool):
            raise ValueError("binary_masks and suv must be True or False")
        if self.binary_masks and (self.num_classes != 2 or self.ignore_label is not None):
            raise ValueError("binary_masks needs num_classes=2, and no ignore_label")
        if self.regions is not None:
            keep(regions=self._checked_regions(self.regions))
        keep(normalize=_checked_normalisers(self.normalize))
        keep(deep_supervision=self._checked_levels(self.deep_supervision))

    def __repr__(self) -> str:
        changed = [f for f in fields(self)[2:] if f.compare and getattr(self, f.name) != f.default]
        options = "".join(f", {f.name}={getattr(self, f.name)!r}" for f in changed)
        return f"PatchSpec({self.shape}, num_classes={self.num_classes}{options})"

    @property
    def ndim(self) -> int:
        """2 or 3."""
        return len(self.shape)

    def fit(
        self,
        cases: Cases,
        *,
        cache: bool | StrPath = True,
        reader: Reader | None = None,
        preprocess: Preprocess = None,
        resample: bool = False,
        max_voxels: int = MAX_VOXELS,
        missing_channels: Literal["zero"] | None = None,
    ) -> "PatchSpec":
        """A copy whose `CT` and `HistogramMatch` normalisers are fitted to the training cases.

        Normalisers that already have their values keep them. The options are a loader's.
        """
        reading = Reading(cache, reader, preprocess, resample, max_voxels, missing_channels)
        return replace(self, normalize=fitted_normalisers(self, open_store(self, cases, reading)))

    @classmethod
    def from_cases(
        cls,
        cases: Cases,
        *,
        ndim: int = 3,
        voxel_budget: int | None = None,
        verbose: bool = True,
        cache: bool | StrPath = True,
        reader: Reader | None = None,
        preprocess: Preprocess = None,
        resample: bool = False,
        max_voxels: int = MAX_VOXELS,
        missing_channels: Literal["zero"] | None = None,
        **given: Any,
    ) -> "PatchSpec":
        """Propose a spec for training cases, with the names that they have, and print why.

        Args:
            cases: A CSV path, DataFrame or list of cases.
            ndim: 3, or 2 for slices. 2D files always give 2.
            voxel_budget: The most voxels in a patch: by default 128³, or 512² in 2D.
            verbose: Whether to print the reasons.
            cache, reader, preprocess, resample, max_voxels, missing_channels: As for a loader.
            given: Any argument of `PatchSpec`, which then stands as given.

        Examples:
            >>> sl.PatchSpec.from_cases("train.csv", verbose=False).channel_names
            ('t1', 't2')
        """
        if unknown := set(given) - {f.name for f in fields(cls)}:
            raise TypeError(f"from_cases and PatchSpec have no argument {unknown.pop()!r}")
        reading = Reading(cache, reader, preprocess, resample, max_voxels, missing_channels)
        spec, store, reasons = proposed_spec(cls, cases, reading, given, ndim, voxel_budget)
        spec = replace(spec, normalize=fitted_normalisers(spec, store))
        if verbose:
            print(spec, *(f"  {reason}" for reason in reasons), sep="\n")
        return spec

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the spec as JSON, with any fitted values."""
        spec_file.write(path, {f.name: getattr(self, f.name) for f in fields(self)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "PatchSpec":
        """Read a spec that `save` wrote. A damaged file raises a `DataError`."""
        return spec_file.read(path, cls)

    def _checked_label_map(self, label_map: Any) -> dict[Any, int]:
        if not isinstance(label_map, Mapping):
            raise ValueError(f"label_map must be a dict, such as {{255: 1}}, not {label_map!r}")
        checked = {
            _checked_key(k): class_number(self, "label_map", n) for k, n in label_map.items()
        }
        classes = {plain(name): number for number, name in enumerate(self.class_names or ())}
        for key, number in checked.items():
            if isinstance(key, str) and classes.setdefault(plain(key), number) != number:
                cause = f"but that name already has class {classes[plain(key)]}"
                raise ValueError(f"label_map gives {key!r} class {number}, {cause}")
        return checked

    def _checked_regions(self, regions: Any) -> tuple[tuple[int, ...], ...]:
        if self.labels == "sparse":
            raise ValueError('regions overlap, so they need a channel each: drop labels="sparse"')
        checked = tuple(
            tuple(class_number(self, "regions", number) for number in entries("a region", region))
            for region in entries("regions", regions)
        )
        if not checked or not all(checked):
            raise ValueError(f"regions must be groups of one class or more, not {regions!r}")
        return checked

    def _checked_levels(self, levels: Any) -> int | tuple[tuple[int, ...], ...]:
        name = "deep_supervision"
        if isinstance(levels, Sequence):
            rows = [per_axis(self, f"a level of {name}", level) for level in levels]
            levels = factors = tuple(
                tuple(whole(f"a factor in {name}", n) for n in r) for r in rows
            )
        else:
            levels = whole(name, levels, 0)
            factors = ((2 ** min(levels, 62),) * self.ndim,)
        for level in factors:
            if any(size % factor for size, factor in zip(self.shape, level, strict=True)):
                raise ValueError(f"{name} shrinks by {level}, which does not divide {self.shape}")
        return levels


def _checked_names(argument: str, given: Any) -> tuple[str, ...]:
    names = entries(argument, given)
    if not names or not all(isinstance(name, str) and plain(name) for name in names):
        raise ValueError(f"{argument} must be names, as text, not {given!r}")
    if len(distinct(list(names))) < len(names):
        raise ValueError(f"{argument} must differ in more than case, spaces, _ and -: {names}")
    return tuple(map(str, names))


def _checked_key(key: Any) -> int | str | Colour:
    if isinstance(key, tuple):
        if len(key) != 3 or max(whole("each part of a colour", part, 0) for part in key) > 255:
            raise ValueError(f"a colour in label_map is (red, green, blue) up to 255, not {key!r}")
        return int(key[0]), int(key[1]), int(key[2])
    if isinstance(key, str) and plain(key) and not plain(key).isdigit():  # "255" is a slip
        return str(key)
    return whole("a value in label_map", key, None)


def _checked_normalisers(normalize: Any) -> Any:
    several = isinstance(normalize, list | tuple)
    for one in normalize if several else [normalize]:
        if not isinstance(one, Normaliser | None):
            raise ValueError(
                f"normalize takes normalisers such as segloader.normalize.ZScore(), not {one!r}"
            )
    return tuple(normalize) if several else normalize


def pyramid_of(spec: PatchSpec) -> tuple[tuple[int, ...], ...]:
    """The factors of each lower level of deep supervision."""
    if isinstance(spec.deep_supervision, int):
        return tuple((2**n,) * spec.ndim for n in range(1, spec.deep_supervision + 1))
    return tuple(map(tuple, spec.deep_supervision))


def per_axis(spec: PatchSpec, name: str, value: Any) -> tuple[Any, ...]:
    """The entries of an argument that must have one for each axis of a patch."""
    values = entries(name, value)
    if len(values) != spec.ndim:
        raise ValueError(f"{name} needs an entry for each axis of {spec.shape}, not {value!r}")
    return values


def class_number(spec: PatchSpec, where: str, value: Any) -> int:
    """An argument that must be one of the spec's classes."""
    number = whole(f"a class in {where}", value, 0)
    if number >= spec.num_classes:
        raise ValueError(f"{where} has class {number}, but num_classes is {spec.num_classes}")
    return number


def segments_of(spec: PatchSpec) -> list[Segment]:
    """Each class but the background, with its value in a label file, its name and its colour."""
    classes = classes_of(spec)
    values = enumerate(classes.file_values())
    return [Segment(value, classes.name(n), classes.colour(n)) for n, value in values if n]
