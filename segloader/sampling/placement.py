"""Where in its case a patch lies, and keeping it on its foreground voxel."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from segloader._core.proxy import Volume, read_round
from segloader._kernels.placement import closest_voxel, shown_alike
from segloader.decoding.summary import Summary, Voxels
from segloader.sampling.plan import PatchPlan, VoxelMap, changed, moved, plan_on
from segloader.sampling.seeding import below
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

    def draw(self, rng: np.random.Generator) -> int:
        return self.values[bisect(self.running_total, rng.random() * self.running_total[-1])]


class Placement:
    """Draws unaugmented patches from one case."""

    def __init__(
        self,
        case: str,
        summary: Summary,
        lattice: Lattice,
        shape: tuple[int, ...],
        classes: Classes,
        class_weights: Mapping[int, float],
        *,
        box: Box | None = None,
        resized: bool = False,
    ) -> None:
        """Only voxels in `box` are drawn. A `resized` patch is never moved to hold one."""
        self._box, self._resized = box, resized
        self._case, self._lattice, self._shape = case, lattice, shape
        self._extent = summary.grid.shape
        windows = (1, *shape)[-3:]
        self._axes = tuple(zip(lattice.shape, windows, lattice.start, lattice.step, strict=True))
        self._coarser = max(lattice.step) > 1
        self._summary, self._classes, self._class_weights = summary, classes, class_weights
        self._labelled = None
        self._all_shown: dict[int, np.ndarray] = {}  # by value, once single tries have failed
        if classes.count in map(classes.of, summary.label_values):
            # In a partly labelled scan, a patch from anywhere might have nothing to learn from.
            members = self._members().values()
            self._labelled = _Lottery.of({v: n for counts in members for v, n in counts.items()})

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

    def draw(self, voxels: Voxels, foreground: bool, rng: np.random.Generator) -> PatchPlan:
        lattice = self._lattice
        lottery = (foreground and self._foreground) or self._labelled
        voxel = lottery and self._voxel(voxels, lottery.draw(rng), rng)
        if voxel is None:
            corner = [
                below(size - window + 1, rng) if size >= window else centred_corner(size, window)
                for size, window, _, _ in self._axes
            ]
            return plan_on(lattice, self._case, corner, self._shape)
        corner = [
            min(max(int((v + 0.5 - start) / step) - window // 2, 0), size - window)
            if size >= window
            else centred_corner(size, window)
            for v, (size, window, start, step) in zip(voxel, self._axes, strict=True)
        ]
        plan = plan_on(lattice, self._case, corner, self._shape)
        is_held = lottery is self._foreground and not self._resized
        return changed(plan, foreground=voxel) if is_held else plan

    def _voxel(
        self, voxels: Voxels, value: int, rng: np.random.Generator
    ) -> tuple[int, ...] | None:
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
        start, step = tuple(map(float, self._lattice.start)), tuple(map(float, self._lattice.step))
        if isinstance(label, np.ndarray):
            return shown_alike(label, np.array(places, np.int64), start, step)
        voxels = np.column_stack(np.unravel_index(np.array(places, np.int64), self._extent))
        over = np.floor((voxels + 0.5 - start) / step)
        voxels = np.floor((over + 0.5) * step + start + 1e-9).astype(np.int64)
        shown = np.ravel_multi_index(tuple(voxels.T), self._extent, mode="clip")
        summary = self._summary
        code = summary.label_values.index(value) if summary.label_is_indexed else value
        return shown[read_round(label, shown, (1, 1, 1)).ravel() == code]


def holding_foreground(plan: PatchPlan) -> PatchPlan:
    """Move a plan as little as it takes for one of its voxels to show its foreground voxel.

    Being within the patch's bounds is not enough: a rotated or coarser grid can step over it.
    """
    if plan.foreground is None:
        return plan
    mapping = VoxelMap.of(plan)
    target = plan.foreground if plan.ndim == 3 else (0, *plan.foreground[1:])
    shape, bend = (1, *plan.shape)[-3:], (0.0, 0.0, 0.0)
    voxel, miss = closest_voxel(mapping.affine, shape, target, bend)
    if mapping.fields:
        for _ in range(2):
            bend = tuple(mapping.displacement(*np.array(voxel)[:, None]).ravel().tolist())
            guess, (voxel, _) = voxel, closest_voxel(mapping.affine, shape, target, bend)
            if voxel == guess:
                break
        point = np.array(voxel)
        shown = mapping.affine @ (*voxel, 1) + mapping.displacement(*point[:, None]).ravel()
        miss = tuple((target - shown).tolist())
    # An exact half rounds up onto the voxel; anything else near a half is left to no rounding.
    if all(abs(m) < 0.49 or abs(m - 0.5) < 1e-9 for m in miss):
        return plan
    return moved(plan, miss[-plan.ndim :])
