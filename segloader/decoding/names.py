"""Which class a segment's name or colour stands for."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import NamedTuple

from segloader.images.scan import Colour

BLACK = (0, 0, 0)
_ALIKE = 0.85  # the share of equal letters from which two names may be one, misspelt


class Target(NamedTuple):
    """A class's number, and the value that stands for it in a decoded label."""

    number: int
    value: int


@dataclass(frozen=True)
class Naming:
    """What decoding needs of a spec's classes.

    Attributes:
        names: The class of each name, in its `plain` form.
        colours: The class of each colour.
        values: The file values that the spec lists.
        background: The value of class 0.
        white: Under `binary_masks`, the value of class 1.
    """

    names: Mapping[str, Target] = field(default_factory=dict, hash=False)
    colours: Mapping[Colour, Target] = field(default_factory=dict, hash=False)
    values: frozenset[int] = frozenset()
    background: int = 0
    white: int | None = None

    def class_of(self, name: str, number: int) -> Target | None:
        """A segment goes by its name, or by its own number if the spec has no names."""
        return self.names.get(plain(name)) if self.names else Target(number, number)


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


def plain(name: str) -> str:
    """A name as it is compared: case, spaces, `_` and `-` make no difference."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def distinct(names: list[str]) -> tuple[str, ...]:
    """Each name once, as it is first spelt."""
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(plain(name), name)
    return tuple(first.values())


def is_variant(name: str, of: str) -> bool:
    """Whether two names have the same letters, as `Bladder1` and `bladder` do.

    Their order does not count, and `L` is `left`. `rib_1` is no variant of `rib_2`.
    """
    (letters, digits), (others, wanted) = _parts(name), _parts(of)
    return sorted(letters) == sorted(others) and wanted in ("", digits)


def is_similar(name: str, to: str) -> bool:
    """Whether a name holds the other or differs by a slip, and not by its side or number.

    The letter before a number is part of it, as in `vertebra_L1` and `vertebra_T1`.
    """
    if is_variant(name, to):
        return True
    letters, others = _parts(name)[0], _parts(to)[0]
    ours, theirs = Counter(letters), Counter(others)
    is_other_side = sorted(((ours - theirs) + (theirs - ours)).elements()) == ["l", "r"]
    numbers, wanted = (re.findall(r"\D?\d+", plain(one)) for one in (name, to))
    if is_other_side or (numbers and wanted and numbers != wanted):
        return False
    least = _ALIKE if len(others) > 6 else 0.8  # one wrong letter weighs more in a short name
    is_held = len(others) > 2 and others in letters
    return is_held or SequenceMatcher(a=letters, b=others).ratio() >= least


def _parts(name: str) -> tuple[str, str]:
    text = plain(name).replace("left", "l").replace("right", "r")
    return "".join(filter(str.isalpha, text)), "".join(filter(str.isdigit, text))


def names_to_pass(names: list[str]) -> str:
    """Advice that gives each of these names a class."""
    listed = distinct(names)
    classes = (background_name(listed), *listed)
    return f"Give the spec num_classes={len(classes)} and class_names={classes!r}"


def colours_to_pass(colours: list[Colour]) -> str:
    """Advice that gives each of these colours a class."""
    listed = dict.fromkeys(colour for colour in colours if colour != BLACK)
    numbered = {colour: number for number, colour in enumerate(listed, 1)}
    return f"Give the spec num_classes={len(numbered) + 1} and label_map={numbered!r}"


def background_name(others: tuple[str, ...]) -> str:
    """A name for class 0 that no segment has."""
    taken, name = set(map(plain, others)), "background"
    while plain(name) in taken:
        name = f"outer {name}"
    return name
