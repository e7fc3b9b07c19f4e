"""A list of cases as it was read, with its faults."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from segloader._core.checks import Finding, refusal
from segloader.cases.case import Case
from segloader.errors import DataError
from segloader.images.formats import READ, ending_of

IMAGE_ENDINGS = tuple(READ)


@dataclass
class CaseList:
    """`name` is what messages call the list, and `folder` what its paths are relative to."""

    name: str | None = None
    folder: Path | None = None
    cases: list[Case] = field(default_factory=list)
    bad_rows: list[Finding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    channels: tuple[str, ...] = ()  # the image columns' names, if it has columns
    takes_absent: bool = False  # whether a row may lack some of its images
    drafts: list[Case] = field(default_factory=list)  # a folder's bad rows, as far as they go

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
        return refusal(findings, len(self.cases) + len(self.bad_rows), self.name, self.folder)

    def path(self, text: str) -> Path:
        """The file that a cell names, whichever system it was written on."""
        folder = self.folder or Path()
        if "\\" in text and not os.path.exists(folder / text):
            text = text.replace("\\", "/")
        if re.match(r"[A-Za-z]:/", text):
            return Path(text)
        if text.startswith("~/"):
            text = os.path.expanduser(text)
        if not text.isascii():  # macOS spells accents as separate characters
            forms = (text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD")))
            text = next((form for form in forms if os.path.exists(folder / form)), text)
        return folder / text


def stem(path: Path) -> str:
    """A file's name without the ending of its format."""
    ending = ending_of(path.name)
    return path.name[: -len(ending)] if ending else path.name
