"""A case, which names the files of one scan, and a list of cases as it was read."""

import contextlib
import copy
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from segloader._core.checks import Finding, refusal, shortened, some
from segloader._core.files import StrPath, exists, user_path
from segloader._core.urls import Url, is_url
from segloader.errors import DataError, without_secrets
from segloader.images.formats import ending_of

_NOBODY = re.compile(r"(anon(ym(ous|i[sz]ed)?)?|unknown|removed|deidentified)?(patient)?(id)?")


@dataclass(frozen=True)
class Declared:
    """What a dataset.json says of all its cases. Numbers are the label files' values.

    `labels` pairs each value that has a name of its own with that name, and `regions` each
    region's name with its values, in the order of painting. `modalities` has an entry for each
    channel, such as "CT".
    """

    labels: tuple[tuple[int, str], ...] = ()
    regions: tuple[tuple[str, tuple[int, ...]], ...] = ()
    ignore_label: int | None = None
    modalities: tuple[str, ...] = ()


@dataclass(frozen=True)
class Details:
    """What a list can say of a case beyond its public fields.

    `masks` pairs a class's name with its mask, in column order, or with None where nobody labelled
    that class; the case then has no `label`. `channels` names each of `images` ("t1" for the column
    `image_t1`), or is empty. `absent` are the places among the image columns whose cell was empty;
    `channels` names those too. `folder` is what the paths in the case's other columns start from.
    """

    masks: tuple[tuple[str, Path | None], ...] = ()
    channels: tuple[str, ...] = field(default=(), compare=False)
    declared: Declared | None = field(default=None, compare=False)
    absent: tuple[int, ...] = ()
    folder: Path | None = field(default=None, compare=False)


_NO_DETAILS = Details()


@dataclass(frozen=True, init=False)
class Case:
    """The files of one scan.

    Attributes:
        id: The case's name, as text.
        images: One path for each file of channels. A DICOM series is its folder.
        label: The label's path, or None.
        columns: The list's other columns, as text.

    Examples:
        >>> case = sl.Case("first", "images/phantom_00_t1.nii.gz", "labels/phantom_00.nii.gz")
        >>> sl.load_case(case).image.shape[-1]
        1
    """

    id: str
    images: tuple[Path, ...]
    label: Path | None
    columns: Mapping[str, str] = field(hash=False)
    _details: Details = field(default=_NO_DETAILS, repr=False)
    _by_reader = False  # no field: it is learnt by reading the case, and is no part of the list

    def __init__(
        self,
        id: str,
        images: StrPath | Iterable[StrPath],
        label: StrPath | None = None,
        *,
        columns: Mapping[str, str] | None = None,
        _details: Details = _NO_DETAILS,
    ) -> None:
        paths = [images] if isinstance(images, str | os.PathLike) else list(images)
        if not paths:
            raise ValueError(f"case {id} needs at least one image")
        vars(self).update(  # it is frozen
            id=str(id),
            images=tuple(map(user_path, paths)),
            label=None if label is None else user_path(label),
            columns={str(k): str(v) for k, v in columns.items()} if columns else {},
            _details=_details,
        )

    def __repr__(self) -> str:
        columns = {name: without_secrets(text) for name, text in self.columns.items()}
        return f"Case(id={self.id!r}, images={self.images}, label={self.label!r}, {columns=})"


def details_of(case: Case) -> Details:
    return case._details


def with_details(case: Case, details: Details) -> Case:
    return replace(case, _details=details)


def image_columns(case: Case) -> list[Path | None]:
    """The images, with None for each absent one."""
    images: list[Path | None] = list(case.images)
    for place in case._details.absent:
        images.insert(place, None)
    return images


def cell_of(case: Case, column: str) -> str:
    """The case's text in one of its list's further columns."""
    columns = {key.strip().casefold(): text for key, text in case.columns.items()}
    text = case.columns.get(column, columns.get(column.strip().casefold()))
    if text is None:
        others = f"Its list's further columns are {list(case.columns)}"
        raise DataError(f"case {case.id} has no column {column!r}. {others}.")
    return text.strip()


