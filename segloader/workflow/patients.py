"""Which cases are one patient's."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from segloader._core.checks import some, warn
from segloader.cases.case import Case, cell_of, files_of
from segloader.decoding.labels.names import plain
from segloader.errors import DataError
from segloader.images.formats.dicom.files import (
    DamageError,
    hint,
    is_dicom_file,
    open_dicom,
    parsing,
)
from segloader.images.formats.dicom.headers import read_header

_COLUMN = re.compile(r"(patient|subject|participant)(id|name|no|nr|number|code|key)?")
_IN_ID = re.compile(r"(?<![a-z])(sub-[a-z0-9]+|(patient|subject)[-_ ]?\d+)", re.IGNORECASE)
_STEM = re.compile(r"(\D*\d+)[-_ /].+")  # P007 in P007_followup
_FEWEST_STEMS = 3  # fewer are rather a year or a data set's number


def patients_of(cases: Sequence[Case], column: str | None) -> tuple[dict[str, str], str]:
    """By each case's id, the least id of that patient's cases; and what told the patients."""
    leaders = {case.id: case.id for case in cases}

    def leader(name: str) -> str:
        while leaders[name] != name:
            name = leaders[name]
        return name

    stems = {case.id: found[1] for case in cases if (found := _STEM.fullmatch(case.id))}
    stems = stems if len(stems) > len(set(stems.values())) >= _FEWEST_STEMS else {}
    if not column:
        _doubt_empty_cells(cases)
    sources: dict[str, None] = {}
    first_with: dict[tuple[str, str], str] = {}
    for case in cases:
        source, patient = _named(case, column) if column else _guessed(case, stems)
        keys = [(source, patient)] * bool(patient)
        sources |= {source: None} if patient else {}
        if column != "id" and "series" not in map(plain, case.columns):
            keys += [("files that they share", os.path.realpath(path)) for path in files_of(case)]
        for key in keys:
            one, other = leader(case.id), leader(first_with.setdefault(key, case.id))
            if one != other:
                leaders[max(one, other)] = min(one, other)
                sources[key[0]] = None
    told = f"told by {' and '.join(sources)}" if sources else "as no column names the patients"
    return {name: leader(name) for name in leaders}, told


def _named(case: Case, column: str) -> tuple[str, str]:
    patient = case.id if column == "id" else cell_of(case, column)
    if not patient:
        raise DataError(f"case {case.id} has nothing for {column}. Fill that in for every case.")
    return f"the column {column}", patient if column == "id" else patient.casefold()


def _doubt_empty_cells(cases: Sequence[Case]) -> None:
    for name in (name for name in cases[0].columns if _COLUMN.fullmatch(plain(name))):
        empty = [case.id for case in cases if not case.columns.get(name, "").strip()]
        if 0 < len(empty) < len(cases):
            warn(
                f"the column {name} is empty for {some(empty)}, so the other scans of such a "
                "patient may be trained on while that one is held out. Fill it in."
            )


def _guessed(case: Case, stems: dict[str, str]) -> tuple[str, str]:
    for name, text in case.columns.items():
        if _COLUMN.fullmatch(plain(name)) and text.strip():
            return f"the column {name}", text.strip().casefold()
    if found := _IN_ID.search(case.id):
        return "the cases' ids", plain(found[1])
    if patient := _dicom_patient(case.images[0]):
        return "DICOM's patient id", patient
    return "the start of the cases' ids", stems.get(case.id, "")


def _dicom_patient(image: Path) -> str:
    """Of a DICOM file, or of the first one in a folder."""
    below = (Path(top, name) for top, _, names in os.walk(image) for name in sorted(names))
    for path in filter(is_dicom_file, below if image.is_dir() else [image]):
        with contextlib.suppress(DamageError), parsing(), open_dicom(path) as file:
            if "Rows" in (header := read_header(file)):
                return hint(header, "PatientID").strip()
    return ""
