"""What shows only when a list's cases are compared: names, colours and scales that disagree."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from operator import mul
from statistics import median_high, median_low
from typing import NamedTuple

from segloader._core.checks import some
from segloader.cases.case import Case, image_columns, label_title
from segloader.decoding.names import (
    LabelSegment,
    colours_to_pass,
    distinct,
    names_to_pass,
    plain,
)
from segloader.decoding.options import DecodeOptions
from segloader.decoding.summary import Summary
from segloader.images.geometry import sizes

OTHER_UNIT = 50  # times the usual voxel size: more than between any two scanners of one study
_CENTIMETRES = 7  # times, in both the voxel size and the length of a volume, which is some 200 mm


class Remark(NamedTuple):
    """About the case of that index, or with None about the whole list."""

    about: int | None
    text: str
    is_error: bool = False


def compared(
    cases: Sequence[Case], summaries: Mapping[int, Summary], options: DecodeOptions
) -> Iterator[Remark]:
    yield from _scales(cases, summaries)
    yield from print_sizes(cases, summaries)
    modalities = {
        index: [kind * (kind in ("CT", "MR", "PT", "NM", "US")) for kind in summary.modalities]
        for index, summary in summaries.items()
        if any(summary.modalities) and "modality" not in map(plain, cases[index].columns)
    }
    advice = "Give each its own image column; or to mix them, add a column named modality."
    yield from _mixed(cases, modalities, "is", advice)
    if options.surveying:
        return
    advice = "Give the spec suv=True if all can become SUV; or export them in one unit."
    units = {index: summary.units for index, summary in summaries.items() if any(summary.units)}
    yield from _mixed(cases, units, "has the units", advice)
    yield from (Remark(n, s.unresolved, True) for n, s in summaries.items() if s.unresolved)
    resolved = {n: summary for n, summary in summaries.items() if not summary.unresolved}
    yield from disagreements(cases, resolved)
    yield from unlisted(resolved)


def disagreements(
    cases: Sequence[Case], summaries: Mapping[int, Summary], *, traded_only: bool = False
) -> Iterator[Remark]:
    """Errors where, among segments that go by number, a name or colour has two numbers.

    If there are none, and unless `traded_only`, those where a number has two names or colours.
    """
    numbered = [
        (index, one)
        for index, summary in summaries.items()
        for one in summary.segments
        if one.is_listed is None and not one.is_empty
    ]
    for named in (True, False):
        own = [(index, one) for index, one in numbered if (one.name is not None) == named]
        odd = [*_odd_ones(own, by_number=False)]
        if not (odd := odd if odd or traded_only else [*_odd_ones(own, by_number=True)]):
            continue
        ordered = sorted((one for _, one in own), key=lambda one: one.number or 0)
        if named:
            what, how = "", f"{names_to_pass([s.name for s in ordered if s.name])}, so that names"
        else:
            colours = colours_to_pass([one.colour for one in ordered if one.colour])
            what, how = "the palette's colour ", f"{colours}, so that colours"
        advice = f" {how} decide. To merge two, give them one class in label_map."
        for index, one, other, usual in odd:
            ours = f"{label_title(cases[index])} has {what}{_title(one)} as {one.number}"
            theirs = f"{cases[other].id} has {_title(usual)} as {usual.number}"
            yield Remark(index, f"{ours}, but {theirs}.{advice}", is_error=True)
            advice = ""  # once is enough


def _title(one: LabelSegment) -> str:
    return str(one.name or one.colour)


def _odd_ones(
    own: list[tuple[int, LabelSegment]], *, by_number: bool
) -> Iterator[tuple[int, LabelSegment, int, LabelSegment]]:
    """Each case that gives a name other numbers than most do, or a number other names, with its
    segment, one of the usual cases and that one's segment."""
    meanings: dict[object, dict[int, dict[object, LabelSegment]]] = defaultdict(dict)
    for index, one in own:
        name = plain(one.name) if one.name else one.colour
        key, meaning = (one.number, name) if by_number else (name, one.number)
        meanings[key].setdefault(index, {})[meaning] = one
    seen = set()
    for by_case in meanings.values():
        usual = Counter(map(frozenset, by_case.values())).most_common(1)[0][0]
        other = next(index for index, found in by_case.items() if found.keys() == usual)
        for index, given in by_case.items():
            if index not in seen and not (given.keys() <= usual or given.keys() >= usual):
                seen.add(index)
                mine = next(one for meaning, one in given.items() if meaning not in usual)
                yield index, mine, other, next(iter(by_case[other].values()))


