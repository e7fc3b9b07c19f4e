"""A decoded case as the loaders use it: its voxels, and the facts about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

import numpy as np

from segloader._core.proxy import Volume
from segloader.cases.case import Case
from segloader.decoding.decode import CaseFacts, Decoded
from segloader.decoding.labels.locations import NO_BOX, NoLabel, as_kept, count_label, stored
from segloader.decoding.names import LabelSegment
from segloader.errors import DataError
from segloader.images.grid import Grid

PerChannel = tuple[float, ...]
_PLAIN = np.ndarray, type(None)


@dataclass(frozen=True, eq=False, slots=True)
class Voxels:
    """Read-only, aligned, C-contiguous arrays. Image and label may each be an `ArrayProxy`.

    Attributes:
        image: (c, z, y, x), finite, in uint8, int16, uint16 or float32.
        label: (z, y, x) or None. uint8 holding the file's values if all lie in 0..255, else
            uint16 holding indices into `Summary.label_values`.
        locations: For each value in the file, sorted flat indices into `label`, spread evenly
            over that value's voxels. Their type may be narrow and unsigned.
    """

    image: Volume
    label: Volume | None
    locations: Mapping[int, np.ndarray]

    @property
    def in_memory(self) -> bool:
        """Whether both are NumPy arrays, which may be mapped from a file."""
        return isinstance(self.image, np.ndarray) and isinstance(self.label, _PLAIN)


@dataclass(frozen=True)
class Summary(CaseFacts):
    """What is known of a case without its voxels.

    Statistics are over the whole volume, with the population SD, and `quantiles[channel][level]`
    follows the levels that were asked for. `label_box` is a start and a stop for z, y and x,
    outside which `Voxels.label` is 0.

    A case that is read `in_place` has its `grid` at one level of a pyramid, and statistics from a
    sample. `stand_ins` then has, for each channel of floats, what NaN, -inf and inf become.
    """

    channels: int
    dtype: np.dtype
    minimum: PerChannel
    maximum: PerChannel
    mean: PerChannel
    std: PerChannel
    nonzero_mean: PerChannel
    nonzero_std: PerChannel
    quantiles: tuple[tuple[float, ...], ...]
    label_values: tuple[int, ...] = ()
    label_counts: tuple[int, ...] = ()
    label_is_indexed: bool = False
    label_box: tuple[int, ...] = NO_BOX
    in_place: bool = False
    stand_ins: tuple[float, ...] = ()

    def to_json(self) -> dict[str, Any]:
        grids = {name: vars(grid) for name, grid in vars(self).items() if isinstance(grid, Grid)}
        return {**vars(self), **grids, "dtype": self.dtype.name}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Summary":
        found: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in saved.items()}
        found |= {name: _grid(one) for name, one in saved.items() if type(one) is dict}
        found |= {name: tuple(map(tuple, saved[name])) for name in ("quantiles", "filled")}
        found["segments"] = tuple(
            LabelSegment(name, colour and tuple(colour), *rest)
            for name, colour, *rest in saved["segments"]
        )
        return cls(**found | {"dtype": np.dtype(saved["dtype"])})


def _grid(saved: dict[str, Any]) -> Grid:
    """One object for equal grids, which are a third of what a list of pictures holds in memory."""
    vectors = (tuple(saved[name]) for name in ("shape", "spacing", "origin"))
    return _shared_grid(*vectors, tuple(map(tuple, saved["direction"])))


_shared_grid = lru_cache(64)(Grid)


def summarize(
    case: Case, decoded: Decoded, levels: tuple[float, ...], known: Sequence[tuple[float, ...]] = ()
) -> tuple[Summary, Voxels]:
    """`known` gives each channel's moments, if they are not to be taken from the image."""
    from segloader._kernels.volumes import moments  # a warm start does without numba

    image, label = decoded.image, decoded.label
    facts = {one.name: getattr(decoded, one.name) for one in fields(CaseFacts)}
    locations: Mapping[int, np.ndarray] = {}
    if label is not None:
        try:
            found = count_label(label)
        except NoLabel as error:
            raise not_a_label(case, error) from None
        values = found.values
        label = _indices(label, values) if found.indexed else label.astype(np.uint8, copy=False)
        locations = as_kept(label, dict(zip(values.tolist(), found.locations, strict=True)))
        facts |= {"label_values": tuple(locations), "label_counts": tuple(found.counts)}
        facts |= {"label_is_indexed": found.indexed, "label_box": found.box}
    for array in (image, label, *stored(locations)):
        if array is not None:
            array.flags.writeable = False
    names = "minimum", "maximum", "mean", "std", "nonzero_mean", "nonzero_std"
    facts.update(zip(names, zip(*(known or map(moments, image)), strict=True), strict=True))
    facts["quantiles"] = tuple(_quantiles(channel, levels) for channel in image)
    return Summary(len(image), image.dtype, **facts), Voxels(image, label, locations)


def not_a_label(case: Case, cause: NoLabel) -> DataError:
    return DataError(
        f"{case.label} holds {cause}, so it looks like intensities rather than classes. "
        "Are the image and label columns swapped?"
    )


def _indices(label: np.ndarray, values: np.ndarray) -> np.ndarray:
    indices = np.empty(label.shape, np.uint16)
    for z, plane in enumerate(label):
        indices[z] = np.searchsorted(values, plane)
    return indices


def _quantiles(channel: np.ndarray, levels: tuple[float, ...]) -> tuple[float, ...]:
    """np.quantile in float64. A vectorised sort is several times faster than its partition."""
    if not levels:
        return ()
    ordered = channel.astype(np.float32).reshape(-1)
    ordered.sort()
    found = []
    for level in levels:
        below, fraction = divmod(level * (ordered.size - 1), 1)
        pair = ordered[int(below) : int(below) + 2].astype(np.float64)
        found.append(float(np.quantile(pair, fraction)))
    return tuple(found)
