"""From a case's files to its arrays: checked, on one grid, preprocessed and oriented."""

import itertools
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segloader._core.files import downloading
from segloader._core.process import keeping_denormals
from segloader.cases.case import Case, channel_of, image_columns, label_files, series_of, squashed
from segloader.decoding.alignment import fitted, with_listed_spacing
from segloader.decoding.labels.reading import read_label
from segloader.decoding.labels.values import Label
from segloader.decoding.names import LabelSegment
from segloader.decoding.options import AMONG_CHANNELS, DecodeOptions, smoothed
from segloader.decoding.preprocess import Preprocess, preprocessed, steps_of
from segloader.errors import DataError, DataWarning
from segloader.images.geometry import contiguous, oriented
from segloader.images.grid import Grid, Triple
from segloader.images.reading import read_scan
from segloader.images.scan import MAX_VOXELS, Allocate, Reader, Scan, Source, fresh

_CHUNK = 1 << 18
_BLENDED = (
    "has fractions in a channel that the spec calls a Mask, or has lost that channel. Take (image, "
    "label), and leave that channel alone or resample it by nearest voxel."
)
BQ_PER_ML, SUV = "BQML", "GML"  # as DICOM calls these units of PET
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

    Examples:
        >>> volume = sl.load_case(sl.read_cases("train.csv")[0])
        >>> volume.image.shape == (*volume.label.shape, 2)
        True
    """
    if not isinstance(case, Case):
        raise TypeError(f"load_case takes a Case, such as read_cases returns, not {case!r}")
    decoded = decode(case, DecodeOptions(orientation, preprocess, resample, max_voxels, reader))
    for warning in decoded.warnings:
        warnings.warn(f"{case.id}: {warning}", DataWarning, stacklevel=2)
    image = np.ascontiguousarray(np.moveaxis(decoded.image, 0, -1))
    geometry = {name: getattr(decoded.grid, name) for name in ("spacing", "origin", "direction")}
    return Volume(image=image, label=decoded.label, **geometry)


@dataclass(frozen=True, kw_only=True)
class CaseFacts:
    """What reading a case's files shows beside its voxels.

    Attributes:
        grid: That of the arrays.
        file_grid, file_ndim: Those of the first image file, before orientation and preprocessing.
        by_reader: Whether the user's reader read the first image.
        has_spacing: False if lengths are in pixels, as the first image states no voxel size.
        has_orientation: False if the first image is a volume whose header gives no directions.
        calibrated: Whether its voxel size stands where specs of version 1 did not look for it.
        dots_per_inch: Set where the spacing is only a picture's print size.
        modalities: For each image file its DICOM modality, or "".
        units: For each image file the units of its PET, as DICOM calls them, or "".
        lacks_suv: Whether a PET in Bq/ml lacks the tags that would give its SUV.
        absent: The channels that have no file.
        filled: Each channel that had undefined voxels, and the value that they got.
        anchor: After `preprocess`, the file's grid in the space of the arrays, if that is known.
        segments, unresolved, shades: The `Label`'s `found`, `unresolved` and `shades`.
    """

    grid: Grid
    file_grid: Grid
    file_ndim: int
    by_reader: bool = False
    has_spacing: bool = True
    has_orientation: bool = True
    calibrated: bool = False
    dots_per_inch: float | None = None
    modalities: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    lacks_suv: bool = False
    absent: tuple[int, ...] = ()
    filled: tuple[tuple[int, float], ...] = ()
    anchor: Grid | None = None
    segments: tuple[LabelSegment, ...] = ()
    unresolved: str | None = None
    shades: str = ""


@dataclass(frozen=True, eq=False)
class Decoded(CaseFacts):
    """C-contiguous arrays, image (c, z, y, x) and label (z, y, x), and what was noticed."""

    image: np.ndarray
    label: np.ndarray | None
    warnings: list[str]
    companions: dict[str, str]


def facts_of(first: Scan, label: Label | None) -> dict[str, Any]:
    """The `CaseFacts` that the first image and the label give."""
    names = "has_spacing", "has_orientation", "calibrated", "dots_per_inch"
    facts = {name: getattr(first, name) for name in names}
    if label is not None:
        facts |= {"segments": label.found, "unresolved": label.unresolved, "shades": label.shades}
    return facts | {"file_grid": first.grid, "file_ndim": first.ndim}


@keeping_denormals
@downloading()
def decode(case: Case, options: DecodeOptions, allocate: Allocate = fresh) -> Decoded:
    """Read a case. A DataError has one line for each of its bad files."""
    channels, filler = _ImageBlock(len(case.images), allocate), Filler(options)
    source = partial(Source, max_voxels=options.max_voxels, allocate=channels.allocate)
    sources = [
        source(path, series=series_of(case, n), channel=channel_of(case, n))
        for n, path in enumerate(case.images)
    ]
    scans, marks, facts = _read_all(case, sources, options, filler, allocate)
    first, label = scans[0], marks.scan if marks else None
    sources += [marks.source] if marks else []
    parts, absent = [scan.voxels for scan in scans], list[int]()
    for place, path in enumerate(image_columns(case)):
        if path is None:
            absent.append(sum(map(len, parts[:place])))
            parts.insert(place, np.zeros_like(first.voxels[:1]))
    image = first.holding(channels.joined(parts))
    del scans, parts
    masks = [n for n in range(len(image.voxels)) if options.is_mask(n)]
    if steps := steps_of(options.preprocess):
        sources.append(after := Source(Path(f"{case.images[0]}, after preprocess,")))
        before = image.voxels[masks]
        image, label, anchor = preprocessed(steps, image, label, sources[0])
        is_measured = anchor is not None and anchor.spacing != first.grid.spacing
        facts |= {"anchor": anchor, "has_spacing": first.has_spacing or is_measured}
        if masks and (max(masks) >= len(image.voxels) or is_blended(before, image.voxels[masks])):
            raise after.error(_BLENDED)
        is_news = not (absent or any(source.warnings for source in sources))
        image = usable(image, after, filler, 0, warn_if_constant=is_news)
        if absent:
            image = image.holding(image.voxels.copy())
            image.voxels[[n for n in absent if n < len(image.voxels)]] = 0
    image = oriented(image, options.orientation)
    if options.smoothing is not None:
        factors = options.smoothing.factors(image.grid)
        image = image.holding(smoothed(image.voxels, factors, {*masks, *absent}))
    return Decoded(
        contiguous(image.voxels),
        None if label is None else final_label(label, sources[len(case.images)], options),
        [warning for source in sources for warning in source.warnings],
        {path: stamp for source in sources for path, stamp in source.companions.items()},
        grid=image.grid,
        by_reader=sources[0].read_by is not None,
        absent=tuple(absent),
        filled=tuple(filler.used.items()),
        **facts,
    )


def final_label(label: Scan, source: Source, options: DecodeOptions) -> np.ndarray:
    voxels = contiguous(oriented(label, options.orientation).voxels)[0]
    if _is_constant(voxels) and voxels.flat[0] == 0:
        source.warn("is empty: every voxel is 0. Check that it should be.")
    return voxels


class _ImageBlock:
    """Lays `count` files of equal size end to end, so that joining them needs no copy."""

    def __init__(self, count: int, allocate: Allocate) -> None:
        self._count, self._allocate = count, allocate
        self._block, self._used = fresh(0), 0

    def allocate(self, size: int) -> np.ndarray:
        if not self._used:
            self._block = self._allocate(size * self._count)
        if self._block.size != size * self._count or self._used == self._count:
            return self._allocate(size)
        self._used += 1
        return self._block[(self._used - 1) * size : self._used * size]

    def joined(self, parts: list[np.ndarray]) -> np.ndarray:
        """The files' (c, z, y, x) as one array: a view, if each still lies as it was read."""
        if len(parts) == 1:
            return parts[0]
        size, dtype = self._block.size // self._count, np.result_type(*parts)
        if all(
            (len(part), part.nbytes, part.dtype, part.flags.c_contiguous) == (1, size, dtype, True)
            and part.ctypes.data == self._block.ctypes.data + index * size
            for index, part in enumerate(parts)
        ):
            return self._block.view(dtype).reshape(len(parts), *parts[0].shape[1:])
        return np.concatenate(parts, dtype=dtype if dtype in KEPT else np.float32)


