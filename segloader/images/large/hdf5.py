"""HDF5. The data set's name follows the file's, as in `sample.h5/volumes/raw`."""

import math
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from segloader._core.checks import some
from segloader._core.files import settled_stamp
from segloader.images.formats.numpy_arrays import IMAGES, LABELS
from segloader.images.large import hdf5_file
from segloader.images.large.axes import Axes, plain_pyramid
from segloader.images.large.chunked import Chunked, Index, Pyramid
from segloader.images.scan import Source

_WIDEST, _ROWS = 2048, 2**17  # voxels along x, and in all, of a piece of an array without chunks
_MOST_HELD = 2**23  # bytes that are fetched in one request for such a piece


def open_array(source: Source) -> Pyramid:
    path = hdf5_file(source.path)
    assert path is not None
    source.companions[str(path)] = settled_stamp(path)
    with path.open("rb") as file, h5py.File(file, "r") as root:
        name = source.path.relative_to(path).as_posix()
        if not isinstance(found := root.get(name), h5py.Dataset):
            found = root[_only_array(source, path, root, found)]
        if found.is_virtual or found.external or found.file != root:  # HDF5 hides their loss
            raise source.error("keeps its voxels in other files. List those, or save it as one.")
        plan = found.id.get_create_plist()
        filters = (plan.get_filter(n)[0] for n in range(plan.get_nfilters()))
        if lacking := [number for number in filters if not h5py.h5z.filter_avail(number)]:
            raise source.error(
                f"is compressed with HDF5's filter {lacking[0]}, which is not installed. Set "
                "HDF5_PLUGIN_PATH to its folder, such as hdf5plugin.PLUGIN_PATH, or use gzip."
            )
        return plain_pyramid(source, _DataSet(source, path, found), found.attrs)


def _only_array(source: Source, path: Path, root: h5py.File, group: h5py.Group | None) -> str:
    """The one array in a group, or the one that is named as an image or a label."""
    top, names = root if group is None else group, list[str]()
    top.visititems(lambda _, one: names.append(one.name) if getattr(one, "ndim", 0) > 1 else None)
    wanted = LABELS if source.is_label else (*IMAGES, "raw")
    found = names if len(names) == 1 else [n for n in names if n.split("/")[-1].lower() in wanted]
    if group is not None and len(found) == 1:
        return found[0]
    advice = f"List one of {some([path.name + name for name in names], 8)}"
    raise source.error(f"is no array. {advice if names else 'The file holds none'}.")


class _DataSet(Chunked):
    def __init__(self, source: Source, path: Path, array: h5py.Dataset) -> None:
        self._file, self._name = path, array.name
        self._axes = axes = Axes(source, array.shape or (), [axis.label for axis in array.dims])
        shape = axes.ordered(array.shape)
        if array.chunks:
            chunks = axes.ordered(array.chunks)
        else:
            width = max(min(shape[3], _WIDEST), 1)
            chunks = shape[0], 1, max(min(shape[2], _ROWS // width), 1), width
        super().__init__(source, path, shape, chunks, array.dtype, array.fillvalue)

    def _open(self) -> tuple[h5py.Dataset, Any]:
        """As a Python file, which HDF5 neither locks nor shares with the user's own handles."""
        file = self._file.open("rb")
        root = h5py.File(file, "r", rdcc_nbytes=0)
        array = root[self._name]
        handles = ExitStack()
        handles.enter_context(file)
        handles.enter_context(root)
        weakref.finalize(array, handles.close)
        return array, file

    def _read(self, handle: tuple[h5py.Dataset, Any], box: Sequence[slice]) -> np.ndarray:
        array, file = handle
        if hasattr(file.raw, "hold"):  # h5py reads under a lock, so requests would take turns
            file.raw.hold(*self._bytes_of(array, box))
        return self._axes.read(array, box)

    def _bytes_of(self, array: h5py.Dataset, box: Sequence[slice]) -> tuple[int, int]:
        """Where a chunk starts and ends in the file; 0 and 0 if that is not known."""
        first = self._axes.own([side.start for side in box])
        if array.chunks:
            chunk = array.id.get_chunk_info_by_coord(first)
            return (chunk.byte_offset, chunk.byte_offset + chunk.size) if chunk.size else (0, 0)
        corners = first, self._axes.own([side.stop - 1 for side in box])
        start, last = (
            np.ravel_multi_index(one, array.shape) * array.dtype.itemsize for one in corners
        )
        if (offset := array.id.get_offset()) is None or last - start > _MOST_HELD:
            return 0, 0
        return int(offset + start), int(offset + last + array.dtype.itemsize)

    def stored(self) -> set[Index] | None:
        array = self._opened()[0]
        if not array.chunks or array.id.get_num_chunks() == math.prod(self.counts):
            return None
        corners: list[Any] = []
        array.id.chunk_iter(lambda chunk: corners.append(self._axes.ordered(chunk.chunk_offset, 0)))
        return set(map(tuple, (np.array(corners, int).reshape(-1, 4) // self.chunks).tolist()))