def label_files(case: Case) -> tuple[Path, ...]:
    """The label, or each class's mask. A case without any has no label."""
    if case.label is not None:
        return (case.label,)
    return tuple(path for _, path in case._details.masks if path is not None)


def label_title(case: Case) -> str:
    """What messages call a case's label."""
    first, *others = label_files(case)
    return f"{first}, with the other masks," if others else str(first)


def channel_of(case: Case, index: int) -> str | None:
    """The name of the channel that `case.images[index]` holds, if it has one."""
    details = case._details
    names = [name for place, name in enumerate(details.channels) if place not in details.absent]
    return names[index] if len(names) == len(case.images) else None


def optional_cell(case: Case, column: str) -> str:
    """The case's text in a column that a list may lack, or ""."""
    cells = (text for name, text in case.columns.items() if squashed(name) == squashed(column))
    return next(cells, "").strip()


def series_of(case: Case, index: int = 0) -> str | None:
    """The DICOM series chosen for `case.images[index]`, by `series_<channel>` or else `series`."""
    own = optional_cell(case, f"series{channel_of(case, index) or ''}")
    return own or optional_cell(case, "series") or None


def patient_key(text: str) -> str:
    """A patient's id as it is compared; "" for what an anonymiser writes for everybody."""
    return "" if _NOBODY.fullmatch(squashed(text)) else text.strip().casefold()


def spacing_of(case: Case) -> tuple[float, ...] | None:
    """The `spacing` column in millimetres: one number, or one for each axis in (z, y, x) order."""
    if is_blank(text := optional_cell(case, "spacing")):
        return None
    numbers = re.sub(r"^0,(?=\d+$)", "0.", text.casefold().replace("mm", "").strip("[]() "))
    is_ambiguous = re.fullmatch(r"\d+,\d+", numbers)  # "1,5" is one number, or two
    with contextlib.suppress(ValueError):
        spacing = tuple(map(float, re.split(r"[\s,;x×\\]+", numbers)))
        if len(spacing) <= 3 and all(0 < step < math.inf for step in spacing) and not is_ambiguous:
            return spacing
    raise DataError(
        f"{case.images[0]} has the spacing {text!r} in its list. Write millimetres with a decimal "
        "point: one number such as 0.5, or one for each axis such as 2 0.5 0.5."
    )


def squashed(name: str) -> str:
    """A column's or channel's name as it is compared: without capitals, spaces, `_` and `-`."""
    return re.sub(r"[\s_.-]+", "", unicodedata.normalize("NFC", name).casefold())


def is_blank(cell: str) -> bool:
    """Whether a cell is empty, or holds a spreadsheet's word for that."""
    return cell.strip().casefold() in {"", "na", "n/a", "#n/a", "nan", "none", "null", "-"}


def files_of(case: Case) -> tuple[Path, ...]:
    return *case.images, *label_files(case)


def is_an_input(path: Path, cases: Iterable[Case], others: Iterable[StrPath] = ()) -> bool:
    """Whether writing to `path` would replace one of the cases' files, or one of `others`."""
    if not path.exists():
        return False
    inputs = {*map(user_path, others), *(file for case in cases for file in files_of(case))}
    if is_url(path):
        return path in inputs
    return any(not is_url(file) and os.path.exists(file) and path.samefile(file) for file in inputs)


def anchored(case: Case) -> Case:
    """The case with absolute paths, which a later change of directory cannot redirect."""
    if all(path.is_absolute() for path in files_of(case)):
        return case
    label = case.label and case.label.absolute()
    masks = tuple((name, path and path.absolute()) for name, path in case._details.masks)
    images = tuple(path.absolute() for path in case.images)
    return replace(case, images=images, label=label, _details=replace(case._details, masks=masks))


def as_read(case: Case, *, by_reader: bool) -> Case:
    """An equal case, which remembers whether the user's `reader` read its first image."""
    if by_reader != case._by_reader:
        case = copy.copy(case)
        object.__setattr__(case, "_by_reader", by_reader)
    return case


