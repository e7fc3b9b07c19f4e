"""The map from a patch's voxels to its scan's."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from segloader.sampling.field import Field


class Draw(NamedTuple):
    """A step that acts on a patch, and the parameters drawn for it."""

    step: Any
    parameters: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchPlan:
    """All that decides one patch. Loaders make plans; image steps return changed copies.

    A point `p` millimetres from the patch's centre shows the scan at `matrix @ p` millimetres
    from `centre`, after any elastic field has moved it. Tuples are (z, y, x), or (y, x).

    Attributes:
        case: The case's id.
        shape: The patch's size in voxels.
        spacing: The patch's voxel size in millimetres.
        centre: Where the patch's centre lies, as a (z, y, x) index into the scan's arrays.
        matrix: From millimetres in the patch to millimetres in the scan.
        foreground: The (z, y, x) index of the scan voxel that the patch must hold, or None.
        image_steps: The image steps that act, each as `(step, parameters)`.
        array_steps: Likewise the array steps. Built-in ones have parameters for each channel,
            and yours the seed of their `rng`.
    """

    case: str
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    centre: tuple[float, ...]
    matrix: np.ndarray
    foreground: tuple[int, ...] | None = None
    image_steps: tuple[Draw, ...] = ()
    array_steps: tuple[Draw, ...] = ()
    _voxel_size: tuple[float, ...]  # the scan's, along the patch's axes
    _fields: tuple[Field, ...] = ()  # displacements in the patch's millimetres
    _swaps: tuple[tuple[int, int], ...] = ()  # classes to exchange, in order

    @property
    def ndim(self) -> int:
        """2 or 3."""
        return len(self.shape)

    def transformed(self, matrix: ArrayLike) -> "PatchPlan":
        """The plan whose point `p` shows what this one shows at `matrix @ p`, in millimetres."""
        return self._with(matrix=self.matrix.dot(matrix))

    def shifted(self, offset: ArrayLike) -> "PatchPlan":
        """The plan whose point `p` shows what this one shows at `p + offset`, in millimetres."""
        return self._moved((self.matrix.dot(offset) / self._voxel_size).tolist())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PatchPlan):
            return NotImplemented
        return all(_same(getattr(self, f.name), getattr(other, f.name)) for f in fields(self))

    def _with(self, **changes: Any) -> "PatchPlan":
        """`dataclasses.replace`, at a fifth of its cost: this runs under the GIL for every step."""
        plan = object.__new__(PatchPlan)
        plan.__dict__.update(self.__dict__, **changes)
        return plan

    def _moved(self, voxels: Sequence[float]) -> "PatchPlan":
        move = (0.0, *voxels)[-3:]
        return self._with(centre=tuple(c + m for c, m in zip(self.centre, move, strict=True)))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    return bool(a == b)
