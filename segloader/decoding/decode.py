"""From a case's files to its arrays: checked, on one grid, preprocessed and oriented."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from segloader._core.process import keeping_denormals
from segloader.cases.case import Case, image_columns, label_files, series_of
from segloader.decoding.alignment import fitted
from segloader.decoding.labels.names import LabelSegment
from segloader.decoding.labels.reading import Label, read_label
from segloader.decoding.options import DecodeOptions, smoothed
from segloader.decoding.preprocess import Preprocess, preprocessed, steps_of
from segloader.errors import DataError, DataWarning
from segloader.images.allocation import Allocate, Channels, fresh
from segloader.images.geometry import contiguous, oriented
from segloader.images.grid import Grid, Triple
from segloader.images.reading import read_scan
from segloader.images.scan import MAX_VOXELS, Reader, Scan, Source

_CHUNK = 1 << 18
_BLENDED = (
    "has fractions in a channel that the spec calls a Mask, or has lost that channel. Take (image, "
    "label), and leave that channel alone or resample it by nearest voxel."
)
_EXIF = (
    "has an EXIF orientation, so viewers turn it. It is read as it is stored, since no mask's size "
    "says otherwise. If its mask was drawn as viewers show it, save the picture upright, as "
    "Pillow's ImageOps.exif_transpose gives it."
)
KEPT = tuple(map(np.dtype, (np.uint8, np.int16, np.uint16, np.float32)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Volume:
    """A case in memory. Index axes and world axes are both ordered (z, y, x).

    Attributes:
        image: (z, y, x, channels), in uint8, int16, uint16 or float32.
        label: (z, y, x), holding the file's own values as integers; or None.
        spacing: Millimetres between voxel centres.
        origin: The first voxel's centre in ITK's world (LPS), in millimetres.
        direction: Three rows; column j is the unit vector along which index j grows.
    """

    image: np.ndarray
    label: np.ndarray | None
    spacing: Triple
    origin: Triple
    direction: tuple[Triple, Triple, Triple]


def load_case(
    case: Case,
    *,
    orientation: str | None = "LPS",
    reader: Reader | None = None,
    preprocess: Preprocess = None,
    resample: bool = False,
    max_voxels: int = MAX_VOXELS,
) -> Volume:
    """Read and check a case's files, without the cache.

    Args:
        case: One of the cases that `read_cases` returns.
        orientation: Where the x, y and z axes shall point, reached by swapping and flipping
            them. None keeps the order of the first image file.
        reader: For formats of your own: a function that takes a file's path, and returns a
            SimpleITK image, or None to leave the file to segloader.
        preprocess: A function or list of functions, `(image) -> image` for each channel or
            `(image, label) -> (image, label)`, on SimpleITK images.
        resample: Put channels and a label from another grid onto the first image's grid,
            instead of refusing them.
        max_voxels: Refuse a file that claims more voxels than this, over all its channels.

    Raises:
        DataError: A file is missing, damaged, ambiguous or off the first image's grid.
    """
    if not isinstance(case, Case):
        raise TypeError(f"load_case takes a Case, such as read_cases returns, not {case!r}")
    decoded = decode(case, DecodeOptions(orientation, preprocess, resample, max_voxels, reader))
    for doubt in decoded.doubts:
        warnings.warn(f"{case.id}: {doubt}", DataWarning, stacklevel=2)
    grid = decoded.grid
    image = np.ascontiguousarray(np.moveaxis(decoded.image, 0, -1))
    return Volume(
        image=image,
        label=decoded.label,
        spacing=grid.spacing,
        origin=grid.origin,
        direction=grid.direction,
    )


@dataclass(frozen=True, eq=False)
class Decoded:
    """C-contiguous arrays, image (c, z, y, x) and label (z, y, x), and what was noticed."""

    image: np.ndarray
    label: np.ndarray | None
    grid: Grid
    file_grid: Grid
    file_ndim: int
    doubts: list[str]
    companions: dict[str, str]
    by_reader: bool = False  # whether the user's reader read the first image
    segments: tuple[LabelSegment, ...] = ()
    unresolved: str | None = None
    dots_per_inch: float | None = None
    absent: tuple[int, ...] = ()
    regridded: bool = False  # whether preprocess changed the size or the header


@keeping_denormals
def decode(case: Case, options: DecodeOptions, allocate: Allocate = fresh) -> Decoded:
    """Read a case. A DataError has one line for each of its bad files."""
    channels = Channels(len(case.images), allocate)
    source = partial(Source, series=series_of(case))
    sources = [source(p, options.max_voxels, allocate=channels.allocate) for p in case.images]
    scans, marks = _read_all(case, sources, options, allocate)
    first, label = scans[0], marks.scan if marks else None
    sources += [marks.source] if marks else []
    parts, absent = with_absent(case, [scan.voxels for scan in scans])
    image = first.holding(_joined(parts, channels))
    del scans, parts
    masks = [n for n in range(len(image.voxels)) if options.is_mask(n)]
    if steps := steps_of(options.preprocess):
        sources.append(after := Source(Path(f"{case.images[0]}, after preprocess,")))
        before = image.voxels[masks]
        image, label = preprocessed(steps, image, label, sources[0])
        if masks and (max(masks) >= len(image.voxels) or is_blended(before, image.voxels[masks])):
            raise after.error(_BLENDED)
        image = _usable(
            image, after, warn_if_constant=not (absent or any(s.doubts for s in sources))
        )
        if absent:
            image = image.holding(image.voxels.copy())
            image.voxels[[n for n in absent if n < len(image.voxels)]] = 0
    regridded = image.grid != first.grid
    image = oriented(image, options.orientation)
    if options.smoothing is not None:
        factors = options.smoothing.factors(image.grid)
        image = image.holding(smoothed(image.voxels, factors, {*masks, *absent}))
    voxels = None if label is None else final_label(label, sources[len(case.images)], options)
    return Decoded(
        contiguous(image.voxels),
        voxels,
        image.grid,
        first.grid,
        first.ndim,
        [doubt for source in sources for doubt in source.doubts],
        {path: stamp for source in sources for path, stamp in source.companions.items()},
        sources[0].read_by is not None,
        marks.found if marks else (),
        marks.unresolved if marks else None,
        first.dots_per_inch,
        absent,
        regridded,
    )


def final_label(label: Scan, source: Source, options: DecodeOptions) -> np.ndarray:
    voxels = contiguous(oriented(label, options.orientation).voxels)[0]
    if _is_constant(voxels) and voxels.flat[0] == 0:
        source.doubt("is empty: every voxel is 0. Check that it should be.")
    return voxels


def _read_all(
    case: Case, sources: list[Source], options: DecodeOptions, allocate: Allocate
) -> tuple[list[Scan], Label | None]:
    """The images and the label, all on the first image's grid."""
    read: list[Scan | DataError] = []
    for source in sources:
        try:
            read.append(_usable(read_scan(source, options.reader), source))
        except DataError as error:
            read.append(error)
    label: Label | DataError | None = None
    first, name = read[0] if isinstance(read[0], Scan) else None, sources[0].title
    if label_files(case):
        try:
            if first is not None and first.as_viewed and _fits_as_viewed(case, options, first):
                read = [_as_viewed(one) for one in read]
                first = read[0] if isinstance(read[0], Scan) else None
            label = read_label(case, options, first, name, allocate=allocate)
        except DataError as error:
            label = error
    firsts = first_channels(case, [len(one.voxels) if isinstance(one, Scan) else 1 for one in read])
    for index, (scan, source) in enumerate(zip(read, sources, strict=True)):
        if isinstance(scan, Scan) and scan.as_viewed:
            source.doubt(_EXIF)
        if index and first is not None and isinstance(scan, Scan):
            if options.is_mask(firsts[index]):  # so that it is resampled by nearest voxel
                source = replace(source, is_label=True)
            try:
                read[index] = fitted(scan, source, first, name, resample=options.resample)
            except DataError as error:
                read[index] = error
    if problems := [one for one in (*read, label) if isinstance(one, DataError)]:
        doubts = [doubt for source in sources for doubt in source.doubts]  # they may explain it
        raise DataError("\n".join([*map(str, problems), *doubts])) from problems[0].__cause__
    assert not isinstance(label, DataError)
    return [scan for scan in read if isinstance(scan, Scan)], label


