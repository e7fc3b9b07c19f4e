"""The map from a patch's voxels to its scan's: in millimetres, and in voxel indices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from operator import add, mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from segloader._core.columns import where
from segloader.sampling.field import Field
from segloader.spec.lattice import Lattice

_IDENTITY = {n: tuple(map(tuple, np.eye(n).tolist())) for n in (2, 3)}


class Draw(NamedTuple):
    """A step that acts on a patch, and the parameters drawn for it."""

    step: Any
    parameters: Any


@dataclass(frozen=True, kw_only=True)
class PatchPlan:
    """All that decides one patch. Loaders make plans; image steps return changed copies.

    A point `p` millimetres from the patch's centre shows the scan at `matrix @ p` millimetres
    from `centre`, after any elastic field has moved it. Tuples are (z, y, x), or (y, x).

    Attributes:
        case: The case's id.
        shape: The patch's size in voxels.
        spacing: The patch's voxel size in millimetres.
        centre: Where the patch's centre lies, as a (z, y, x) index into the scan's arrays.
        matrix: From millimetres in the patch to millimetres in the scan, row by row.
        foreground: The (z, y, x) index of the scan voxel that the patch must hold, or None.
        image_steps: The image steps that act, each as `(step, parameters)`. A function's
            parameters are the seed of its `rng`.
        array_steps: Likewise the array steps. An `ArrayStep` has parameters for each channel.
    """

    case: str
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    centre: tuple[float, ...]
    matrix: tuple[tuple[float, ...], ...]
    foreground: tuple[int, ...] | None = None
    image_steps: tuple[Draw, ...] = ()
    array_steps: tuple[Draw, ...] = ()
    _voxel_size: tuple[float, ...] = field(repr=False)  # the scan's, along the patch's axes
    _fields: tuple[Field, ...] = field(default=(), repr=False)  # displacements in the patch's mm
    _swaps: tuple[tuple[int, int], ...] = field(default=(), repr=False)  # classes to exchange

    @property
    def ndim(self) -> int:
        """2 or 3."""
        return len(self.shape)

    def transformed(self, matrix: ArrayLike) -> "PatchPlan":
        """The plan whose point `p` shows what this one shows at `matrix @ p`, in millimetres."""
        return times(self, _numbers("matrix", matrix, (self.ndim, self.ndim)).tolist())

    def shifted(self, offset: ArrayLike) -> "PatchPlan":
        """The plan whose point `p` shows what this one shows at `p + offset`, in millimetres."""
        return shifted_by(self, _numbers("offset", offset, (self.ndim,)).tolist())


_BLANK = PatchPlan(case="", shape=(), spacing=(), centre=(), matrix=(), _voxel_size=())


def _numbers(name: str, given: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(given)
    if array.shape != shape or array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        size = "×".join(map(str, shape))
        raise ValueError(f"the {name} must be {size} finite real numbers, not {given!r}")
    return array.astype(np.float64)


def plan_on(
    lattice: Lattice, case: str, corner: Sequence[int], shape: tuple[int, ...]
) -> PatchPlan:
    """The patch whose first voxel is lattice voxel `corner` (z, y, x), maybe outside it."""
    (z, y, x), (sz, sy, sx), (vz, vy, vx) = corner, lattice.step, lattice.voxel_size
    (oz, oy, ox), ndim = lattice.start, len(shape)
    depth = shape[0] if ndim == 3 else 1
    return changed(
        _BLANK,
        case=case,
        shape=shape,
        spacing=(sz * vz, sy * vy, sx * vx)[-ndim:],
        centre=(
            (z + depth / 2) * sz - 0.5 + oz,
            (y + shape[-2] / 2) * sy - 0.5 + oy,
            (x + shape[-1] / 2) * sx - 0.5 + ox,
        ),
        matrix=_IDENTITY[ndim],
        _voxel_size=lattice.voxel_size[-ndim:],
    )


# The functions below work on plain floats, or on a plan for many patches whose numbers are columns.
# That has lists for its `case` and `foreground`.


def times(plan: PatchPlan, rows: Sequence[Sequence[float]]) -> PatchPlan:
    if len(rows) == 2:
        (a, b), (c, d) = rows
        (p, q), (r, s) = plan.matrix
        return changed(
            plan, matrix=((p * a + q * c, p * b + q * d), (r * a + s * c, r * b + s * d))
        )
    (a, b, c), (d, e, f), (g, h, i) = rows
    product = [
        (p * a + q * d + r * g, p * b + q * e + r * h, p * c + q * f + r * i)
        for p, q, r in plan.matrix
    ]
    return changed(plan, matrix=tuple(product))


def stretched(plan: PatchPlan, z: float, y: float, x: float) -> PatchPlan:
    """Times a diagonal matrix. A 2D plan has no use for `z`."""
    if len(plan.shape) == 2:
        (p, q), (r, s) = plan.matrix
        return changed(plan, matrix=((p * y, q * x), (r * y, s * x)))
    (a, b, c), (d, e, f), (g, h, i) = plan.matrix
    return changed(
        plan, matrix=((a * z, b * y, c * x), (d * z, e * y, f * x), (g * z, h * y, i * x))
    )


def changed(plan: PatchPlan, **changes: Any) -> PatchPlan:
    """`dataclasses.replace`, at a fifth of its cost."""
    copy = object.__new__(PatchPlan)
    object.__setattr__(copy, "__dict__", plan.__dict__ | changes)
    return copy


def moved(plan: PatchPlan, voxels: Sequence[float]) -> PatchPlan:
    move = (0.0, *voxels)[-3:]
    return changed(plan, centre=tuple(c + m for c, m in zip(plan.centre, move, strict=True)))


def shifted_by(plan: PatchPlan, offset: Sequence[float]) -> PatchPlan:
    sides = zip(plan.matrix, plan._voxel_size, strict=True)
    return moved(plan, [reduce(add, map(mul, row, offset)) / size for row, size in sides])


def either(condition: Any, plan: PatchPlan, before: PatchPlan) -> PatchPlan:
    """For columns: what a step made of `before` where the condition holds, and else that."""

    def pick(values: Sequence[Any], others: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([where(condition, *pair) for pair in zip(values, others, strict=True)])

    centre, matrix = pick(plan.centre, before.centre), tuple(map(pick, plan.matrix, before.matrix))
    added = plan._swaps[len(before._swaps) :]
    return swapping(changed(before, centre=centre, matrix=matrix), added, condition)


def row_by_row(
    plan: Any, acts: np.ndarray, change: Callable[[int, PatchPlan], Any]
) -> tuple[PatchPlan, np.ndarray]:
    """A plan of columns, changed where `acts` holds by a function of a row and its single plan.

    Also returns where that function did anything but move the plan, which is then unchanged.
    """
    columns = acts, *plan.centre, *chain(*plan.matrix), *plan.spacing, *plan._voxel_size
    table, n = np.array(np.broadcast_arrays(*columns)[1:], np.float64), plan.ndim
    starts, end, is_left = range(3, 3 + n * n, n), 3 + n * n, np.zeros_like(acts)
    for row, one in zip(
        np.flatnonzero(acts).tolist(), map(tuple, table.T[acts].tolist()), strict=True
    ):
        moves = {"centre": one[:3], "matrix": tuple([one[k : k + n] for k in starts])}
        facts = {"spacing": one[end : end + n], "_voxel_size": one[end + n :], "_swaps": ()}
        before = changed(
            plan, case=plan.case[row], foreground=plan.foreground[row], **moves, **facts
        )
        after = change(row, before)
        if type(after) is PatchPlan and vars(after) | moves == vars(before):
            table[:end, row] = *after.centre, *chain(*after.matrix)
        else:
            is_left[row] = True
    matrix = tuple(tuple(table[k : k + n]) for k in starts)
    return changed(plan, centre=tuple(table[:3]), matrix=matrix), is_left


def bent(plan: PatchPlan, field: Field) -> PatchPlan:
    """With a further displacement, in the patch's millimetres."""
    return changed(plan, _fields=(*plan._fields, field))


