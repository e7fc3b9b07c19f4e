"""One row of a list of cases."""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from segloader._core.paths import StrPath, user_path


@dataclass(frozen=True, init=False)
class Case:
    """The files of one scan.

    Attributes:
        id: The case's name, as text.
        images: One path for each file of channels. A DICOM series is its folder.
        label: The label's path, or None.
        columns: The list's other columns, as text.
    """

    id: str
    images: tuple[Path, ...]
    label: Path | None
    columns: Mapping[str, str] = field(hash=False)
    _by_reader = False  # no field: it is learnt by reading the case, and is no part of the list

    def __init__(
        self,
        id: str,
        images: StrPath | Iterable[StrPath],
        label: StrPath | None = None,
        *,
        columns: Mapping[str, str] | None = None,
    ) -> None:
        paths = [images] if isinstance(images, str | os.PathLike) else list(images)
        if not paths:
            raise ValueError(f"case {id} needs at least one image")
        object.__setattr__(self, "id", str(id))
        object.__setattr__(self, "images", tuple(map(user_path, paths)))
        object.__setattr__(self, "label", None if label is None else user_path(label))
        object.__setattr__(self, "columns", {str(k): str(v) for k, v in (columns or {}).items()})


def files_of(case: Case) -> tuple[Path, ...]:
    return case.images if case.label is None else (*case.images, case.label)


def is_an_input(path: Path, cases: Iterable[Case], others: Iterable[StrPath] = ()) -> bool:
    """Whether writing to `path` would replace one of the cases' files, or one of `others`."""
    if not path.exists():
        return False
    inputs = {*map(user_path, others), *(file for case in cases for file in files_of(case))}
    return any(os.path.exists(file) and path.samefile(file) for file in inputs)


def anchored(case: Case) -> Case:
    """The case with absolute paths, which a later change of directory cannot redirect."""
    if all(path.is_absolute() for path in files_of(case)):
        return case
    label = case.label and case.label.absolute()
    return Case(case.id, [path.absolute() for path in case.images], label, columns=case.columns)


def as_read(case: Case, *, by_reader: bool) -> Case:
    """An equal case, which remembers whether the user's `reader` read its first image."""
    if by_reader != case._by_reader:
        case = copy.copy(case)
        object.__setattr__(case, "_by_reader", by_reader)
    return case


def is_by_reader(case: Case) -> bool:
    """Whether the case's grid is a reader's, so that its file's ending and header say nothing."""
    return case._by_reader
