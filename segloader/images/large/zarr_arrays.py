"""Zarr 2 and 3, and OME-Zarr 0.4 and 0.5 with its axes, levels and units."""

import itertools
import json
import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.storage import StorePath

from segloader._core.checks import some
from segloader._core.files import folders, settled_stamp, tree
from segloader.images.geometry import is_length, millimetres, sizes
from segloader.images.grid import IDENTITY, Grid
from segloader.images.large import is_unlisted
from segloader.images.large.axes import Axes, plain_pyramid
from segloader.images.large.chunked import MISSING, Chunked, Index, Pyramid, header_of
from segloader.images.large.zarr_store import ChunkFiles, Seen
from segloader.images.scan import DamageError, Source

_WATCHED = 16  # chunks whose files show whether an image was written again
_LISTED = 256  # chunks up to which all of an array's files are looked at
_MOST_IN_A_SHARD = 2**22


class _Node(NamedTuple):
    """An array or a group, and the file that says which."""

    file: Path
    metadata: dict[str, Any]
    attributes: dict[str, Any]


def open_array(source: Source) -> Pyramid:
    node = _node(source, source.path)
    if "shape" in node.metadata:
        names = node.metadata.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS")
        return plain_pyramid(source, _Array(source, node, names), node.attributes)
    ome = node.attributes.get("ome", node.attributes)
    if "multiscales" not in ome:
        inner = ome.get("labels") or [one.name for one in source.path.iterdir() if one.is_dir()]
        advice = some([f"{source.path.name}/{name}" for name in sorted(inner)], 8)
        raise source.error(f"is a group, not an image. List a part of it, such as {advice}.")
    return _multiscale(source, ome["multiscales"][0], node.attributes.get("segloader", {}))


def _node(source: Source, folder: Path) -> _Node:
    def read(name: str) -> Any:
        seen = settled_stamp(folder / name)
        with suppress(FileNotFoundError, NotADirectoryError):
            text = (folder / name).read_bytes()
            source.companions[str(folder / name)] = seen
            return json.loads(text)
        return None

    for name in ("zarr.json", ".zarray", ".zgroup"):
        if (metadata := read(name)) is not None:
            attributes = metadata.get("attributes") if name == "zarr.json" else read(".zattrs")
            return _Node(folder / name, metadata, attributes or {})
    if not source.path.exists():
        raise source.error(MISSING)
    cause = f"lacks {folder / 'zarr.json'}, or Zarr 2's .zarray or .zgroup"
    raise source.error(f"{cause}. Copy the whole folder, or finish writing it.")


def _multiscale(source: Source, image: dict[str, Any], ours: dict[str, Any]) -> Pyramid:
    """`ours` is what a prediction says beyond OME's fields, which have no directions."""
    if not all(isinstance(axis, dict) for axis in image.get("axes") or [None]):
        raise source.error("is not OME-Zarr 0.4 or 0.5. Convert it, or list one of its arrays.")
    kinds = {"time": "t", "channel": "c"}
    names = [kinds.get(axis.get("type"), axis["name"].lower()) for axis in image["axes"]]
    if not set(names) <= set("tczyx"):
        raise source.error(f"has the axes {', '.join(names)}. Name those in space z, y and x.")
    units = {name: axis.get("unit") or "" for name, axis in zip(names, image["axes"], strict=True)}
    levels, is_solid = [], bool(ours) and "z" in names  # a scan's single slice keeps its place
    for level in image["datasets"]:
        array = _Array(source, _node(source, source.path / level["path"]), names)
        scale, shift = np.ones(len(names)), np.zeros(len(names))
        for one in (
            *level["coordinateTransformations"],
            *image.get("coordinateTransformations", ()),
        ):
            if one["type"] == "scale":
                scale, shift = scale * one["scale"], shift * one["scale"]
            elif one["type"] != "identity":
                shift = shift + one["translation"]
        unit = np.array([millimetres(source, units.get(name, "")) for name in "zyx"])
        spacing = unit * np.array(array.axes.ordered(scale.tolist())[1:])
        origin = unit * np.array(array.axes.ordered(shift.tolist(), 0)[1:])
        levels.append(array)
        if levels[0].shape[1] == 1 and not is_solid:  # a picture has no height
            spacing[0], origin[0] = 1, 0
        if not ((spacing > 1e-9) & (spacing < 1e9) & (abs(origin) < 1e12)).all():
            raise DamageError(f"its scale is {sizes(scale)} and its translation {sizes(shift)}")
        array.grid = Grid(array.shape[1:], spacing, origin, ours.get("direction", IDENTITY))
    first = levels[0]
    measured = {is_length(units[a]) for a, n in zip("zyx", first.shape[1:], strict=True) if n > 1}
    if len(measured) > 1:
        raise source.error("gives a unit for only some axes in space. Give each of them one.")
    facts = dict.fromkeys(("placed", "has_spacing"), True in measured)
    header = header_of(first, has_orientation="direction" in ours or first.shape[1] == 1, **facts)
    header = replace(header, ndim=3) if is_solid else header
    return Pyramid(header, tuple(one for one in levels if len(one) == len(first)))


