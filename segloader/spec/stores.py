"""Opening cases as a spec needs them, and fitting its normalisers to them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from segloader._core.checks import warn, warn_of_cases
from segloader._core.files import StrPath
from segloader.cache.store import Store
from segloader.cases.case import (
    Case,
    CaseList,
    details_of,
    image_columns,
    label_title,
    with_details,
)
from segloader.cases.reading import Cases, case_list
from segloader.decoding.labels.names import plain
from segloader.decoding.options import Shrinking
from segloader.decoding.preprocess import Preprocess
from segloader.decoding.statistics import Summary
from segloader.errors import DataError
from segloader.images.geometry import sizes
from segloader.images.scan import Reader
from segloader.spec.classes import Labelling, classes_of
from segloader.spec.lattice import Sizing
from segloader.spec.normalisers import ChannelStatistics, Curve, Mask, Normaliser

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
    """The fields of `DecodeOptions`, beside the orientation, that the spec decides."""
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


def in_order(listed: CaseList, wanted: Sequence[str]) -> CaseList:
    """Columns that have one of the names take its place, and the others fill the rest in turn."""
    orders: dict[tuple[str, ...], list[int]] = {}
    cases, doubts, bad_rows = [], list(listed.doubts), list(listed.bad_rows)
    for case in listed.cases:
        details = details_of(case)
        names = details.channels
        if len(names) == len(images := image_columns(case)):
            if names not in orders:
                orders[names] = order = _order(names, wanted)
                pairs = zip((names[n] for n in order), wanted, strict=False)
                other = [
                    f"{a} as {b}"
                    for a, b in pairs
                    if plain(a) != plain(b) and not plain(a).isdigit()
                ]
                if left := [name for n, name in enumerate(names) if n not in order]:
                    doubts.append(
                        f"{listed.name or 'The list'} has the channels {', '.join(left)}, which "
                        "the spec lacks, so they are left out."
                    )
                if other and len(order) == len(wanted):
                    doubts.append(
                        f"{listed.name or 'The list'} has other channels than the spec, so they "
                        f"are taken by position: {', '.join(other)}. If that is right, give the "
                        f"columns the spec's names, such as image_{wanted[0]}."
                    )
            if (order := orders[names]) != list(range(len(names))):
                if not (present := tuple(path for n in order if (path := images[n]))):
                    bad_rows.append((case.id, "has none of the spec's channels. Remove its row."))
                    continue
                absent = tuple(place for place, n in enumerate(order) if images[n] is None)
                details = replace(details, channels=tuple(names[n] for n in order), absent=absent)
                case = with_details(replace(case, images=present), details)
        cases.append(case)
    return replace(listed, cases=cases, doubts=doubts, bad_rows=bad_rows)


def _order(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    places = {plain(name): n for n, name in enumerate(names)}
    found = [places.get(plain(name)) for name in wanted]
    if None in found and len(names) != len(wanted):  # a file may hold several channels
        return list(range(len(names)))
    rest = (n for n in range(len(names)) if n not in found)
    return [next(rest) if place is None else place for place in found]
