"""Errors and warnings about many cases at once."""

import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from segloader.errors import DataWarning

Finding = tuple[str, str]  # a case's id, and a sentence that starts with the file's path


def listing(findings: Sequence[Finding], folder: Path | None, most: int | None = None) -> str:
    """One indented line for each finding, with paths relative to the list's folder."""
    lines = [(name, line) for name, text in findings for line in text.splitlines()]
    width = min(max(len(name) for name, _ in lines), 32)
    text = "\n".join(f"  {name:{width}}  {shortened(line, folder)}" for name, line in lines[:most])
    if most is not None and len(lines) > most:
        text += f"\n  and {len(lines) - most:,} more, which `segloader check` lists"
    return text


def shortened(text: str, folder: Path | None) -> str:
    text = text.encode(errors="backslashreplace").decode()  # a name need not be valid UTF-8
    if folder is None or folder == folder.parent:
        return text
    return f" {text}".replace(f" {folder}{os.sep}", " ")[1:]


def headline(bad: int, total: int, name: str | None, verdict: str) -> str:
    where = f" in {name}" if name else ""
    return f"{bad:,} of {total:,} case{'s' * (total != 1)}{where} {verdict}"


def warn(message: str) -> None:
    """Warn at the first caller outside segloader."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)
