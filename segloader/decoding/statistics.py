"""A decoded case as the loaders use it: its voxels, and the facts about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

import numpy as np

from segloader.cases.case import Case
from segloader.decoding.decode import CaseFacts, Decoded
from segloader.decoding.labels.locations import NO_BOX, NoLabel, as_kept, count_label, stored
from segloader.decoding.labels.names import LabelSegment
from segloader.errors import DataError
from segloader.images.grid import Grid

PerChannel = tuple[float, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Voxels:
    """Read-only, aligned, C-contiguous arrays.

    Attributes:
        image: (c, z, y, x), finite, in uint8, int16, uint16 or float32.
        label: (z, y, x) or None. uint8 holding the file's values if all lie in 0..255, else
            uint16 holding indices into `Summary.label_values`.
        locations: For each value in the file, sorted flat indices into `label`, spread evenly
            over that value's voxels. Their type may be narrow and unsigned.
    """

    image: np.ndarray
    label: np.ndarray | None
    locations: Mapping[int, np.ndarray]


@dataclass(frozen=True)
class Summary(CaseFacts):
    """What is known of a case without its voxels.

    `grid` is that of the arrays; `file_grid` that of the first image file, before orientation
    and preprocessing. Statistics are over the whole volume, with the population SD, and
    `quantiles[channel][level]` follows the levels that were asked for. `label_box` is a start and
    a stop for z, y and x, outside which `Voxels.label` is 0.
    """

    grid: Grid
    file_grid: Grid
    file_ndim: int
    channels: int
    dtype: np.dtype
    minimum: PerChannel
    maximum: PerChannel
    mean: PerChannel
    std: PerChannel
    nonzero_mean: PerChannel
    nonzero_std: PerChannel
    quantiles: tuple[tuple[float, ...], ...]
    label_values: tuple[int, ...]
    label_counts: tuple[int, ...]
    label_is_indexed: bool
    label_box: tuple[int, ...]

    def to_json(self) -> dict[str, Any]:
        grids = {name: vars(grid) for name, grid in vars(self).items() if isinstance(grid, Grid)}
        return {**vars(self), **grids, "dtype": self.dtype.name}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Summary":
        found: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in saved.items()}
        found.update(
            grid=_grid(saved["grid"]),
            file_grid=_grid(saved["file_grid"]),
            anchor=saved["anchor"] and _grid(saved["anchor"]),
            dtype=np.dtype(saved["dtype"]),
            quantiles=tuple(map(tuple, saved["quantiles"])),
            filled=tuple(map(tuple, saved["filled"])),
            segments=tuple(
                LabelSegment(name, colour and tuple(colour), *rest)
                for name, colour, *rest in saved["segments"]
            ),
        )
        return cls(**found)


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
    locations: Mapping[int, np.ndarray] = {}
    counts: list[int] = []
    indexed, box = False, NO_BOX
    if label is not None:
        try:
            found = count_label(label)
        except NoLabel as error:
            raise DataError(
                f"{case.label} holds {error}, so it looks like intensities rather than classes. "
                "Are the image and label columns swapped?"
            ) from None
        counts, indexed, box = found.counts, found.indexed, found.box
        label = _indices(label, found.values) if indexed else label.astype(np.uint8, copy=False)
        locations = as_kept(label, dict(zip(found.values.tolist(), found.locations, strict=True)))
    for array in (image, label, *stored(locations)):
        if array is not None:
            array.flags.writeable = False
    names = "minimum", "maximum", "mean", "std", "nonzero_mean", "nonzero_std"
    by_channel = zip(*(known or map(moments, image)), strict=True)
    facts: dict[str, Any] = dict(zip(names, by_channel, strict=True))
    facts |= {one.name: getattr(decoded, one.name) for one in fields(CaseFacts)}
    summary = Summary(
        decoded.grid,
        decoded.file_grid,
        decoded.file_ndim,
        len(image),
        image.dtype,
        quantiles=tuple(_quantiles(channel, levels) for channel in image),
        label_values=tuple(locations),
        label_counts=tuple(counts),
        label_is_indexed=indexed,
        label_box=box,
        **facts,
    )
    return summary, Voxels(image, label, locations)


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
