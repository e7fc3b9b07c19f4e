"""Splitting cases for cross-validation."""

import hashlib
import operator
from collections.abc import Callable, Hashable

from segloader.cases.case import Case
from segloader.cases.reading import Cases, read_cases
from segloader.errors import DataError


def k_fold(
    cases: Cases, k: int, *, seed: int = 0, group: str | Callable[[Case], Hashable] | None = None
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
    """
    if operator.index(k) < 2:
        raise ValueError(f"k must be at least 2, not {k}")
    listed = read_cases(cases)
    keys = [_key(case, group) for case in listed]
    sizes: dict[str, int] = {}
    for key in keys:
        sizes[key] = sizes.get(key, 0) + 1
    if len(sizes) < k:
        kind = "cases" if group is None else "groups"
        raise ValueError(f"{len(sizes)} {kind} cannot fill {k} folds. Lower k.")

    def shuffled(key: str) -> bytes:
        return hashlib.sha256(ascii((operator.index(seed), key)).encode()).digest()

    totals, fold_of = [0] * k, {}
    for key in sorted(sizes, key=lambda key: (-sizes[key], shuffled(key))):
        fold_of[key] = fold = totals.index(min(totals))
        totals[fold] += sizes[key]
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
            f"{list(case.columns)}. Give every case a group."
        )
    return value
