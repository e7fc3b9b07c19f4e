"""From a label file's voxels, segments or colours to one layer of whole numbers."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from segloader.decoding.labels.names import (
    BLACK,
    LabelSegment,
    Naming,
    Target,
    colours_to_pass,
    names_to_pass,
    plain,
)
from segloader.images.scan import Colour, Scan, Segment, Source

_WHOLE = 0.01  # how far from a whole number a float may be
_CHUNK = 1 << 18


def whole_numbers(scan: Scan, source: Source) -> Scan:
    """The label as one channel of integers, or a DataError."""
    voxels = scan.voxels
    if len(voxels) > 1:
        colours = voxels[: 1 if len(voxels) == 2 else 3]  # without alpha
        if scan.placed or len(voxels) > 4:
            raise source.error(
                f"has {len(voxels)} layers or channels, which may overlap, but a label has one "
                "class per voxel. Merge them into one label map, or save each as a mask of its own "
                "and list their folder."
            )
        if (colours != colours[0]).any():
            raise source.error(
                "is in colour, with channels that differ, but a label has one class per pixel. "
                "Save it as a grey or palette image of class numbers."
            )
        if len(voxels) in (2, 4) and np.ptp(voxels[-1]) and not np.ptp(voxels[0]):
            raise source.error(
                "has one colour throughout, and its shapes only in its transparency (alpha). "
                "Save it as a grey or palette image of class numbers."
            )
        voxels = voxels[:1]
    if voxels.dtype == np.uint8:
        return scan.holding(voxels)
    low, high = float(voxels.min()), float(voxels.max())
    if not -(2**53) <= low <= high <= 2**53:
        raise source.error(
            "holds NaN, infinite or huge values, which are no classes. Replace them."
        )
    dtype = smallest_type(round(low), round(high))
    if voxels.dtype.kind != "f":
        return scan.holding(voxels.astype(dtype, copy=False))
    flat = voxels.reshape(-1)
    whole = np.empty(flat.size, dtype)
    for start in range(0, flat.size, _CHUNK):
        part = flat[start : start + _CHUNK]
        whole[start : start + _CHUNK] = rounded = np.rint(part)
        if (off := np.abs(part - rounded)).max() > _WHOLE:
            raise source.error(
                f"holds fractions such as {part[off.argmax()]:.4g}, but classes are whole "
                "numbers. If it was interpolated, resample it by nearest voxel; if it is a "
                "scan or a map of probabilities, list the label instead."
            )
    return scan.holding(whole.reshape(voxels.shape))


def smallest_type(low: int, high: int) -> np.dtype:
    types = (np.uint8, np.int16, np.uint16, np.int32, np.int64)
    return np.dtype(next(t for t in types if np.iinfo(t).min <= low <= high <= np.iinfo(t).max))


def values_in(voxels: np.ndarray) -> list[int]:
    """The sorted values of a label, which is mostly flat along its rows."""
    found: set[int] = set()
    for plane in voxels.reshape(-1, *voxels.shape[-2:]):
        changes = plane[:, 1:][plane[:, 1:] != plane[:, :-1]]
        found.update(np.unique(changes).tolist(), np.unique(plane[:, 0]).tolist())
    return sorted(found)


_SLAB = 1 << 22  # voxels that are compared at a time
_MOST_NAMED = 5


class Canvas:
    """Paints masks over one another, and notes the overlaps that may be mistakes."""

    def __init__(self, shape: tuple[int, ...], values: list[int], background: int) -> None:
        dtype = smallest_type(min([background, *values]), max([background, *values]))
        self.voxels = np.full(shape, background, dtype) if background else np.zeros(shape, dtype)
        self._background = background
        self._names: dict[int, str] = {}
        self._sizes: Counter[int] = Counter()
        self._overlaps: list[str] = []

    def paint(self, layer: np.ndarray, own: int | None, value: int, name: str) -> set[int]:
        """Paint where `layer` is `own`, or with None where it is not 0.

        Returns the lowest and highest values found there, which for a true mask are one.
        """
        ends: set[int] = set()
        under: Counter[int] = Counter()
        step = max(_SLAB // layer[0].size, 1)
        for start in range(0, len(layer), step):
            part, target = layer[start : start + step], self.voxels[start : start + step]
            if not (part.max() if part.dtype.kind == "u" else part.any()):
                continue
            inside = part != 0 if own is None else part == own
            found, counts = np.unique(target[inside], return_counts=True)
            under.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
            target[inside] = value
            if len(found):
                ends |= {int(part[inside].min()), int(part[inside].max())}
        self._names.setdefault(value, name)
        others = [other for other in under if other not in (value, self._background)]
        for other in others:
            self._sizes[other] -= under[other]
            if not self._sizes[other]:
                self._overlaps.append(f"{name} hides all of {self._names[other]}")
            elif len(others) > 1 or under[self._background]:
                self._overlaps.append(
                    f"{name} takes {under[other]:,} voxels from {self._names[other]}"
                )
        self._sizes[value] += under.total() - under[value]
        return ends

    def doubt(self) -> str | None:
        """What to say of the overlaps in which the later mask does not lie inside the other."""
        if not self._overlaps:
            return None
        more = len(self._overlaps) - _MOST_NAMED
        listing = "; ".join(self._overlaps[:_MOST_NAMED]) + f"; and {more} more" * (more > 0)
        return (
            f"has masks that overlap, where the later class wins: {listing}. "
            "The spec's class_names set their order."
        )


_MOST_COLOURS = 64  # in a mask whose colours nobody has listed


class Flat(NamedTuple):
    """A label of one layer. `unresolved` says why its values mean nothing yet, if so."""

    scan: Scan
    found: tuple[LabelSegment, ...] = ()
    unresolved: str | None = None


def as_one_layer(scan: Scan, source: Source, naming: Naming) -> Flat:
    if any(segment.name is not None for segment in scan.segments):
        return _by_name(scan, source, naming)
    if is_coloured(scan) and (naming.colours or (scan.voxels[:3] != scan.voxels[0]).any()):
        return _by_colour(scan, source, naming)
    scan = whole_numbers(scan, source)
    if scan.segments:
        return _by_palette(scan, source, naming)
    return Flat(scan)


def is_coloured(scan: Scan) -> bool:
    return len(scan.voxels) in (3, 4) and not scan.placed and scan.voxels.dtype == np.uint8


def _by_name(scan: Scan, source: Source, naming: Naming) -> Flat:
    layers = [whole_numbers(scan.holding(layer[None]), source).voxels[0] for layer in scan.voxels]
    present = {(n, value) for n, layer in enumerate(layers) for value in values_in(layer) if value}
    segments = [segment for segment in scan.segments if segment.value]
    nameless = present - {(segment.layer, segment.value) for segment in segments}
    segments += [Segment(value, layer=layer) for layer, value in sorted(nameless)]
    names = [segment.name or f"value {segment.value}" for segment in segments]
    targets = [
        naming.names.get(plain(name)) if naming.names else Target(segment.value, segment.value)
        for segment, name in zip(segments, names, strict=True)
    ]
    found = tuple(
        LabelSegment(
            name,
            segment.colour,
            segment.value,
            (segment.layer, segment.value) not in present,
            target is not None if naming.names else None,
            segment.layer,
        )
        for segment, name, target in zip(segments, names, targets, strict=True)
    )
    background = naming.background if naming.names else 0
    drawn = [
        (target, segment, one)
        for target, segment, one in zip(targets, segments, found, strict=True)
        if target is not None and target.number and not one.is_empty
    ]
    if len(layers) == 1:
        values = {0: background} | {value: background for _, value in present}
        values |= {segment.value: target.value for target, segment, _ in drawn}
        return Flat(_renumbered(scan.holding(layers[0][None]), values), found)
    canvas = Canvas(scan.grid.shape, [target.value for target, _, _ in drawn], background)
    for target, segment, one in sorted(drawn, key=lambda entry: entry[0]):
        canvas.paint(layers[segment.layer], segment.value, target.value, str(one.name))
    unresolved = None if naming.names else _shared_number(found, source)
    if unresolved is None and (doubt := canvas.doubt()):
        source.doubt(doubt)
    return Flat(scan.holding(canvas.voxels[None]), found, unresolved)


def _shared_number(found: tuple[LabelSegment, ...], source: Source) -> str | None:
    """Layers number their segments each for itself, so one number can mean two things."""
    first: dict[int | None, str] = {}
    by_layer = sorted(found, key=lambda one: one.layer)
    drawn = [(one.number, str(one.name)) for one in by_layer if not one.is_empty]
    for number, name in drawn:
        if plain(other := first.setdefault(number, name)) != plain(name):
            advice = names_to_pass([name for _, name in drawn])
            cause = f"has layers in which {number} means both {other} and {name}"
            return f"{source.title} {cause}. {advice}."
    return None


def _by_palette(scan: Scan, source: Source, naming: Naming) -> Flat:
    present = values_in(scan.voxels)
    palette = {s.value: s.colour for s in scan.segments if s.colour and s.value in present}
    listed = True if naming.colours else None
    found = tuple(
        LabelSegment(None, colour, value, False, listed) for value, colour in palette.items()
    )
    if not naming.colours:
        return Flat(scan, found)
    values = {value: _value_of(palette.get(value), naming, value) for value in present}
    if stray := [palette.get(value, value) for value in present if values[value] is None]:
        raise _unlisted(source, stray)
    return Flat(_renumbered(scan, values), found)


def _by_colour(scan: Scan, source: Source, naming: Naming) -> Flat:
    red, green, blue = scan.voxels[:3].astype(np.int32)
    packed = red << 16 | green << 8 | blue
    if len(scan.voxels) == 4:
        packed[scan.voxels[3] == 0] = -1  # nothing was drawn there, whatever the colour
    colours = {n: (n >> 16, n >> 8 & 255, n & 255) for n in values_in(packed) if n >= 0}
    listed = True if naming.colours else None
    found = tuple(LabelSegment(None, colour, None, False, listed) for colour in colours.values())
    scan = replace(scan, voxels=packed[None])
    if naming.colours:
        values = {n: _value_of(colour, naming, None) for n, colour in colours.items()}
        if stray := [colours[n] for n, value in values.items() if value is None]:
            raise _unlisted(source, stray)
        return Flat(_renumbered(scan, {-1: naming.background, **values}), found)
    if len(colours) > _MOST_COLOURS:
        raise source.error(
            f"is in colour, with {len(colours):,} colours, so it looks like a photograph, or a "
            "mask that was smoothed or saved as JPEG. List a mask with one colour for each class."
        )
    provisional = {n: number for number, n in enumerate(sorted({0, *colours}))}
    advice = colours_to_pass(list(colours.values()))
    unresolved = f"{source.title} is in colour, and its colours have no classes. {advice}."
    return Flat(_renumbered(scan, {-1: 0, **provisional}), found, unresolved)


def _value_of(colour: Colour | None, naming: Naming, index: int | None) -> int | None:
    if colour is not None and colour in naming.colours:
        return naming.colours[colour].value
    grey = colour[0] if colour and len(set(colour)) == 1 else None
    if listed := [number for number in (grey, index) if number in naming.values]:
        return listed[0]
    return naming.background if colour == BLACK else None


def _unlisted(source: Source, colours: list[Colour | int] | list[Colour]) -> Exception:
    more = f" and {len(colours) - 6:,} more" * (len(colours) > 6)
    return source.error(
        f"holds the colour{'s' * (len(colours) > 1)} {', '.join(map(str, colours[:6]))}{more}, "
        "which label_map leaves out. Add each with its class, or with 0 for the background. A mask "
        "whose edges were smoothed must be saved again without that."
    )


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
