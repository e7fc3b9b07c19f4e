"""A case's label and prediction drawn on its scan, with NumPy alone."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segloader._core.palette import Colour
from segloader.cache.store import Store
from segloader.cases.case import Case, as_read, label_files
from segloader.decoding.decode import Decoded, decode
from segloader.decoding.options import DecodeOptions
from segloader.decoding.preprocess import Preprocess
from segloader.errors import DataWarning
from segloader.images.formats import READ, ending_of
from segloader.images.geometry import oriented
from segloader.images.grid import Grid
from segloader.images.resampling import onto_grid
from segloader.images.scan import Reader, Scan
from segloader.inference.predict.models import looked_up, painting_order
from segloader.inference.predict.outputs import find_prediction
from segloader.inference.scores.scoring import Scorer
from segloader.profiling.report.patches import GAP, IGNORED, legend_of, tile
from segloader.spec.normalisers import CT, Window
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import anchors, decoding_of, listed_for

SIDE = 360  # pixels along a slice's longer side
_COLUMNS = 3
_MOST_CHANNELS = 6
_PLANES = ("axial", "coronal", "sagittal")
_ANY_SIZE = 2**62  # the case has been predicted, so its size is no mistake


class Overlay(NamedTuple):
    """RGB `pixels`, each tile's left, top and caption, and the colours of the classes shown."""

    pixels: np.ndarray
    captions: list[tuple[int, int, str]]
    colours: list[tuple[str, Colour]]


class Shown(NamedTuple):
    """An image (c, z, y, x) and classes (z, y, x) on `grid`, whose axes are in LPS order.

    `windows` has the intensities of black and white for each channel, where the spec gives them.
    """

    image: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    grid: Grid
    channels: dict[int, str]  # those that the case has
    windows: dict[int, tuple[float, float]]
    in_colour: bool
    is_placed: bool  # whether it is known how the patient lies


def read_shown(
    case: Case, spec: PatchSpec, folder: Path, reader: Reader | None, preprocess: Preprocess
) -> Shown:
    """The scan as its file has it, which is where predictions lie and are scored."""
    recipe = DecodeOptions(None, None, True, _ANY_SIZE, reader, **decoding_of(spec))
    recipe = replace(recipe, smoothing=None)
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # the loaders gave them
        case, scorer = listed_for(spec, [case], "zero").cases[0], Scorer(spec, None)
        decoded = decode(case, recipe)
        grid, ndim = decoded.file_grid, decoded.file_ndim
        path = find_prediction(as_read(case, by_reader=decoded.by_reader), folder)
        prediction = scorer.read(path, case, grid, ndim, recipe, decoded.segments)
        label = None
        if decoded.label is not None and preprocess:  # which may give the label other values
            options = vars(replace(recipe, preprocess=preprocess, orientation=spec.orientation))
            store = Store(listed_for(spec, [case], "zero"), cache=False, **options)
            label = scorer.truth(store, 0, anchors(store)[0])
        elif decoded.label is not None:
            label = scorer.classes(Scan(decoded.label[None], grid), label_files(case)[0])
    image, label, prediction = (
        oriented(Scan(voxels, grid), "LPS")
        for voxels in (decoded.image, _on(label, grid), _on(prediction, grid))
    )
    ending = ending_of(case.images[0].name)
    is_array = ending is not None and (READ[ending].picture or READ[ending].name == "NumPy")
    in_colour = len(case.images) == 1 and _is_colour(decoded)
    return Shown(
        image.voxels,
        label.voxels[0],
        prediction.voxels[0],
        image.grid,
        {0: "scan"} if in_colour else _channels(spec, decoded),
        {} if preprocess else _windows(spec, len(decoded.image)),
        in_colour,
        not is_array,
    )


def overlay(shown: Shown, spec: PatchSpec) -> Overlay:
    """The label above the prediction in three planes; for a 2D image, side by side.

    Each slice is the one with the most foreground, where mistakes count twice. Several channels
    are shown below, bare.
    """
    names, colours = legend_of(spec)
    palette, table = np.array(list(colours.values())), _drawn_as(spec)
    label, prediction = (looked_up(each, table) for each in (shown.label, shown.prediction))
    is_flat = shown.grid.shape[0] == 1
    axes = [0] if is_flat else [0, 1, 2]
    places = _places(label, prediction)
    seen: set[int] = set()

    def drawn(channel: int, axis: int, classes: np.ndarray | None) -> np.ndarray:
        image = shown.image if shown.in_colour else shown.image[channel : channel + 1]
        pixels = np.stack([_cut(one, shown.grid, axis, places[axis]) for one in image], -1)
        marks = np.zeros(pixels.shape[:2], np.int32)
        if classes is not None:
            marks[...] = _cut(classes, shown.grid, axis, places[axis])
            seen.update(np.unique(marks).tolist())
        spacing = shown.grid.spacing[:axis] + shown.grid.spacing[axis + 1 :]
        window = _window(shown, channel, [places[n] for n in axes])
        return tile(pixels.astype(np.float32), marks, spacing, *window, palette, SIDE)

    first, *others = shown.channels
    planes = [f", {name}" for name in (_PLANES if shown.is_placed else ("yx", "zx", "zy"))]
    tiles = [(shown.channels[first] if others else "scan", drawn(first, 0, None))] * is_flat
    tiles += [
        (title + planes[axis] * (not is_flat), drawn(first, axis, classes))
        for title, classes in (("label", label), ("prediction", prediction))
        for axis in axes
    ]
    if others:
        bare = (others if is_flat else [first, *others])[:_MOST_CHANNELS]
        tiles += [(shown.channels[channel], drawn(channel, 0, None)) for channel in bare]
    return Overlay(*_arranged(tiles), [(names[n], colours[n]) for n in names if n and n in seen])


