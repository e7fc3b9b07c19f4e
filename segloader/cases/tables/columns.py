"""Which columns of a table hold the id, the images and the label."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from segloader.cases.case import (
    IMAGE_ENDINGS,
    Case,
    CaseList,
    Details,
    ids_from_paths,
    is_blank,
    squashed,
)
from segloader.cases.folders.contents import is_numbered
from segloader.errors import DataError

Row = tuple[str, list[str]]  # where it stands, and its cells

_OF_FILE = r"s?(_?(path|file|file_?name|file_?path))?"
_IMAGE = re.compile(rf"(image|img){_OF_FILE}")
_OTHER_IMAGE = re.compile(rf"(scan|volume){_OF_FILE}")
_CHANNEL = re.compile(r"(image|img)(_[^./\\,;|\t]+|\d+)")
_LABEL = re.compile(rf"label{_OF_FILE}")
_MASK = re.compile(r"label_.+")
_OTHER_LABEL = re.compile(
    r"((image|img)_label|((image|img)_)?"
    rf"(mask|seg|segmentation|label_?map|annotation|gt|ground_?truth)){_OF_FILE}"
)
# In order of preference. A patient may have several scans, so those come last.
_IDS = ("id", "case_id", "caseid", "case", "image_id", "scan_id", "name")
_PERSON_IDS = ("subject_id", "subject", "patient_id", "patientid", "patient")
_FOOTER = re.compile(r"((grand )?total|sum):?|```", re.IGNORECASE)


@dataclass(frozen=True)
class Wanted:
    """The columns that the user named."""

    images: tuple[str, ...] = ()
    label: str | None = None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold().strip("#'*: \t"))


def _bare(column: str, role: str) -> str:
    """A channel's or class's name as its column spells it: "T1" for "Image T1 path"."""
    name = re.sub(rf"^{role}", "", column.strip("#'*: \t"), flags=re.IGNORECASE)
    ending = r"(?<=.)[\s_-]+(file[\s_-]?(name|path)?|path)$"
    return re.sub(ending, "", name, flags=re.IGNORECASE) or column


def header_score(cells: list[str], wanted: Wanted) -> int:
    """How much a row looks like the header; 0 if it cannot be."""
    names = [_plain(cell) for cell in cells]
    if any(name.endswith(IMAGE_ENDINGS) for name in names):
        return 0
    if wanted.images:
        score = 2 * all(_plain(name) in names for name in wanted.images)
    elif any(_IMAGE.fullmatch(name) for name in names):
        score = 2
    else:
        score = any(_CHANNEL.fullmatch(n) or _OTHER_IMAGE.fullmatch(n) for n in names)
    has_id = any(name in _IDS + _PERSON_IDS for name in names)
    has_label = any(_LABEL.fullmatch(name) or _OTHER_LABEL.fullmatch(name) for name in names)
    if score == 1 and sum(map(bool, names)) == 1:  # a title, such as "Image list"
        return 0
    return score and score + 2 * has_id + 2 * has_label


def cases_of(header: list[str], rows: list[Row], listed: CaseList, wanted: Wanted) -> None:
    """Add a table's cases and bad rows to `listed`."""
    table = _Table(header, rows, listed)
    label = table.named(wanted.label) if wanted.label else None
    images = [table.named(name) for name in wanted.images] or table.images(label)
    if label is None:
        label = table.label(images)
    channels = table.channel_names(images)
    masks = table.masks(images) if label is None else {}
    key = table.id([*images, label])
    taken = [*images, label, None if key is None or table.names[key] in _PERSON_IDS else key]
    others = [
        i
        for i, name in enumerate(table.names)
        if i not in taken and not re.fullmatch(r"(unnamed:_\d+)?", name)
    ]
    found = []
    for where, cells in rows:
        name = where if key is None else cells[key]
        absent = tuple(n for n, i in enumerate(images) if is_blank(cells[i]))
        if len(absent) == len(images) and _FOOTER.fullmatch(cells[0]):
            continue
        is_allowed = listed.takes_absent and len(absent) < len(images)
        empty = [] if is_allowed else [header[images[n]] for n in absent]
        if empty or not name:
            lack = f"nothing in the column {empty[0]!r}" if empty else "no id"
            zero = ', or pass missing_channels="zero"' * (0 < len(empty) < len(images))
            listed.bad_rows.append(
                (name or "?", f"{where} has {lack}. Fill it in or remove it{zero}.")
            )
            continue
        of_classes = tuple((organ, table.file(cells[i])) for i, organ in masks.items())
        found.append(
            Case(
                name,
                [path for i in images if (path := table.file(cells[i]))],
                None if label is None else table.file(cells[label]),
                columns={header[i]: cells[i] for i in others},
                _details=Details(of_classes, channels, absent=absent, folder=listed.folder),
            )
        )
    if key is None:
        ids = ids_from_paths([case.images[0] for case in found])
        found = [replace(case, id=name) for name, case in zip(ids, found, strict=True)]
    listed.cases += found


