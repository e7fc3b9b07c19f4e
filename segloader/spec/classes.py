"""From the values in a label file to class numbers, and back."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from segloader.cases.case import Case
from segloader.decoding.statistics import Summary


class Classes:
    """The ignore label, if there is one, becomes the extra class `count`."""

    def __init__(self, count: int, label_map: Mapping[int, int] | None, ignore: int | None) -> None:
        self.count = count
        self.fits_a_byte = count <= 255
        self.dtype = np.dtype(np.uint8 if self.fits_a_byte else np.int32)
        self._listed = dict(label_map or {})
        if ignore is not None:
            self._listed[ignore] = count
        self.renumbers = bool(self._listed)
        self._taken = set(self._listed.values()) - {0}
        self._tables: dict[tuple[int, ...] | None, np.ndarray] = {}

    def of(self, value: int) -> int | None:
        """An unlisted value keeps its number, unless that would merge it with a listed one."""
        if value in self._listed:
            return self._listed[value]
        return value if 0 <= value < self.count and value not in self._taken else None

    def file_values(self) -> list[int]:
        """Each class's value in a label file: its own number, or else the least that maps to it."""
        return [
            number
            if self.of(number) == number
            else min((v for v, c in self._listed.items() if c == number), default=number)
            for number in range(self.count)
        ]

    def table(self, summary: Summary) -> np.ndarray:
        """The class of every number that a case's cached label array could hold."""
        key = summary.label_values if summary.label_is_indexed else None
        table = self._tables.get(key)
        if table is None:
            if len(self._tables) >= 64:
                self._tables = {}
            values = range(256) if key is None else key
            table = np.zeros(256 if key is None else 65536, self.dtype)
            table[: len(values)] = [self.of(value) or 0 for value in values]
            self._tables[key] = table
        return table

    def problem(self, case: Case, summary: Summary) -> str | None:
        """Why a case's label cannot be used, if it holds a value that is no class."""
        stray = [value for value in summary.label_values if self.of(value) is None]
        if not stray:
            return None
        listing = ", ".join(map(str, stray[:6])) + (
            f" and {len(stray) - 6} more" * (len(stray) > 6)
        )
        holds = f"{case.label} holds the value{'s' * (len(stray) > 1)} {listing}"
        if len(stray) > max(100, self.count):
            return (
                f"{holds}, but num_classes is {self.count}. They look like intensities: "
                "are the image and label columns swapped?"
            )
        if 0 <= stray[0] < self.count:
            return (
                f"{holds}, which label_map leaves out while it gives class {stray[0]} to another "
                f"value. Add {stray[0]} to label_map."
            )
        free = set(range(1, self.count)) - {self.of(value) for value in summary.label_values}
        holds += f", but num_classes is {self.count}."
        if len(stray) <= min(len(free), 6):
            return f"{holds} Pass label_map={dict(zip(stray, sorted(free), strict=False))}."
        return f"{holds} Raise num_classes, or pass label_map or ignore_label."


class Labelling(Protocol):
    """The part of a spec that decides its classes."""

    @property
    def num_classes(self) -> int: ...
    @property
    def label_map(self) -> Mapping[int, int] | None: ...
    @property
    def ignore_label(self) -> int | None: ...


def classes_of(spec: Labelling) -> Classes:
    return Classes(spec.num_classes, spec.label_map, spec.ignore_label)
