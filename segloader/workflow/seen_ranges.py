"""The range of spacings and intensities that a model was trained on, and scans far outside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from segloader._core.checks import real, warn
from segloader.cache.store import Store
from segloader.errors import DataError
from segloader.images.geometry import sizes
from segloader.spec.normalisers import CT, Mask, Normaliser, Window, ZScore
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import channel_normalisers

Range = tuple[float, float]

_CASES, _VOXELS = 200, 10_000  # from which intensities are estimated
_SPACING = 2  # times finer or coarser than any training scan, beyond which a scan is far
_SPREAD = 8  # the same for the spread of its values
_SHIFT = 0.4  # of the least spread in training, by which its bright values may lie beyond theirs
_NEGATIVE, _POSITIVE = -0.1, -0.02  # the dark values' share of the spread, in either kind of scan
_AIR = -500  # Hounsfield units
_MASKED = 0.25  # the share of zeros from which a scan counts as masked
_ADVICE = "Check its units."


class Intensities(NamedTuple):
    """Of one channel: its 1st and 90th percentiles, the 99th less the 25th, and its share of zeros.

    The corners that pad a CT's round field of view are under a quarter of it, and metal is rare.
    """

    dark: float
    bright: float
    spread: float
    zeros: float

    @classmethod
    def of(cls, voxels: np.ndarray) -> "Intensities":
        flat = voxels.reshape(-1)
        if flat.size > _VOXELS:
            flat = flat[np.sort(np.random.default_rng(0).integers(flat.size, size=_VOXELS))]
        values = flat.astype(np.float64)
        dark, low, bright, high = np.percentile(values, [1, 25, 90, 99])
        return cls(dark, bright, (high - low) or np.ptp(values), float((values == 0).mean()))


@dataclass(frozen=True)
class SeenRanges:
    """Least and greatest values over the training cases, to three digits.

    `spacing` is for z, y and x. `intensities` has for each channel the range of each field of
    `Intensities`, or nothing if no case had that channel.
    """

    spacing: tuple[Range, ...]
    intensities: tuple[dict[str, Range], ...]

    @classmethod
    def of(cls, store: Store) -> "SeenRanges":
        summaries = store.summaries
        spacings = zip(*(summary.grid.spacing for summary in summaries), strict=True)
        channels: list[list[Intensities]] = [[] for _ in range(summaries[0].channels)]
        for case in range(0, len(summaries), -(-len(summaries) // _CASES)):
            for channel, voxels in enumerate(store.open(case).image):
                if channel not in summaries[case].absent:
                    channels[channel].append(Intensities.of(voxels))
        return cls(
            tuple(map(_range, spacings)),
            tuple(
                {name: _range([getattr(one, name) for one in found]) for name in found[0]._fields}
                if found
                else {}
                for found in channels
            ),
        )

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "SeenRanges":
        z, y, x = map(_checked, saved["spacing"])
        return cls(
            (z, y, x),
            tuple(
                {name: _checked(one[name]) for name in Intensities._fields} if one else {}
                for one in saved["intensities"]
            ),
        )

    def check(
        self,
        store: Store,
        spec: PatchSpec,
        names: Sequence[str] | None,
        title: str | None,
        allow_unusual: bool,
    ) -> None:
        """Refuse the store's only case if its values are far from these, and warn of its spacing.

        `title` is what messages call it, in place of its files.
        """
        case, summary = store.cases[0], store.summaries[0]
        if doubt := self._of_spacing(summary.grid.shape, summary.grid.spacing, spec):
            warn(f"{title or case.images[0]} {doubt}")
        if allow_unusual:
            return
        image, present = store.open(0).image, 0
        for channel, normaliser in enumerate(channel_normalisers(spec, store)):
            if channel in summary.absent:
                continue
            present += 1
            seen = self.intensities[channel]
            if seen and (doubt := _of_values(Intensities.of(image[channel]), seen, normaliser)):
                is_own_file = len(case.images) + len(summary.absent) == summary.channels
                where = f" (channel {names[channel] if names else channel})" * (len(image) > 1)
                raise DataError(
                    f"{title or case.images[present - 1 if is_own_file else 0]}{where} {doubt} To "
                    "predict it as it is, pass allow_unusual=True (--allow-unusual)."
                )

    def _of_spacing(
        self, shape: Sequence[int], spacing: Sequence[float], spec: PatchSpec
    ) -> str | None:
        if spec.resize:  # which gives each scan a spacing of its own
            return None
        axes = [axis for axis in range(spec.ndim == 2 and not spec.context, 3) if shape[axis] > 1]
        own, seen = [spacing[axis] for axis in axes], [self.spacing[axis] for axis in axes]
        pairs = zip(own, seen, strict=True)
        if all(low / _SPACING <= step <= high * _SPACING for step, (low, high) in pairs):
            return None
        lows, highs = (sizes(list(each)) for each in zip(*seen, strict=True))
        return (
            f"has a spacing of {sizes(own)} mm, far from the training scans' "
            f"{lows if lows == highs else f'{lows} to {highs}'}. {_ADVICE}"
        )


def _of_values(
    own: Intensities, seen: Mapping[str, Range], normaliser: Normaliser | None
) -> str | None:
    """A normaliser that goes by each scan's own values leaves only the kind of scan to doubt."""
    if isinstance(normaliser, Mask) or not own.spread:  # a constant scan has its own warning
        return None
    is_fixed = normaliser is None or isinstance(normaliser, CT | Window)
    dark, bright, spread, zeros = (seen[name] for name in Intensities._fields)
    floor = 0 if is_fixed else _AIR
    if dark[1] < min(_NEGATIVE * spread[0], floor) and own.dark >= _POSITIVE * own.spread:
        return (
            f"has next to no values below 0, but every training scan goes down to {dark[1]:g}, as "
            "a CT does. Check that it is that kind of scan, and was exported with its rescale."
        )
    if dark[0] >= _POSITIVE * spread[1] and own.dark < min(_NEGATIVE * own.spread, floor):
        return (
            f"has values down to {own.dark:.4g}, as a CT does, but no training scan goes far "
            "below 0. Check that it is the kind of scan that the model is for."
        )
    if normaliser == ZScore(nonzero=True) and zeros[0] > _MASKED and own.zeros < zeros[0] / 10:
        return (
            f"is 0 in {own.zeros:.0%} of its voxels, and every training scan in {zeros[0]:.0%} or "
            "more. If those were masked, as by skull stripping, mask it too."
        )
    if is_fixed and not spread[0] / _SPREAD <= own.spread <= spread[1] * _SPREAD:
        return (
            f"has values that spread over {own.spread:.3g}, and the training scans' over "
            f"{_text(spread)}. {_ADVICE}"
        )
    margin = _SHIFT * spread[0] if dark[1] < _AIR else spread[1]  # only CT has a true scale
    if is_fixed and not bright[0] - margin <= own.bright <= bright[1] + margin:
        return (
            f"has its 90th percentile at {own.bright:.4g}, and the training scans at "
            f"{_text(bright)}. {_ADVICE}"
        )
    return None


def _range(values: Sequence[float]) -> Range:
    return float(f"{min(values):.3g}"), float(f"{max(values):.3g}")


def _checked(saved: Any) -> Range:
    low, high = (real("each end of a range", value) for value in saved)
    return low, high


def _text(ends: Range) -> str:
    return f"{ends[0]:g}" if ends[0] == ends[1] else f"{ends[0]:g} to {ends[1]:g}"
