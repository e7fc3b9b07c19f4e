"""Opening cases as a spec needs them, and fitting its normalisers to them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from segloader._core.checks import counted, refusal
from segloader._core.files import StrPath
from segloader.cache.store import Store
from segloader.cases.case import (
    Case,
    CaseList,
    details_of,
    image_columns,
    label_title,
    stem,
    with_details,
)
from segloader.cases.reading import Cases, case_list
from segloader.decoding.consistency import OTHER_UNIT, print_sizes
from segloader.decoding.names import plain
from segloader.decoding.options import Shrinking
from segloader.decoding.preprocess import SPLIT_IT, Preprocess
from segloader.decoding.summary import Summary
from segloader.errors import DataError
from segloader.images.geometry import sizes
from segloader.images.grid import Grid
from segloader.images.scan import Reader
from segloader.spec.classes import Classes, classes_of
from segloader.spec.normalisers import CT, PET, Curve, Mask, Normaliser, Window, ZScore, unlike_ct
from segloader.spec.sides import sided_classes

if TYPE_CHECKING:
    from segloader.spec.patch_spec import PatchSpec

_NO_SUV = 32  # a mean that no PET in SUV reaches, and where the scale of PET() ends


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


def open_store(
    spec: PatchSpec, cases: Cases, reading: Reading, *, require_labels: bool = True, **storing: Any
) -> Store:
    """The cases, checked and decoded as the spec needs them. `storing` goes to `Store`."""
    opened = partial(
        Store,
        listed := listed_for(spec, cases, reading.missing_channels),
        orientation=spec.orientation,
        quantiles=quantile_levels(spec),
        check=partial(case_problem, spec, classes_of(spec)),
        require_labels=require_labels,
        **reading.for_store(),
        **storing,
        **decoding_of(spec),
    )
    store = opened()
    if problems := list_problems(spec, store.cases, dict(enumerate(store.summaries))):
        raise listed.error([(store.cases[n].id, text) for n, text in problems.items()])
    # The spec has a say in the cache only where it must, so that most specs share their entries.
    if not reading.preprocess and (backgrounds := _other_backgrounds(spec, store)):
        return opened(backgrounds=backgrounds)
    return store


def listed_for(spec: PatchSpec, cases: Cases, missing_channels: str | None = None) -> CaseList:
    """The list, with each case's channels in the spec's order."""
    listed = case_list(cases, missing_channels=missing_channels)
    return listed if spec.channel_names is None else in_order(listed, spec.channel_names)


def decoding_of(spec: PatchSpec) -> dict[str, Any]:
    """The fields of `DecodeOptions`, beside the orientation, that the spec decides."""
    return {
        "naming": classes_of(spec).naming(),
        "masks": tuple(isinstance(normaliser, Mask) for normaliser in _for_channels(spec)),
        "shrinking": Shrinking(spec.spacing and tuple(spec.spacing), spec.resize, spec.shape),
        "smoothing": smoothing_of(spec),
        "suv": spec.suv,
    }


def smoothing_of(spec: PatchSpec) -> Shrinking | None:
    if spec.resize is not None and spec.antialias is not False:
        return Shrinking(None, spec.resize, spec.shape)
    return Shrinking(tuple(spec.spacing), None, ()) if spec.antialias and spec.spacing else None


def anchors(store: Store) -> list[Grid]:
    """For each case, the grid of its file's voxels in the space of its cached arrays.

    Raises:
        DataError: One for all the cases that preprocess moved in a way that cannot be undone.
    """
    grids = [s.anchor if store.options.preprocess else s.file_grid for s in store.summaries]
    cause = "cannot be seen to have its anatomy in place after preprocess, so a prediction cannot"
    if problems := [
        (case.id, f"{case.images[0]} {cause} be put back on it. {SPLIT_IT}.")
        for case, grid in zip(store.cases, grids, strict=True)
        if grid is None
    ]:
        raise refusal(problems, len(grids))
    return [grid for grid in grids if grid]


def case_problem(spec: PatchSpec, classes: Classes, case: Case, summary: Summary) -> str | None:
    """Why a decoded case does not suit the spec, whose `classes` those are."""
    if cause := _calibration_problem(spec, case, summary) or _scale_problem(spec, summary):
        return f"{case.images[0]} {cause}"
    if spec.orientation and not summary.has_orientation and (sided := sided_classes(spec)):
        return (
            f"{case.images[0]} does not say where left and right are, which the class "
            f"{sided[min(sided)]} needs. Give its header directions; or if all scans are stored "
            "alike, give the spec orientation=None."
        )
    for one in summary.segments:
        is_mapped = (spec.label_map or {}).get(one.number) or one.number == spec.ignore_label
        if one.name and is_mapped and one.is_listed is False and not one.is_empty:
            return (
                f"{label_title(case)} has {one.name} as {one.number}, which label_map or "
                "ignore_label lists, but its name is no class, so it would be background. Put its "
                "name in label_map, or pass class_names=None to go by numbers."
            )
    return classes.problem(case, summary)


def _calibration_problem(spec: PatchSpec, case: Case, summary: Summary) -> str | None:
    if spec._calibration or not summary.calibrated:
        return None
    is_tiff = case.images[0].suffix.lower() in (".tif", ".tiff")  # whose pages were all slices
    if not (spec.spacing or spec.resize or is_tiff):  # the model gets the same voxels
        return None
    return (
        f"has a spacing of {sizes(summary.file_grid.spacing)} mm, which was not read when this "
        "spec of version 1 was made, so its model may have seen other voxels. In the spec's file, "
        'set "spacing" to the true size of the training voxels (null if they were not resampled), '
        'set "calibration": true, and delete the "checksum" line.'
    )


def _scale_problem(spec: PatchSpec, summary: Summary) -> str | None:
    """At a spacing in another unit, a whole scan is a few voxels, or a voxel fills a patch."""
    for axis, step in enumerate(spec.spacing or (), -spec.ndim):
        size, own = summary.grid.shape[axis], summary.grid.spacing[axis]
        ratio = step / own if step and size > 1 else 1
        if ratio < 1 / OTHER_UNIT or ratio > max(OTHER_UNIT, size / 16):
            return (
                f"has a spacing of {own:.3g} mm where the spec has {step:.3g}, so it would be "
                f"{'shrunk' if ratio > 1 else 'enlarged'} over {OTHER_UNIT} times. Both must be "
                "in millimetres: correct the spec, or the header, also by a preprocess function."
            )
    return None


def list_problems(
    spec: PatchSpec, cases: Sequence[Case], summaries: Mapping[int, Summary]
) -> dict[int, str]:
    """By position, the cases whose channels or spacing the spec cannot treat like the others'."""
    found = {}
    names, each = spec.channel_names, spec.normalize
    listed = len(each) if isinstance(each, Sequence) else None
    for n, summary in summaries.items() if names or listed is not None else ():
        has = f"{cases[n].images[0]} has {counted(summary.channels, 'channel')}, but"
        if names and len(names) != summary.channels:
            advice = f"List an image column for each, such as image_{names[0]}."
            found[n] = f"{has} the spec has {len(names)}: {', '.join(names)}. {advice}"
        elif listed not in (None, summary.channels):
            found[n] = f"{has} normalize lists {listed} normalisers. Give one each."
        elif misplaced := _misplaced(cases[n], names or ()):
            found[n] = misplaced
    if found or len(counts := {summary.channels for summary in summaries.values()}) != 1:
        return found
    if spec.spacing:
        found = {n: text for n, text, _ in print_sizes(cases, summaries) if n is not None}
    for channel, one in enumerate(_for_channels(spec, counts.pop())):
        for n, summary in summaries.items() if isinstance(one, PET) else ():
            if summary.nonzero_mean[channel] > _NO_SUV:
                found[n] = (
                    f"{cases[n].images[0]} has a mean of {summary.nonzero_mean[channel]:.4g} in "
                    f"channel {channel}, which PET() cannot take for SUV. Convert it to SUV."
                )
        for n in unlike_ct(cases, summaries, channel) if isinstance(one, CT | Window) else ():
            found[n] = (
                f"{cases[n].images[0]} is not in Hounsfield units in channel {channel}, but other "
                f"cases are, so {type(one).__name__} cannot suit both. Use ZScore(); or if "
                "it is a CT after all, say CT in a column named modality."
            )
    return found


