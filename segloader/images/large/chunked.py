"""An array that stays in its file, and is read chunk by chunk."""

import itertools
import math
import os
import secrets
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segloader._core.files import stamp
from segloader._core.urls import REQUESTS, Url, is_changed
from segloader.errors import DataError
from segloader.images.geometry import sizes
from segloader.images.grid import Grid
from segloader.images.large.ahead import ROOM, ahead
from segloader.images.scan import DamageError, Scan, Source, parsing

Index = tuple[int, ...]  # of a chunk, along c, z, y and x
LARGE = 2**27  # voxels, over all channels, from which an array is read in place
CHANGED = "has changed while it was in use. Wait until it is written, and start again."
MISSING = "does not exist. Correct the path."
_MOST_BYTES = 2**28  # in a chunk
_MOST_CHUNKS, _MOST_CHANNELS, _LONGEST = 2**27, 2**12, 2**24
_KEPT_BYTES = 2**28  # of decoded chunks, in each process
_MOST_OPEN = 128
REMOTE_CHECK = 5.0  # seconds between asking a server whether a file has changed


class Chunked:
    """Voxels (c, z, y, x) on a grid. Any thread may read it, and it can be pickled.

    A format defines `_open` and `_read`. Chunks that are not stored hold `fill`. The array has
    changed once the file `watched` has, whose stamp is among the source's companions.
    """

    def __init__(
        self,
        source: Source,
        watched: Path,
        shape: Sequence[int],
        chunks: Sequence[int],
        dtype: np.dtype,
        fill: Any = 0,
    ) -> None:
        self.path, self.shape, self.chunks = source.path, tuple(shape), tuple(chunks)
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise source.error(f"holds values of type {dtype}. Save it as integers or floats.")
        if min(*shape, *chunks) < 1 or max(shape) > _LONGEST or shape[0] > _MOST_CHANNELS:
            raise source.damaged(f"it claims the shape {sizes(shape)} (c, z, y, x)")
        self.counts = tuple(-(-n // m) for n, m in zip(shape, chunks, strict=True))
        self.size = math.prod(shape)
        size, count = math.prod(chunks) * dtype.itemsize, math.prod(self.counts)
        if size > _MOST_BYTES or count > _MOST_CHUNKS:
            raise source.error(
                f"claims {count:,} chunks of {size:,} bytes, and the limits are {_MOST_CHUNKS:,} "
                f"and {_MOST_BYTES:,}. If that is true, save it in chunks of about a megabyte."
            )
        self.dtype = np.dtype({"bool": "uint8", "float16": "float32"}.get(dtype.name, dtype.name))
        self.fill, self.grid = self.dtype.type(fill or 0), Grid(self.shape[1:])
        self._watched, self._stamp = watched, source.companions[str(watched)]
        self._key, self._checked = secrets.token_hex(8), time.time()
        self._handle: tuple[int, Any] | None = None  # after the id of the process that opened it
        self.is_remote, self._chunk_bytes = isinstance(watched, Url), size + 500
        # How many threads are worth setting to read it.
        self.readers = max(min(ROOM // 4 // size, REQUESTS) * self.is_remote, 4)

    def _open(self) -> Any:
        """What `_read` needs that cannot be pickled."""

    def _read(self, handle: Any, box: Sequence[slice]) -> np.ndarray:
        """The voxels (c, z, y, x) of one chunk."""
        raise NotImplementedError

    def stored(self) -> set[Index] | None:
        """The chunks that may hold more than `fill`; None for all."""
        return None

    def chunk_files(self, *, every: bool) -> list[Any]:
        """What to take the stamps of, to notice a change to `every` chunk, or to some of them."""
        return []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handle": None}

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, box: slice | tuple[slice, ...]) -> np.ndarray:
        sides = (*(box if isinstance(box, tuple) else [box]), *[slice(None)] * 3)
        picks = [np.arange(*side.indices(n)) for side, n in zip(sides, self.shape, strict=False)]
        return self.take(picks)

    def indices(self, box: Sequence[slice]) -> list[Index]:
        """The chunks that a box (c, z, y, x) meets."""
        ends = (side.indices(n)[:2] for side, n in zip(box, self.shape, strict=True))
        spans = (range(a // n, -(-b // n)) for (a, b), n in zip(ends, self.chunks, strict=True))
        return list(itertools.product(*spans))

    def take(
        self,
        picks: Sequence[np.ndarray],
        out: np.ndarray | None = None,
        only: Container[Index] | None = None,
    ) -> np.ndarray:
        """The voxels at these ascending indices of each axis. Chunks not in `only` are `fill`."""
        out = np.empty(tuple(map(len, picks)), self.dtype) if out is None else out
        every = itertools.product(*map(_pieces, picks, self.chunks))
        parts = [tuple(zip(*pieces, strict=True)) for pieces in every]
        for n, (index, target, within) in enumerate(parts):
            if self.is_remote and n % 8 == 0:
                coming = (part[0] for part in parts[n : n + 2 * REQUESTS])
                self.fetch((one for one in coming if only is None or one in only), ROOM)
            if only is not None and index not in only:
                out[target] = self.fill
                continue
            part = self.chunk(index)
            for axis, chosen in enumerate(within):
                part = part[(slice(None),) * axis + (chosen,)]
            out[target] = part
        self._check(time.time() - REMOTE_CHECK)
        return out

    def chunk(self, index: Index) -> np.ndarray:
        """`read_chunk`, unless the chunk is among those that were last used."""
        if (voxels := _recent.get(key := (self._key, index))) is not None:
            return voxels
        if not self.is_remote:
            _recent.put(key, voxels := self.read_chunk(index))
            return voxels
        voxels = ahead().result(key)
        _recent.put(key, voxels := self._fetched(index) if voxels is None else voxels)
        ahead().drop(key)
        return voxels

    def fetch(self, indices: Iterable[Index], room: int = ROOM // 2) -> None:
        """Begin on chunks that lie on a server, until that many bytes wait to be read."""
        for index in indices if self.is_remote else ():
            if _recent.get(key := (self._key, index)) is None:
                ahead().begin(key, partial(self._fetched, index), self._chunk_bytes, room)

    def _fetched(self, index: Index) -> np.ndarray:
        """A chunk counts once the file is seen unchanged after it. One look serves many chunks."""
        voxels, since = self.read_chunk(index), self._doubtful_since()
        if self._checked <= since:
            with _turns[hash(self._key) % len(_turns)]:
                self._check(since)
        return voxels

    def _doubtful_since(self) -> float:
        """When a server last sent what a changed file would make wrong, as any part of one is."""
        return time.time()

    def read_chunk(self, index: Index) -> np.ndarray:
        """Read and decode one chunk, cut to the array's shape."""
        sides = zip(index, self.chunks, self.shape, strict=True)
        box = [slice(i * n, min((i + 1) * n, size)) for i, n, size in sides]
        try:
            with parsing():
                voxels = self._read(self._opened(), box)
                if voxels.shape != tuple(side.stop - side.start for side in box):
                    raise DamageError(f"it holds {sizes(voxels.shape)} voxels")
        except (DamageError, OSError, MemoryError) as error:
            self._check(time.time())
            place = ", ".join(f"{a} {s.start}:{s.stop}" for a, s in zip("czyx", box, strict=True))
            cause = " ".join(str(error).split())[:200].rstrip(".") or "it ends early"
            raise DataError(
                f"{self.path} has a chunk that is damaged or cannot be read, at {place} of "
                f"{sizes(self.shape)} ({cause}). Copy or export it again."
            ) from error
        return np.ascontiguousarray(voxels, self.dtype)

    def _opened(self) -> Any:
        """A fork opens its own, or it would share its position in the file with other processes."""
        if (held := self._handle) and held[0] == os.getpid():
            return held[1]
        with _turns[hash(self._key) % len(_turns)]:
            if not (held := self._handle) or held[0] != os.getpid():
                held = self._handle = os.getpid(), self._open()
                _with_handles.append(weakref.ref(self))
                if len(_with_handles) > _MOST_OPEN and (oldest := _with_handles.popleft()()):
                    oldest._handle = None
        return held[1]

    def _check(self, since: float) -> None:
        """Refuse a changed file. A server is not asked again if it was after the time `since`."""
        if self.is_remote and since < self._checked:
            return
        now = time.time()
        if is_changed(self._stamp, stamp(self._watched)):
            raise DataError(f"{self.path} {CHANGED}")
        self._checked = now


class Pyramid(NamedTuple):
    """An image's levels, the finest first. `header` describes that one, and has no voxels."""

    header: Scan
    levels: tuple[Chunked, ...]


def header_of(level: Chunked, **facts: Any) -> Scan:
    """For an array that does not say where it lies, unless the `facts` differ."""
    facts = {"placed": False, "has_spacing": False, **facts}
    ndim = 2 if level.shape[1] == 1 else 3
    return Scan(np.empty((len(level), 0, 0, 0), level.dtype), level.grid, ndim, **facts)


def read_range(path: Path, start: int, end: int) -> bytes:
    if isinstance(path, Url):
        return path.read_range(start, end)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def _pieces(picks: np.ndarray, length: int) -> Iterator[tuple[int, slice, Any]]:
    """Along one axis: each chunk's number, which of the picks lie in it, and where."""
    edges = (np.flatnonzero(np.diff(picks // length)) + 1).tolist()
    is_run = bool((np.diff(picks) == 1).all())
    for start, stop in itertools.pairwise([0, *edges, len(picks)] if len(picks) else ()):
        number, first = divmod(int(picks[start]), length)
        within = slice(first, first + stop - start) if is_run else picks[start:stop] % length
        yield number, slice(start, stop), within


class Recent:
    """Chunks, of which the least recently used are dropped. They fill a `share` of the limit."""

    def __init__(self, share: float = 1) -> None:
        self._share = share
        self._chunks: OrderedDict[object, np.ndarray] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def get(self, key: object) -> np.ndarray | None:
        with self._lock:
            if key in self._chunks:
                self._chunks.move_to_end(key)
            return self._chunks.get(key)

    def put(self, key: object, voxels: np.ndarray) -> None:
        with self._lock:
            if self._chunks.setdefault(key, voxels) is voxels:
                self._size += voxels.nbytes + 500  # with Python's objects
            while self._size > _KEPT_BYTES * self._share and len(self._chunks) > 1:
                self._size -= self._chunks.popitem(last=False)[1].nbytes + 500


_recent, _turns = Recent(), [threading.Lock() for _ in range(64)]
_with_handles: deque[weakref.ref[Chunked]] = deque()