def _on(scan: Scan | None, grid: Grid) -> np.ndarray:
    if scan is not None and scan.grid == grid:
        return scan.voxels
    voxels = None if scan is None else onto_grid(scan, grid, label=True)
    return np.zeros((1, *grid.shape), np.uint8) if voxels is None else voxels


def _is_colour(decoded: Decoded) -> bool:
    image = decoded.image
    is_deep = image.dtype == np.uint16 and decoded.file_ndim == 2
    return image.shape[:2] == (3, 1) and (image.dtype == np.uint8 or is_deep)


def _channels(spec: PatchSpec, decoded: Decoded) -> dict[int, str]:
    count = len(decoded.image)
    names = spec.channel_names or ()
    if len(names) != count:
        names = [f"channel {number}" for number in range(count)]
    return {n: name for n, name in enumerate(names) if n not in decoded.absent}


def _windows(spec: PatchSpec, count: int) -> dict[int, tuple[float, float]]:
    """What the model sees of a CT scan, as its whole range leaves soft tissue a flat grey."""
    each = spec.normalize if isinstance(spec.normalize, Sequence) else [spec.normalize] * count
    return {
        channel: (one.low, one.high)
        for channel, one in enumerate(each)
        if isinstance(one, CT | Window) and one.low is not None and one.high is not None
    }


def _window(shown: Shown, channel: int, places: Sequence[int]) -> tuple[float, float]:
    if shown.in_colour:
        return 0, max(255, float(shown.image.max()))
    if channel in shown.windows:
        return shown.windows[channel]
    slices = [_cut(shown.image[channel], shown.grid, *where) for where in enumerate(places)]
    values = np.concatenate([one.ravel() for one in slices])
    inside = values[values > values.min()]  # an empty background would make all else too bright
    low = float(np.percentile(values, 0.5))
    high = float(np.percentile(inside, 99.5)) if inside.size else low
    return (low, high) if low < high else (float(values.min()), float(values.max()))


def _drawn_as(spec: PatchSpec) -> np.ndarray:
    """For each class, and last the ignore label, its number in `legend_of`."""
    table = np.array([*range(spec.num_classes), IGNORED], np.int16)
    if spec.regions:
        table[:-1] = 0
        for channel, _ in painting_order(spec.regions):
            table[list(spec.regions[channel])] = channel + 1
    return table


def _places(label: np.ndarray, prediction: np.ndarray) -> list[int]:
    """The slice to show along each axis; the middle one if all are empty."""
    counts = [np.zeros(size, np.int64) for size in label.shape]
    for z, (theirs, ours) in enumerate(zip(label, prediction, strict=True)):
        interest = ((theirs > 0) | (ours > 0)).astype(np.uint8) + (theirs != ours)
        interest[theirs == IGNORED] = 0
        rows = interest.sum(axis=1, dtype=np.int64)
        counts[0][z] = rows.sum()
        counts[1] += rows
        counts[2] += interest.sum(axis=0, dtype=np.int64)
    return [int(each.argmax()) if each.any() else len(each) // 2 for each in counts]


def _cut(voxels: np.ndarray, grid: Grid, axis: int, place: int) -> np.ndarray:
    """A slice with the head up, or else the front."""
    rows = 0 if axis else 1
    return np.moveaxis(voxels, axis, 0)[place][:: -1 if grid.direction[0][rows] > 0.7 else 1]


def _arranged(tiles: list[tuple[str, np.ndarray]]) -> tuple[np.ndarray, list[tuple[int, int, str]]]:
    """Each tile in the middle of a black cell, below a strip for its caption."""
    strip, rows, captions, top = SIDE // 14, [], [], 0
    for start in range(0, len(tiles), _COLUMNS):
        own = tiles[start : start + _COLUMNS]
        height = max(len(pixels) for _, pixels in own)
        row = np.full((strip + height + GAP, _COLUMNS * (SIDE + GAP) - GAP, 3), 255, np.uint8)
        for column, (caption, pixels) in enumerate(own):
            left = column * (SIDE + GAP)
            row[:-GAP, left : left + SIDE] = 0
            y, x = strip + (height - len(pixels)) // 2, left + (SIDE - pixels.shape[1]) // 2
            row[y : y + len(pixels), x : x + pixels.shape[1]] = pixels
            captions.append((left, top, caption))
        rows.append(row)
        top += len(row)
    return np.concatenate(rows), captions
