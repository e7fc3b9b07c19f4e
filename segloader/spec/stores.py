"""Opening cases as a spec needs them, and fitting its normalisers to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from segloader._core.messages import warn, warn_of_cases
from segloader._core.paths import StrPath
from segloader.cache.store import Store
from segloader.cases.case import Case, label_title
from segloader.cases.case_list import CaseList
from segloader.cases.reading import Cases, case_list
from segloader.decoding.naming import plain
from segloader.decoding.preprocess import Preprocess
from segloader.decoding.smoothing import Shrinking
from segloader.decoding.statistics import Summary
from segloader.errors import DataError
from segloader.images.geometry import sizes
from segloader.images.scan import Reader
from segloader.spec.channel_statistics import ChannelStatistics
from segloader.spec.channels import in_order
from segloader.spec.classes import Labelling, classes_of
from segloader.spec.curve import Curve
from segloader.spec.lattice import Sizing
from segloader.spec.normalisers import Mask, Normaliser

_OTHER_UNIT = 50


class Reading(NamedTuple):
    """The arguments that say how files are read, which loaders, `fit` and `from_cases` share."""

    cache: bool | StrPath
    reader: Reader | None
    preprocess: Preprocess
    resample: bool
    max_voxels: int
    missing_channels: str | None = None

    def for_store(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "missing_channels"}


class Described(Labelling, Sizing, Protocol):
    """The part of a spec that decides how its cases are stored."""

    @property
    def orientation(self) -> str | None: ...
    @property
    def antialias(self) -> bool | None: ...
    @property
    def channel_names(self) -> Sequence[str] | None: ...
    @property
    def _calibration(self) -> bool: ...
    @property
    def normalize(self) -> Normaliser | Sequence[Normaliser | None] | None: ...


def open_store(
    spec: Described, cases: Cases, reading: Reading, *, require_labels: bool = True
) -> Store:
    store = Store(
        listed_for(spec, cases, reading.missing_channels),
        orientation=spec.orientation,
        quantiles=quantile_levels(spec),
        check=classes_of(spec).problem,
        require_labels=require_labels,
        **reading.for_store(),
        **decoding_of(spec),
    )
    channels, names = store.summaries[0].channels, spec.channel_names
    if names is not None and len(names) != channels:
        raise DataError(
            f"case {store.cases[0].id} has {channels} channel{'s' * (channels > 1)}, but the spec "
            f"has {len(names)}: {', '.join(names)}. List an image column for each, such as "
            f"image_{names[0]}."
        )
    pairs = zip(store.cases, store.summaries, strict=True)
    if doubts := [(case.id, text) for case, s in pairs if (text := scale_doubt(spec, case, s))]:
        warn_of_cases(doubts, len(store.cases))
    _doubt_numbers_of_named_segments(spec, store)
    return store


def _doubt_numbers_of_named_segments(spec: Described, store: Store) -> None:
    """A number in `label_map` or `ignore_label` does nothing to a segment that goes by name."""
    classes = classes_of(spec)
    numbers, names = {*(spec.label_map or ()), spec.ignore_label}, classes.naming().names
    for case, summary in zip(store.cases, store.summaries, strict=True):
        for one in summary.segments:
            if (
                one.name
                and one.number in numbers
                and one.is_listed is not None
                and not one.is_empty
            ):
                target = names.get(plain(one.name))
                if classes.of(one.number or 0) != (target.number if target else 0):
                    warn(
                        f"{label_title(case)} numbers {one.name} {one.number}, but its name "
                        "decides "
                        f"its class, not what label_map or ignore_label says of {one.number}. Put "
                        "its name in label_map, or pass class_names=None to go by numbers."
                    )
                    return


def listed_for(spec: Described, cases: Cases, missing_channels: str | None = None) -> CaseList:
    """The list, with each case's channels in the spec's order."""
    listed = case_list(cases, missing_channels=missing_channels)
    return listed if spec.channel_names is None else in_order(listed, spec.channel_names)


def scale_doubt(spec: Described, case: Case, summary: Summary) -> str | None:
    """At a spacing in another unit, a whole scan is a few voxels, or a voxel fills a patch."""
    wanted = {
        axis: step
        for axis, step in enumerate(spec.spacing or (), -len(spec.shape))
        if step and summary.grid.shape[axis] > 1
    }
    own = [summary.grid.spacing[axis] for axis in wanted]
    ratios = [new / old for new, old in zip(wanted.values(), own, strict=True)]
    if all(1 / _OTHER_UNIT <= ratio <= _OTHER_UNIT for ratio in ratios):
        return None
    return (
        f"{case.images[0]} has a spacing of {sizes(own)} mm and the spec "
        f"{sizes([*wanted.values()])}, so it is "
        f"{'enlarged' if min(ratios) < 1 / _OTHER_UNIT else 'shrunk'} over "
        f"{_OTHER_UNIT} times. Check that both are in millimetres."
    )


def quantile_levels(spec: Described) -> tuple[float, ...]:
    """The quantiles that the spec's normalisers need of every case."""
    return tuple(sorted({level for n in _listed(spec) if n for level in n._levels}))


def check_is_fitted(spec: Described) -> None:
    for normaliser in _listed(spec):
        if normaliser is not None and not normaliser._is_fitted:
            raise ValueError(
                f"{type(normaliser).__name__}() takes its values from the training cases. "
                "Give all loaders the spec that `spec.fit(training_cases)` returns."
            )


def channel_normalisers(spec: Described, store: Store) -> Sequence[Normaliser | None]:
    """One for each of the store's channels."""
    channels = store.summaries[0].channels
    if not isinstance(spec.normalize, Sequence):
        return [spec.normalize] * channels
    if len(spec.normalize) != channels:
        raise DataError(
            f"normalize lists {len(spec.normalize)} normalisers, but case {store.cases[0].id} "
            f"has {channels} channel{'s' * (channels > 1)}. List one for each."
        )
    return spec.normalize


def fitted_normalisers(spec: Described, store: Store) -> Any:
    """The spec's `normalize`, with the values that it takes from these cases."""
    if all(n is None or n._is_fitted for n in _listed(spec)):
        return spec.normalize
    fitted = [
        n if n is None or n._is_fitted else n._fit(store, channel, classes_of(spec))
        for channel, n in enumerate(channel_normalisers(spec, store))
    ]
    return fitted if len(fitted) > 1 else fitted[0]


def curves_of(spec: Described, store: Store, case: int) -> tuple[Curve, ...]:
    return tuple(
        n._curve(ChannelStatistics.of(store, case, channel))
        if n and channel not in store.summaries[case].absent
        else Curve()
        for channel, n in enumerate(channel_normalisers(spec, store))
    )


def _listed(spec: Described) -> Sequence[Normaliser | None]:
    return spec.normalize if isinstance(spec.normalize, Sequence) else [spec.normalize]


def decoding_of(spec: Described) -> dict[str, Any]:
    """The fields of `Recipe`, beside the orientation, that the spec decides."""
    return {
        "naming": classes_of(spec).naming(),
        "calibration": spec._calibration,
        "masks": tuple(isinstance(normaliser, Mask) for normaliser in _listed(spec)),
        "smoothing": smoothing_of(spec),
    }


def smoothing_of(spec: Described) -> Shrinking | None:
    if spec.resize is not None and spec.antialias is not False:
        return Shrinking(None, spec.resize, spec.shape)
    return Shrinking(tuple(spec.spacing), None, ()) if spec.antialias and spec.spacing else None