class _Table:
    def __init__(self, header: list[str], rows: list[Row], listed: CaseList) -> None:
        self.header, self.rows, self.listed = header, rows, listed
        self.names = [_plain(name) for name in header]

    def named(self, name: str) -> int:
        found = [i for i, cell in enumerate(self.header) if cell == name]
        found = found or [i for i, plain in enumerate(self.names) if plain == _plain(name)]
        if not found:
            raise DataError(f"{self.listed.name} has no column {name!r}; it has {self.header}.")
        return self._only(found, "Rename one.")

    def images(self, label: int | None) -> list[int]:
        whole = self._matching(_IMAGE, [label])
        named = self._matching(_CHANNEL, [label, *whole])
        # image_quality is no channel, while an empty image_t2 is one whose files are lacking.
        named = [i for i in named if self.names[i] != "image_id"]
        named = [i for i in named if not _OTHER_LABEL.fullmatch(self.names[i])]  # image_mask
        channels = [i for i in named if self._holds_paths(i) or not (whole or self._cells(i))]
        if not channels and not whole:
            channels = named
        whole = [i for i in whole if self._holds_paths(i)] or ([] if channels else whole)
        advice = "Name the channels with read_cases(..., images=[...])."
        if channels and not whole:
            for i in channels:
                self._only([j for j in channels if self.names[j] == self.names[i]], "Rename one.")
            return channels
        if found := whole + channels or self._matching(_OTHER_IMAGE, [label]):
            return [self._only([i for i in found if self._holds_paths(i)] or found, advice)]
        raise DataError(f"{self.listed.name} has no image column; it has {self.header}. {advice}")

    def label(self, images: list[int]) -> int | None:
        """A `label` of class names or numbers gives way to a `mask` of paths."""
        first, second = self._matching(_LABEL, images), self._matching(_OTHER_LABEL, images)
        found = (
            [i for i in first if self._holds_paths(i)]
            or [i for i in second if self._holds_paths(i)]
            or first
        )
        return self._only(found, "Name one with read_cases(..., label=).") if found else None

    def channel_names(self, images: list[int]) -> tuple[str, ...]:
        """None, unless each column has a name of its own: `image` and `scan_path` have none."""
        if any(p.fullmatch(self.names[i]) for i in images for p in (_IMAGE, _OTHER_IMAGE)):
            return ()
        names = tuple(_bare(self.header[i], r"(image|img)([\s_-]+|(?=\d))") for i in images)
        if all(map(is_numbered, names)):
            return ()
        return names if len(set(map(squashed, names))) == len(names) else ()

    def masks(self, images: list[int]) -> dict[int, str]:
        """The class of each column like `label_liver`. An empty one is a class left unlabelled."""
        named = self._matching(_MASK, images)
        filled = [i for i in named if self._holds_files(i)]
        if not filled:
            return {}
        named = [i for i in named if not _OTHER_LABEL.fullmatch(self.names[i])]  # label_map
        found = [i for i in named if i in filled or not self._cells(i)]
        classes = {i: _bare(self.header[i], r"label[\s_-]+") for i in found}
        for name in classes.values():
            self._only([i for i in found if squashed(classes[i]) == squashed(name)], "Rename one.")
        return classes

    def file(self, cell: str) -> Path | None:
        return None if is_blank(cell) else self.listed.path(cell)

    def id(self, taken: list[int | None]) -> int | None:
        for name in _IDS + _PERSON_IDS:
            if found := [
                i for i, plain in enumerate(self.names) if plain == name and i not in taken
            ]:
                cells = [cells[found[0]] for _, cells in self.rows]
                if name not in _PERSON_IDS or len(set(cells)) == len(cells):
                    return self._only(found, "Rename one.")
        return None

    def _matching(self, pattern: re.Pattern[str], taken: list[int] | list[int | None]) -> list[int]:
        return [
            i for i, name in enumerate(self.names) if pattern.fullmatch(name) and i not in taken
        ]

    def _cells(self, column: int) -> list[str]:
        return [row[column] for _, row in self.rows if not is_blank(row[column])]

    def _holds_paths(self, column: int) -> bool:
        return any(
            cell.lower().endswith(IMAGE_ENDINGS)
            or re.search(r"[^\W\d].*[/\\]\w|[/\\][^\W\d]", cell)
            or (cell.strip(".") and os.path.exists(self.listed.path(cell)))
            for cell in self._cells(column)[:100]
        )

    def _holds_files(self, column: int) -> bool:
        """Stricter than paths: a `label_source` of "manual/checked" is the user's own column."""
        return any(
            cell.lower().endswith(IMAGE_ENDINGS)
            or os.path.isfile(self.listed.path(cell))
            or (re.search(r"\w[/\\]\w", cell) and os.path.isdir(self.listed.path(cell)))
            for cell in self._cells(column)[:100]
        )

    def _only(self, found: list[int], advice: str) -> int:
        if len(found) > 1:
            names = " and ".join(repr(self.header[i]) for i in found)
            raise DataError(
                f"{self.listed.name} is ambiguous: the columns {names} compete for one role. "
                + advice
            )
        return found[0]
