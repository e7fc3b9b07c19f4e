"""Where in its case a patch lies, and keeping it on its foreground voxel."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from segloader._core.columns import larger, rounded, smaller, truncated, where
from segloader._core.proxy import Volume, read_round
from segloader._kernels.placement import shown_alike
from segloader.decoding.summary import Summary, Voxels
from segloader.sampling.plan import PatchPlan, VoxelMap, affine_of, has_fields, moved, plan_on
from segloader.sampling.seeding import Uniforms, below
from segloader.spec.classes import Classes
from segloader.spec.lattice import Box, Lattice, centred_corner

_TRIES = 16  # places that are tried one by one, before all are


class _Lottery(NamedTuple):
    """Label values, each with a weight."""

    values: Sequence[int]
    running_total: Sequence[float]

    @classmethod
    def of(cls, weights: Mapping[int, float]) -> "_Lottery | None":
        weights = {value: weight for value, weight in weights.items() if weight > 0}
        return cls(list(weights), list(accumulate(weights.values()))) if weights else None

    def draw(self, rng: Uniforms) -> int:
        return self.values[bisect(self.running_total, rng.random() * self.running_total[-1])]


class Placement:
    """Draws the voxels of one case that patches are placed on."""

    def __init__(
        self,
        summary: Summary,
        lattice: Lattice,
        classes: Classes,
        class_weights: Mapping[int, float],
        *,
        box: Box | None = None,
        resized: bool = False,
    ) -> None:
        """Only voxels in `box` are drawn. A `resized` patch is never moved to hold one."""
        self._box, self._resized = box, resized
        self.lattice, self._extent = lattice, summary.grid.shape
        self._coarser = max(lattice.step) > 1
        self._summary, self._classes, self._class_weights = summary, classes, class_weights
        self._labelled = None
        self._all_shown: dict[int, np.ndarray] = {}  # by value, once single tries have failed
        if classes.count in map(classes.of, summary.label_values):
            # In a partly labelled scan, a patch from anywhere might have nothing to learn from.
            members = self._members().values()
            self._labelled = _Lottery.of({v: n for counts in members for v, n in counts.items()})
        self.numbers = *chain(*vars(lattice).values()), self._labelled is not None

    def _members(self) -> dict[int | None, dict[int, int]]:
        """For each class, how many voxels hold each of its values."""
        members: dict[int | None, dict[int, int]] = {}
        summary, classes = self._summary, self._classes
        for value, count in zip(summary.label_values, summary.label_counts, strict=True):
            members.setdefault(classes.of(value), {})[value] = count
        members.pop(classes.count, None)
        return members

    @cached_property
    def _foreground(self) -> _Lottery | None:
        return _Lottery.of(
            {
                value: self._class_weights.get(number, 1.0) * count / sum(counts.values())
                for number, counts in self._members().items()
                for value, count in counts.items()
                if number
            }
        )

    def voxel(
        self, voxels: Voxels, foreground: bool, rng: Uniforms
    ) -> tuple[tuple[int, ...], bool] | None:
        """The voxel and whether the patch must hold it; or None for a patch from anywhere."""
        lottery = (foreground and self._foreground) or self._labelled
        if lottery is None or (voxel := self._voxel(voxels, lottery.draw(rng), rng)) is None:
            return None
        return voxel, lottery is self._foreground and not self._resized

    def _voxel(self, voxels: Voxels, value: int, rng: Uniforms) -> tuple[int, ...] | None:
        """A voxel of that value; on a coarser lattice, one that it shows if there is any."""
        places = voxels.locations[value]
        if self._box is not None:
            indices = zip(np.unravel_index(places, self._extent), self._box, strict=True)
            places = places[np.all([(s.start <= i) & (i < s.stop) for i, s in indices], axis=0)]
            if not len(places):
                return None
        place = int(places[below(len(places), rng)])
        if self._coarser:
            assert voxels.label is not None
            for _ in range(_TRIES):
                if len(shown := self._shown(voxels.label, value, [place])):
                    break
                place = int(places[below(len(places), rng)])
            else:
                if value not in self._all_shown:
                    self._all_shown[value] = self._shown(voxels.label, value, places).copy()
                shown = self._all_shown[value]
            if len(shown):
                place = int(shown[below(len(shown), rng)])
        rest, x = divmod(place, self._extent[2])
        return *divmod(rest, self._extent[1]), x

    def _shown(self, label: Volume, value: int, places: ArrayLike) -> np.ndarray:
        """`shown_alike`, which needs its label in memory."""
        start, step = tuple(map(float, self.lattice.start)), tuple(map(float, self.lattice.step))
        if isinstance(label, np.ndarray):
            return shown_alike(label, np.array(places, np.int64), start, step)
        voxels = np.column_stack(np.unravel_index(np.array(places, np.int64), self._extent))
        over = np.floor((voxels + 0.5 - start) / step)
        voxels = np.floor((over + 0.5) * step + start + 1e-9).astype(np.int64)
        shown = np.ravel_multi_index(tuple(voxels.T), self._extent, mode="clip")
        summary = self._summary
        code = summary.label_values.index(value) if summary.label_is_indexed else value
        return shown[read_round(label, shown, (1, 1, 1)).ravel() == code]


def placed(
    lattice: Lattice,
    case: str,
    shape: tuple[int, ...],
    voxel: Sequence[Any],
    has_voxel: Any,
    rng: Uniforms,
) -> PatchPlan:
    """The unaugmented patch round a voxel, or else from anywhere. Numbers may be columns."""
    corner, axes = [], (voxel, lattice.shape, (1, *shape)[-3:], lattice.start, lattice.step)
    for index, size, window, start, step in zip(*axes, strict=True):
        within = 0
        if has_voxel is not False:
            centred = truncated((index + 0.5 - start) / step) - window // 2
            within = smaller(larger(centred, 0), size - window)
        if has_voxel is not True:
            within = where(has_voxel, within, below(size - window + 1, rng))
        corner.append(where(size >= window, within, centred_corner(size, window)))
    return plan_on(lattice, case, corner, shape)


def holding_foreground(plan: PatchPlan, is_held: Any = True) -> PatchPlan:
    """Move a plan as little as it takes for one of its voxels to show its foreground voxel.

    Being within the patch's bounds is not enough: a rotated or coarser grid can step over it.
    """
    if plan.foreground is None:
        return plan
    rows, target = affine_of(plan), plan.foreground if plan.ndim == 3 else (0, *plan.foreground[1:])
    voxel, miss = _closest_voxel(rows, plan.shape, target)
    if has_fields(plan):
        mapping = VoxelMap.of(plan)
        for _ in range(2):
            bend = mapping.displacement(*np.array(voxel)[:, None]).ravel()
            guess, (voxel, _) = voxel, _closest_voxel(rows, plan.shape, (target - bend).tolist())
            if voxel == guess:
                break
        point = np.array(voxel, np.float64)
        shown = mapping.affine @ (*voxel, 1) + mapping.displacement(*point[:, None]).ravel()
        miss = (target - shown).tolist()[-plan.ndim :]
    # An exact half rounds up onto the voxel; anything else near a half is left to no rounding.
    near = [(abs(m) < 0.49) | (abs(m - 0.5) < 1e-9) for m in miss]
    stays = where(is_held, near[0] & near[1] & near[-1], True)
    return plan if stays is True else moved(plan, [where(stays, 0.0, m) for m in miss])


def _closest_voxel(
    rows: list[list[Any]], shape: tuple[int, ...], target: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """The (z, y, x) patch voxel that comes closest to showing `target`, by Cramer's rule.

    With it comes what it misses by, along each of the patch's axes in the scan.
    """
    (a, b, c, z), (d, e, f, y), (g, h, i, x) = rows
    z, y, x = target[0] - z, target[1] - y, target[2] - x
    if len(shape) == 2:
        whole, parts = e * i - f * h, [y * i - f * x, e * x - y * h]
    else:
        p, q, r = e * i - f * h, f * g - d * i, d * h - e * g
        s, t, u = y * i - f * x, d * x - y * g, e * x - y * h
        whole, parts = a * p + b * q + c * r, [z * p - b * s - c * u, a * s + z * q + c * t]
        parts.append(a * u - b * t + z * r)
    whole = where(whole == 0, np.inf, whole)
    places = [(part / whole, size - 1) for part, size in zip(parts, shape, strict=True)]
    k, m, n = [0, *(rounded(where(at > 0, smaller(at, last), 0)) for at, last in places)][-3:]
    if len(shape) == 2:
        return [k, m, n], [y - (e * m + f * n), x - (h * m + i * n)]
    shown = a * k + b * m + c * n, d * k + e * m + f * n, g * k + h * m + i * n
    return [k, m, n], [z - shown[0], y - shown[1], x - shown[2]]
