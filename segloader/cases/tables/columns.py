"""Which columns of a table hold the id, the images and the label."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice

from segloader._core.files import exists
from segloader._core.process import collector_paused
from segloader._core.urls import for_each, is_url
from segloader.cases.case import (
    Case,
    CaseList,
    Details,
    ids_from_paths,
    is_blank,
    is_numbered,
    squashed,
)
from segloader.errors import DataError
from segloader.images.formats import ending_of

Row = tuple[str, list[str]]  # where it stands, and its cells

_OF_FILE = r"s?(_?(path|file|file_?name|file_?path))?"
_OTHER_LABEL = r"mask|seg|segmentation|label_?map|annotation|gt|ground_?truth"
_ROLES = {  # a column has the first that its name fits
    "label": rf"label{_OF_FILE}",
    "other label": rf"((image|img)_label|((image|img)_)?({_OTHER_LABEL})){_OF_FILE}",
    "mask": r"label_.+",
    "image": rf"(image|img){_OF_FILE}",
    "other image": rf"(scan|volume){_OF_FILE}",
    "channel": r"(?!image_id$)(image|img)(_[^./\\,;|\t]+|\d+)",
}
# In order of preference. A patient may have several scans, so those come last.
_IDS = ("id", "case_id", "caseid", "case", "image_id", "scan_id", "name")
_PERSON_IDS = ("subject_id", "subject", "patient_id", "patientid", "patient")
_FOOTER = re.compile(r"((grand )?total|sum):?|```", re.IGNORECASE)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold().strip("#'*: \t"))


def _role(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), "")


def _bare(column: str, role: str) -> str:
    """A channel's or class's name as its column spells it: "T1" for "Image T1 path"."""
    name = re.sub(rf"^{role}", "", column.strip("#'*: \t"), flags=re.IGNORECASE)
    ending = r"(?<=.)[\s_-]+(file[\s_-]?(name|path)?|path)$"
    return re.sub(ending, "", name, flags=re.IGNORECASE) or column


def header_score(cells: list[str], images: Sequence[str]) -> int:
    """How much a row looks like the header, with these image columns if any; 0 if it cannot be."""
    names = [_plain(cell) for cell in cells]
    roles = set(map(_role, names))
    if images:
        score = 2 * all(_plain(name) in names for name in images)
    elif "image" in roles:
        score = 2
    else:  # one such name alone is a title, as "Image list" is
        score = bool(roles & {"channel", "other image"}) and sum(map(bool, names)) > 1
    if not score or any(map(ending_of, names)):
        return 0
    has_id = any(name in _IDS + _PERSON_IDS for name in names)
    return score + 2 * has_id + 2 * bool(roles & {"label", "other label"})


@collector_paused()
def cases_of(
    header: list[str], rows: list[Row], listed: CaseList, named: Sequence[str], label: str | None
) -> None:
    """Add a table's cases and bad rows to `listed`. The user may have `named` the image columns."""
    table = _Table(header, rows, listed)
    labels = table.take([table.named(label)] if label else [])
    images = table.take([table.named(name) for name in named] or table.images())
    labels = labels or table.take(table.label())
    channels, masks, key = table.channel_names(images), {} if labels else table.masks(), table.id()
    others = [i for i in table.free if not re.fullmatch(r"(unnamed:_\d+)?", table.names[i])]
    of_files, found = [*images, *labels, *masks], []
    shared_details = cache(lambda own, absent: Details(own, channels, None, absent, listed.folder))
    for where, cells in rows:
        name = where if key is None else cells[key]
        files = {i: listed.path(cells[i]) for i in of_files if not is_blank(cells[i])}
        scans = [files[i] for i in images if i in files]
        is_whole = len(scans) == len(images)
        absent = () if is_whole else tuple(n for n, i in enumerate(images) if i not in files)
        if not scans and _FOOTER.fullmatch(cells[0]):
            continue
        if not scans or (absent and not listed.takes_absent):
            zero = ', or pass missing_channels="zero"' if scans else ""
            cause = f"{where} has nothing in the column {header[images[absent[0]]]!r}"
            listed.bad_rows.append((name or "?", f"{cause}. Fill it in or remove it{zero}."))
        elif not name:
            listed.bad_rows.append(("?", f"{where} has no id. Fill it in or remove it."))
        else:
            of_classes = tuple((organ, files.get(i)) for i, organ in masks.items()) if masks else ()
            own = files.get(labels[0]) if labels else None
            columns = {header[i]: cells[i] for i in others}
            found.append((name, scans, own, columns, shared_details(of_classes, absent)))
    ids = ids_from_paths([row[1][0] for row in found]) if key is None else [row[0] for row in found]
    for name, (_, scans, own, columns, details) in zip(ids, found, strict=True):
        listed.cases.append(Case(name, scans, own, columns=columns, _details=details))


