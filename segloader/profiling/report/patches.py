"""A grid of patches with their labels drawn on, made with NumPy alone."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from segloader._core.checks import one_of, whole
from segloader._core.palette import Colour, class_colour, completed
from segloader.loaders.base import Loader, reader_of
from segloader.loaders.planners import SlidingWindows
from segloader.profiling.sources.loaders import kind_of
from segloader.spec.lattice import lattice_for
from segloader.spec.patch_spec import PatchSpec, segments_of
from segloader.spec.stores import curves_of

IGNORED = -1
TILE = 160  # pixels along a tile's longer side, unless the slice has more voxels
GAP = 4
_SAMPLES = 50_000  # voxels kept from each patch for the histograms
_IGNORED_COLOUR, _BACKGROUND_COLOUR = (140, 89, 191), (115, 115, 115)


class Mosaic(NamedTuple):
    pixels: np.ndarray
    captions: list[tuple[int, int, str]]  # a tile's left and top, and its case
    intensities: np.ndarray  # (voxels, channels)
    shares: dict[int, float]  # of all voxels, by class or region; empty without labels
    names: dict[int, str]  # of the same classes or regions
    colours: dict[int, Colour]
    in_colour: bool


class _Patch(NamedTuple):
    case: str
    spacing: tuple[float, ...]
    image: np.ndarray
    classes: np.ndarray | None
    counts: dict[int, int]


def preview_grid(
    loader: Loader, *, count: int = 12, start: int = 0, channel: int = 0, axis: str = "z"
) -> np.ndarray:
    """Draw a loader's patches with their labels, as uint8 RGB `(height, width, 3)`.

    This is the grid of `preview`, with the same arguments. For TensorBoard, pass `grid[None]` to
    `tf.summary.image`.
    """
    return mosaic(loader, count, start, channel, axis).pixels


def mosaic(
    loader: Loader, count: int, start: int, channel: int, axis: str, columns: int | None = None
) -> Mosaic:
    kind, spec = kind_of(loader), loader.spec
    count, start = whole("count", count), whole("start", start, 0)
    one_of("axis", axis, ("z", "y", "x") if spec.ndim == 3 else ("z",))
    slices = 2 * spec.context + 1
    channels = loader.image_shape[-1] // slices
    if whole("channel", channel, 0) >= channels:
        raise ValueError(f"channel must be from 0 to {channels - 1}, not {channel}")

    in_colour, (names, colours) = channel == 0 and is_colour(loader), legend_of(spec)
    views, samples, cases, rng = [], [], [], np.random.default_rng(0)
    counts: Counter[int] = Counter()
    source = _windows(loader, start) if kind == "test" else _labelled(loader, kind, start)
    for patch in itertools.islice(source, count):
        image = patch.image[..., spec.context :: slices]
        voxels = image.reshape(-1, channels)
        few = len(voxels) <= _SAMPLES
        samples.append(voxels.copy() if few else voxels[rng.integers(len(voxels), size=_SAMPLES)])
        shown = _as_in_file(loader, patch.case, image) if in_colour else image[..., [channel]]
        views.append(_view(shown, patch.classes, patch.spacing, "zyx".index(axis)))
        cases.append(patch.case)
        counts.update(patch.counts)
    if not views:
        raise ValueError(f"start is {start}, but the loader has no patch of that number")

    intensities = np.concatenate(samples)
    low, high = np.percentile(intensities[:, channel], [0.5, 99.5])
    if low == high:
        low, high = intensities[:, channel].min(), intensities[:, channel].max()
    if in_colour:
        low, high = 0, 1
    pictures = np.concatenate([view[0].reshape(-1, 3) for view in views]) if in_colour else None
    colours = showing_on(pictures, colours)
    palette = np.array(list(colours.values()))
    tiles = [tile(*view, float(low), float(high), palette) for view in views]
    pixels, captions = arranged(tiles, cases, columns or math.ceil(math.sqrt(len(tiles))))
    total = len(tiles) * math.prod(spec.shape)
    shares = {number: found / total for number, found in counts.items()}
    return Mosaic(pixels, captions, intensities, shares, names, colours, in_colour)


def arranged(
    tiles: list[np.ndarray], titles: list[str], columns: int
) -> tuple[np.ndarray, list[tuple[int, int, str]]]:
    """The tiles as one picture, and each one's left, top and title."""
    height, width = (max(one.shape[n] for one in tiles) + GAP for n in (0, 1))
    rows, columns = -(-len(tiles) // columns), min(columns, len(tiles))
    pixels = np.full((rows * height - GAP, columns * width - GAP, 3), 255, np.uint8)
    captions = []
    for place, (one, title) in enumerate(zip(tiles, titles, strict=True)):
        top, left = place // columns * height, place % columns * width
        pixels[top : top + one.shape[0], left : left + one.shape[1]] = one
        captions.append((left, top, title))
    return pixels, captions


def legend_of(spec: PatchSpec) -> tuple[dict[int, str], dict[int, Colour]]:
    """The name and colour of each class or region, in order from `IGNORED` up."""
    segments = segments_of(spec)
    names = [(spec.class_names or ["background"])[0], *(str(each.name) for each in segments)]
    own = [each.colour for each in segments]
    if spec.regions:
        names[1:] = [" + ".join(names[n] for n in region) for region in spec.regions]
        own = [None] * len(spec.regions)
    colours = dict(enumerate([_IGNORED_COLOUR, _BACKGROUND_COLOUR, *completed(own)], IGNORED))
    return dict(enumerate(["ignored", *names], IGNORED)), colours


def showing_on(picture: np.ndarray | None, colours: dict[int, Colour]) -> dict[int, Colour]:
    """The classes' colours, with others for those that are near a tenth of the picture's.

    `picture` has red, green and blue from 0 to 1, and None stands for any grey one.
    """
    pixels = np.linspace((0, 0, 0), (1, 1, 1)) if picture is None else picture.reshape(-1, 3)
    pixels, least = 255 * pixels[:: -(-len(pixels) // 2000)], 55 if picture is None else 110

    def distance(colour: Colour) -> float:
        return float(np.percentile(np.linalg.norm(pixels - colour, axis=1), 10))

    hidden = [number for number, one in colours.items() if number > 0 and distance(one) < least]
    free = {*map(class_colour, range(1, len(colours) + len(hidden) + 5))} - {*colours.values()}
    return colours | dict(zip(hidden, sorted(free, key=distance, reverse=True), strict=False))


def is_colour(loader: Loader) -> bool:
    """Whether each case is one flat picture, or one slice, of red, green and blue."""
    store = reader_of(loader).store
    is_smoothed = store.options.smoothing is not None  # which makes floats of any type
    return all(
        len(case.images) == 1
        and (summary.channels, summary.file_grid.shape[0]) == (3, 1)
        and (
            summary.dtype == np.uint8
            or (summary.file_ndim == 2 and (summary.dtype == np.uint16 or is_smoothed))
        )
        for case, summary in zip(store.cases, store.summaries, strict=True)
    )


def _as_in_file(loader: Loader, name: str, image: np.ndarray) -> np.ndarray:
    """From 0 to 1, with the normalisation undone: it treats each colour in its own way."""
    store = reader_of(loader).store
    case = next(number for number, each in enumerate(store.cases) if each.id == name)
    planes = [
        np.interp(plane, curve.knots[1], curve.knots[0])
        if curve.knots
        else plane / (curve.scale or 1) + curve.shift
        for plane, curve in zip(
            np.moveaxis(image, -1, 0), curves_of(loader.spec, store, case), strict=True
        )
    ]
    return np.stack(planes, axis=-1) / max(255, *store.summaries[case].maximum)


def _labelled(loader: Any, kind: str, start: int) -> Iterator[_Patch]:
    spec = loader.spec
    for number in itertools.count(start) if kind == "train" else range(start, len(loader)):
        image, *rest = loader[number]
        label, *weights = map(_finest, rest)
        if spec.regions:  # later regions lie on top, as a tumour's core does on the whole
            classes = (label * np.arange(1, label.shape[-1] + 1)).max(axis=-1).astype(np.int32)
        else:
            classes = (label if spec.labels == "sparse" else label.argmax(-1)).astype(np.int32)
        if weights:
            weight = weights[0].max(-1) if weights[0].ndim > classes.ndim else weights[0]
            classes[np.broadcast_to(weight == 0, classes.shape)] = IGNORED
        found = np.bincount(classes.ravel() + 1, minlength=spec.num_classes + 1)
        if spec.regions:
            found = np.append(found[:2], np.count_nonzero(label.reshape(classes.size, -1), axis=0))
        counts = {n: int(size) for n, size in enumerate(found, IGNORED) if weights or n != IGNORED}
        plan = loader.plan(number)
        yield _Patch(plan.case, plan.spacing, image, classes, counts)


def _finest(y: Any) -> np.ndarray:
    """The full-size label, or its weights, among a model's further outputs."""
    return y["label"] if isinstance(y, Mapping) else y[0] if isinstance(y, tuple) else y


def _windows(loader: Loader, start: int) -> Iterator[_Patch]:
    spec, reader = loader.spec, reader_of(loader)
    for index, summary in enumerate(reader.store.summaries):
        numbers = cast(SlidingWindows, reader.planner).numbers(index)
        lattice = lattice_for(spec, summary.grid)
        spacing = tuple(np.multiply(lattice.step, lattice.voxel_size))[-spec.ndim :]
        for number in numbers[start:]:
            image = reader.engine.to_numpy(reader.read([number])[0])[0]
            yield _Patch(loader.cases[index].id, spacing, image, None, {})
        start = max(start - len(numbers), 0)


def _view(
    image: np.ndarray, classes: np.ndarray | None, spacing: tuple[float, ...], axis: int
) -> tuple[np.ndarray, np.ndarray, tuple[float, ...]]:
    """The slice with the most classes, and of those the most foreground; else the middle one."""
    if classes is None:
        classes = np.zeros(image.shape[:-1], np.int32)
    if classes.ndim == 2:
        return image.copy(), classes, spacing
    image, classes = np.moveaxis(image, axis, 0), np.moveaxis(classes, axis, 0)

    def interest(n: int) -> tuple[int, int, int]:
        inside = classes[n][classes[n] > 0]
        return len(np.unique(inside)), inside.size, -abs(n - len(image) // 2)

    best, up = max(range(len(image)), key=interest), -1 if axis else 1  # z runs up the page
    in_plane = spacing[:axis] + spacing[axis + 1 :]
    return image[best, ::up].copy(), classes[best, ::up].copy(), in_plane


def tile(
    image: np.ndarray,
    classes: np.ndarray,
    spacing: tuple[float, ...],
    low: float,
    high: float,
    palette: np.ndarray,
    side: int | None = None,
) -> np.ndarray:
    """The slice in its true proportions, with each class tinted and outlined.

    `palette` starts at `IGNORED`, and `side` is the number of pixels along the longer side.
    """
    extent = np.multiply(classes.shape, spacing)
    side = side or max(TILE, *classes.shape)
    size = np.maximum(np.rint(extent / extent.max() * side), 1).astype(int)
    nearest = np.ix_(
        *((2 * np.arange(n) + 1) * m // (2 * n) for n, m in zip(size, classes.shape, strict=True))
    )
    shades, classes = np.clip((image[nearest] - low) / (high - low or 1), 0, 1), classes[nearest]
    around = np.pad(classes, 1, mode="edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    edge = (np.stack(neighbours) != classes).any(axis=0)
    opacity = (np.where(edge, 1, 0.25) * (classes != 0))[..., None]
    return np.rint(255 * shades * (1 - opacity) + palette[classes + 1] * opacity).astype(np.uint8)
