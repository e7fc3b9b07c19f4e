"""Which classes each case's label has, in a data set that is only partly labelled."""

import re
from collections.abc import Sequence

import numpy as np

from segloader._core.messages import Finding, refusal
from segloader.cases.case import Case, cell_of, details_of, label_files
from segloader.decoding.naming import plain
from segloader.spec.classes import Classes, Labelling, classes_of


def labelled_classes(
    spec: Labelling, cases: Sequence[Case], column: str | None
) -> np.ndarray | None:
    """Booleans (cases, classes); None if no column is named and every label has every class.

    The background counts as labelled in each case that has a label.
    """
    if column is not None and not isinstance(column, str):
        raise TypeError(f"labelled takes the name of a column, not {column!r}")
    classes = classes_of(spec)
    names = {name: target.number for name, target in classes.naming().names.items()}
    labelled = np.ones((len(cases), classes.count), bool)
    problems: list[Finding] = []
    for case, row in zip(cases, labelled, strict=True):
        if not label_files(case):
            row[:] = False
            continue
        own = names
        if masks := [mask for mask in details_of(case).masks if plain(mask[0]) != "background"]:
            own = names or {plain(m[0]): classes.of(n) or 0 for n, m in enumerate(masks, 1)}
            drawn = {own.get(plain(name)) for name, path in masks if path is not None}
            drawn -= {own.get(plain(name)) for name, path in masks if path is None}
            row[1:] = [number in drawn for number in range(1, classes.count)]
        if column is not None:
            try:
                row[1:] &= np.isin(
                    range(1, classes.count), _listed(cell_of(case, column), own, classes)
                )
            except LookupError as error:
                known = (
                    ", ".join(filter(None, spec.class_names or ()))
                    or "which have no names in the spec"
                )
                text = (
                    f"has {error.args[0]!r} for {column}. List the classes that it has, such as "
                    f'"1;2", from 1 to {classes.count - 1} ({known}); or "all".'
                )
                problems.append((case.id, text))
    if problems:
        raise refusal(problems, len(cases), None, None)
    return labelled if column is not None or (labelled[:, :1] & ~labelled).any() else None


def _listed(text: str, names: dict[str, int], classes: Classes) -> list[int]:
    if plain(text) == "all" and "all" not in names:
        return list(range(classes.count))
    numbers = []
    for part in re.split(r"[;,+|]", text.strip("[]() ")):
        words = [part] if plain(part.strip(" '\"")) in names else part.split()
        for word in (word.strip(" '\"") for word in words):
            if plain(word) in names:
                numbers.append(names[plain(word)])
            elif re.fullmatch(r"[0-9]+(\.0)?", word) and float(word) < classes.count:
                numbers.append(int(float(word)))
            else:
                raise LookupError(word)
    if not numbers:
        raise LookupError(text)
    return numbers
