"""Tiled and pyramidal TIFF, with OME-TIFF and Aperio's SVS."""

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPageSeries

from segloader._core.files import settled_stamp
from segloader.images.formats import picture
from segloader.images.formats.tiff import JPEG, opened, with_spacing
from segloader.images.grid import Grid
from segloader.images.large.chunked import Chunked, Index, Pyramid, header_of, read_range
from segloader.images.scan import DamageError, Source, parsing


def open_tiles(source: Source, least: int, *, strips: bool) -> Pyramid | None:
    """None for a TIFF that is better read whole: one level of at most `least` values, say."""
    with ExitStack() as stack:
        try:
            tiff = stack.enter_context(opened(source.path))
            with parsing():
                if not (strips or tiff.pages.first.is_tiled):
                    return None
                series = tiff.series[0]
        except (DamageError, OSError):  # reading it whole will say why
            return None
        if len(series.levels) == 1 and series.size <= least and not tiff.is_svs:
            return None
        if cause := _obstacle(source, tiff, series):
            if series.size <= source.max_voxels:
                return None
            raise source.error(
                f"is too large to read whole, and cannot be read by region as {cause}. Save it as "
                "one upright image, in grey or RGB."
            )
        source.companions[str(source.path)] = settled_stamp(source.path)
        levels = [_Level(source, level, n) for n, level in enumerate(series.levels)]
        first, page = levels[0], series.keyframe
        is_picture = first.shape[1] == 1 and first.dtype.kind == "u"
        white = (2 ** int(np.max(page.bitspersample)) - 1) * is_picture
        header = header_of(first, lossy=page.compression in JPEG, white=white)
        if mpp := tiff.is_svs and re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description):
            if (step := float(mpp[1].replace(",", ".")) / 1000) > 0:
                grid = Grid(first.shape[1:], (1, step, step))
                header = replace(header, grid=grid, has_spacing=True)
        else:
            header = with_spacing(source, tiff, page, header, has_z=first.shape[1] > 1)
    for level in levels:  # each covers the same area
        ratio, spacing = np.divide(first.shape[1:], level.shape[1:]), header.grid.spacing
        level.grid = Grid(level.shape[1:], ratio * spacing, (ratio - 1) / 2 * spacing)
    return Pyramid(header, tuple(one for one in levels if len(one) == len(first)))


def _planes(series: TiffPageSeries) -> dict[str, int]:
    """The length of each axis along which its pages lie. One that has no meaning is z."""
    own, axes = series.keyframe.axes, zip(series.axes, series.shape, strict=True)
    found = [(name, size) for name, size in axes if name not in own and size > 1]
    return {"Z" if name in "QI" else name: size for name, size in found}


def _obstacle(source: Source, tiff: TiffFile, series: TiffPageSeries) -> str | None:
    page, planes = series.keyframe, _planes(series)
    is_indexed = page.photometric == PHOTOMETRIC.PALETTE and (source.is_label or tiff.is_ome)
    is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression in JPEG
    if not (page.photometric in range(3) or is_indexed or is_jpeg):
        return "it has colours of another kind"
    if page.tags.valueof("Orientation", 1) in range(2, 9):
        return "it has an orientation tag"
    if set(planes) - set("CZ") or page.imagedepth > 1 or math.prod(planes.values()) != len(series):
        return f"it has the axes {series.axes}"
    if any(one is None or one.parent is not tiff for one in series):
        return "some of its planes are missing, or in other files"
    if any(one.size >= series.size for one in tiff.series[1:]):
        return "it holds several images"
    return None


class _Level(Chunked):
    """Its channels are the samples of each plane along C in turn, without an alpha channel."""

    def __init__(self, source: Source, series: Any, number: int) -> None:
        page, planes = series.keyframe, _planes(series)
        self._number, self._is_planar = number, page.shaped[0] > 1
        has_alpha = page.samplesperpixel in (2, 4) and page.extrasamples in ((1,), (2,))
        self._samples = page.samplesperpixel - has_alpha
        order = np.arange(len(series)).reshape(list(planes.values()))
        order = order.T if list(planes) == ["Z", "C"] else order
        self._pages = order.reshape(planes.get("C", 1), planes.get("Z", 1))
        channels, slices = self._pages.shape
        shape = channels * self._samples, slices, page.imagelength, page.imagewidth
        tile = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, shape[3])
        chunks = 1 if self._is_planar else self._samples, 1, *tile
        super().__init__(source, source.path, shape, chunks, np.dtype(page.dtype), page.nodata)
        for one in series:
            starts, lengths = one.dataoffsets, one.databytecounts
            if not len(starts) == len(lengths) >= math.prod(page.chunked) or not any(lengths):
                raise DamageError("a page does not say where all its pixels are")
            if (last := max(starts)) + lengths[starts.index(last)] > one.parent.filehandle.size:
                raise DamageError

    def _open(self) -> Any:
        """A function that decodes a tile, and where each page's tiles lie. No file stays open."""
        with opened(self.path) as tiff:
            series: Any = tiff.series[0].levels[self._number]
            return [
                (page.keyframe.decode, page.jpegtables, page.keyframe.compression in JPEG, places)
                for page in series
                for places in [np.array([page.dataoffsets, page.databytecounts], np.int64).T]
            ]

    def _tile(self, index: Sequence[int]) -> tuple[int, int]:
        """The numbers of a chunk's page, and of its tile there."""
        c, z, y, x = index
        plane, sample = divmod(c, self._samples) if self._is_planar else (c, 0)
        return self._pages[plane, z], (sample * self.counts[2] + y) * self.counts[3] + x

    def _read(self, handle: Any, box: Sequence[slice]) -> np.ndarray:
        page, tile = self._tile([side.start // n for side, n in zip(box, self.chunks, strict=True)])
        decode, tables, is_jpeg, places = handle[page]
        start, length = places[tile].tolist()
        samples, _, rows, columns = shape = [side.stop - side.start for side in box]
        if not length:
            return np.full(shape, self.fill)

        def decoded(data: bytes) -> np.ndarray:
            return decode(data, tile, jpegtables=tables)[0]

        data = read_range(self.path, start, start + length)
        pixels = picture.whole_jpeg(data, decoded) if is_jpeg else decoded(data)
        return np.moveaxis(pixels[:, :rows, :columns, :samples], -1, 0)

    def stored(self) -> set[Index]:
        lengths = [places[:, 1] for *_, places in self._opened()]
        tiles = ((index, self._tile(index)) for index in np.ndindex(self.counts))
        return {index for index, (page, tile) in tiles if lengths[page][tile]}
