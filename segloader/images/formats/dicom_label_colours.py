"""The colours of DICOM labels: SEG's CIELab, and a choice for segments that have none."""

import colorsys
import itertools
from collections.abc import Sequence

import numpy as np

from segloader.images.scan import Colour

# From linear sRGB to XYZ as shares of the white. That is D65, as in dcmqi and 3D Slicer.
_XYZ = np.array(
    [
        [0.4124564, 0.3575761, 0.1804375],
        [0.2126729, 0.7151522, 0.0721750],
        [0.0193339, 0.1191920, 0.9503041],
    ]
)
_XYZ /= _XYZ.sum(axis=1, keepdims=True)
_LAB = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])
_OFFSET = np.array([-16, 128, 128])
_SCALE = 65535 / np.array([100, 255, 255])
_KNEE = 6 / 29
_GOLDEN = (5**0.5 - 1) / 2


def to_cielab(colour: Colour) -> list[int]:
    """The three 16-bit numbers that a SEG stores."""
    rgb = np.divide(colour, 255)
    xyz = _XYZ @ np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    root = np.where(xyz > _KNEE**3, np.cbrt(xyz), xyz / (3 * _KNEE**2) + 4 / 29)
    return np.rint((_LAB @ root + _OFFSET) * _SCALE).clip(0, 65535).astype(int).tolist()


def from_cielab(stored: np.ndarray) -> Colour:
    root = np.linalg.solve(_LAB, stored.clip(0, 65535) / _SCALE - _OFFSET)
    xyz = np.where(root > _KNEE, root**3, 3 * _KNEE**2 * (root - 4 / 29))
    linear = np.linalg.solve(_XYZ, xyz).clip(0, 1)
    rgb = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return from_rgb(255 * rgb)


def from_rgb(stored: np.ndarray) -> Colour:
    red, green, blue = (round(part) for part in stored.clip(0, 255).tolist())
    return red, green, blue


def completed(colours: Sequence[Colour | None]) -> list[Colour]:
    """The colours, with one that no other has in place of each None."""
    taken = set(colours)

    def unused() -> Colour:
        while (colour := _nth(next(counter))) in taken:
            pass
        taken.add(colour)
        return colour

    counter = itertools.count()
    return [colour or unused() for colour in colours]


def _nth(n: int) -> Colour:
    """Steps of irrational size keep neighbours far apart, and never come round again."""
    saturation, value = 0.9 - 0.5 * (n * 2**0.5 % 1), 1 - 0.4 * (n * 3**0.5 % 1)
    return from_rgb(255 * np.array(colorsys.hsv_to_rgb(n * _GOLDEN % 1, saturation, value)))
