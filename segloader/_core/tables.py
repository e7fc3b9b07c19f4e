"""CSV tables whose text stays text in a spreadsheet."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from segloader._core.files import drafted

if TYPE_CHECKING:
    import pandas as pd

# What a spreadsheet would run as a formula, or turn into another number or a date. Apostrophes may
# come first, so that `unescaped` can tell ours from the text's own.
_NOT_TEXT = re.compile(
    r"'*(\s*[=+\-@].*|[\t\r].*|(?![1-9]\d{0,10}$|0$)[\d.,:/%\s-]+(e[-+]?\d+)?|true|false"
    r"|(\d+[-/ ]?)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[-/ ]?\d+)",
    re.IGNORECASE | re.DOTALL,
)


def escaped(cell: Any) -> Any:
    """The cell, with an apostrophe in front if it is text that a spreadsheet would change."""
    return f"'{cell}" if isinstance(cell, str) and _NOT_TEXT.fullmatch(cell) else cell


def unescaped(cell: str) -> str:
    """The text that `escaped` was given."""
    return cell[1:] if cell.startswith("'") and _NOT_TEXT.fullmatch(cell[1:]) else cell


def write_csv(table: "pd.DataFrame", path: Path, *, index: bool = True) -> None:
    """Write a table, whole or not at all, with its cells and header escaped.

    Programs join tables on the index, so there only formulas are escaped, and `007` stays `007`.
    """
    cells = table.rename(index=lambda key: key if str(key)[:1].isalnum() else escaped(key))
    cells = cells.rename(columns=escaped)
    for name in cells.select_dtypes(exclude="number"):
        cells[name] = np.array([escaped(cell) for cell in cells[name]], object)
    text = cells.to_csv(index=index, lineterminator="\r\n")
    # Without the byte order mark, Excel takes UTF-8 for a local code page.
    encoding = "ascii" if text.isascii() else "utf-8-sig"
    with drafted(path) as draft:
        draft.write_bytes(text.encode(encoding, "backslashreplace"))
