"""The range of spacings and intensities that a model was trained on, and scans far outside it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from segloader._core.checks import warn
from segloader._core.proxy import sample_of
from segloader.cache.store import Store
from segloader.errors import DataError
from segloader.spec.normalisers import CT, PET, Mask, Normaliser, Window, ZScore
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import channel_normalisers

Range = tuple[float, float]

_CASES, _VOXELS = 200, 10_000  # from which intensities are estimated
_SPACING = 2  # times finer or coarser than any training scan, beyond which a scan is far
_LARGER = 4  # times the longest training scan, beyond which a scan may be a whole slide
_AIR, _PADDING, _BONE = -500, -3100, 200  # Hounsfield units
_MASKED = 0.25  # the share of zeros from which a scan counts as masked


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
    `Intensities`, or nothing if no case had that channel. `longest` is the most voxels along any
    side, or 0 if that is unknown.
    """

    spacing: tuple[Range, ...]
    intensities: tuple[dict[str, Range], ...]
    longest: int = 0

    @classmethod
    def of(cls, store: Store) -> "SeenRanges":
        summaries = store.summaries
        spacings = zip(*(summary.grid.spacing for summary in summaries), strict=True)
        channels: list[list[Intensities]] = [[] for _ in range(summaries[0].channels)]
        for case in range(0, len(summaries), -(-len(summaries) // _CASES)):
            for channel, voxels in enumerate(sample_of(store.open(case).image)):
                if channel not in summaries[case].absent:
                    channels[channel].append(Intensities.of(voxels))
        ranges = (map(_range, zip(*found, strict=True)) for found in channels)
        named = (dict(zip(Intensities._fields, each, strict=False)) for each in ranges)
        longest = max(max(summary.grid.shape) for summary in summaries)
        return cls(tuple(map(_range, spacings)), tuple(named), longest)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "SeenRanges":
        z, y, x = map(_range, saved["spacing"])
        fields, channels = Intensities._fields, saved["intensities"]
        intensities = tuple({n: _range(one[n]) for n in fields if one} for one in channels)
        return cls((z, y, x), intensities, int(saved.get("longest", 0)))

    def check(self, store: Store, spec: PatchSpec, title: str, allow_unusual: bool) -> None:
        """Refuse the store's only case, `title`, if it is surely of another kind or in other units.

        What a cut field of view, noise or a finer scanner could also cause is only warned of.
        """
        summary, image = store.summaries[0], sample_of(store.open(0).image)
        grid = summary.grid
        if spec.resize and 0 < self.longest * _LARGER < max(grid.shape) and not allow_unusual:
            raise DataError(
                f"{title} is {max(grid.shape):,} voxels long, and the training scans at most "
                f"{self.longest:,}. The model shrinks each scan into one patch. If it shows more "
                "than they do, cut it into tiles; if it is only finer, pass allow_unusual=True "
                "(--allow-unusual)."
            )
        for axis in range(spec.ndim == 2 and not spec.context, 3):
            own, (low, high) = grid.spacing[axis], self.spacing[axis]
            is_near = low / _SPACING <= own <= high * _SPACING
            if not (is_near or spec.resize or grid.shape[axis] == 1):
                warn(
                    f"{title} has a spacing of {own:.3g} mm along {'zyx'[axis]}, and the training "
                    f"scans of {_text((low, high))}. Check its units."
                )
        for channel, normaliser in enumerate(channel_normalisers(spec, store)):
            seen = self.intensities[channel]
            if allow_unusual or not seen or channel in summary.absent:
                continue
            where = f"{title}, in channel {channel}," if len(image) > 1 else title
            values = Intensities.of(image[channel])
            found = [*_differences(values, summary.minimum[channel], seen, normaliser)]
            if sure := [text for text, is_sure in found if is_sure]:
                raise DataError(
                    f"{where} {sure[0]} To predict it as it is, pass allow_unusual=True "
                    "(--allow-unusual)."
                )
            if found:
                warn(f"{where} {found[0][0]}")


def _differences(
    own: Intensities, lowest: float, seen: Mapping[str, Range], normaliser: Normaliser | None
) -> Iterator[tuple[str, bool]]:
    """A sentence on each, and whether it is beyond what a scan of the same kind can show."""
    if isinstance(normaliser, Mask) or not own.spread:  # a constant scan has its own warning
        return
    dark, bright, spread, zeros = (seen[name] for name in Intensities._fields)
    is_ct = dark[1] < min(_AIR, -0.1 * spread[0])
    if is_ct and own.dark >= -0.05 * own.spread:  # resampling leaves an MR a little below 0
        text = "has next to no values below 0, unlike the training's CT scans."
        # A CT of soft tissue alone is darker, and does not stop at 0 as an MR's background does.
        has_floor = lowest >= 0 and own.dark < 0.1 * own.bright
        is_positive = own.dark >= 0 or lowest > -0.1 * own.bright  # unlike a view of bone
        is_bright = is_positive and own.bright > max(_BONE, bright[1])
        yield f"{text} Check its kind and rescale.", has_floor or is_bright
    if dark[0] >= -0.02 * spread[1] and own.dark < min(_AIR, -0.4 * own.spread):
        text = f"goes down to {own.dark:.4g}, as a CT does, but no training scan. Check its kind."
        yield text, own.dark > _PADDING
    if normaliser == ZScore(nonzero=True) and zeros[0] > _MASKED and own.zeros < zeros[0] / 10:
        yield "has few zeros. If the training scans were skull-stripped, mask it too.", False
    if normaliser is not None and not isinstance(normaliser, CT | PET | Window):
        return  # it evens out each scan's level and spread
    if not spread[0] / 8 <= own.spread <= spread[1] * 8:
        text = (
            f"has values that spread over {own.spread:.3g}, not {_text(spread)}. Check its units."
        )
        is_tiny = max(own.spread, abs(own.bright)) < spread[0] / 100  # unlike a view of air alone
        yield text, is_tiny or own.spread > spread[1] * 30
    shift = max(bright[0] - own.bright, own.bright - bright[1])
    if shift > (0.4 * spread[0] if is_ct else spread[1]):
        text = f"has its 90th percentile at {own.bright:.4g}, not {_text(bright)}. Check its units."
        # A rescale that is missing or doubled moves all values by 1,024, the air's too.
        yield text, is_ct and shift > 900 and not -1100 < own.dark < -900


def _range(values: Sequence[float]) -> Range:
    return float(f"{min(values):.3g}"), float(f"{max(values):.3g}")


def _text(ends: Range) -> str:
    return f"{ends[0]:g}" if ends[0] == ends[1] else f"{ends[0]:g} to {ends[1]:g}"
