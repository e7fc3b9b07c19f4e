"""Writing the cases of a folder as a CSV list."""

import csv
import io
from pathlib import Path

from segloader.cases.case import Case, details_of
from segloader.cases.case_list import CaseList
from segloader.cases.columns import Wanted, cases_of
from segloader.cases.csv_text import read_table
from segloader.errors import DataError


def write_list(cases: list[Case], path: Path) -> None:
    """Paths within the list's folder are relative, and others absolute. No file is replaced."""
    if not cases:
        raise DataError(f"no image was found, so {path} is not written. Pass the scans' folder.")
    folder = path.absolute().parent
    files = [dict(zip(_columns(case), case.images, strict=True)) for case in cases]
    columns = list(dict.fromkeys(c for row in sorted(files, key=len, reverse=True) for c in row))
    if "image" in columns and len(columns) > 1:  # a lone scan among cases of several channels
        columns.remove("image")
        files = [{columns[0]: row["image"]} if "image" in row else row for row in files]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["id", *columns, "label"])
    for case, row in zip(cases, files, strict=True):
        paths = [*map(row.get, columns), case.label]
        writer.writerow([case.id, *(_cell(one, folder) for one in paths)])
    whole = [case for case, row in zip(cases, files, strict=True) if len(row) == len(columns)]
    _check_reads_back(text.getvalue(), whole, path)
    # Without the byte order mark, Excel takes UTF-8 for a local code page.
    data = text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")
    try:
        if path.is_file() and path.read_bytes() == data:
            return
        folder.mkdir(parents=True, exist_ok=True)
        with open(path, "xb") as file:
            try:
                file.write(data)
                file.flush()
            except OSError:
                path.unlink()  # a list that is cut short would still read
                raise
    except FileExistsError:
        raise DataError(f"{path} exists already. Remove it, or name another file.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be written ({error.strerror}).") from None


def _columns(case: Case) -> list[str]:
    named = details_of(case).channels
    if named and all(name.replace("_", "").replace(" ", "").isalnum() for name in named):
        return [f"image_{name}" for name in named]
    count = len(case.images)
    return [f"image_{number:04}" for number in range(count)] if count > 1 else ["image"]


def _cell(path: Path | None, folder: Path) -> str:
    if path is None:
        return ""
    text = (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
    if not Path(text).is_absolute() and not (text[0].isalnum() and "." in text):
        text = f"./{text}"  # a folder may be called NA, and a spreadsheet runs what starts with =
    return f"{text}/" if text[-1].isspace() else text


def _check_reads_back(text: str, cases: list[Case], path: Path) -> None:
    listed = CaseList(str(path), path.absolute().parent)
    cases_of(*read_table(text, listed, Wanted()), listed, Wanted())
    read = {(case.id, frozenset(case.images), case.label) for case in listed.cases}
    for case in cases:
        is_text = all(name.isprintable() for name in map(str, (*case.images, case.label)))
        if not is_text or (case.id, frozenset(case.images), case.label) not in read:
            raise DataError(
                f"{str(case.images[0])!r} or its label has a name that a CSV list cannot hold. "
                "Rename it with plain letters and digits."
            )
