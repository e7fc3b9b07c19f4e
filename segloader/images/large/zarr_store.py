"""The files of one Zarr array, as a store that zarr reads and that notices what zarr would not."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest

from segloader._core.urls import Url, is_changed
from segloader.errors import DataError
from segloader.images.large.ahead import ahead
from segloader.images.large.chunked import CHANGED, REMOTE_CHECK, Recent, read_range
from segloader.images.scan import DamageError

# A request costs milliseconds of CPU whatever its size, so short answers are kept: most of a
# label's chunks, the news that one is missing, and shards' indexes.
_SMALL, _kept = 2**14, Recent(share=1 / 4)


@dataclass
class Seen:
    """What a server has shown of an array."""

    missed: float = 0  # when it last lacked a chunk
    looked: float = 0  # when the `first` chunk that it sent last had its old stamp
    first: tuple[Url, str] | None = None

    def check(self, path: Url) -> None:
        """An array that is written again may keep its metadata, so one chunk stands for it."""
        if time.time() < self.looked + REMOTE_CHECK:
            return
        self.looked = time.time()
        if self.first is None:
            self.first = path, path.stamp()
        elif is_changed(self.first[1], self.first[0].stamp()):
            self.looked = 0
            raise DataError(f"{self.first[0]} {CHANGED}")


class ChunkFiles(Store):
    """A chunk that was written after the time `since` is refused, and so is one cut short."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, folder: Path, since: float, seen: Seen, *, is_blosc: bool) -> None:
        super().__init__(read_only=True)
        self._folder, self._since, self._is_blosc = folder, since, is_blosc
        self._seen = seen

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        is_remote = isinstance(self._folder, Url)
        name = self._folder, self._since, key, str(byte_range)
        if not is_remote or (data := _kept.get(name)) is None:
            pool = ahead().requests if is_remote else None  # zarr's own is small
            try:
                job = asyncio.get_running_loop().run_in_executor(pool, self._get, key, byte_range)
                data = np.frombuffer(await job, np.uint8)
            except FileNotFoundError:
                data, self._seen.missed = np.empty(0, np.uint8), time.time()
            if is_remote and (data.size <= _SMALL or isinstance(byte_range, SuffixByteRequest)):
                _kept.put(name, data)
        return prototype.buffer.from_bytes(data.data) if data.size else None

    def _get(self, key: str, part: Any) -> bytes:
        path, length = self._folder / key, None
        if isinstance(part, RangeByteRequest):
            data, length = read_range(path, part.start, part.end), part.end - part.start
        elif isinstance(part, SuffixByteRequest):  # a shard's index
            end = path.info()["size"] if isinstance(path, Url) else path.stat().st_size
            data, length = read_range(path, max(end - part.suffix, 0), end), part.suffix
        else:
            data = path.read_bytes()
            if self._is_blosc:  # which would read on past the end
                length = int.from_bytes(data[12:16], "little")
        if isinstance(path, Url):
            self._seen.check(path)
        elif self._since < path.stat().st_mtime <= time.time():
            raise DataError(f"{path} {CHANGED}")
        if not data or len(data) < (length or 0):  # zarr takes an empty shard for a missing one
            raise DamageError(f"the file {key} ends early")
        return data

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def _unused(self, *arguments: Any, **named: Any) -> NoReturn:
        raise NotImplementedError

    get_partial_values = exists = set = delete = list = list_prefix = list_dir = _unused
