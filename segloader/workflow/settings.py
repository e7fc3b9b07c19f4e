"""How a model predicts, beside its spec: what `model.json` keeps of a `Segmenter`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from segloader._core.checks import entries, one_of, real
from segloader.inference.predict.postprocessing import least_volumes
from segloader.spec.patch_spec import PatchSpec, class_number


@dataclass(frozen=True)
class Settings:
    """Checked options of `TestLoader` and its `predict`, with classes by number."""

    mirror: str
    largest_component: tuple[int, ...]
    min_volume: dict[int, float]
    from_logits: bool
    overlap: float
    missing_channels: Literal["zero"] | None
    resample: bool

    @classmethod
    def checked(cls, spec: PatchSpec, **given: Any) -> "Settings":
        raw: Any = cls(**given)
        axes, mirror, largest = "zyx"[-spec.ndim :], raw.mirror, raw.largest_component
        if isinstance(mirror, bool):
            mirror = axes * mirror
        if not isinstance(mirror, str) or not set(mirror) <= set(axes):
            raise ValueError(f"mirror must be True, False or letters of {axes!r}, not {mirror!r}")
        if isinstance(largest, bool):
            largest = range(1, spec.num_classes) if largest else ()
        name = "largest_component"
        numbers = {class_number(spec, name, number) for number in entries(name, largest)}
        if not 0 <= (overlap := real("overlap", raw.overlap)) < 1:
            raise ValueError(f"overlap must be at least 0 and below 1, not {raw.overlap!r}")
        if raw.missing_channels is not None:
            one_of("missing_channels", raw.missing_channels, ("zero",))
        return cls(
            mirror,
            tuple(sorted(numbers)),
            least_volumes(spec, raw.min_volume),
            bool(raw.from_logits),
            overlap,
            raw.missing_channels,
            bool(raw.resample),
        )

    def to_json(self) -> dict[str, Any]:
        volumes = {str(number): ml for number, ml in self.min_volume.items()}
        return {**{f.name: getattr(self, f.name) for f in fields(self)}, "min_volume": volumes}

    @classmethod
    def from_json(cls, spec: PatchSpec, saved: Mapping[str, Any]) -> "Settings":
        volumes = saved["min_volume"]
        if isinstance(volumes, dict):
            volumes = {int(key) if key.isdecimal() else key: ml for key, ml in volumes.items()}
        return cls.checked(spec, **{**saved, "min_volume": volumes})
