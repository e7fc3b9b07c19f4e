"""Which class a segment's name or colour stands for."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from segloader.images.scan import Colour

BLACK = (0, 0, 0)


def plain(name: str) -> str:
    """A name as it is compared: case, spaces, `_` and `-` make no difference."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


class Target(NamedTuple):
    """A class, and the value that stands for it in a decoded label."""

    number: int
    value: int


@dataclass(frozen=True)
class Naming:
    """A spec's plain names and colours. `values` are those that it lists as numbers."""

    names: Mapping[str, Target] = field(default_factory=dict, hash=False)
    colours: Mapping[Colour, Target] = field(default_factory=dict, hash=False)
    values: frozenset[int] = frozenset()
    background: int = 0


class LabelSegment(NamedTuple):
    """A segment of a case's label.

    Attributes:
        name: What the file calls it; None for a mere colour.
        colour: Its colour, if the file gives one.
        number: The file's own number for it; None in a colour mask, which has no numbers.
        is_empty: Whether it is known to have no voxel.
        is_listed: Whether the spec gave it a class; None if the file's own number stands.
        layer: The layer of the file that holds it.
    """

    name: str | None
    colour: Colour | None
    number: int | None
    is_empty: bool = False
    is_listed: bool | None = None
    layer: int = 0


def names_to_pass(names: list[str]) -> str:
    """Advice that gives each of these names a class."""
    listed = distinct(names)
    classes = (background_name(listed), *listed)
    return f"Give the spec num_classes={len(classes)} and class_names={classes!r}"


def colours_to_pass(colours: list[Colour]) -> str:
    listed = dict.fromkeys(colour for colour in colours if colour != BLACK)
    numbered = {colour: number for number, colour in enumerate(listed, 1)}
    return f"Give the spec num_classes={len(numbered) + 1} and label_map={numbered!r}"


def background_name(others: tuple[str, ...]) -> str:
    """A name for class 0 that no segment has."""
    taken, name = set(map(plain, others)), "background"
    while plain(name) in taken:
        name = f"outer {name}"
    return name


def distinct(names: list[str]) -> tuple[str, ...]:
    """Each name once, as it is first spelt."""
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(plain(name), name)
    return tuple(first.values())
