"""From a label file's voxels, segments or colours to one layer of whole numbers."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from segloader._core.checks import some
from segloader.decoding.alignment import box_round
from segloader.decoding.integers import smallest_type, whole_numbers
from segloader.decoding.names import (
    BLACK,
    LabelSegment,
    Naming,
    colours_to_pass,
    names_to_pass,
    plain,
)
from segloader.images.scan import Colour, Scan, Segment, Source

_MOST_COLOURS = 64  # in a mask whose colours nobody has listed
BINARY, SOFT, BLURRED = "binary", "soft", "blurred"


@dataclass(frozen=True)
class Label:
    """A label of one layer, whose names and colours have become their classes' values.

    Attributes:
        scan: Its voxels and grid.
        source: Holds the warnings and companion files of all of its files.
        found: The segments that its files name or colour.
        unresolved: Why its values mean nothing without a spec's names or colours, if so.
        shades: For a picture, `BINARY` if it is black and white, `SOFT` if it also has greys
            along its edges, and `BLURRED` if it has smoothed edges between other greys.
    """

    scan: Scan
    source: Source
    found: tuple[LabelSegment, ...] = ()
    unresolved: str | None = None
    shades: str = ""


def as_one_layer(scan: Scan, source: Source, naming: Naming) -> Label:
    """The label that a single file holds."""
    if any(segment.name is not None for segment in scan.segments):
        return _by_name(scan, source, naming)
    shades, white = black_and_white(scan, source)
    if naming.white is not None and scan.white:
        if white is None:
            raise source.error(
                "is not black and white, but the spec has binary_masks=True. If its greys or "
                "colours are classes, give each its class in label_map, without binary_masks."
            )
        values = {0: naming.background, 1: naming.white}
        return Label(_renumbered(scan.holding(white), values), source, shades=shades)
    if shades == BINARY and scan.ndim == 3:  # a stack's values serve as they are
        shades = ""
    if scan.lossy and white is not None:
        scan = scan.holding(white * np.uint8(255))
    if is_coloured(scan) and (naming.colours or (scan.voxels[:3] != scan.voxels[0]).any()):
        label = _by_colour(scan, source, naming)
    else:
        scan = whole_numbers(scan, source)
        label = _by_colour(scan, source, naming) if scan.segments else Label(scan, source)
    return replace(label, shades=shades)


def black_and_white(scan: Scan, source: Source) -> tuple[str, np.ndarray | None]:
    """A label's `shades`, and if it is black and white, 1 where it is over half of white."""
    shades = ""
    if scan.white and (grey := _grey_of(scan)) is not None:
        top = int(grey.max())
        # Masks of 0 and 1, or of 0 and 255, are also saved in types that could hold more.
        white = 1 if top == 1 and not scan.lossy else 255 if top <= 255 else scan.white
        white = white if scan.segments else min(white, scan.white)
        if (shades := _shades(grey, white, lossy=scan.lossy)) in (BINARY, SOFT):
            return shades, (grey > white // 2).view(np.uint8)[None]
    if scan.lossy:
        raise source.error(
            "has JPEG compression, which changes class numbers, and is not black and white. "
            "Export it again without loss, such as to PNG."
        )
    return shades, None


def _grey_of(scan: Scan) -> np.ndarray | None:
    """A picture's brightness (z, y, x), as it shows on black; None if it has colours."""
    voxels = scan.voxels
    if scan.segments:
        palette = np.zeros((3, int(voxels.max()) + 1), np.uint8)
        for one in scan.segments:
            palette[:, one.value : one.value + 1] = np.reshape(one.colour or BLACK, (3, 1))
        voxels = palette[:, voxels[0]]
    if voxels.dtype.kind != "u" or len(voxels) > 4:
        return None
    colours = voxels[: 3 if len(voxels) > 2 else 1]
    if len(colours) > 1 and np.ptp(colours, axis=0).max() > 64 * scan.lossy:
        return None
    if len(voxels) in (2, 4):
        is_only_alpha = not colours.any() and np.ptp(voxels[-1])
        return None if is_only_alpha else np.minimum(colours[0], voxels[-1])
    return colours[0]


def _shades(grey: np.ndarray, white: int, *, lossy: bool) -> str:
    values = [value for value in values_in(grey) if 0 < value < white]
    if not values:
        return BINARY
    if values[-1] < white / 4 and grey.max() < white:
        return ""  # class numbers
    from scipy import ndimage

    size = (1, 5, 5) if lossy else (1, 3, 3)
    low, high = ndimage.minimum_filter(grey, size), ndimage.maximum_filter(grey, size)
    inner = (low > white / 8) & (high < white * 7 / 8)
    if lossy:
        return "" if (inner & (high - low < white / 8)).any() else SOFT
    # On a smoothed edge, a grey has both a darker and a brighter neighbour.
    greys, on_edge = (grey > 0) & (grey < white), (low < grey) & (grey < high)
    if values[-1] > white * 7 / 8:  # a Lanczos filter also leaves ripples beside the edge
        beside = ndimage.maximum_filter(high - low > white / 4, (1, 5, 5))
        on_edge |= beside & ((grey < white / 8) | (grey > white * 7 / 8))
    if len(values) > 1 and on_edge[greys].mean() > 0.5 and not (inner & (low == high)).any():
        return SOFT
    shares = ndimage.mean(on_edge, grey, values)
    return BLURRED if np.count_nonzero(shares > 0.5) > max(15, len(values) / 2) else ""


def is_coloured(scan: Scan) -> bool:
    return len(scan.voxels) in (3, 4) and not scan.placed and scan.voxels.dtype == np.uint8


def values_in(voxels: np.ndarray) -> list[int]:
    """The sorted values of a label, which is mostly flat along its rows."""
    found: set[int] = set()
    for plane in voxels.reshape(-1, *voxels.shape[-2:]):
        changes = plane[:, 1:][plane[:, 1:] != plane[:, :-1]]
        found.update(np.unique(changes).tolist(), np.unique(plane[:, 0]).tolist())
    return sorted(found)


class MaskMerger:
    """Merges masks into one label. They are added in the order of their classes.

    Where two overlap the later wins, except over a smaller structure that lies mostly within it.
    """

    def __init__(
        self, shape: tuple[int, ...], values: list[int], background: int, source: Source
    ) -> None:
        dtype = smallest_type(min([background, *values]), max([background, *values]))
        self.voxels = np.full(shape, background, dtype) if background else np.zeros(shape, dtype)
        self._background, self._source = background, source
        self._names: dict[int, str] = {}
        self._sizes: Counter[int] = Counter()
        self._overlaps: list[str] = []
        self.twins: str | None = None  # says which two masks are equal, if any are

    def add(self, mask: np.ndarray, value: int, name: str) -> None:
        """Paint a boolean mask that is not empty. It may be changed."""
        box = box_round(mask)
        under = self.voxels[box][mask[box]]
        size, (others, counts) = len(under), np.unique(under, return_counts=True)
        for other, count in zip(others.tolist(), counts.tolist(), strict=True):
            if other in (value, self._background):
                continue
            if count == size == self._sizes[other]:
                self.twins = (
                    f"{self._source.title} has the same voxels for {self._names[other]} and {name}"
                    ", but a voxel has one class. Give the spec class_names without one of them."
                )
            if self._sizes[other] < size:
                count -= self._spare(other, mask, count)
            elif 2 * count > size or self._background not in others:
                continue  # it lies mostly within the other, or wholly within several
            if count:
                self._overlaps.append(f"{name} takes {count:,} voxels from {self._names[other]}")
        self.voxels[box][mask[box]] = value
        self._names.setdefault(value, name)
        self._sizes[value] += size

    def _spare(self, other: int, mask: np.ndarray, shared: int) -> int:
        """Take out of the mask the structure, or else its parts, that lie mostly within it."""
        from scipy import ndimage

        box = box_round(own := self.voxels == other)
        spared = own[box]
        if 2 * shared < np.count_nonzero(spared):
            parts, count = ndimage.label(spared, np.ones((3, 3, 3)))
            spared = np.r_[False, ndimage.mean(mask[box], parts, range(1, count + 1)) >= 0.5][parts]
        taken = np.count_nonzero(mask[box] & spared)
        mask[box] &= ~spared
        return int(taken)

    def warn_of_overlaps(self) -> None:
        """Of those in which neither structure lies within the other."""
        if self._overlaps:
            self._source.warn(
                f"has masks that overlap, where the later class wins: {some(self._overlaps, 5)}. "
                "The spec's class_names set their order."
            )


def _by_name(scan: Scan, source: Source, naming: Naming) -> Label:
    layers = [whole_numbers(scan.holding(layer[None]), source).voxels[0] for layer in scan.voxels]
    present = {(n, value) for n, layer in enumerate(layers) for value in values_in(layer) if value}
    segments = [segment for segment in scan.segments if segment.value]
    nameless = present - {(segment.layer, segment.value) for segment in segments}
    segments += [Segment(value, layer=layer) for layer, value in sorted(nameless)]
    found, drawn = [], []
    for one in segments:
        name, is_empty = one.name or f"value {one.value}", (one.layer, one.value) not in present
        target = naming.class_of(name, one.value)
        is_listed = target is not None if naming.names else None
        found.append(LabelSegment(name, one.colour, one.value, is_empty, is_listed, one.layer))
        if target and target.number and not is_empty:
            drawn.append((target, one, name))
    background = naming.background if naming.names else 0
    if len(layers) == 1:
        values = {0: background} | {value: background for _, value in present}
        values |= {segment.value: target.value for target, segment, _ in drawn}
        return Label(_renumbered(scan.holding(layers[0][None]), values), source, tuple(found))
    merger = MaskMerger(scan.grid.shape, [one[0].value for one in drawn], background, source)
    for target, segment, name in sorted(drawn, key=lambda entry: entry[0]):
        merger.add(layers[segment.layer] == segment.value, target.value, name)
    unresolved = (None if naming.names else _shared_number(found, source)) or merger.twins
    if unresolved is None:
        merger.warn_of_overlaps()
    return Label(scan.holding(merger.voxels[None]), source, tuple(found), unresolved)


def _shared_number(found: list[LabelSegment], source: Source) -> str | None:
    """Layers number their segments each for itself, so one number can mean two things."""
    first: dict[int | None, str] = {}
    by_layer = sorted(found, key=lambda one: one.layer)
    drawn = [(one.number, str(one.name)) for one in by_layer if not one.is_empty]
    for number, name in drawn:
        if plain(other := first.setdefault(number, name)) != plain(name):
            cause = f"has layers in which {number} means both {other} and {name}"
            return f"{source.title} {cause}. {names_to_pass([name for _, name in drawn])}."
    return None


def _by_colour(scan: Scan, source: Source, naming: Naming) -> Label:
    """A picture in colour, or one with a palette, whose indices stand if no colour is listed."""
    if is_indexed := len(scan.voxels) == 1:
        present = values_in(scan.voxels)
        colours = {s.value: s.colour for s in scan.segments if s.colour and s.value in present}
    else:
        red, green, blue = scan.voxels[:3].astype(np.int32)
        packed = red << 16 | green << 8 | blue
        if len(scan.voxels) == 4:
            packed[scan.voxels[3] == 0] = -1  # nothing was drawn there, whatever the colour
        scan, present = scan.holding(packed[None]), values_in(packed)
        colours = {n: (n >> 16, n >> 8 & 255, n & 255) for n in present if n >= 0}
    numbers = {n: n for n in present if is_indexed}
    listed = True if naming.colours else None
    found = tuple(LabelSegment(None, c, numbers.get(n), False, listed) for n, c in colours.items())
    if naming.colours:
        values = {n: _value_of(colours.get(n), naming, numbers.get(n)) for n in present}
        values |= {-1: naming.background} if -1 in values else {}
        if stray := [colours.get(n, n) for n in present if values[n] is None]:
            raise source.error(
                f"holds the colour{'s' * (len(stray) > 1)} {some(stray, 6)}, which label_map "
                "leaves out. Add each with its class, or with 0 for the background. A mask whose "
                "edges were smoothed must be saved again without that."
            )
        return Label(_renumbered(scan, values), source, found)
    if is_indexed:
        return Label(scan, source, found)
    brightness = np.maximum.reduce([red, green, blue]).astype(np.uint8)
    is_smoothed = len(colours) > 16 and _shades(brightness, 255, lossy=False) in (SOFT, BLURRED)
    if len(colours) > _MOST_COLOURS or is_smoothed:
        raise source.error(
            f"is in colour, with {len(colours):,} colours, so it looks like a photograph, or a "
            "mask that was smoothed or saved as JPEG. List a mask with one colour for each class."
        )
    provisional = {n: number for number, n in enumerate(sorted({0, *colours}))}
    advice = colours_to_pass(list(colours.values()))
    unresolved = f"{source.title} is in colour, and its colours have no classes. {advice}."
    return Label(_renumbered(scan, {-1: 0, **provisional}), source, found, unresolved)


def _value_of(colour: Colour | None, naming: Naming, index: int | None) -> int | None:
    if colour is not None and colour in naming.colours:
        return naming.colours[colour].value
    grey = colour[0] if colour and len(set(colour)) == 1 else None
    if listed := [number for number in (grey, index) if number in naming.values]:
        return listed[0]
    return naming.background if colour == BLACK else None


def _renumbered(scan: Scan, values: dict[int, int] | dict[int, int | None]) -> Scan:
    """`values` has an entry for each value in the scan."""
    if all(old == new for old, new in values.items()):
        return scan.holding(scan.voxels.astype(smallest_type(min(values), max(values)), copy=False))
    old = np.array(sorted(values))
    new = np.array([values[value] for value in old.tolist()])
    new = new.astype(smallest_type(new.min(), new.max()))
    voxels = np.empty(scan.voxels.shape, new.dtype)
    table = new[np.searchsorted(old, np.arange(256)).clip(max=len(old) - 1)]
    for plane, target in zip(scan.voxels[0], voxels[0], strict=True):
        target[...] = table[plane] if plane.dtype == np.uint8 else new[np.searchsorted(old, plane)]
    return scan.holding(voxels)