class _Table:
    """Finds each role's columns, by number, among those that are still `free`."""

    def __init__(self, header: list[str], rows: list[Row], listed: CaseList) -> None:
        self.header, self.rows, self.listed = header, rows, listed
        self.names, self.free = [_plain(name) for name in header], list(range(len(header)))

    def take(self, columns: list[int]) -> list[int]:
        self.free = [i for i in self.free if i not in columns]
        return columns

    def named(self, name: str) -> int:
        found = [i for i, cell in enumerate(self.header) if cell == name]
        found = found or [i for i, plain in enumerate(self.names) if plain == _plain(name)]
        if not found:
            raise DataError(f"{self.listed.name} has no column {name!r}; it has {self.header}.")
        return self._single(found)[0]

    def images(self) -> list[int]:
        whole, named = self._of("image"), self._of("channel")
        # image_quality is no channel, while an empty image_t2 is one whose files are lacking.
        channels = [i for i in named if self._of_paths([i]) or not (whole or self._cells(i))]
        channels = channels or ([] if whole else named)
        if channels and not self._of_paths(whole):
            for i in channels:
                self._single([j for j in channels if self.names[j] == self.names[i]])
            return channels
        advice = "Name the channels with read_cases(..., images=[...])."
        if found := whole + channels or self._of("other image"):
            return self._single(self._of_paths(found) or found, advice)
        raise DataError(f"{self.listed.name} has no image column; it has {self.header}. {advice}")

    def label(self) -> list[int]:
        """A `label` of class names or numbers gives way to a `mask` of paths."""
        first = self._of("label")
        found = self._of_paths(first) or self._of_paths(self._of("other label")) or first
        return self._single(found, "Name one with read_cases(..., label=).")

    def channel_names(self, images: list[int]) -> tuple[str, ...]:
        """None, unless each column has a name of its own: `image` and `scan_path` have none."""
        names = tuple(_bare(self.header[i], r"(image|img)([\s_-]+|(?=\d))") for i in images)
        is_whole = any(_role(self.names[i]) in ("image", "other image") for i in images)
        are_alike = len(set(map(squashed, names))) < len(names)
        return () if is_whole or are_alike or all(map(is_numbered, names)) else names

    def masks(self) -> dict[int, str]:
        """The class of each column like `label_liver`. An empty one is a class left unlabelled."""
        filled = [i for i in self._of("mask") if self._has(self._is_file, i)]
        found = [i for i in self._of("mask") if i in filled or (filled and not self._cells(i))]
        classes = {i: _bare(self.header[i], r"label[\s_-]+") for i in found}
        for name in classes.values():
            self._single([i for i in found if squashed(classes[i]) == squashed(name)])
        return classes

    def id(self) -> int | None:
        """A patient's column serves if no value repeats, and stays one of the further columns."""
        for name in _IDS + _PERSON_IDS:
            found = [i for i in self.free if self.names[i] == name]
            if found and name in _IDS:
                return self.take(self._single(found))[0]
            if found and len({cells[found[0]] for _, cells in self.rows}) == len(self.rows):
                return self._single(found)[0]
        return None

    def _of(self, role: str) -> list[int]:
        return [i for i in self.free if _role(self.names[i]) == role]

    def _of_paths(self, columns: list[int]) -> list[int]:
        return [i for i in columns if self._has(self._is_path, i)]

    def _has(self, kind: Callable[[str], bool], column: int) -> bool:
        cells = self._cells(column)
        return any(map(kind, cells[:1])) or any(for_each(kind, cells, [self.listed.folder]))

    def _cells(self, column: int) -> list[str]:
        return list(islice((row[column] for _, row in self.rows if not is_blank(row[column])), 100))

    def _is_path(self, cell: str) -> bool:
        has_form = ending_of(cell) or re.search(r"[^\W\d].*[/\\]\w|[/\\][^\W\d]", cell)
        return bool(has_form or (cell.strip(".") and exists(self.listed.path(cell))))

    def _is_file(self, cell: str) -> bool:
        """Stricter than a path: a `label_source` of "manual/checked" is the user's own column."""
        if ending_of(cell) or is_url(cell):
            return True
        path, may_be_folder = self.listed.path(cell), re.search(r"\w[/\\]\w", cell)
        return exists(path) and bool(may_be_folder or path.is_file())

    def _single(self, found: list[int], advice: str = "Rename one.") -> list[int]:
        if len(found) > 1:
            names = " and ".join(repr(self.header[i]) for i in found)
            cause = f"the columns {names} compete for one role"
            raise DataError(f"{self.listed.name} is ambiguous: {cause}. {advice}")
        return found