def _fits_as_viewed(case: Case, options: DecodeOptions, photograph: Scan) -> bool:
    """Whether the label fits the photograph only as its EXIF orientation turns it."""
    assert photograph.as_viewed is not None
    stored, viewed = photograph.grid.shape, photograph.as_viewed(photograph).grid.shape
    if stored == viewed:
        return False
    shape = read_label(case, options, None, None, fit=False).scan.grid.shape
    return (shape[1] > shape[2]) == (viewed[1] > viewed[2]) and shape[1] != shape[2]


def _as_viewed(scan: Scan | DataError) -> Scan | DataError:
    if isinstance(scan, Scan) and scan.as_viewed:
        return replace(scan.as_viewed(scan), as_viewed=None)
    return scan


def _joined(parts: list[np.ndarray], channels: Channels) -> np.ndarray:
    if (whole := parts[0] if len(parts) == 1 else channels.joined(parts)) is not None:
        return whole
    dtype = np.result_type(*parts)
    return np.concatenate(parts, dtype=dtype if dtype in KEPT else np.float32)


def _usable(scan: Scan, source: Source, *, warn_if_constant: bool = True) -> Scan:
    """The image in a type that the engines read, and finite."""
    voxels = scan.voxels
    if voxels.dtype.kind not in "biuf":
        raise source.error(f"holds voxels of type {voxels.dtype}. Save it as integers or floats.")
    if voxels.dtype not in KEPT:
        with np.errstate(over="ignore", invalid="ignore"):
            voxels = voxels.astype(np.float32)
    seen = source.finite is not None and np.may_share_memory(voxels, source.finite)
    source.finite = None
    if scan.voxels.dtype.kind == "f" and not seen and not _is_finite(voxels):
        voxels, count = voxels.copy(), 0
        for channel in voxels:
            finite = channel[np.isfinite(channel)]
            count += channel.size - finite.size
            low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
            np.nan_to_num(channel, copy=False, nan=0, neginf=low, posinf=high)
        source.doubt(
            f"holds {count:,} voxels that are NaN or infinite. NaN becomes 0, and an infinity "
            "the channel's lowest or highest finite value."
        )
    for index, channel in enumerate(voxels):
        if warn_if_constant and _is_constant(channel):
            where = f" in channel {index}" if len(voxels) > 1 else ""
            source.doubt(
                f"is constant{where}: every voxel is {channel.flat[0]:g}. Check the export."
            )
    return replace(scan, voxels=voxels)