def _misplaced(case: Case, names: Sequence[str]) -> str | None:
    """A file whose name ends in that of another channel, whose own file does not hold it."""
    if len(files := image_columns(case)) != len(names):
        return None
    paths = {plain(name): path for name, path in zip(names, files, strict=True) if path}
    for name, path in paths.items():
        last = plain(re.split(r"[-_. ]", stem(path))[-1])
        if last in paths and not last.isdigit() and last not in plain(paths[last].name):
            return (
                f"{path} stands in the place of the channel {name}. List the files of "
                f"{', '.join(names)} in that order; or if it is {name}, rename it."
            )
    return None


def _other_backgrounds(spec: PatchSpec, store: Store) -> tuple[float | None, ...]:
    """Each normaliser's own background, if some undefined voxels have got a value that is not."""
    wanted = tuple(
        one.low if isinstance(one, CT | Window) else 0 if one == ZScore(nonzero=True) else None
        for one in channel_normalisers(spec, store)
    )
    for summary in store.summaries:
        for channel, value in summary.filled:
            if (own := wanted[channel]) is not None and (value > own or value < own == 0):
                return wanted
    return ()


def quantile_levels(spec: PatchSpec) -> tuple[float, ...]:
    """The quantiles that the spec's normalisers need of every case."""
    return tuple(sorted({level for n in _for_channels(spec) if n for level in n._levels}))


