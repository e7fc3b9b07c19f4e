"""The colours of classes that have none of their own, in label files, previews and reports."""

import colorsys
import itertools
from collections.abc import Sequence

Colour = tuple[int, int, int]
"""Red, green and blue, from 0 to 255."""

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_FIRST = ("e69f00", "56b4e9", "009e73", "f0e442", "cc79a7", "d55e00", "0072b2")
_GOLDEN = (5**0.5 - 1) / 2


def class_colour(number: int) -> Colour:
    """The colour of a class, counted from 1."""
    if number <= len(_FIRST):
        red, green, blue = bytes.fromhex(_FIRST[number - 1])
        return red, green, blue
    # Steps of irrational size keep neighbours far apart, and never repeat.
    saturation, value = 0.9 - 0.5 * (number * 2**0.5 % 1), 1 - 0.4 * (number * 3**0.5 % 1)
    parts = colorsys.hsv_to_rgb(number * _GOLDEN % 1, saturation, value)
    red, green, blue = (round(255 * part) for part in parts)
    return red, green, blue


def completed(colours: Sequence[Colour | None]) -> list[Colour]:
    """The colours of classes 1, 2 and so on, with each None replaced by one that no other has."""
    taken, result = set(colours), []
    for number, colour in enumerate(colours, 1):
        choices = map(class_colour, itertools.chain([number], itertools.count(len(colours) + 1)))
        result.append(colour or next(each for each in choices if each not in taken))
        taken.add(result[-1])
    return result
