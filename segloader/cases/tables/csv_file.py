"""Reading a CSV list however it was saved, and writing one."""

import contextlib
import csv
import io
import itertools
import re
from pathlib import Path

from segloader._core.checks import some
from segloader._core.files import drafted, exists
from segloader._core.tables import escaped, unescaped
from segloader.cases.case import Case, CaseList, details_of, image_columns
from segloader.cases.tables.columns import Row, header_score
from segloader.errors import DataError
from segloader.images.formats import ending_of

_SEPARATORS = ",;\t| "
_TITLE_ROWS = 50
_PLAIN = b"\t\n\r" + bytes(range(32, 127))
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u202a\u202c\u2060"))


def read_text(path: Path, listed: CaseList) -> str:
    """A list's text, in whatever encoding it was saved."""
    try:
        data = path.read_bytes()
    except OSError as error:
        cause = f"cannot be read ({error.strerror})" if exists(path) else "does not exist"
        raise DataError(f"{path} {cause}. Check the path of the list.") from None
    if not data.translate(None, _PLAIN):
        return data.decode()
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data) + 1)["encoding"] or "utf-8"
    text = data.decode(encoding, "replace").rstrip("\x1a\0").translate(_INVISIBLE)
    if re.search(r"[\0-\x08\x0e-\x1f\ufffd]", text):
        raise DataError(f"{path} is damaged, a workbook or no text. Save it as CSV in UTF-8.")
    if not encoding.lower().startswith(("utf-8", "utf-16", "utf-32")) and not text.isascii():
        listed.advice = f"The list was read as {encoding}. If letters look wrong, save it as UTF-8."
        listed.warnings.append(f"{path} is not in UTF-8. {listed.advice}")
    return text


def read_table(text: str, listed: CaseList, images: list[str]) -> tuple[list[str], list[Row]]:
    """The header, and the rows below it that are not empty, each as long as the header."""
    lines = io.StringIO(text, newline=None).readlines()
    separator, position = _find_header(lines, listed, images)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    header = list(map(_clean, next(itertools.islice(reader, position, None))))
    rows, done, folded = list[Row](), reader.line_num, list(map(str.casefold, header))
    try:
        for raw in reader:
            if reader.line_num > done + 1 and _runs_on(lines[done : reader.line_num], separator):
                raise csv.Error("a quote opens and runs on over the rows below")
            cells = list(map(_clean, raw))
            is_data = any(cells) and (not cells[0].startswith("#") or any(cells[1:]))
            if is_data and list(map(str.casefold, cells)) != folded:
                rows.append((f"line {done + 1}", cells))
            done = reader.line_num
    except csv.Error as error:
        raise DataError(f"{listed.name}, line {done + 1}: {error}. Check its quotes.") from None
    width = len(header)
    row_names = [cells[0] for _, cells in rows if len(cells) == width + 1 and cells[-1]]
    if len(rows) > 1 and row_names == [str(n + 1) for n in range(len(rows))]:  # as R writes them
        rows = [(where, cells[1:]) for where, cells in rows]
    fitting = []
    for where, cells in rows:
        if len(cells) == width:
            fitting.append((where, cells))
        elif not any(cells[width:]):
            fitting.append((where, (cells + [""] * width)[:width]))
        else:
            cause = f"has {len(cells)} fields, but the header has {width}"
            advice = f"Put quotes around a value that contains {separator!r}"
            listed.bad_rows.append((where, f"{cause}. {advice}."))
    return header, fitting


def _runs_on(lines: list[str], separator: str) -> bool:
    """A value may span lines, but a quote left open must not swallow other cases."""
    try:
        row = next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    swallowed = [line.split(separator) for cell in row for line in cell.split("\n")[1:]]
    cells = [cell for line in swallowed if len(line) > 1 for cell in line]
    return any(ending_of(cell) or re.fullmatch(r"\S+[/\\]\S+", cell) for cell in cells)


def _find_header(lines: list[str], listed: CaseList, images: list[str]) -> tuple[str, int]:
    """The separator and the row that make the best header; of equals, the first."""
    best, found = 0, None
    for separator in _SEPARATORS:
        if separator == " " and found:
            break
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            for position, row in enumerate(itertools.islice(reader, _TITLE_ROWS)):
                score = header_score(list(map(_clean, row)), images)
                if score > best and (separator != " " or len(row) > 1):
                    best, found = score, (separator, position)
    if found:
        return found
    if not (first := "".join(lines).strip().partition("\n")[0][:200]):
        raise DataError(f"{listed.name} is empty. Start it with the header id,image,label.")
    columns = some(map(repr, images), 8) or "an image column"
    raise DataError(
        f"{listed.name} has no header with {columns}; it starts with {first!r}. Give it the header "
        "id,image,label, or name its columns with read_cases(..., images=, label=)."
    )


def _clean(cell: str) -> str:
    cell = cell.strip()
    if not cell.startswith(("=", "'")):
        return cell
    if len(cell) > 2 and cell.startswith('="') and cell.endswith('"'):  # a spreadsheet's ="007"
        return cell[2:-1]
    return unescaped(cell)


def write_list(cases: list[Case], path: Path) -> None:
    """Paths within the list's folder are relative, and others absolute. No file is replaced."""
    if not cases:
        raise DataError(f"no image was found, so {path} is not written. Pass the scans' folder.")
    rows = [_row(case, path.absolute().parent) for case in cases]
    columns = list(dict.fromkeys(c for row in sorted(rows, key=len, reverse=True) for c in row))
    if "image" in columns and (channels := [c for c in columns if c.startswith("image_")]):
        columns.remove("image")  # a lone scan among cases of several channels
        rows = [{channels[0]: row.pop("image", "")} | row for row in rows]
    if odd := [text for row in rows for text in row.values() if not text.isprintable()]:
        raise DataError(f"{odd[0]!r} is a name that a CSV list cannot hold. Rename it.")
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    # Without the byte order mark, Excel takes UTF-8 for a local code page.
    data = text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")
    try:
        if path.exists() and path.read_bytes() != data:
            raise DataError(f"{path} exists already. Remove it, or name another file.")
        with drafted(path) as draft:
            draft.write_bytes(data)
    except OSError as error:
        raise DataError(f"{path} cannot be written ({error.strerror}).") from None


def _row(case: Case, folder: Path) -> dict[str, str]:
    details, images = details_of(case), image_columns(case)
    names = details.channels or [f"{number:04}" for number in range(len(images))]
    columns = [f"image_{name}" for name in names] if images[1:] or details.channels else ["image"]
    files = dict(zip(columns, images, strict=True))
    files |= {f"label_{name}": path for name, path in details.masks} or {"label": case.label}
    paths = {column: _cell(path, folder) for column, path in files.items()}
    return {"id": escaped(case.id), **paths, **{c: escaped(t) for c, t in case.columns.items()}}


def _cell(path: Path | None, folder: Path) -> str:
    if path is None:
        return ""
    is_within = folder in (path, *path.parents)
    text = (path.relative_to(folder) if is_within else path).as_posix()
    if not Path(text).is_absolute() and not (text[0].isalnum() and "." in text):
        text = f"./{text}"  # a folder may be called NA, and a spreadsheet runs what starts with =
    return f"{text}/" if text[-1].isspace() else text
