"""Putting images and labels together by their names."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from segloader.cases import file_names as names

_MOST_NUMBERED = 16  # more files than these, numbered from _0000, are cases and not channels


@dataclass(frozen=True)
class Found:
    """A case, or the part of one that has been found so far.

    Attributes:
        name: Its id, or the name by which it is paired.
        images: Each file with its channel's key, which may be empty.
        label: A file, or a folder of masks.
        is_drawn: Whether the label is a SEG or RTSTRUCT, which names its series itself.
        problem: Why it cannot be used.
        rivals: The files that could each be its label, if that is the problem.
    """

    name: str
    images: tuple[tuple[str, Path], ...] = ()
    label: Path | None = None
    is_drawn: bool = False
    problem: str | None = None
    rivals: tuple[Path, ...] = ()

    @cached_property
    def key(self) -> str:
        return names.key_of(self.name)

    @property
    def path(self) -> Path:
        return self.images[0][1] if self.images else self.label or Path(self.name)

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(channel for channel, _ in self.images)


def keys_for(images: Iterable[Found]) -> set[str]:
    """The keys that these images' labels could have: their own, and each start of those."""
    return {key for image in images for key in (image.key, *dict(names.splits_of(image.key)))}


def any_pair(images: Iterable[Found], labels: Iterable[Found]) -> bool:
    keys = keys_for(images)
    return any(label.key and _key(label, keys) in keys for label in labels)


def paired(
    images: list[Found],
    labels: list[Found],
    *,
    is_nnunet: bool = False,
    known: Collection[str] = (),
) -> list[Found]:
    """Cases, and what is left over: images without a label, and labels without an image.

    `known` are keys that name a channel, beside those of modalities.
    """
    image_keys = keys_for(images)
    labels_of = defaultdict(list)
    for label in labels:
        labels_of[_key(label, image_keys)].append(label)
    places = [_place(image.key, labels_of, known) for image in images]
    loose = [image.key for image, place in zip(images, places, strict=True) if place is None]
    by_number = _are_channels(
        loose, is_nnunet or any(p and names.is_numbered(p[1]) for p in places)
    )
    groups = defaultdict(list)
    for image, place in zip(images, places, strict=True):
        key, ending = place or _own_place(image.key, by_number, known)
        groups[key].append((ending, image))
    is_plain = not labels and all(len(group) == 1 for group in groups.values())
    found = []
    for key, group in groups.items():
        ending, first = group[0]
        keeps_name = is_plain and not names.is_numbered(ending)
        name = first.name if keeps_name else names.shared_name(first.name, ending)
        channels = [(names.key_of(ending), image) for ending, image in group]
        found.append(joined(name, channels, labels_of.pop(key, [])))
    return found + [label for rest in labels_of.values() for label in rest]


def joined(name: str, channels: list[tuple[str, Found]], labels: list[Found]) -> Found:
    """One case, with its channels in the order of their names."""
    images = sorted(
        (channel if channel and len(image.images) == 1 else own, path)
        for channel, image in channels
        for own, path in image.images
    )
    case = Found(name, tuple(images), labels[0].label if len(labels) == 1 else None)
    if len(labels) > 1:
        return replace(
            case,
            problem=f"{some(label.path for label in labels)} could each be its label. Keep one, "
            "or put a mask for each class in a folder of their own.",
            rivals=tuple(label.path for label in labels),
        )
    if len(images) > 1 and ("" in case.channels or len(set(case.channels)) < len(images)):
        return replace(
            case,
            images=case.images[:1],
            problem=f"{some(path for _, path in images)} could each be its image. Keep one, or "
            "end a label's name with _seg and each channel's with its own, such as _t1.",
        )
    return case


def some(things: Iterable[object], most: int = 3) -> str:
    texts = list(map(str, things))
    if len(texts) > most:
        texts[most:] = [f"{len(texts) - most:,} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _key(label: Found, image_keys: set[str]) -> str:
    key = label.key
    if key not in image_keys and label.is_drawn:
        key = key.removeprefix("rs_").removesuffix("_rs")
    return key if key in image_keys else key.removesuffix("_0000")


def _place(
    key: str, labels: dict[str, list[Found]], known: Collection[str]
) -> tuple[str, str] | None:
    """The key of an image's label, and the rest of its own."""
    if key in labels:
        return key, ""
    for start, rest in names.splits_of(key):
        channel = names.key_of(rest)
        if start in labels and (names.may_be_channel(channel) or names.is_channel(channel, known)):
            return start, rest
    return None


def _own_place(key: str, by_number: bool, known: Collection[str]) -> tuple[str, str]:
    for start, rest in reversed(names.splits_of(key)):
        if names.is_channel(rest, known) or (by_number and names.is_numbered(rest)):
            return start, rest
    return key, ""


def _are_channels(keys: list[str], is_nnunet: bool) -> bool:
    """`a_0000` and `a_0001` are two channels beside `b_0000`, but `case_0000` may start a count."""
    ends = [key.rpartition("_") for key in keys]
    numbered = [(start, int(end)) for start, _, end in ends if len(end) == 4 and end.isdecimal()]
    starts, numbers = {start for start, _ in numbered}, {number for _, number in numbered}
    if 0 not in numbers or max(numbers) >= _MOST_NUMBERED:
        return False
    return is_nnunet or numbers == {0} or len(starts) > 1 or names.has_digit(min(starts))
