"""Lists of cases: CSV files, DataFrames, folders and dataset.json."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from segloader._core.checks import one_of, some
from segloader._core.files import StrPath, downloading, exists, user_path
from segloader._core.process import collector_paused
from segloader._core.urls import is_url
from segloader.cases.case import Case, CaseList, details_of, label_files
from segloader.cases.folders.bids import tree_of
from segloader.cases.folders.guess import read_folder
from segloader.cases.folders.patterns import Texts, has_patterns, offered_patterns, read_patterns
from segloader.cases.tables.columns import Row, cases_of
from segloader.cases.tables.csv_file import read_table, read_text
from segloader.cases.tables.dataset_json import read_dataset
from segloader.errors import DataError, DataWarning
from segloader.images.formats import LABELME, ending_of

if TYPE_CHECKING:
    import pandas as pd

Cases: TypeAlias = "StrPath | pd.DataFrame | Iterable[Case] | CaseList"


def read_cases(
    csv: Cases,
    *,
    images: Texts = None,
    label: Texts = None,
    missing_channels: Literal["zero"] | None = None,
) -> list[Case]:
    """Read a list of cases, without reading their voxels.

    The list has the columns `id`, `image` and `label`; several channels are `image_t1`,
    `image_t2` and so on, in column order, and a mask for each class is `label_liver`,
    `label_tumour` and so on. Paths are relative to the list, and ids are text. In a folder, images
    and labels are paired by their names, or by patterns: `{id}` names the case, other fields become
    columns, and `*` stands for any text within a name.

    Args:
        csv: A CSV file, a DataFrame (with paths relative to the working directory), a folder, or
            the `dataset.json` of a Medical Segmentation Decathlon or nnU-Net data set.
        images: The name of the image column, or those of several in channel order. For a folder,
            the names of the channels to take, or a pattern, or a dict of patterns by channel.
        label: The name of the label column. For a folder, a pattern, or a dict of them by class.
        missing_channels: "zero" keeps rows that lack some of their images, for a loader that is
            given the same.

    Raises:
        DataError: The list is missing or ambiguous, a row has no image, an id is repeated, or a
            file in a folder is left over.

    Examples:
        >>> [path.name for path in sl.read_cases("train.csv")[0].images]
        ['phantom_00_t1.nii.gz', 'phantom_00_t2.nii.gz']
        >>> sl.read_cases(".", images="images/{id}_t2.nii.gz", label="labels/{id}.nii.gz")[0].id
        'phantom_00'
    """
    listed = case_list(csv, images=images, label=label, missing_channels=missing_channels)
    repeats = [(listed.cases[index].id, text) for index, text in listed.duplicates().items()]
    if problems := listed.bad_rows + repeats:
        raise listed.error(problems)
    for warning in listed.warnings:
        warnings.warn(warning, DataWarning, stacklevel=2)
    return listed.cases


def case_list(
    cases: Cases,
    *,
    images: Texts = None,
    label: Texts = None,
    missing_channels: str | None = None,
    unlabelled: bool = False,
) -> CaseList:
    """Read any kind of list. Bad rows are noted, to be reported together with bad files.

    With `unlabelled`, an image may lack the label that a pattern names.
    """
    if isinstance(cases, CaseList):
        return cases
    if missing_channels is not None:
        one_of("missing_channels", missing_channels, ("zero",))
    listed = CaseList(takes_absent=missing_channels is not None, takes_unlabelled=unlabelled)
    if isinstance(cases, str | os.PathLike):
        _read_path(user_path(cases), listed, images, label)
        return listed
    columns = _columns("a list", images, label)
    if hasattr(cases, "columns") and hasattr(cases, "iloc"):
        listed.name, listed.folder = "the DataFrame", Path.cwd()
        cases_of(*_table_of(cases), listed, *columns)
        return listed
    for case in [cases] if isinstance(cases, Case) else cast(Iterable[Any], cases):
        if not isinstance(case, Case):
            case = user_path(case) if is_url(case) else case  # which hides its secrets
            raise TypeError(
                f"cases must be a CSV path, a folder, a DataFrame or Cases, but it holds {case!r}"
            )
        is_lacking = details_of(case).absent and not listed.takes_absent
        problem = 'lacks a channel. Pass missing_channels="zero" here too.'
        listed.add(case, problem if is_lacking else None)
    return listed


def _columns(source: object, images: Texts, label: Texts) -> tuple[list[str], str | None]:
    """The names of the images' columns or channels, and that of the label's column."""
    if has_patterns(images, label):
        raise DataError(f"{source} is no folder, so it takes no patterns.")
    channels, labels = ([x] if isinstance(x, str) else list(x or ()) for x in (images, label))
    if len(labels) > 1:
        raise DataError(f"{some(labels)} cannot all be the label. Name one column.")
    return channels, labels[0] if labels else None


@downloading()
def _read_path(path: Path, listed: CaseList, images: Texts, label: Texts) -> None:
    is_folder = exists(path) and path.is_dir()
    if is_folder and exists(path / "dataset.json") and not has_patterns(images, label):
        path, is_folder = path / "dataset.json", False
    listed.name, listed.folder = str(path), (path if is_folder else path.parent).absolute()
    try:
        if is_folder and has_patterns(images, label):
            read_patterns(listed, images, label)
        else:
            (_guess if is_folder else _read_file)(path, listed, *_columns(path, images, label))
    except DataError as error:
        advice = offered_patterns(path) if is_folder else _foreign_labels([path])
        raise DataError(f"{error}\n{advice}".rstrip()) from None


@collector_paused()
def _read_file(path: Path, listed: CaseList, images: list[str], label: str | None) -> None:
    if ending_of(path.name):
        raise DataError(f"{path} is an image. Pass its folder, a CSV list or a Case.")
    text = read_text(path, listed)
    if path.suffix.lower() != ".json":
        cases_of(*read_table(text, listed, images), listed, images, label)
    elif images or label:
        raise DataError("images= and label= name columns, which a dataset.json lacks")
    else:
        read_dataset(text, listed)
    if not listed.cases and not listed.bad_rows:
        raise DataError(f"{path} lists no cases. Add at least one.")
    listed.advice = listed.advice or _foreign_labels([path])


def _guess(path: Path, listed: CaseList, images: list[str], label: str | None) -> None:
    if label:
        raise DataError(f"{path} is a folder, so it has no column {label!r}.")
    read_folder(tree := tree_of(path.absolute(), images), listed, images)
    if listed.bad_rows or listed.duplicates() or not any(map(label_files, listed.cases)):
        foreign = _foreign_labels(file.path for file in tree.side_files)
        listed.advice = f"{foreign}\n{offered_patterns(path, or_list=True)}".lstrip()


def _foreign_labels(files: Iterable[Path]) -> str:
    """How to read the first of these that holds COCO annotations or run lengths, or ""."""
    causes = ((file, LABELME.load().foreign_labels(file)) for file in files)
    return next((f"{file} {cause}" for file, cause in causes if cause), "")


def _table_of(frame: pd.DataFrame) -> tuple[list[str], list[Row]]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    cells = frame.astype(object).where(frame.notna(), "").to_numpy()
    rows = [(f"row {n}", list(map(_text, row))) for n, row in enumerate(cells)]
    return [str(name).strip() for name in frame.columns], [row for row in rows if any(row[1])]


def _text(cell: object) -> str:
    """One empty cell makes pandas turn a column of whole numbers into floats."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()
