"""Lists of cases: CSV files, DataFrames, folders and dataset.json."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from segloader._core.checks import one_of, some
from segloader._core.files import StrPath, user_path
from segloader.cases.case import IMAGE_ENDINGS, Case, CaseList, details_of, label_files
from segloader.cases.folders.bids import tree_of
from segloader.cases.folders.guess import read_folder
from segloader.cases.folders.patterns import (
    Texts,
    has_patterns,
    offered_patterns,
    quoted,
    read_patterns,
)
from segloader.cases.tables.columns import Wanted, cases_of
from segloader.cases.tables.csv_file import read_table, read_text
from segloader.cases.tables.dataset_json import read_dataset
from segloader.errors import DataError, DataWarning
from segloader.images.formats import LABELME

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
    for doubt in listed.doubts:
        warnings.warn(doubt, DataWarning, stacklevel=2)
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
    if takes_absent := missing_channels is not None:
        one_of("missing_channels", missing_channels, ("zero",))
    path = user_path(cases) if isinstance(cases, str | os.PathLike) else None
    if has_patterns(images, label):
        if path is None or not os.path.isdir(path):
            raise DataError(f"{path or 'a list'} is no folder, so it takes no patterns.")
        listed = CaseList(str(path), path.absolute(), takes_absent=takes_absent)
        listed.takes_unlabelled = unlabelled
        with _advising(lambda: offered_patterns(path)):
            read_patterns(listed, images, label)
        return listed
    columns = [label] if isinstance(label, str) else list(label or ())
    if len(columns) > 1:
        raise DataError(f"{some(columns)} cannot all be the label. Name one column.")
    wanted = Wanted((images,) if isinstance(images, str) else tuple(images or ()), *columns)
    if path is not None:
        if os.path.isdir(path):
            if not (path / "dataset.json").exists():
                return _from_folder(path, wanted)
            path /= "dataset.json"
        with _advising(lambda: _foreign_labels([path])):
            return _from_file(path, wanted, takes_absent)
    if hasattr(cases, "columns") and hasattr(cases, "iloc"):
        return _from_frame(cases, wanted, takes_absent)
    items: list[Any] = [cases] if isinstance(cases, Case) else list(cast(Iterable[Any], cases))
    for item in items:
        if not isinstance(item, Case):
            raise TypeError(
                f"cases must be a CSV path, a folder, a DataFrame or Cases, but it holds {item!r}"
            )
    lacking = [] if takes_absent else [item for item in items if details_of(item).absent]
    problem = 'lacks a channel. Pass missing_channels="zero" here too.'
    kept = [item for item in items if item not in lacking]
    return CaseList(cases=kept, bad_rows=[(item.id, problem) for item in lacking])


def _from_file(path: Path, wanted: Wanted, takes_absent: bool) -> CaseList:
    if path.name.lower().endswith(IMAGE_ENDINGS):
        raise DataError(f"{path} is an image. Pass its folder, a CSV list or a Case.")
    listed = CaseList(str(path), path.absolute().parent, takes_absent=takes_absent)
    text = read_text(path, listed)
    if path.suffix.lower() != ".json":
        cases_of(*read_table(text, listed, wanted), listed, wanted)
    elif wanted == Wanted():
        read_dataset(text, listed)
    else:
        raise DataError("images= and label= name columns, which a dataset.json lacks")
    if not listed.cases and not listed.bad_rows:
        raise DataError(f"{path} lists no cases. Add at least one.")
    listed.advice = listed.advice or _foreign_labels([path])
    return listed


def _from_folder(path: Path, wanted: Wanted) -> CaseList:
    listed = CaseList(str(path), top := path.absolute())
    with _advising(lambda: offered_patterns(path)):
        if wanted.label:
            raise DataError(f"{path} is a folder, so it has no column {wanted.label!r}.")
        read_folder(tree := tree_of(top, wanted.images), listed, wanted.images)
    if listed.bad_rows or listed.duplicates() or not any(map(label_files, listed.cases)):
        command = f"segloader check {quoted(str(path))} --write-list cases.csv"
        advice = f"{offered_patterns(path)}\nOr write a list to edit: {command}"
        foreign = _foreign_labels(file.path for file in tree.side_files)
        listed.advice = f"{foreign}\n{advice}".lstrip()
    return listed


def _foreign_labels(files: Iterable[Path]) -> str:
    """How to read the first of these that holds COCO annotations or run lengths, or ""."""
    causes = ((file, LABELME.load().foreign_labels(file)) for file in files)
    return next((f"{file} {cause}" for file, cause in causes if cause), "")


@contextlib.contextmanager
def _advising(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{error}\n{advice()}".rstrip()) from None


def _from_frame(frame: pd.DataFrame, wanted: Wanted, takes_absent: bool) -> CaseList:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    cells = frame.astype(object).where(frame.notna(), "").to_numpy()
    rows = [(f"row {n}", list(map(_text, row))) for n, row in enumerate(cells)]
    listed = CaseList("the DataFrame", Path.cwd(), takes_absent=takes_absent)
    header = [str(name).strip() for name in frame.columns]
    cases_of(header, [row for row in rows if any(row[1])], listed, wanted)
    return listed


def _text(cell: object) -> str:
    """One empty cell makes pandas turn a column of whole numbers into floats."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()