class _Array(Chunked):
    """Of a sharded array, the chunks are those within the shards."""

    def __init__(self, source: Source, node: _Node, names: Sequence[str] | None) -> None:
        self._folder, self._since, self._seen = node.file.parent, time.time(), Seen()
        self._metadata = {**node.metadata, "attributes": {}}
        if "pickle" in json.dumps(self._metadata):
            raise source.error("has a pickle codec, which could run code. Save it without that.")
        array = self._open()
        self.axes = axes = Axes(source, array.shape, names)
        chunks = axes.ordered(array.chunks)
        super().__init__(
            source, node.file, axes.ordered(array.shape), chunks, array.dtype, array.fill_value
        )
        self._in_a_file = np.floor_divide(axes.ordered(array.shards or array.chunks), chunks)
        if math.prod(array.shards or array.chunks) > _MOST_IN_A_SHARD * math.prod(chunks):
            raise DamageError(f"it claims shards of {sizes(array.shards or array.chunks)}")

    def _open(self) -> Any:
        last = self._metadata.get("compressor") or self._metadata.get("codecs", [{}])[-1]
        is_blosc = str(last.get("id") or last.get("name")).endswith("blosc")
        store = ChunkFiles(self._folder, self._since, self._seen, is_blosc=is_blosc)
        return zarr.Array.from_dict(StorePath(store), self._metadata)

    def _read(self, handle: Any, box: Sequence[slice]) -> np.ndarray:
        return self.axes.read(handle, box)

    def _doubtful_since(self) -> float:
        """A chunk's own file is whole. But one that is missing may have gone with its array."""
        return self._seen.missed

    def _file(self, index: Any) -> str:
        numbers = self.axes.own((index // self._in_a_file).tolist())
        return self._opened().metadata.encode_chunk_key(numbers)

    def stored(self) -> set[Index] | None:
        if is_unlisted(self._folder):
            return None
        first, found = self._file(np.zeros(4, int)), set[Index]()
        form = re.compile(re.escape(first).replace("0", r"(\d+)"))
        for path in self._folder.glob(re.sub(r"[^/]+", "*", first)):
            if key := form.fullmatch("/".join(path.parts[len(self._folder.parts) :])):
                starts = self._in_a_file * self.axes.ordered(list(map(int, key.groups())), 0)
                stops = np.minimum(starts + self._in_a_file, self.counts)
                found.update(itertools.product(*map(range, starts, stops)))
        return found

    def chunk_files(self, *, every: bool) -> list[Any]:
        spread = np.random.default_rng(0).integers(self.counts, size=(_WATCHED, 4))
        keys = sorted(set(map(self._file, spread)))
        watched: list[Any] = [self._folder / key for key in keys]
        if is_unlisted(self._folder) or (self.is_remote and not every):  # listing is slow there
            return watched
        if self.is_remote or math.prod(self.counts) <= _LISTED:
            return [tree(self._folder)]
        return [*watched, folders(self._folder, keys[0].count("/"))]  # zarr replaces a chunk's file
