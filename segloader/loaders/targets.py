"""Further targets beside the label, for models with more than one head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from segloader._core.checks import entries, real
from segloader.cases.case import Case, cell_of
from segloader.errors import DataError
from segloader.spec.normalisers import Normaliser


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
            text = cell_of(case, self.name)
            values.append(self._parse(text))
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


@dataclass(frozen=True, kw_only=True)
class View:
    """The same patch again, augmented anew, for contrastive or consistency training.

    With `aligned`, it keeps the patch's image steps and draws only the array steps again, so that
    both views show the same place at each voxel.
    """

    aligned: bool = False


@dataclass(frozen=True)
class Map:
    """A file that follows the patch through every image step: a dose, or a CT to synthesise.

    It is delivered as float32 `(batch, *shape, channels)`, and is 0 outside the file.

    Args:
        column: The list's column of paths.
        normalize: A normaliser that needs no fitting; `Mask()` takes the nearest voxel. None keeps
            the file's values.
    """

    column: str
    _: KW_ONLY
    normalize: Normaliser | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise ValueError(f"Map takes the name of a column, not {self.column!r}")
        if not isinstance(self.normalize, Normaliser | None):
            raise ValueError(f"Map's normalize takes one normaliser, not {self.normalize!r}")


@dataclass(frozen=True)
class FromLabel:
    """What a function makes of each patch's finished label, delivered as float32.

    The function is `(label)` or `(label, spacing)`. It gets class numbers, with `num_classes` where
    they are ignored, and the patch's voxel size in millimetres. It returns an array of the same
    shape every time.
    """

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"FromLabel takes a function of the label, not {self.function!r}")


@dataclass(frozen=True, kw_only=True)
class SignedDistance:
    """Millimetres to the edge of each class but the background: `(batch, *shape, classes - 1)`.

    Outside a class it is the distance to the nearest voxel inside. Inside it is negative, and that
    to the nearest voxel outside. Only the patch is searched. Distances stop at `limit`, which is
    also the value for a class that the patch lacks.
    """

    limit: float = 50.0

    def __post_init__(self) -> None:
        real("SignedDistance's limit", self.limit, positive=True)


Target = Column | Image | View | Map | FromLabel | SignedDistance