class Filler:
    """Makes undefined voxels background, and notes the value that each channel's got."""

    def __init__(self, options: DecodeOptions) -> None:
        self._given = dict(enumerate(options.backgrounds))
        self.used: dict[int, float] = {}

    def fill(self, voxels: np.ndarray, first: int) -> int:
        """Change (c, z, y, x) in place, whose channels count from `first`. Returns how many."""
        count = 0
        for number, channel in enumerate(voxels, first):
            if (finite := channel[np.isfinite(channel)]).size < channel.size:
                count += channel.size - finite.size
                self.used[number], low, high = self.stand_ins(finite, number)
                np.nan_to_num(channel, copy=False, nan=self.used[number], neginf=low, posinf=high)
        return count

    def stand_ins(self, finite: np.ndarray, channel: int) -> tuple[float, float, float]:
        """What NaN, -inf and inf become in the channel that has these finite values."""
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
        given = self._given.get(channel)
        return min(low, 0) if given is None else given, low, high


def _read_all(
    case: Case, sources: list[Source], options: DecodeOptions, filler: Filler, allocate: Allocate
) -> tuple[list[Scan], Label | None, dict[str, Any]]:
    """The images and the label, all on the first image's grid, and some `CaseFacts`."""
    read: list[tuple[int, Scan, Source]] = []  # each with the number of its first channel
    problems, label, number, pending = list[DataError](), None, 0, iter(sources)
    for path in image_columns(case):
        try:
            if path is not None:
                source = next(pending)
                scan = with_listed_spacing(read_scan(source, options.reader), source, case)
                scan = _in_suv(scan, source) if options.suv else scan
                read.append((number, scan := usable(scan, source, filler, number), source))
                number += len(scan.voxels) - 1
        except DataError as error:
            problems.append(error)
        number += 1
    first, name = read[0][1] if read and read[0][2] is sources[0] else None, sources[0].title
    try:
        if first is not None and first.as_viewed and _is_upright(case, options, first, sources[0]):
            read = [(n, one.as_viewed(one) if one.as_viewed else one, s) for n, one, s in read]
            first = read[0][1]
        if label_files(case):
            if options.resample == AMONG_CHANNELS and not problems:
                _check_on_a_channel(case, options, read)
            label = read_label(case, options, first, name, allocate=allocate)
    except DataError as error:
        problems.append(error)
    for (_, one, a), (_, other, b) in itertools.combinations(read, 2):
        if not one.series or one.series != other.series:
            continue
        channels = {squashed(source.channel or "") for source in (a, b)} - {""}
        if a.series != b.series or squashed(one.series.description) in channels:
            cause = f"gives one series for both {a.series or a.channel} and {b.series or b.channel}"
            problems.append(b.error(f"{cause}. Copy the other series, or correct the list."))
    scans = [first] if first else []
    for number, scan, source in read[1:] if first else ():
        source = replace(source, is_label=options.is_mask(number))  # a mask takes the nearest voxel
        try:
            scans.append(fitted(scan, source, scans[0], name, resample=options.resample))
        except DataError as error:
            problems.append(error)
        else:
            if not np.may_share_memory(scans[-1].voxels, scan.voxels):
                filler.fill(scans[-1].voxels, number)
    if problems:
        said = [warning for source in sources for warning in source.warnings]  # they may explain it
        raise DataError("\n".join([*map(str, problems), *said])) from problems[0].__cause__
    series = [scan.series for _, scan, _ in read]
    facts = {
        "modalities": tuple(one.modality if one else "" for one in series),
        "units": tuple(one.units if one and one.modality == "PT" else "" for one in series),
        "lacks_suv": any(one and one.units == BQ_PER_ML and not one.suv_factor for one in series),
    }
    return scans, label, facts_of(scans[0], label) | facts


