"""Further targets beside the label, for models with more than one head."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from segloader._core.checks import entries
from segloader.cases.case import Case
from segloader.errors import DataError


@dataclass(frozen=True)
class Column:
    """A column of the CSV list as a target.

    Without `classes` it is a number, delivered as float32 `(batch, 1)`. With them it is one of
    those texts, delivered as the spec's labels are: one-hot, or as its place in `classes`.
    """

    name: str
    _: KW_ONLY
    classes: Sequence[object] | None = None

    def __post_init__(self) -> None:
        if self.classes is not None:
            texts = tuple(map(str, entries("Column's classes", self.classes)))
            if len(set(texts)) != max(len(texts), 2):
                raise ValueError(f"Column needs two or more different classes, not {texts}")
            self.__dict__["classes"] = texts

    def _values(self, cases: Sequence[Case], one_hot: bool) -> np.ndarray:
        """One row for each case."""
        wanted = "a number" if self.classes is None else f"one of {list(self.classes)}"
        values, bad = [], []
        for case in cases:
            columns = {key.strip().casefold(): text for key, text in case.columns.items()}
            text = case.columns.get(self.name, columns.get(self.name.strip().casefold()))
            if text is None:
                raise DataError(
                    f"case {case.id} has no column {self.name!r}. Its list's further columns are "
                    f"{list(case.columns)}."
                )
            values.append(self._parse(str(text).strip()))
            if not abs(values[-1]) < np.finfo(np.float32).max:
                bad.append(f"  {case.id}  has {text!r} for {self.name}. Make it {wanted}.")
        if bad:
            raise DataError("\n".join([f"{len(bad)} of {len(cases)} cases cannot be used", *bad]))
        if self.classes is None:
            return np.array(values, np.float32)[:, None]
        numbers = np.array(values, np.int32)
        return np.eye(len(self.classes), dtype=np.float32)[numbers] if one_hot else numbers

    def _parse(self, text: str) -> float:
        if self.classes is None:
            return _number(text)
        if text in self.classes:
            return self.classes.index(text)
        # pandas turns a column of whole numbers with a gap into 0.0, 1.0 and so on.
        same = (n for n, name in enumerate(self.classes) if _number(str(name)) == _number(text))
        return next(same, math.nan)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


@dataclass(frozen=True, kw_only=True)
class Image:
    """The patch itself as a target, for an autoencoder.

    With `clean`, it is the patch before the array steps, so that the model learns to undo them.
    """

    clean: bool = False
