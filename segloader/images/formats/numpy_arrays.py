"""NumPy's .npy and .npz, whose axes are (y, x) or (z, y, x), with any channels last.

An array's header is checked before NumPy reads it, so a false size takes no memory.
"""

import math
import zipfile
from dataclasses import replace
from typing import IO

import numpy as np
from numpy.lib import format as npy

from segloader.images.geometry import sizes
from segloader.images.grid import Grid
from segloader.images.scan import DamageError, Scan, Source, parsing

IMAGES = ("image", "images", "img", "imgs", "scan", "volume", "voxels", "data")
LABELS = ("label", "labels", "mask", "masks", "seg", "segmentation", "gt", "gts")


def read(source: Source) -> Scan:
    with open(source.path, "rb") as file, parsing():
        if file.read(2) != b"PK":
            return _scan(source, _array(source, file, source.path.stat().st_size))
        with zipfile.ZipFile(file) as archive:
            return _read_archive(source, archive)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    file.seek(0)
    is_old = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(file)


def _array(source: Source, file: IO[bytes], size: int) -> np.ndarray:
    """The numbers in a .npy file of `size` bytes."""
    shape, _, dtype = _header(file)
    if dtype.hasobject:
        cause = "holds pickled Python objects, which are never loaded, as that could run code"
        raise source.error(f"{cause}. Save an array of integers or floats.")
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise source.error(f"holds values of type {dtype}. Save it as integers or floats.")
    if (held := size - file.tell()) != (need := math.prod(shape) * dtype.itemsize):
        raise DamageError(f"its array ends after {held:,} bytes, not {need:,}")
    source.check_size(math.prod(shape))
    file.seek(0)
    return npy.read_array(file, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)


def _scan(source: Source, array: np.ndarray) -> Scan:
    if array.dtype == bool:
        array = np.minimum(array.view(np.uint8), 1)
    elif array.dtype == np.float16:
        array = array.astype(np.float32)
    if not 2 <= len(shape := array.shape) <= 4 or min(shape) < 1:
        raise source.error(f"has the shape {shape}. Save it as (y, x), (z, y, x) or (z, y, x, c).")
    if len(shape) == 4 and shape[3] > max(shape[0], 8):
        raise source.error(
            f"has the shape {shape}, which looks like (c, z, y, x), but channels must come last. "
            "Save np.moveaxis(array, 0, -1), or else each channel as a file of its own."
        )
    is_picture = len(shape) == 3 and shape[2] <= 4 and min(shape[:2]) >= max(4 * shape[2], 8)
    is_flat = is_picture or len(shape) == 2
    grid, onto = Grid((1, *shape[:2]) if is_flat else shape[:3]), source.onto
    z, y, x = grid.shape
    if onto and onto.placed and onto.grid.shape == grid.shape and x == (y if z == 1 else z):
        raise source.error(
            f"would fit {source.onto_name} in either axis order, and SimpleITK's arrays are "
            "(z, y, x) while nibabel's are (x, y, z). Save it in that file's format, or pass "
            "a reader that returns it as an image."
        )
    voxels = np.moveaxis(array.reshape(z, y, x, -1), -1, 0)
    return Scan(voxels, grid, 2 if is_flat else 3, placed=False, has_spacing=False)


def _read_archive(source: Source, archive: zipfile.ZipFile) -> Scan:
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    # zipfile inflates in pieces, but unpacks its other methods without a bound.
    if not members or any(m.compress_type > zipfile.ZIP_DEFLATED for m in members.values()):
        raise source.error("is a zip archive, and not NumPy's. Unpack it, and list what it holds.")

    def array(name: str) -> np.ndarray:
        return _array(source, archive.open(members[name]), members[name].file_size)

    names = [name for name, one in members.items() if len(_header(archive.open(one))[0]) > 1]
    names, wanted = names or list(members), LABELS if source.is_label else IMAGES
    found = names if len(names) == 1 else [name for name in names if name.lower() in wanted]
    if len(found) != 1:
        raise source.error(
            f"holds several arrays ({', '.join(names[:10])}), and it is not clear which is the "
            f"{wanted[0]}. Save one array to a file, or name them `image` and `label`."
        )
    scan = _scan(source, array(found[0]))
    if "spacing" not in members or source.is_label:
        return scan
    spacing = array("spacing")
    if spacing.shape != (scan.ndim,) or not ((spacing > 1e-9) & (spacing < 1e9)).all():
        raise source.error(
            "has a `spacing` that is not a positive number for each axis. Save it in the array's "
            "own axis order."
        )
    z, y, x = scan.grid.shape
    if len(spacing) == 3 and spacing[0] == spacing[1] != spacing[2] and y == x != z:
        raise source.error(
            f"has the `spacing` {sizes(spacing)} for the shape {z}×{y}×{x}, so it seems to be in "
            "SimpleITK's order, (x, y, z). Save it reversed."
        )
    return replace(scan, grid=Grid(scan.grid.shape, (1, *spacing)[-3:]), has_spacing=True)