def swapping(plan: PatchPlan, pairs: Sequence[tuple[int, int]], condition: Any) -> PatchPlan:
    """With these further pairs of classes exchanged, where the condition holds."""
    added = [(a, where(condition, b, a)) for a, b in pairs]
    return changed(plan, _swaps=(*plan._swaps, *added))


def has_fields(plan: PatchPlan) -> bool:
    return bool(plan._fields)


def swaps_of(plan: PatchPlan) -> tuple[tuple[int, int], ...]:
    return plan._swaps


def affine_of(plan: PatchPlan) -> list[list[Any]]:
    """The rows of `VoxelMap.affine`."""
    if len(plan.shape) == 2:
        sy, sx = plan.spacing
        hy, hx = (plan.shape[0] - 1) / 2, (plan.shape[1] - 1) / 2
        ((a, b), (c, d)), (vy, vx), (_, y, x) = plan.matrix, plan._voxel_size, plan.centre
        a, b, c, d = a * sy / vy, b * sx / vy, c * sy / vx, d * sx / vx
        return [[0.0] * 4, [0.0, a, b, y - a * hy - b * hx], [0.0, c, d, x - c * hy - d * hx]]
    (sz, sy, sx), (depth, height, width), rows = plan.spacing, plan.shape, []
    hz, hy, hx = (depth - 1) / 2, (height - 1) / 2, (width - 1) / 2
    for (a, b, c), size, centre in zip(plan.matrix, plan._voxel_size, plan.centre, strict=True):
        a, b, c = a * sz / size, b * sy / size, c * sx / size
        rows.append([a, b, c, centre - a * hz - b * hy - c * hx])
    return rows


