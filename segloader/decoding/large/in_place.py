"""Which cases are read in place, at which level, and how their files lie on one another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from segloader._core.files import settled_stamp
from segloader._core.urls import Unreachable
from segloader.cases.case import Case, image_columns, label_files
from segloader.decoding.alignment import carried, corners_of, covering, with_listed_spacing
from segloader.decoding.labels.reading import read_label
from segloader.decoding.labels.values import Label
from segloader.decoding.large.views import Aligned, LabelFile
from segloader.decoding.options import DecodeOptions, naming_for
from segloader.errors import DataError
from segloader.images.geometry import NEARLY, oriented, sizes
from segloader.images.grid import Grid
from segloader.images.large import is_container, open_pyramid
from segloader.images.large.chunked import LARGE, Chunked, Pyramid
from segloader.images.scan import Scan, Source

_ROUNDED = 1.01  # levels' sizes are rounded, so their spacings are a little off
_HELD = 2**28  # bytes of a label that is read whole beside a large image


class _Unsuited(Exception):
    """The case can only be decoded whole. The message is a clause on why, and the way out."""


@dataclass(frozen=True)
class InPlace:
    """A case's arrays on the oriented `grid` of one `level`. Only their headers have been read.

    `files` has an entry for each image column, and `sources` one for each file that is there.
    """

    options: DecodeOptions
    header: Scan
    level: int
    grid: Grid
    files: list[Aligned | None]
    sources: list[Source]
    label: Label | None = None
    label_file: LabelFile | None = None


def in_place(case: Case, options: DecodeOptions) -> InPlace | None:
    """None for a case that is decoded whole: its first image is neither large nor a pyramid."""
    source = Source(case.images[0], options.max_voxels)
    try:
        pyramid = open_pyramid(source)
    except Unreachable:
        raise
    except DataError:  # decoding says so, with what else is wrong, unless a reader takes the file
        return None
    if pyramid is None:
        return None
    size = pyramid.levels[0].size
    is_too_large = size > options.max_voxels
    if not is_too_large and (options.reader or (size <= LARGE and len(pyramid.levels) == 1)):
        return None
    try:
        return _opened(case, options, source, pyramid)
    except _Unsuited as cause:
        if not is_too_large:
            return None
        raise source.error(
            f"has {size:,} voxels, more than the limit of {options.max_voxels:,}, so it is read "
            f"by region. But {cause}."
        ) from None


def _opened(case: Case, options: DecodeOptions, source: Source, pyramid: Pyramid) -> InPlace:
    if options.preprocess:
        raise _Unsuited("preprocess needs it whole. Apply that beforehand, or use augment's steps")
    first = with_listed_spacing(pyramid.header, source, case)
    sources, channels = [source], [pyramid]
    for path in case.images[1:]:
        sources.append(Source(path, options.max_voxels))
        if (other := open_pyramid(sources[-1], partner=True)) is None:
            raise _Unsuited(f"{path} cannot be. Save it as Zarr, HDF5 or tiled TIFF")
        if sorted(other.header.grid.shape) != sorted(first.grid.shape):
            raise _Unsuited(f"{path} has another size. Save all channels on one grid")
        channels.append(other)
    grids = [_level_grids(pyramid, first.grid)]
    for other, own in zip(channels[1:], sources[1:], strict=True):
        grids.append(_level_grids(other, _laid_on(first, other.header, own, any_size=False)))
    shapes = [[sorted(grid.shape) for grid in levels] for levels in grids]
    shared = [n for n, shape in enumerate(shapes[0]) if all(shape in own for own in shapes)]
    upright = [_oriented(grid, options.orientation) for grid in grids[0]]
    factors = options.shrinking.factors(upright[0]) if options.shrinking else 1
    wanted = np.multiply(upright[0].spacing, factors)
    level = shared[_coarsest([upright[n].spacing for n in shared], wanted)]
    grid, aligned = upright[level], []
    for one, levels, own_shapes in zip(channels, grids, shapes, strict=True):
        at = own_shapes.index(shapes[0][level])
        aligned.append(Aligned(one.levels[at], levels[at], grid))
    files = [aligned.pop(0) if path else None for path in image_columns(case)]
    label = _label(case, options, first, source, grid) if label_files(case) else ()
    return InPlace(options, first, level, grid, files, sources, *label)


def _label(
    case: Case, options: DecodeOptions, first: Scan, image: Source, grid: Grid
) -> tuple[Label, LabelFile]:
    source, naming = (
        Source(label_files(case)[0], options.max_voxels, True),
        naming_for(options, case),
    )
    source.onto, binary = first, None
    pyramid = open_pyramid(source, partner=True) if case.label else None
    if pyramid and (len(pyramid.levels[0]) > 1 or pyramid.header.lossy or naming.colours):
        if pyramid.levels[0].size > _HELD:
            cause = f"{source.path} is too large to be matched by colour, or has JPEG compression"
            raise _Unsuited(f"{cause}. Save it as one channel of class numbers, without loss")
        pyramid = None
    if pyramid is None:
        whole = _Whole(case, options, first, image.title)
        label, pyramid = whole.label, Pyramid(whole.label.scan, (whole,))
    else:
        label = Label(pyramid.header, source)
        if naming.white is not None and pyramid.header.white:
            binary = pyramid.header.white, naming.background, naming.white
    laid = _laid_on(first, label.scan, label.source, any_size=options.resample)
    grids = _level_grids(pyramid, laid)
    steps = [1 / np.abs(np.linalg.solve(one.affine, grid.affine))[:3, :3].max(0) for one in grids]
    at = _coarsest([np.where(np.equal(grid.shape, 1), 1, own) for own in steps], np.ones(3))
    return label, LabelFile(label.source, Aligned(pyramid.levels[at], grids[at], grid), binary)


class _Whole(Chunked):
    """A label of any other kind, as one chunk that is decoded again whenever it is needed."""

    def __init__(self, case: Case, options: DecodeOptions, onto: Scan, name: str) -> None:
        self._arguments, path = (case, options, onto, name), label_files(case)[0]
        seen, label = settled_stamp(path), self._decoded()
        voxels, source = label.scan.voxels, label.source
        if voxels.nbytes > _HELD:
            raise _Unsuited(f"{source.title} cannot be. Save it as Zarr, HDF5 or tiled TIFF")
        source.companions[str(path)] = seen
        super().__init__(source, path, voxels.shape, voxels.shape, voxels.dtype)
        self.grid = label.scan.grid
        source = Source(source.path, source.max_voxels, True, source.warnings, source.companions)
        self.label = replace(label, scan=label.scan.holding(voxels[:, :0].copy()), source=source)

    def _decoded(self) -> Label:
        return read_label(*self._arguments, fit=False)

    def _read(self, handle: Any, box: Sequence[slice]) -> np.ndarray:
        return self._decoded().scan.voxels


def _coarsest(spacings: Sequence[Any], wanted: np.ndarray) -> int:
    """The nearest level that is no coarser than `wanted`, or than the first where that is."""
    limit = np.maximum(wanted, spacings[0]) * _ROUNDED
    fitting = [n for n, spacing in enumerate(spacings) if (np.array(spacing) <= limit).all()]
    return max(fitting, key=lambda n: np.prod(spacings[n]))


def _oriented(grid: Grid, orientation: str | None) -> Grid:
    return oriented(Scan(np.broadcast_to(np.uint8(0), (1, *grid.shape)), grid), orientation).grid


def _level_grids(pyramid: Pyramid, first: Grid) -> list[Grid]:
    """Where the levels lie once the finest lies at `first`."""
    return [first, *(carried(one.grid, pyramid.header.grid, first) for one in pyramid.levels[1:])]


def _laid_on(first: Scan, other: Scan, source: Source, *, any_size: bool) -> Grid:
    """The grid of another file in the first image's space. It must cover the same box."""
    shape, own = np.array(first.grid.shape), np.array(other.grid.shape)
    if first.placed and other.placed:
        grid, corners = other.grid, corners_of(other.grid, first.grid)
        step = np.abs(np.linalg.solve(first.grid.affine, grid.affine))[:3, :3].max(axis=1)
        off = np.maximum(abs(corners.min(axis=0)), abs(corners.max(axis=0) - shape))
        off = np.maximum(off, np.minimum(abs(corners), abs(corners - shape)).max(axis=0))
        limit = NEARLY if sorted(own) == sorted(shape) else np.maximum(step, 1) * 1.5
        fits = (off <= limit)[shape > 1].all()
    else:  # it covers whatever the image covers, if it is a scaled copy
        grid, factor = covering(other.grid.shape, first.grid), max(shape[1:]) / max(own[1:])
        is_scaled = abs(own * factor - shape) <= 2 * max(factor, 1)
        is_scaled[0] = own[0] == shape[0] or (is_scaled[0] and min(own[0], shape[0]) > 1)
        is_stated = other.has_spacing == first.has_spacing and other.grid != Grid(own)
        if is_stated and is_container(source.path):  # then its voxel size tells a crop from a copy
            is_scaled &= (shape == 1) | np.isclose(other.grid.spacing, grid.spacing, 0.25, 0)
        fits = any_size or (own == shape).all() or (is_scaled.all() and abs(np.log2(factor)) > 0.9)
    if not fits:
        raise _Unsuited(
            f"{source.title} does not cover the same box: it has {_extent(other)}, and the image "
            f"{_extent(first)}. Check that they belong together"
        )
    return grid


def _extent(scan: Scan) -> str:
    grid = scan.grid
    place = f" of {sizes(grid.spacing)}{' mm' * scan.has_spacing} from {sizes(grid.origin)}"
    return f"{sizes(grid.shape)} voxels{place * (scan.placed or grid != Grid(grid.shape))}"
