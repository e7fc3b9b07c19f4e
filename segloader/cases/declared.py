"""What a dataset.json says of its labels and channels."""

import re
from typing import Any

from segloader.cases.case import Declared
from segloader.cases.case_list import CaseList

Named = list[tuple[str, tuple[int, ...]]]

# nnU-Net also takes these in place of a channel's name, to choose its normalisation.
_SCHEMES = {"zscore", "nonorm", "rescale_to_0_1", "rgb_to_0_1"}


def declared_in(described: dict[str, Any], listed: CaseList) -> Declared:
    """Labels that cannot be understood are left out with a doubt, as the cases are still good."""
    modalities = _modalities(described.get("channel_names") or described.get("modality"))
    try:
        named = _named(described.get("labels") or {})
        ignored = [values for name, values in named if name.casefold() == "ignore"]
        if sum(map(len, ignored)) > 1:
            raise ValueError("ignore has several values")
    except ValueError as error:
        listed.doubts.append(
            f"{listed.name} has 'labels' that are not understood ({error}), so its class names, "
            'regions and ignore label are not used. Write them as {"background": 0, "liver": 1}.'
        )
        return Declared(modalities=modalities)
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
        modalities=modalities,
    )


def channel_names(declared: Declared, files: int) -> tuple[str, ...]:
    """The modalities, where each is a file and they tell the channels apart."""
    distinct = {name.casefold() for name in declared.modalities} - _SCHEMES - {""}
    return declared.modalities if files == len(declared.modalities) == len(distinct) else ()


def _modalities(stated: Any) -> tuple[str, ...]:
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
        listed.doubts.append(
            f"{listed.name} has the regions_class_order {stated}, which predictions will not "
            "follow: each region is painted as its lowest value that no smaller region within "
            "it has. List the regions from the outermost inwards, and give those values in "
            "regions_class_order."
        )