def unlisted(summaries: Mapping[int, Summary]) -> Iterator[Remark]:
    found = [one for summary in summaries.values() for one in summary.segments]
    names = distinct([_title(one) for one in found if one.is_listed is False and not one.is_empty])
    if names:
        yield Remark(
            None,
            f"These segments are no class of the spec, so they are background: "
            f"{some(names, 20)}. If one is a class under another name, add "
            f"it to label_map. label_map={{{names[0]!r}: 0}} says that it is background.",
        )


def _scales(cases: Sequence[Case], summaries: Mapping[int, Summary]) -> Iterator[Remark]:
    finest, coarsest, lengths, measured = {}, {}, {}, cache(_measured)
    for index, summary in summaries.items():
        if summary.has_spacing and (own := measured(summary.grid.shape, summary.grid.spacing)):
            finest[index], coarsest[index], length = own
            if length:
                lengths[index] = length / 200
    # The unit may be wrong along one axis alone.
    odd = _far(finest, OTHER_UNIT) | _far(coarsest, OTHER_UNIT)
    coarse = _far({n: finest[n] for n in lengths}, _CENTIMETRES)
    odd |= {n: coarse[n] for n in _far(lengths, _CENTIMETRES) if n in coarse}
    for index, usual in sorted(odd.items()):
        yield Remark(
            index,
            f"{cases[index].images[0]} has a spacing of {sizes(summaries[index].grid.spacing)} mm, "
            f"where others have {usual:.3g}. If its header is in centimetres, metres or microns, "
            "correct the spacing there, or in a preprocess function.",
            is_error=True,
        )


def _measured(shape: Sequence[int], spacing: Sequence[float]) -> tuple[float, ...]:
    """The least and the greatest step, and a volume's length or else 0. Empty for one voxel."""
    steps = [step for step, n in zip(spacing, shape, strict=True) if n > 1]
    length = max(map(mul, shape, spacing)) if len(steps) == 3 else 0
    return (min(steps), max(steps), length) if steps else ()


def _far(values: Mapping[int, float], factor: float) -> dict[int, float]:
    """The usual value, for each case that is so many times off it."""
    middles = [middle(values.values()) for middle in (median_low, median_high) if values]
    usual = min(middles, key=lambda one: abs(math.log(one)), default=1)  # of two equal halves
    return {n: usual for n, value in values.items() if not 1 / factor < value / usual < factor}


def _mixed(
    cases: Sequence[Case], kinds: Mapping[int, Sequence[str]], verb: str, advice: str
) -> Iterator[Remark]:
    """Errors for the image files whose kind, if known, is not their channel's usual one."""
    columns: dict[int, dict[int, str]] = defaultdict(dict)
    for index, own in kinds.items():
        places = [n for n, path in enumerate(image_columns(cases[index])) if path]
        for place, kind in zip(places, own, strict=False):
            columns[place] |= {index: kind} if kind else {}
    for place, found in columns.items():
        for index, usual in _unusual(found):
            text = f"{image_columns(cases[index])[place]} {verb} {found[index]}, but other"
            yield Remark(index, f"{text} cases have {usual} in that channel. {advice}", True)


def print_sizes(cases: Sequence[Case], summaries: Mapping[int, Summary]) -> Iterator[Remark]:
    dots = {n: round(s.dots_per_inch or 0) for n, s in summaries.items() if s.file_ndim == 2}
    for index, usual in _unusual(dots):
        yield Remark(
            index,
            f"{cases[index].images[0]} claims {dots[index] or 'no'} dots per inch (dpi), but "
            f"others {usual or 'none'}. That is a print size, and becomes the spacing. Leave the "
            "spec's spacing None, so that pictures are not rescaled by it.",
        )


def _unusual(values: Mapping[int, object]) -> list[tuple[int, object]]:
    """Each case that does not have the commonest value, with that value."""
    commonest = Counter(values.values()).most_common(1)
    return [(n, usual) for usual, _ in commonest for n, own in values.items() if own != usual]