def _is_finite(voxels: np.ndarray) -> bool:
    flat = voxels.ravel(order="K")
    return all(np.isfinite(flat[i : i + _CHUNK]).all() for i in range(0, flat.size, _CHUNK))


def _is_constant(voxels: np.ndarray) -> bool:
    """Nearly always, the middle slice or a sparse sample settles it."""
    parts = voxels[len(voxels) // 2], voxels[::5, ::7, ::11], voxels
    return all(part.min() == part.max() for part in parts)


def with_absent(case: Case, parts: list[np.ndarray]) -> tuple[list[np.ndarray], tuple[int, ...]]:
    """Each file's (c, z, y, x), with a channel of zeros for each absent one; and their numbers."""
    present, absent = iter(parts), []
    filled: list[np.ndarray] = []
    for path in image_columns(case):
        if path is None:
            absent.append(sum(map(len, filled)))
        filled.append(np.zeros_like(parts[0][:1]) if path is None else next(present))
    return filled, tuple(absent)


def first_channels(case: Case, counts: list[int]) -> list[int]:
    """The number of each file's first channel, given how many each has."""
    present, number, firsts = iter(counts), 0, []
    for path in image_columns(case):
        firsts += [] if path is None else [number]
        number += 1 if path is None else next(present)
    return firsts


def is_blended(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether a mask of whole numbers has come to hold fractions."""
    return bool((after != np.rint(after)).any() and (before == np.rint(before)).all())
