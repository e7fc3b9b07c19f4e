"""From the values in a label file to class numbers, and which classes each case has."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from segloader._core.checks import Finding, refusal, some
from segloader.cases.case import Case, cell_of, details_of, label_files, label_title
from segloader.decoding.labels.values import SOFT
from segloader.decoding.names import Naming, Target, names_to_pass, plain
from segloader.decoding.summary import Summary
from segloader.images.scan import Colour

if TYPE_CHECKING:
    from segloader.spec.patch_spec import PatchSpec

LabelMap = Mapping[Any, int]
"""From a value in a file, a segment's name or a colour to a class."""


class Classes:
    """The ignore label, if there is one, becomes the extra class `count`."""

    def __init__(
        self,
        count: int,
        label_map: LabelMap | None,
        ignore: int | None,
        names: Sequence[str] | None = None,
        *,
        binary: bool = False,
    ) -> None:
        self.count, self._label_map = count, label_map or {}
        self._ignore, self._names, self._binary = ignore, names, binary
        self.fits_a_byte = count <= 255
        self.dtype = np.dtype(np.uint8 if self.fits_a_byte else np.int32)
        self._listed = {key: n for key, n in self._label_map.items() if isinstance(key, int)}
        for key, number in self._label_map.items():  # a grey is also the value of a grey picture
            if isinstance(key, tuple) and len(set(key)) == 1:
                self._listed.setdefault(key[0], number)
        if ignore is not None:
            self._listed[ignore] = count
        self.renumbers = bool(self._listed)
        self._taken = set(self._listed.values()) - {0}
        self._tables: dict[tuple[int, ...] | None, np.ndarray] = {}
        self._stand_ins: set[int] = set()
        if names or any(not isinstance(key, int) for key in self._label_map):
            # Segments are decoded to values, so each class needs one that leads back to it.
            unused = (value for value in itertools.count(count) if value not in self._listed)
            for number, value in enumerate(self.file_values()):
                if self.of(value) != number:
                    self._listed[stand_in := next(unused)] = number
                    self._stand_ins.add(stand_in)

    def naming(self) -> Naming:
        """What decoding needs to give segments and colours their values."""
        keys = [*((name, n) for n, name in enumerate(self._names or ())), *self._label_map.items()]
        if all(isinstance(key, int) for key, _ in keys) and not self._binary:
            return Naming()
        targets = list(itertools.starmap(Target, enumerate(self.file_values())))
        names = {plain(key): targets[n] for key, n in keys if isinstance(key, str)}
        if names:  # as predictions call the classes that have no name
            names = {plain(self.name(n)): targets[n] for n in range(self.count)} | names
            if self._ignore is not None:
                names.setdefault("ignore", Target(self.count, self._ignore))
        colours = {key: targets[n] for key, n in keys if isinstance(key, tuple)}
        white = targets[1].value if self._binary else None
        return Naming(names, colours, frozenset(self._listed), targets[0].value, white)

    def name(self, number: int) -> str:
        if self._names:
            return self._names[number]
        own = [key for key, n in self._label_map.items() if n == number and isinstance(key, str)]
        return own[0] if len(own) == 1 and number else f"class {number}" if number else "background"

    def colour(self, number: int) -> Colour | None:
        own = (key for key, n in self._label_map.items() if n == number and isinstance(key, tuple))
        return next(own, None)

    def of(self, value: int) -> int | None:
        """An unlisted value keeps its number, unless that would merge it with a listed one."""
        if value in self._listed:
            return self._listed[value]
        return value if 0 <= value < self.count and value not in self._taken else None

    def file_values(self) -> list[int]:
        """Each class's value in a label file: its own number, or else the least that maps to it."""
        least = {number: value for value, number in sorted(self._listed.items(), reverse=True)}
        return [n if self.of(n) == n else least.get(n, n) for n in range(self.count)]

    def table(self, summary: Summary) -> np.ndarray:
        """The class of every number that a case's cached label array could hold."""
        key = summary.label_values if summary.label_is_indexed else None
        if (table := self._tables.get(key)) is None:
            if len(self._tables) >= 64:
                self._tables = {}
            values = range(256) if key is None else key
            table = np.zeros(256 if key is None else 65536, self.dtype)
            table[: len(values)] = [self.of(value) or 0 for value in values]
            self._tables[key] = table
        return table

    def problem(self, case: Case, summary: Summary) -> str | None:
        """Why a case's label cannot be used, if it holds a value that is no class."""
        made_up = () if summary.segments else self._stand_ins  # no file was meant to hold them
        stray = [v for v in summary.label_values if self.of(v) is None or v in made_up]
        if not stray:
            return None
        drawn = [one for one in summary.segments if one.name and one.is_listed is None]
        if named := [one for one in drawn if one.number in stray]:
            advice = names_to_pass([str(one.name) for one in drawn])
            return (
                f"{label_title(case)} numbers {named[0].name} {named[0].number}, but num_classes "
                f"is {self.count}. {advice}, or just the names that you want."
            )
        holds = f"{label_title(case)} holds the value{'s' * (len(stray) > 1)} {some(stray, 6)}"
        if summary.shades == SOFT and self.count == 2:
            return f"{holds} along its edges. To cut it at half, pass binary_masks=True."
        if len(stray) > max(100, self.count):
            advice = "They look like intensities: are the image and label columns swapped?"
            return f"{holds}, but num_classes is {self.count}. {advice}"
        if 0 <= stray[0] < self.count:
            cause = f"which label_map leaves out while it gives class {stray[0]} to another value"
            return f"{holds}, {cause}. Add {stray[0]} to label_map."
        free = set(range(1, self.count)) - {self.of(value) for value in summary.label_values}
        names = f" ({', '.join(self._names)})" if self._names and self.count <= 8 else ""
        holds += f", but num_classes is {self.count}{names}."
        if len(stray) <= min(len(free), 6):
            return f"{holds} Pass label_map={dict(zip(stray, sorted(free), strict=False))}."
        return f"{holds} Raise num_classes, or pass label_map or ignore_label."