def check_is_fitted(spec: PatchSpec) -> None:
    for normaliser in _for_channels(spec):
        if normaliser is not None and not normaliser._is_fitted:
            raise ValueError(
                f"{type(normaliser).__name__}() takes its values from the training cases. "
                "Give all loaders the spec that `spec.fit(training_cases)` returns."
            )


def channel_normalisers(spec: PatchSpec, store: Store) -> Sequence[Normaliser | None]:
    """One for each of the store's channels."""
    return _for_channels(spec, store.summaries[0].channels)


def _for_channels(spec: PatchSpec, count: int = 1) -> Sequence[Normaliser | None]:
    return spec.normalize if isinstance(spec.normalize, Sequence) else [spec.normalize] * count


def fitted_normalisers(spec: PatchSpec, store: Store) -> Any:
    """The spec's `normalize`, with the values that it takes from these cases."""
    if all(n is None or n._is_fitted for n in _for_channels(spec)):
        return spec.normalize
    fitted = [
        n if n is None or n._is_fitted else n._fit(store, channel, classes_of(spec))
        for channel, n in enumerate(channel_normalisers(spec, store))
    ]
    return fitted if len(fitted) > 1 else fitted[0]


def classes_in(store: Store, spec: PatchSpec) -> dict[str, set[int]]:
    """By each case's id, the classes above 0 that its label holds."""
    classes, wanted = classes_of(spec), set(range(1, spec.num_classes))
    return {
        case.id: {classes.of(value) or 0 for value in summary.label_values} & wanted
        for case, summary in zip(store.cases, store.summaries, strict=True)
    }


def curves_of(spec: PatchSpec, store: Store, case: int) -> tuple[Curve, ...]:
    absent = store.summaries[case].absent
    return tuple(
        n._curve(store, case, channel) if n and channel not in absent else Curve()
        for channel, n in enumerate(channel_normalisers(spec, store))
    )


def in_order(listed: CaseList, wanted: Sequence[str]) -> CaseList:
    """The list, with its image columns in the order of these names. Other columns are left out.

    Raises:
        DataError: A column of another name would have to stand in for one of them.
    """
    orders: dict[tuple[str, ...], list[int]] = {}
    cases, warnings, bad_rows = [], list(listed.warnings), list(listed.bad_rows)
    title = listed.name or "The list"
    for case in listed.cases:
        details = details_of(case)
        names = details.channels
        if len(names) == len(images := image_columns(case)):
            if names not in orders:
                orders[names] = _order(names, wanted, title)
                if left := [name for n, name in enumerate(names) if n not in orders[names]]:
                    has = f"{title} has the channels {', '.join(left)}"
                    warnings.append(f"{has}, which the spec lacks, so they are left out.")
            if (order := orders[names]) != list(range(len(names))):
                if not (present := tuple(path for n in order if (path := images[n]))):
                    bad_rows.append((case.id, "has none of the spec's channels. Remove its row."))
                    continue
                absent = tuple(place for place, n in enumerate(order) if images[n] is None)
                details = replace(details, channels=tuple(names[n] for n in order), absent=absent)
                case = with_details(replace(case, images=present), details)
        cases.append(case)
    return replace(listed, cases=cases, warnings=warnings, bad_rows=bad_rows)


def _order(names: Sequence[str], wanted: Sequence[str], title: str) -> list[int]:
    """Columns that have one of the names take its place, and numbered ones fill the rest."""
    places = {plain(name): n for n, name in enumerate(names)}
    found = [places.get(plain(name)) for name in wanted]
    if None in found and len(names) != len(wanted):  # a file may hold several channels
        return list(range(len(names)))
    rest = (n for n in range(len(names)) if n not in found)
    order = [next(rest) if place is None else place for place in found]
    for name, n in zip(wanted, order, strict=True):
        if plain(names[n]) != plain(name) and not (names[n].isdigit() or name.isdigit()):
            raise DataError(
                f"{title} has the channel {names[n]} where the spec has {name}. Give it the "
                f"channels {', '.join(wanted)}; if that is one, name its column image_{name}."
            )
    return order