def is_by_reader(case: Case) -> bool:
    """Whether the case's grid is a reader's, so that its file's ending and header say nothing."""
    return case._by_reader


@dataclass
class CaseList:
    """`name` is what messages call the list, and `folder` what its paths are relative to."""

    name: str | None = None
    folder: Path | None = None
    cases: list[Case] = field(default_factory=list)
    bad_rows: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    takes_absent: bool = False  # whether a row may lack some of its images
    takes_unlabelled: bool = True  # whether an image may lack the label that a pattern names
    advice: str = ""  # a way out, for an error about bad rows
    drafts: list[Case] = field(default_factory=list)  # a folder's bad rows, as far as they go

    def add(self, case: Case, problem: str | None) -> None:
        """Add a case, or else its draft and what is wrong with it."""
        (self.drafts if problem else self.cases).append(case)
        self.bad_rows += [(case.id, problem)] if problem else []

    def duplicates(self) -> dict[int, str]:
        """The problem of each case whose id an earlier one has, by position."""
        first: dict[str, int] = {}
        return {
            index: f"{case.images[0]} has the same id as {self.cases[earlier].images[0]}. "
            "Remove the duplicate, or give each case a unique id."
            for index, case in enumerate(self.cases)
            if (earlier := first.setdefault(case.id, index)) != index
        }

    def error(self, findings: list[Finding]) -> DataError:
        error = refusal(findings, len(self.cases) + len(self.bad_rows), self.name, self.folder)
        error.args = (f"{error}\n{self.advice}".rstrip(),)
        return error

    def leave_out(self, files: Iterable[Path], why: str) -> None:
        """Note that these files play no part."""
        if shown := [shortened(str(file), self.folder) for file in sorted(files)]:
            self.warnings.append(f"{self.name or 'The folder'}: {some(shown)} left out, {why}.")

    def files_text(self) -> str:
        """Which files became the channels and the label, by the example of the first case."""
        if (case := next(iter(self.cases), None)) is None:
            return ""
        images = [(channel_of(case, n) or "image", path) for n, path in enumerate(case.images)]
        roles = [*images, ("label", case.label), *case._details.masks]
        files = (f"{role} {shortened(str(path), self.folder)}" for role, path in roles if path)
        return f"Files, as for {case.id}: {', '.join(files)}."

    def path(self, text: str) -> Path:
        """The file that a cell names, whichever system it was written on."""
        if is_url(text):
            return user_path(text)
        folder = self.folder or Path()
        if "\\" in text and not exists(folder / text):
            text = text.replace("\\", "/")
        if text[1:3] == ":/" and re.match("[A-Za-z]", text):
            return Path(text)
        if text.startswith("~/"):
            text = os.path.expanduser(text)
        if not text.isascii():  # macOS spells accents as separate characters
            forms = (text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD")))
            text = next((form for form in forms if exists(folder / form)), text)
        if isinstance(folder, Url):
            return Path(text) if text.startswith("/") else folder.joined(text)
        return folder / text


def ids_from_paths(paths: list[Path]) -> list[str]:
    """The files' names; if those repeat, their folders' names, or as much as tells them apart."""
    if len(set(stems := list(map(stem, paths)))) == len(paths):
        return stems
    parts = [(*path.parent.parts, name) for path, name in zip(paths, stems, strict=True)]
    spans = [slice(-1, None), slice(-2, -1), *(slice(-n, None) for n in range(2, 6))]
    for span in spans:
        ids = ["_".join(part[span]) for part in parts]
        if len(set(ids)) == len(set(paths)):
            return ids
    return stems


def stem(path: Path) -> str:
    """A file's name without the ending of its format."""
    ending = ending_of(path.name)
    return path.name[: -len(ending)] if ending else path.name


def is_numbered(key: str) -> bool:
    """Whether it is a channel's number, as nnU-Net writes those."""
    return re.fullmatch(r"00[0-9]{2}", key) is not None
