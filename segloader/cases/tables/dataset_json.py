"""The dataset.json of the Medical Segmentation Decathlon and of nnU-Net (versions 1 and 2)."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from segloader._core.files import exists
from segloader._core.urls import for_each
from segloader.cases.case import Case, CaseList, Declared, Details, ids_from_paths, stem
from segloader.errors import DataError
from segloader.images.formats import READ

Named = list[tuple[str, tuple[int, ...]]]

# nnU-Net also takes these in place of a channel's name, to choose its normalisation.
_SCHEMES = {"zscore", "nonorm", "rescale_to_0_1", "rgb_to_0_1"}


def read_dataset(text: str, listed: CaseList) -> None:
    """Add the training cases to `listed`."""
    try:
        described = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{listed.name} is not valid JSON ({error}). Repair it.") from None
    keys = described.keys() if isinstance(described, dict) else ()
    try:
        if "training" in keys:
            _decathlon(described, listed)
        elif "dataset" in keys:
            for name, files in described["dataset"].items():
                listed.cases.append(Case(name, *_files(files["images"], files, listed)))
        elif "file_ending" in keys:
            _nnunet(described, listed)
        else:
            raise DataError(
                f"{listed.name} has neither 'training' (Decathlon) nor 'file_ending' (nnU-Net). "
                "Pass such a dataset.json, or a CSV list."
            )
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        kind = "a Decathlon or nnU-Net dataset.json"
        raise DataError(f"{listed.name} is not laid out as {kind} ({cause}). Repair it.") from None
    declared = declared_in(described, listed)
    for index, case in enumerate(listed.cases):
        names = _channel_names(declared.modalities, len(case.images))
        listed.cases[index] = replace(case, _details=Details(channels=names, declared=declared))
    stated = described.get("numTraining")
    if isinstance(stated, int) and listed.cases and stated != len(listed.cases):
        listed.warnings.append(
            f"{listed.name} says numTraining is {stated}, but there are {len(listed.cases)} "
            "cases. Check that the data set is whole."
        )


def channels_beside(folder: Path) -> tuple[str, ...]:
    """The names of `_0000`, `_0001` and so on, if this is a folder such as `imagesTs` of a set."""
    if not folder.name.startswith("images"):
        return ()
    try:
        modalities = _modalities(json.loads((folder.parent / "dataset.json").read_bytes()))
    except (OSError, ValueError, RecursionError, AttributeError):
        return ()
    return _channel_names(modalities, len(modalities))


def _files(images: Any, item: Any, listed: CaseList) -> tuple[list[Path], Path | None]:
    names = [images] if isinstance(images, str) else list(images)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"{images!r} names no image")
    label = item.get("label")
    return [listed.path(name) for name in names], listed.path(label) if label else None


def _decathlon(described: dict[str, Any], listed: CaseList) -> None:
    found = [_files(item["image"], item, listed) for item in described["training"]]
    ids = ids_from_paths(firsts := [images[0] for images, _ in found])
    count = len(described.get("modality") or "?")
    are_there = for_each(exists, firsts, firsts)
    for name, (images, label), is_there in zip(ids, found, are_there, strict=True):
        first = images[0]
        if len(images) == 1 and not is_there:  # nnU-Net 1 leaves out the _0000
            ending = first.name[len(stem(first)) :]
            split = [first.parent / f"{stem(first)}_{n:04}{ending}" for n in range(count)]
            images = split if exists(split[0]) else images
        listed.cases.append(Case(name, images, label))


def _nnunet(described: dict[str, Any], listed: CaseList) -> None:
    ending = described["file_ending"]
    count = max(len(described.get("channel_names") or described["modality"]), 1)
    images, labels = listed.path("imagesTr"), listed.path("labelsTr")
    if not images.is_dir():
        raise DataError(f"{listed.name} has no folder imagesTr beside it. Copy that folder too.")
    channels: dict[str, set[int]] = {}
    for file in images.glob("[!.]*"):
        if match := re.fullmatch(rf"(.+)_(\d{{4}}){re.escape(ending)}", file.name):
            channels.setdefault(match[1], set()).add(int(match[2]))
    labelled = {file.name.removesuffix(ending) for file in labels.glob(f"[!.]*{ending}")}
    is_picture = ending.lower() in READ and READ[ending.lower()].picture
    for name in sorted(channels.keys() | labelled):
        # One RGB picture holds three channels, so those are not looked for in three files.
        in_one = is_picture and channels.get(name) == {0}
        files = [images / f"{name}_{n:04}{ending}" for n in range(1 if in_one else count)]
        listed.cases.append(Case(name, files, labels / f"{name}{ending}"))


def declared_in(described: dict[str, Any], listed: CaseList) -> Declared:
    """What the file says of its labels and channels."""
    try:
        named = _named(described.get("labels") or {})
        ignored = [values for name, values in named if name.casefold() == "ignore"]
        if sum(map(len, ignored)) > 1:
            raise ValueError("ignore has several values")
    except ValueError as error:
        raise DataError(
            f"{listed.name} has 'labels' that are not understood ({error}). Write them as "
            '{"background": 0, "liver": 1}.'
        ) from None
    named = [(name, values) for name, values in named if values not in ignored]
    own = {values[0]: name for name, values in reversed(named) if len(values) == 1}
    regions: Named = []
    if any(len(values) > 1 for _, values in named):
        regions = [(name, values) for name, values in named if values != (0,)]
        _check_order(regions, described.get("regions_class_order"), listed)
    return Declared(
        labels=tuple(sorted(own.items())),
        regions=tuple(regions),
        ignore_label=ignored[0][0] if ignored else None,
        modalities=_modalities(described),
    )


def _channel_names(modalities: tuple[str, ...], files: int) -> tuple[str, ...]:
    """The modalities, where each is a file and they tell the channels apart."""
    distinct = {name.casefold() for name in modalities} - _SCHEMES - {""}
    return modalities if files == len(modalities) == len(distinct) else ()


def _modalities(described: dict[str, Any]) -> tuple[str, ...]:
    stated: Any = described.get("channel_names") or described.get("modality")
    if isinstance(stated, dict):
        keys = sorted(stated, key=int) if all(map(_is_number, stated)) else list(stated)
        stated = [stated[key] for key in keys]
    names = stated if isinstance(stated, list) else [stated]
    return tuple(name.strip() for name in names) if all(isinstance(n, str) for n in names) else ()


def _named(labels: Any) -> Named:
    """nnU-Net 2 goes from names to values; the Decathlon and nnU-Net 1 from values to names."""
    if isinstance(labels, list) and all(isinstance(name, str) for name in labels):
        labels = {str(value): name for value, name in enumerate(labels)}
    if not isinstance(labels, dict):
        raise ValueError("they are no table")
    if all(_is_number(key) and isinstance(name, str) for key, name in labels.items()):
        return [(name.strip(), (int(key),)) for key, name in labels.items()]
    named = []
    for name, stated in labels.items():
        values = stated if isinstance(stated, list) else [stated]
        if not values or not all(map(_is_number, values)):
            raise ValueError(f"{name!r} is {stated!r}")
        named.append((name.strip(), tuple(dict.fromkeys(map(int, values)))))
    return named


def _is_number(value: Any) -> bool:
    if isinstance(value, float):
        return value.is_integer() and value >= 0
    return re.fullmatch(r"\s*[0-9]{1,18}\s*", str(value)) is not None


def _check_order(regions: Named, stated: Any, listed: CaseList) -> None:
    """A spec keeps no values to paint: a region gets its lowest that no later region has."""
    painted = [
        min(set(values).difference(*(later for _, later in regions[index + 1 :])), default=None)
        for index, (_, values) in enumerate(regions)
    ]
    is_numbers = isinstance(stated, list) and all(map(_is_number, stated))
    if stated is not None and (not is_numbers or list(map(int, stated)) != painted):
        listed.warnings.append(
            f"{listed.name} has the regions_class_order {stated}, which predictions will not "
            "follow: each region is painted as its lowest value that no smaller region within it "
            "has. List the regions from the outermost inwards, with those values as the order."
        )
