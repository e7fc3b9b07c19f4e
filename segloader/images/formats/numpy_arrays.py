"""NumPy's .npy and .npz, whose axes are (y, x) or (z, y, x), with any channels last.

NumPy parses an array's header. The values are read here, so that nothing is ever unpickled, and
so that a false size is refused before memory is taken.
"""

import math
import os
import zipfile
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
from numpy.lib import format as npy

from segloader.images.geometry import sizes
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Source, parsing
from segloader.images.voxel_blocks import read_voxels

_IMAGES = ("image", "images", "img", "imgs", "scan", "volume", "voxels", "data")
_LABELS = ("label", "labels", "mask", "masks", "seg", "segmentation", "gt", "gts")
_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_MOST_ARRAYS = 1000
_CHUNK = 1 << 20


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    length: int  # in bytes

    def shaped(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(self.shape, order="F" if self.fortran else "C")


def read(source: Source) -> Scan:
    with open(source.path, "rb") as file:
        if file.read(2) == b"PK":
            with parsing():
                return _read_archive(source, file)
        file.seek(0)
        header = _header(source, file)
    _check(source, header)
    count = math.prod(header.shape)
    flat = read_voxels(source, source.path, count, header.dtype, skip=header.length)
    return _scan(source, header.shaped(flat))


def _header(source: Source, file: IO[bytes]) -> _Header:
    with parsing():
        if (parse := _HEADERS.get(npy.read_magic(file))) is None:
            raise source.error("holds records, or is damaged. Save an array of integers or floats.")
        shape, fortran, dtype = parse(file)
    return _Header(tuple(map(int, shape)), fortran, dtype, file.tell())


def _check(source: Source, header: _Header) -> None:
    if header.dtype.hasobject:
        raise source.error(
            "holds pickled Python objects, which are never loaded, as that could run code. Save "
            "an array of integers or floats."
        )
    if header.dtype.kind not in "biuf" or header.dtype.itemsize > 8:
        raise source.error(f"holds values of type {header.dtype}. Save it as integers or floats.")
    shape = header.shape
    if not 2 <= len(shape) <= 4 or min(shape) < 1:
        raise source.error(f"has the shape {shape}. Save it as (y, x), (z, y, x) or (z, y, x, c).")
    if len(shape) == 4 and shape[3] > max(shape[0], 8):
        raise source.error(
            f"has the shape {shape}, which looks like (c, z, y, x), but channels must come last. "
            "Save np.moveaxis(array, 0, -1), or else each channel as a file of its own."
        )


def _scan(source: Source, array: np.ndarray) -> Scan:
    if array.dtype == bool:
        array = np.minimum(array.view(np.uint8), 1)
    elif array.dtype == np.float16:
        array = array.astype(np.float32)
    shape = array.shape
    if len(shape) == 2:
        array = array[None, :, :, None]
    elif len(shape) == 3:
        is_picture = shape[2] <= 4 and min(shape[:2]) >= max(4 * shape[2], 8)
        array = array[None] if is_picture else array[..., None]
    grid, onto = Grid(array.shape[:3]), source.onto
    if onto is not None and onto.placed and onto.grid.shape == grid.shape:
        flat = grid.shape[0] == 1
        if grid.shape[1 if flat else 0] == grid.shape[2]:
            raise source.error(
                f"would fit {source.onto_name} in either axis order, and SimpleITK's arrays are "
                "(z, y, x) while nibabel's are (x, y, z). Save it in that file's format, or pass "
                "a reader that returns it as an image."
            )
    ndim = 2 if len(shape) == 2 or (len(shape) == 3 and is_picture) else 3
    return Scan(np.moveaxis(array, -1, 0), grid, ndim, placed=False, has_spacing=False)


def _read_archive(source: Source, file: IO[bytes]) -> Scan:
    with zipfile.ZipFile(file) as archive:
        members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        if not members:
            raise source.error("is a zip archive. Unpack it, and list what it holds.")
        if len(members) > _MOST_ARRAYS:
            raise source.error(f"holds {len(members):,} arrays. Save one to a file.")
        headers = {}
        for name, member in members.items():
            # zipfile inflates in pieces, but unpacks its other methods without a bound.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise source.error("is not packed as NumPy does it. Save it with np.savez.")
            with archive.open(member) as stream:
                headers[name] = _header(source, stream)

        def values(name: str) -> np.ndarray:
            header, member = headers[name], members[name]
            need = math.prod(header.shape) * header.dtype.itemsize
            most = 1032 * os.fstat(file.fileno()).st_size
            if header.length + need != member.file_size or need > most:
                raise source.damaged(f"its array {name!r} is not as long as its header claims")
            source.check_size(math.prod(header.shape))
            with archive.open(member) as stream:
                stream.read(header.length)
                flat = _filled(stream, need).view(header.dtype)
            return header.shaped(flat.astype(header.dtype.newbyteorder("="), copy=False))

        _check(source, headers[chosen := _choice(source, headers)])
        scan = _scan(source, values(chosen))
        if (spacing := headers.get("spacing")) is None or source.is_label:
            return scan
        usable = spacing.dtype.kind in "iuf" and spacing.shape == (scan.ndim,)
        return _with_spacing(source, scan, values("spacing") if usable else np.zeros(1))


def _filled(stream: IO[bytes], size: int) -> np.ndarray:
    """The rest of a member. zipfile compares its checksum on reaching the end."""
    data = np.empty(size, np.uint8)
    for start in range(0, size, _CHUNK):
        part = data[start : start + _CHUNK]
        if len(got := stream.read(part.size)) < part.size:
            raise EOFError
        part[:] = np.frombuffer(got, np.uint8)
    return data


def _choice(source: Source, headers: dict[str, _Header]) -> str:
    """The only array that could be an image, or else the one that is named as what is wanted."""
    wanted = _LABELS if source.is_label else _IMAGES
    names = [name for name, header in headers.items() if len(header.shape) > 1] or list(headers)
    found = names if len(names) == 1 else [name for name in names if name.lower() in wanted]
    if len(found) != 1:
        raise source.error(
            f"holds several arrays ({', '.join(names[:10])}), and it is not clear which is the "
            f"{wanted[0]}. Save one array to a file, or name them `image` and `label`."
        )
    return found[0]


def _with_spacing(source: Source, scan: Scan, spacing: np.ndarray) -> Scan:
    if not ((spacing > 1e-9) & (spacing < 1e9)).all():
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