class VoxelMap(NamedTuple):
    """Patch voxel `v` shows the scan at index `affine @ (*v, 1)` plus every field at `v`.

    Always 3D: a 2D patch has one slice, and its map is onto a one-slice scan.
    """

    affine: np.ndarray
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, plan: PatchPlan) -> "VoxelMap":
        rows = affine_of(plan)
        if not math.isfinite(sum(map(sum, rows))):
            raise ValueError("an image step gave a matrix or offset that is not finite")
        fields = tuple(_in_voxels(field, plan) for field in plan._fields) if plan._fields else ()
        return cls(np.array(rows), fields)

    def keeps_voxels_whole(self) -> bool:
        """Whether the patch is a plain crop, perhaps flipped or turned by quarters."""
        numbers = self.affine.ravel().tolist()
        for place in (10, 6, 9, 5, 11, 7, 0, 1, 2, 3, 4, 8):  # the likeliest to fail come first
            number = numbers[place]
            if abs(number - round(number)) > 1e-9 or (place % 4 < 3 and abs(number) > 1.5):
                return False
        return not self.fields

    def leaves_slice(self) -> bool:
        """Whether any voxel may lie off the scan's first slice."""
        if self.fields and any(field.control[0].any() for field in self.fields):
            return True
        return any(self.affine.tolist()[0])

    def displacement(self, *voxels: np.ndarray) -> np.ndarray:
        """The fields' sum on the grid that these voxels of each axis span: (3, *grid)."""
        return sum((field.on(*voxels) for field in self.fields), np.zeros((3, 1, 1, 1)))

    def reach(self) -> np.ndarray:
        """How far the fields can move a voxel along z, y and x."""
        bounds = (np.abs(field.control).max(axis=(1, 2, 3)) for field in self.fields)
        return sum(bounds, np.zeros(3))

    def box(self, shape: tuple[int, ...], extent: tuple[int, ...], margin: int) -> list[slice]:
        """A part of the scan, never empty, that holds all that a patch reads and a margin."""
        spans = self.affine[:, :3] * (np.array(shape) - 1)
        reach = margin + self.reach()
        low = np.floor(self.affine[:, 3] + np.minimum(spans, 0).sum(axis=1) - reach)
        high = np.ceil(self.affine[:, 3] + np.maximum(spans, 0).sum(axis=1) + reach)
        low, high = (np.clip(end, 0, np.array(extent) - 1).astype(int) for end in (low, high))
        return [slice(a, b + 1) for a, b in zip(low.tolist(), high.tolist(), strict=True)]

    def through(self, matrix: np.ndarray, middle: int | None) -> "VoxelMap":
        """The map onto another file, whose index is `matrix` (4×4) times the scan's.

        `middle` is a 2D patch's slice. The result leads into the whole of that file.
        """
        affine = self.affine.copy()
        affine[0, 3] += middle or 0
        fields = tuple(
            Field(np.einsum("ij,j...->i...", matrix[:3, :3], field.control), field.interval)
            for field in self.fields
        )
        return VoxelMap(matrix[:3] @ np.vstack([affine, [0, 0, 0, 1]]), fields)

    def within(self, box: list[slice]) -> "VoxelMap":
        """The same map onto that part of the scan."""
        affine = self.affine.copy()
        affine[:, 3] -= [side.start for side in box]
        return VoxelMap(affine, self.fields)


def _in_voxels(field: Field, plan: PatchPlan) -> Field:
    to_voxels = np.array(plan.matrix) / np.array(plan._voxel_size)[:, None]
    control = np.einsum("ij,j...->i...", to_voxels, field.control)
    if plan.ndim == 3:
        return Field(control, field.interval)
    solid = np.zeros((3, 4, *control.shape[1:]))
    solid[1:] = control[:, None]
    return Field(solid, (1.0, *field.interval))