def _check_on_a_channel(
    case: Case, options: DecodeOptions, read: list[tuple[int, Scan, Source]]
) -> None:
    errors = []
    for _, scan, source in read:
        try:
            read_label(case, replace(options, resample=False), scan, source.title)
            return
        except DataError as error:
            errors.append(error)
    raise errors[0]


def _in_suv(scan: Scan, source: Source) -> Scan:
    """A DICOM PET as SUV by body weight. Any other scan stays as it is."""
    if (series := scan.series) is None or series.modality != "PT" or series.units == SUV:
        return scan
    if series.suv_factor is None:
        raise source.error(
            f"is a PET, and the spec takes SUV, but {series.suv_problem}. Export it in Bq/ml, "
            "with the patient's weight and the injected dose."
        )
    voxels = scan.voxels.astype(np.float32) * np.float32(series.suv_factor)
    return replace(scan, voxels=voxels, series=replace(series, units=SUV))


def _is_upright(case: Case, options: DecodeOptions, photograph: Scan, source: Source) -> bool:
    """Whether a photograph is to be turned as its EXIF orientation says. Its label's size tells."""
    if not label_files(case):
        source.warn("has an EXIF orientation, so viewers turn it. It is read as it is stored.")
        return False
    assert photograph.as_viewed is not None
    stored, viewed = photograph.grid.shape, photograph.as_viewed(photograph).grid.shape
    label = read_label(case, options, None, None, fit=False).scan
    if stored == viewed and label.as_viewed is None:
        raise source.error(
            "has an EXIF orientation, so viewers turn it, and its mask's size does not show which "
            "way that was drawn. Save the picture without the tag, and upright if the mask is "
            "(Pillow's ImageOps.exif_transpose)."
        )
    _, rows, columns = label.grid.shape
    return stored != viewed and (rows > columns) == (viewed[1] > viewed[2])


def usable(
    scan: Scan, source: Source, filler: Filler, first: int, *, warn_if_constant: bool = True
) -> Scan:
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
        count = filler.fill(voxels := voxels.copy(), first)
        source.warn(
            f"holds {count:,} voxels that are NaN or infinite. NaN becomes background, and an "
            "infinity the channel's lowest or highest finite value."
        )
    for index, channel in enumerate(voxels):
        if warn_if_constant and _is_constant(channel):
            where = f" in channel {index}" if len(voxels) > 1 else ""
            cause = f"is constant{where}: every voxel is {channel.flat[0]:g}"
            source.warn(f"{cause}. Check the export.")
    return replace(scan, voxels=voxels)


def _is_finite(voxels: np.ndarray) -> bool:
    flat = voxels.ravel(order="K")
    return all(np.isfinite(flat[i : i + _CHUNK]).all() for i in range(0, flat.size, _CHUNK))


def _is_constant(voxels: np.ndarray) -> bool:
    """Nearly always, the middle slice or a sparse sample settles it."""
    parts = voxels[len(voxels) // 2], voxels[::5, ::7, ::11], voxels
    return all(part.min() == part.max() for part in parts)


def is_blended(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether a mask of whole numbers has come to hold fractions."""
    return bool((after != np.rint(after)).any() and (before == np.rint(before)).all())
