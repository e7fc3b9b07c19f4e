"""Splitting cases for cross-validation."""

import hashlib
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from segloader.cases.case import Case
from segloader.cases.reading import Cases, read_cases
from segloader.errors import DataError


def k_fold(
    cases: Cases,
    k: int,
    *,
    seed: int = 0,
    group: str | Callable[[Case], Hashable] | None = None,
    stratify: str | Callable[[Case], Hashable] | None = None,
) -> list[tuple[list[Case], list[Case]]]:
    """Split cases into `k` pairs (training, validation); each case is validated once.

    The folds depend on the seed, the ids and the groups alone: not on the order of the list,
    the machine or the version of any library.

    Args:
        cases: A CSV path, a folder, a DataFrame or Cases.
        k: The number of folds, at least 2.
        seed: Another seed gives other folds.
        group: A column of the list, such as "patient", or a function of a case. Cases with the
            same value stay in one fold, and folds are as even in size as that allows.
        stratify: A column, such as "grade", or a function of a case. Each of its values is spread
            over the folds as evenly as the groups allow.
    """
    if operator.index(k) < 2:
        raise ValueError(f"k must be at least 2, not {k}")
    listed = read_cases(cases, missing_channels="zero")
    keys = [_key(case, group) for case in listed]
    sizes: dict[str, int] = {}
    for key in keys:
        sizes[key] = sizes.get(key, 0) + 1
    if len(sizes) < k:
        kind = "cases" if group is None else "groups"
        raise ValueError(f"{len(sizes)} {kind} cannot fill {k} folds. Lower k.")

    def shuffled(key: str) -> bytes:
        return hashlib.sha256(ascii((operator.index(seed), key)).encode()).digest()

    strata: dict[str, Counter[str]] = defaultdict(Counter)
    for case, key in zip(listed, keys, strict=True):
        strata[key]["" if stratify is None else _key(case, stratify)] += 1
    held: list[Counter[str]] = [Counter() for _ in range(k)]
    fold_of = {}
    for key in sorted(sizes, key=lambda key: (-sizes[key], sorted(strata[key]), shuffled(key))):
        # The fold that has least of what this group brings, and of those the smallest.
        crowding = [
            (sum(fold[s] * n for s, n in strata[key].items()), fold.total()) for fold in held
        ]
        fold_of[key] = crowding.index(min(crowding))
        held[fold_of[key]].update(strata[key])
    pairs = list(zip(listed, keys, strict=True))
    return [
        (
            [case for case, key in pairs if fold_of[key] != fold],
            [case for case, key in pairs if fold_of[key] == fold],
        )
        for fold in range(k)
    ]


def _key(case: Case, group: str | Callable[[Case], Hashable] | None) -> str:
    if callable(group):
        return str(group(case))
    if group is None:
        return case.id
    columns = {"id": case.id} | {name.casefold(): text for name, text in case.columns.items()}
    if not (value := case.columns.get(group) or columns.get(group.casefold())):
        raise DataError(
            f"case {case.id} has nothing in a column {group!r}; its columns are "
            f"{list(case.columns)}. Fill it in for every case."
        )
    return value