def classes_of(spec: PatchSpec) -> Classes:
    names, ignore = spec.class_names, spec.ignore_label
    return Classes(spec.num_classes, spec.label_map, ignore, names, binary=spec.binary_masks)


def labelled_classes(
    spec: PatchSpec, cases: Sequence[Case], column: str | None
) -> np.ndarray | None:
    """Booleans (cases, classes); None if no column is named and every label has every class.

    The background counts as labelled in each case that has a label.
    """
    if column is not None and not isinstance(column, str):
        raise TypeError(f"labelled takes the name of a column, not {column!r}")
    classes = classes_of(spec)
    names = {name: target.number for name, target in classes.naming().names.items()}
    labelled = np.ones((len(cases), classes.count), bool)
    problems: list[Finding] = []
    for index, case in enumerate(cases):
        if column is None and case.label is not None and not details_of(case).masks:
            continue
        row = labelled[index]
        if not label_files(case):
            row[:] = False
            continue
        own = names
        if masks := [mask for mask in details_of(case).masks if plain(mask[0]) != "background"]:
            own = names or {plain(m[0]): classes.of(n) or 0 for n, m in enumerate(masks, 1)}
            drawn = {own.get(plain(name)) for name, path in masks if path is not None}
            drawn -= {own.get(plain(name)) for name, path in masks if path is None}
            row[1:] = [number in drawn for number in range(1, classes.count)]
        try:
            if column is not None:
                listed = _listed(cell_of(case, column), own, classes)
                row[1:] &= np.isin(range(1, classes.count), listed)
        except LookupError as error:
            known = ", ".join(spec.class_names or ["which have no names in the spec"])
            advice = f'List the classes that it has, such as "1;2", from 1 to {classes.count - 1}'
            text = f'has {error.args[0]!r} for {column}. {advice} ({known}); or "all".'
            problems.append((case.id, text))
    if problems:
        raise refusal(problems, len(cases), None, None)
    return labelled if column is not None or (labelled[:, :1] & ~labelled).any() else None


def _listed(text: str, names: dict[str, int], classes: Classes) -> list[int]:
    if plain(text) == "all" and "all" not in names:
        return list(range(classes.count))
    numbers = []
    for part in re.split(r"[;,+|]", text.strip("[]() ")):
        words = [part] if plain(part.strip(" '\"")) in names else part.split()
        for word in (word.strip(" '\"") for word in words):
            if plain(word) in names:
                numbers.append(names[plain(word)])
            elif re.fullmatch(r"[0-9]+(\.0)?", word) and float(word) < classes.count:
                numbers.append(int(float(word)))
            else:
                raise LookupError(word)
    if not numbers:
        raise LookupError(text)
    return numbers


def class_values(spec: PatchSpec) -> list[int]:
    """The value that stands for each class in a prediction: that of the label files, if it has one.

    `label_map` can leave a class none. It then gets one that means no other class.
    """
    classes = classes_of(spec)
    values = classes.file_values()
    free = (v for v in itertools.count(classes.count) if classes.of(v) is None and v not in values)
    return [
        value if classes.of(value) in (number, None, classes.count) else next(free)
        for number, value in enumerate(values)
    ]


def value_table(values: Sequence[int]) -> np.ndarray:
    """The values in the smallest integer type that holds them all."""
    types = (np.uint8, np.uint16, np.int16, np.int32, np.int64)
    holding = (t for t in types if np.iinfo(t).min <= min(values) <= max(values) <= np.iinfo(t).max)
    return np.array(values, next(holding))


def file_values(classes: np.ndarray, spec: PatchSpec) -> np.ndarray:
    """Undo `label_map`."""
    return looked_up(classes, value_table(class_values(spec)))


def looked_up(indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table[indices]`, a slice at a time, as NumPy would first widen every index to 8 bytes."""
    if indices.dtype == table.dtype and np.array_equal(table, np.arange(len(table))):
        return indices
    result = np.empty(indices.shape, table.dtype)
    for source, target in zip(indices, result, strict=True):
        np.take(table, source, out=target)
    return result
