"""Array steps that change a picture's red, green and blue together."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from segloader._core.checks import real, refusal
from segloader._kernels.array_operations import ArrayOperations
from segloader.augment.array_step import ArrayStep, BuiltInStep, Draws, Operations, Shape
from segloader.augment.step import Range, amount, flattened, name_of, ranged
from segloader.cache.store import Store
from segloader.cases.case import image_columns
from segloader.decoding.summary import Summary
from segloader.spec.normalisers import Curve
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import curves_of

_ROUNDING = 1e-5  # the share by which a smoothed picture may leave its range


@dataclass(frozen=True, repr=False, kw_only=True)
class ColourStep(BuiltInStep):
    """It undoes the normalisers, changes the colours, and normalises them again.

    A pixel that is 0 in all three channels, as padding is, stays so.
    """

    _same_for_all_channels = True

    def __post_init__(self) -> None:
        super().__post_init__()
        name, kind = name_of(self), type(self)
        if self.p_channel != 1:
            raise ValueError(f"{name} acts on red, green and blue together: use p, not p_channel")
        if self.channels is not None and len(self.channels) != 3:
            raise ValueError(f"{name}'s channels must be [red, green, blue], not {self.channels}")
        if kind.apply is not ColourStep.apply or kind.__call__ is not ArrayStep.__call__:
            raise ValueError(f"{name} can override only draw: other methods see normalised values")

    def apply(self, x: np.ndarray, parameters: Any, /) -> np.ndarray:
        raise TypeError(f"{name_of(self)} needs all three colours: call step(image, label, rng)")

    def _check_channels(self, channels: int) -> None:
        if channels < 3:
            raise ValueError(
                f"{self!r} needs red, green and blue, but the scans have {channels} "
                f"channel{'s' * (channels > 1)}. Use Brightness, Contrast and Gamma instead."
            )
        super()._check_channels(channels)

    def _draw_each(self, rng: Any, shape: Shape, channels: int) -> list[tuple[int, Any, Any]]:
        parameters = self.draw(rng, shape)
        return [(channel, True, parameters) for channel in self.channels or range(3)]

    def _apply_each(self, planes: np.ndarray, draws: Draws) -> None:
        self._run_together(planes, draws[0][1], [Curve()] * len(planes), ArrayOperations())

    def _run_together(
        self, planes: Any, parameters: Any, curves: Sequence[Curve], backend: Operations
    ) -> None:
        channels = self.channels or range(3)
        rgb, own = [planes[n] for n in channels], [curves[n][:4] for n in channels]
        self._recolour(rgb, own, parameters, backend)

    def _recolour(self, rgb: Any, curves: Any, parameters: Any, backend: Operations) -> None:
        raise NotImplementedError

    def _fault(self, files: int, summary: Summary, curves: Sequence[Curve]) -> str | None:
        """Why the step cannot know a case's colours."""
        others = [curve for curve in curves[3:] if not curve.nearest]
        is_picture = summary.file_ndim == 2 or summary.dtype == np.uint8
        if self.channels is None and (others or files > len(curves) - 2 or not is_picture):
            return "is no plain RGB picture. Name red, green and blue, as in channels=[0, 1, 2]."
        for n in self.channels or range(3):
            curve, low, high = curves[n], summary.minimum[n], summary.maximum[n]
            if curve.nearest:
                return f"has a Mask in channel {n}. Give the three channels that hold colours."
            if low < 0:
                return f"has the value {low:g}, but colours begin at 0. Give it as it was taken."
            is_lossy = curve.knots or (curve.keep_zero and low == 0)
            if (
                is_lossy
                or curve.low > low + _ROUNDING * high
                or curve.high < high * (1 - _ROUNDING)
            ):
                return (
                    "has a normaliser that cannot be undone, so its colours are lost. Use "
                    "ZScore(), a Window round all values, or None."
                )
        return None


@dataclass(frozen=True, repr=False)
class HueSaturation(ColourStep):
    """Turn the hue by degrees and multiply the saturation, as in the HSV model.

    `hue=10` draws an angle from −10° to 10°, and a pair is a range. A positive angle turns red
    towards yellow. `channels` names red, green and blue, unless they are a picture's own.
    """

    hue: Range = 0.0
    saturation: Range = 1.0

    _checks: ClassVar = {"hue": ranged(-360, 360), "saturation": ranged(0, 1000)}
    _takes_columns = True

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, float]:
        """Degrees, and the factor."""
        hue = self.hue if isinstance(self.hue, tuple) else (-self.hue, self.hue)
        return amount(hue, rng), amount(self.saturation, rng)

    def _recolour(self, rgb: Any, curves: Any, parameters: Any, backend: Operations) -> None:
        backend.turn_hue(rgb, curves, *parameters)


@dataclass(frozen=True, repr=False)
class Stain(ColourStep):
    """Vary the amounts of haematoxylin and eosin, with Ruifrok and Johnston's colours for them.

    Each stain's optical density is multiplied by 1 ± `strength`, and then shifted by ± `strength`.
    `white` is the file's value for clear glass, and the results lie between 0 and that. `channels`
    names red, green and blue, unless they are a picture's own.
    """

    strength: float
    _: KW_ONLY
    white: float = 255

    _takes_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        real("Stain's strength", self.strength, 0, 1)
        real("Stain's white", self.white, positive=True)

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, ...]:
        """The factors of haematoxylin and eosin, and then their shifts."""
        return tuple([mean + amount((-self.strength, self.strength), rng) for mean in (1, 1, 0, 0)])

    def _recolour(self, rgb: Any, curves: Any, parameters: Any, backend: Operations) -> None:
        backend.restain(rgb, curves, float(self.white), parameters)

    def _fault(self, files: int, summary: Summary, curves: Sequence[Curve]) -> str | None:
        high = max(summary.maximum[n] for n in self.channels or range(3))
        is_scaled = summary.dtype != np.uint8 and 0 < high <= self.white / 255
        fault = super()._fault(files, summary, curves)
        if fault is None and (is_scaled or high * (1 - _ROUNDING) > self.white):
            return f"has values up to {high:g}. Give the value of clear glass as Stain's white."
        return fault


def check_colours(steps: Sequence[Any], spec: PatchSpec, store: Store) -> None:
    """Raise a DataError for the cases whose colours one of the steps cannot know."""
    for step in flattened(steps):
        findings = []
        for n, case in enumerate(store.cases if isinstance(step, ColourStep) else ()):
            summary = store.summaries[n]
            if fault := step._fault(len(image_columns(case)), summary, curves_of(spec, store, n)):
                findings.append((case.id, f"{case.images[0]} {fault}"))
        if findings:
            raise refusal(findings, len(store.cases), verdict=f"cannot take {step!r}")
