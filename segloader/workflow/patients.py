"""Which cases are one patient's, and which patients each fold holds out."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from segloader._core.messages import warn
from segloader.cases.case import Case, cell_of, files_of
from segloader.cases.splits import k_fold
from segloader.decoding.naming import plain
from segloader.errors import DataError
from segloader.images.formats.dicom_fields import DamageError, hint, parsing
from segloader.images.formats.dicom_files import is_dicom_file, open_dicom
from segloader.images.formats.dicom_headers import read_header

_COLUMN = re.compile(r"(patient|subject|participant)(id)?")
_IN_ID = re.compile(r"(?<![a-z])(sub-[a-z0-9]+|(patient|subject)[-_ ]?\d+)", re.IGNORECASE)
_FEWEST = 3  # patients of whom one is held out
_ENOUGH = 20  # patients to validate on


class Split(NamedTuple):
    """Each fold's cases for training and for validation, and a sentence that says so."""

    folds: list[tuple[list[Case], list[Case]]]
    held_out: bool
    text: str


def split(cases: Sequence[Case], folds: int | None, column: str | None, seed: int) -> Split:
    """Without `folds`, a fifth of the patients is held out, or of many as little as a tenth."""
    patients, source = patients_of(cases, column)
    count = len(set(patients.values()))
    whose = f"{_counted(len(cases), 'case')} of {_counted(count, 'patient')}, {source}"
    way_out = " If the cases are of different patients, pass --patient id." * (count < len(cases))
    if count < (2 if folds else _FEWEST):
        warn(
            f"with {whose}, none can be held out. One model is trained, and validated on its own "
            f"training cases, so its scores say nothing of new scans.{way_out}"
        )
        text = f"Validation: on the training cases themselves ({whose}), which flatters the scores."
        return Split([(list(cases), list(cases))], False, text)
    if folds and count < folds:
        raise DataError(f"{whose}, cannot fill {folds} folds. Pass --folds {count}.{way_out}")
    parts = folds or min(count, max(5, min(count // _ENOUGH, 10)))
    pairs = k_fold(cases, parts, seed=seed, group=lambda case: patients[case.id])
    if folds:
        return Split(pairs, True, f"Validation: {folds} folds over {whose}.")
    pair = min(pairs, key=lambda pair: abs(len(pair[1]) - len(cases) / parts))
    return Split([pair], True, f"Validation: {len(pair[1]):,} held out of {whose}.")


def patients_of(cases: Sequence[Case], column: str | None) -> tuple[dict[str, str], str]:
    """By each case's id, the least id of that patient's cases; and what told the patients."""
    leaders = {case.id: case.id for case in cases}

    def leader(name: str) -> str:
        while leaders[name] != name:
            name = leaders[name]
        return name

    sources: dict[str, None] = {}
    first_with: dict[tuple[str, str], str] = {}
    for case in cases:
        source, patient = _named(case, column) if column else _guessed(case)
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
    return f"the column {column}", patient


def _guessed(case: Case) -> tuple[str, str]:
    for name, text in case.columns.items():
        if _COLUMN.fullmatch(plain(name)) and text.strip():
            return f"the column {name}", text.strip().casefold()
    if found := _IN_ID.search(case.id):
        return "the cases' ids", plain(found[1])
    return "DICOM's patient id", _dicom_patient(case.images[0])


def _dicom_patient(image: Path) -> str:
    """Of a DICOM file, or of the first one in a folder."""
    below = (Path(top, name) for top, _, names in os.walk(image) for name in sorted(names))
    for path in filter(is_dicom_file, below if image.is_dir() else [image]):
        with contextlib.suppress(DamageError), parsing(), open_dicom(path) as file:
            if "Rows" in (header := read_header(file)):
                return hint(header, "PatientID").strip()
    return ""


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
