"""The normalisers, each of which comes to a `Curve` for a channel of a case."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from segloader._core.checks import entries, real
from segloader._core.proxy import LARGE, sample_of
from segloader.cache.store import Store
from segloader.cases.case import Case, optional_cell
from segloader.decoding.summary import Summary
from segloader.errors import DataError
from segloader.spec.classes import Classes

__all__ = ["CT", "PET", "HistogramMatch", "Mask", "Quantiles", "Window", "ZScore"]

AIR = -900  # Hounsfield units that only a CT reaches
DENSEST = 800  # above the mean of any CT that shows air
_FOREGROUND_VOXELS = 10**7  # over the whole data set


class Curve(NamedTuple):
    """A map of intensities, which acts on the scan's voxels before they are interpolated.

    A value is clipped to `low` and `high`; or, if it is 0 and `keep_zero` is set, replaced by
    `shift`. Then `shift` is taken off and the rest multiplied by `scale`. With `knots`, it is
    instead interpolated linearly between those (from, to) points. A `nearest` channel holds
    classes, and is neither changed nor blended.
    """

    shift: float = 0.0
    scale: float = 1.0
    low: float = -math.inf
    high: float = math.inf
    keep_zero: bool = False
    knots: tuple[np.ndarray, np.ndarray] | None = None
    nearest: bool = False

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """The normalised values, in a new float32 array."""
        if self.knots is not None:
            return np.interp(values, *self.knots).astype(np.float32)
        result = values.astype(np.float32, order="C")
        if self.low > -math.inf or self.high < math.inf:
            np.clip(result, self.low, self.high, out=result)
        result -= self.shift
        result *= self.scale
        if self.keep_zero:
            result[values == 0] = 0
        return result


def unlike_ct(cases: Sequence[Case], summaries: Mapping[int, Summary], channel: int) -> list[int]:
    """The cases that cannot be in Hounsfield units, if others in the list clearly are.

    A scan that DICOM or the list's `modality` column calls a CT or MR is not judged by its values.
    """

    def is_unlike(case: Case, one: Summary) -> bool:
        stated = one.modalities[channel] if len(one.modalities) == one.channels else ""
        if (kind := (stated or optional_cell(case, "modality")).upper()) in ("CT", "MR", "MRI"):
            return kind != "CT"
        low, mean, std = one.minimum[channel], one.mean[channel], one.std[channel]
        # A crop that spreads widely has fat as well as bone. An MR dips only a little below 0.
        is_cropped_ct = low != 0 and abs(mean) < 500 and 5 < std < max(100, -3 * low)
        return std > 0 and not is_cropped_ct and (low > AIR / 2 or mean > DENSEST)

    present = {n: one for n, one in summaries.items() if channel not in one.absent}
    unlike = {n for n, one in present.items() if is_unlike(cases[n], one)}
    has_ct = any(one.minimum[channel] <= AIR for n, one in present.items() if n not in unlike)
    return sorted(unlike) if has_ct else []


def _foreground_intensities(store: Store, channel: int, classes: Classes) -> np.ndarray:
    """Equally many values from each case's foreground, evenly spaced in rank."""
    count = min(max(_FOREGROUND_VOXELS // len(store.cases), 1000), 100_000)
    samples = [np.empty(0)]
    for case, summary in enumerate(store.summaries):
        voxels, table = store.open(case), classes.table(summary)
        if voxels.label is None or channel in summary.absent:
            continue
        is_foreground = (table > 0) & (table < classes.count)
        places = None
        if voxels.label.size > LARGE:  # look round each value's places, as often as it is common
            values = np.array(summary.label_values)
            codes = np.arange(len(values)) if summary.label_is_indexed else values
            if not (counts := is_foreground[codes] * summary.label_counts).any():
                continue
            rng = np.random.default_rng(0)
            drawn = rng.choice(values, 256, p=counts / counts.sum()).tolist()
            places = np.array([rng.choice(voxels.locations[value]) for value in drawn])
        image, label = sample_of(voxels.image, places), sample_of(voxels.label, places)
        values = np.sort(image[channel][is_foreground[label]])
        if len(values):
            samples.append(values[((np.arange(count) + 0.5) * len(values) / count).astype(int)])
    return np.concatenate(samples)


class Normaliser:
    """The base of all normalisers."""

    @property
    def _levels(self) -> tuple[float, ...]:
        """The quantiles that it needs of every case."""
        return ()

    @property
    def _is_fitted(self) -> bool:
        return None not in vars(self).values()

    def _fit(self, store: Store, channel: int, classes: Classes) -> Self:
        return self

    def _curve(self, store: Store, case: int, channel: int) -> Curve:
        raise NotImplementedError

    def _quantiles(self, store: Store, case: int, channel: int) -> list[float]:
        found, levels = store.summaries[case].quantiles[channel], store.settings["quantiles"]
        return [found[levels.index(level)] for level in self._levels]

    def _keep(self, **checked: object) -> None:
        self.__dict__.update(checked)


def _inverse(spread: float) -> float:
    """A constant channel is shifted and not scaled."""
    return 1 / spread if spread > 1e-30 else 1.0


def _ascending(name: str, low: float, high: float) -> None:
    if low >= high:
        raise ValueError(f"{name}'s low must be below its high, not {low:g} and {high:g}")


@dataclass(frozen=True, kw_only=True)
class ZScore(Normaliser):
    """Subtract the volume's mean and divide by its standard deviation.

    With `nonzero`, both come from the voxels that are not 0, and those that are stay 0: for
    skull-stripped scans.
    """

    nonzero: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.nonzero, bool):
            raise ValueError(f"ZScore's nonzero must be True or False, not {self.nonzero!r}")

    def _curve(self, store: Store, case: int, channel: int) -> Curve:
        own = store.summaries[case]
        mean, std = (own.nonzero_mean, own.nonzero_std) if self.nonzero else (own.mean, own.std)
        return Curve(float(mean[channel]), _inverse(std[channel]), keep_zero=self.nonzero)


@dataclass(frozen=True)
class Window(Normaliser):
    """Clip to fixed values in the file's units (Hounsfield, say), and map them to 0 and 1."""

    low: float
    high: float

    def __post_init__(self) -> None:
        self._keep(low=real("Window's low", self.low), high=real("Window's high", self.high))
        _ascending("Window", self.low, self.high)

    def _curve(self, store: Store, case: int, channel: int) -> Curve:
        return Curve(self.low, _inverse(self.high - self.low), self.low, self.high)


@dataclass(frozen=True)
class Quantiles(Normaliser):
    """Clip to two quantiles of the volume, given as shares from 0 to 1, and map them to 0 and 1."""

    low: float = 0.005
    high: float = 0.995

    def __post_init__(self) -> None:
        self._keep(**{k: real(f"Quantiles' {k}", getattr(self, k), 0, 1) for k in ("low", "high")})
        _ascending("Quantiles", self.low, self.high)

    @property
    def _levels(self) -> tuple[float, ...]:
        return self.low, self.high

    def _curve(self, store: Store, case: int, channel: int) -> Curve:
        (low, high), own = self._quantiles(store, case, channel), store.summaries[case]
        if low == high:  # nearly all voxels are alike: clipping would erase the others
            low, high = float(own.minimum[channel]), float(own.maximum[channel])
        return Curve(low, _inverse(high - low), low, high)


@dataclass(frozen=True, kw_only=True)
class CT(Normaliser):
    """nnU-Net's scheme for CT: clip to `low` and `high`, then take off `mean` and divide by `std`.

    `PatchSpec.fit` finds the four from the training cases' foreground: its 0.5 and 99.5
    percentiles, mean and standard deviation, with every case counting equally.
    """

    low: float | None = None
    high: float | None = None
    mean: float | None = None
    std: float | None = None

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if given and len(given) < 4:
            raise ValueError("CT needs all of low, high, mean and std, or none of them")
        self._keep(**{k: real(f"CT's {k}", v, positive=k == "std") for k, v in given.items()})
        if self.low is not None and self.high is not None:
            _ascending("CT", self.low, self.high)

    def _fit(self, store: Store, channel: int, classes: Classes) -> Self:
        values = _foreground_intensities(store, channel, classes)
        low, high = np.percentile(values, [0.5, 99.5]) if len(values) else (0, 0)
        if low == high:
            raise DataError(
                f"CT() cannot be fitted: channel {channel} has no foreground in these cases, or "
                "it is constant there. Use Window(low, high)."
            )
        return replace(self, low=low, high=high, mean=values.mean(), std=values.std())

    def _curve(self, store: Store, case: int, channel: int) -> Curve:
        assert self.low is not None and self.high is not None
        assert self.mean is not None and self.std is not None
        return Curve(self.mean, 1 / self.std, self.low, self.high)


@dataclass(frozen=True)
class PET(Normaliser):
    """For PET in SUV: a scale that is the same in all scans, on which each doubling adds 0.5.

    The SUVs 0, ¼, ½, 1 and so on up to 32 become −1, −0.5, 0, 0.5 and so on up to 3, linearly in
    between. So a faint lesion stands out from its surroundings as much as a bright one.
    """

    def _curve(self, store: Store, case: int, channel: int) -> Curve:
        return Curve(knots=(np.array([0, *2.0 ** np.arange(-2, 6)]), np.arange(-2, 7) / 2))


@dataclass(frozen=True, kw_only=True)
class HistogramMatch(Normaliser):
    """Map the volume's quantiles at `levels` onto `landmarks`, linearly in between.

    This is Nyúl and Udupa's method. Values beyond the outer quantiles are clipped.
    `PatchSpec.fit` sets the landmarks to the training cases' mean, on a scale from 0 to 1.
    """

    levels: tuple[float, ...] = (0.01, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.99)
    landmarks: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        levels = tuple(real("a level", v, 0, 1) for v in entries("levels", self.levels))
        if len(levels) < 2 or any(a >= b for a, b in pairwise(levels)):
            raise ValueError(f"HistogramMatch needs two or more rising levels, not {levels}")
        self._keep(levels=levels)
        if self.landmarks is not None:
            marks = tuple(real("a landmark", v) for v in entries("landmarks", self.landmarks))
            if len(marks) != len(levels) or any(a > b for a, b in pairwise(marks)):
                raise ValueError(f"HistogramMatch needs a rising landmark per level, not {marks}")
            self._keep(landmarks=marks)

    @property
    def _levels(self) -> tuple[float, ...]:
        return self.levels

    def _fit(self, store: Store, channel: int, classes: Classes) -> Self:
        present = [n for n, summary in enumerate(store.summaries) if channel not in summary.absent]
        rows = [self._quantiles(store, case, channel) for case in present]
        marks = np.reshape(rows, (-1, len(self.levels)))
        marks = marks[marks[:, -1] > marks[:, 0]]
        if not len(marks):
            raise DataError(
                f"HistogramMatch() cannot be fitted: channel {channel} is nearly constant in "
                "every case. Use ZScore()."
            )
        scaled = (marks - marks[:, :1]) / (marks[:, -1:] - marks[:, :1])
        return replace(self, landmarks=tuple(scaled.mean(axis=0)))

    def _curve(self, store: Store, case: int, channel: int) -> Curve:
        # A value that fills several levels, as a background does, takes the first one's landmark.
        knots, first = np.unique(self._quantiles(store, case, channel), return_index=True)
        ends = store.summaries[case].minimum[channel], store.summaries[case].maximum[channel]
        if ends[0] == ends[1]:  # it has no histogram to match
            knots, first = np.array([knots[0], knots[0] + abs(knots[0]) + 1]), np.array([0, 0])
        elif len(knots) == 1:
            knots, first = np.array(ends, float), np.array([0, -1])
        return Curve(knots=(knots, np.array(self.landmarks)[first]))


@dataclass(frozen=True)
class Mask(Normaliser):
    """For a channel of classes, such as a prior or an earlier model's output.

    It keeps the file's values, takes the nearest voxel as labels do, and no `ArrayStep` changes it.
    """

    def _curve(self, store: Store, case: int, channel: int) -> Curve:
        return Curve(nearest=True)
