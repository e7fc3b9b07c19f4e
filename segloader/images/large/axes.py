"""From the axes of a Zarr or HDF5 array to (c, z, y, x)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from segloader.images.grid import Grid
from segloader.images.large.chunked import Chunked, Pyramid, header_of
from segloader.images.scan import Source

_LETTERS = {"time": "t", **dict.fromkeys(("ch", "channel", "channels", "band"), "c")}


class Axes:
    """An array's axes: as it names them, if that is with t, c, z, y and x, or else by its shape."""

    def __init__(self, source: Source, shape: Sequence[int], names: Sequence[Any] | None) -> None:
        stated = [_LETTERS.get(name := str(one).lower(), name) for one in names or ()]
        is_named = len(set(stated)) == len(shape) and set("yx") <= set(stated) <= set("tczyx")
        self.letters = "".join(stated) if is_named else _usual(shape)
        if not self.letters:
            cause = f"has the shape {tuple(shape)}"
            raise source.error(f"{cause}. Save it as (y, x), (z, y, x) or (z, y, x, c).")
        if (frames := dict(zip(self.letters, shape, strict=True)).get("t", 1)) != 1:
            raise source.error(f"is a series of {frames} times. Save each as an array of its own.")

    def ordered(self, values: Sequence[Any], lacking: Any = 1) -> tuple[Any, ...]:
        """One value for each of the array's axes, as one for each of c, z, y and x."""
        named = dict(zip(self.letters, values, strict=True))
        return tuple(named.get(letter, lacking) for letter in "czyx")

    def own(self, values: Sequence[Any], time: Any = 0) -> tuple[Any, ...]:
        """The reverse of `ordered`."""
        named = dict(zip("tczyx", (time, *values), strict=True))
        return tuple(named[letter] for letter in self.letters)

    def read(self, array: Any, box: Sequence[slice]) -> np.ndarray:
        part, held = array[self.own(box)], self.letters.replace("t", "")
        part = part.transpose([held.index(letter) for letter in "czyx" if letter in held])
        return part[tuple(slice(None) if letter in held else None for letter in "czyx")]


def _usual(shape: Sequence[int]) -> str:
    if len(shape) == 3 and shape[2] <= 4 and min(shape[:2]) >= max(4 * shape[2], 8):
        return "yxc"
    if len(shape) == 4:
        return "czyx" if shape[3] > max(shape[0], 8) else "zyxc"
    if len(shape) == 5:
        return "t" + _usual(shape[1:])
    return {2: "yx", 3: "zyx"}.get(len(shape), "")


def plain_pyramid(source: Source, array: Chunked, attributes: Mapping[str, Any]) -> Pyramid:
    """One level, with the voxel size that Fiji and ilastik write, if it is there."""
    if "element_size_um" not in attributes:
        return Pyramid(header_of(array), (array,))
    steps, ndim = np.ravel(attributes["element_size_um"]).astype(float), header_of(array).ndim
    if not ndim <= len(steps) <= 3 or not ((steps[-ndim:] > 1e-6) & (steps[-ndim:] < 1e9)).all():
        raise source.damaged("its element_size_um is not a positive number for each axis")
    array.grid = Grid(array.grid.shape, (1, *steps[-ndim:] / 1000)[-3:])
    return Pyramid(header_of(array, has_spacing=True), (array,))
