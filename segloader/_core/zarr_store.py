"""Zarr's store for a folder or a `Url`. Import it only where zarr is needed."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

from zarr.abc.store import ByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import LocalStore

from segloader._core.urls import Url


def zarr_store(path: Path, *, read_only: bool = True) -> Store:
    kind: Any = UrlStore if isinstance(path, Url) else LocalStore
    return kind(path, read_only=read_only)


class UrlStore(Store):
    """Unlike zarr's own for fsspec, it keeps a URL's query and never takes a failure for a gap."""

    supports_writes = supports_deletes = supports_listing = True
    supports_partial_writes = False

    def __init__(self, root: Url, *, read_only: bool = True) -> None:
        super().__init__(read_only=read_only)
        self.root = root

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UrlStore) and self.root == other.root

    def __repr__(self) -> str:
        return str(self.root)

    def with_read_only(self, read_only: bool = False) -> "UrlStore":
        return UrlStore(self.root, read_only=read_only)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        try:
            data = await asyncio.to_thread(_read, self.root / key, byte_range)
        except FileNotFoundError:
            return None
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread((self.root / key).is_file)

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()
        await asyncio.to_thread((self.root / key).write_bytes, value.to_bytes())

    async def delete(self, key: str) -> None:
        self._check_writable()
        await asyncio.to_thread((self.root / key).remove_tree)

    delete_dir = delete  # type: ignore[assignment]

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for url in await asyncio.to_thread((self.root / prefix).rglob, "*"):
            if url.is_file():
                yield url.relative_to(self.root).as_posix()

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for url in await asyncio.to_thread((self.root / prefix).held):
            yield url.name


def _read(url: Url, part: ByteRequest | None) -> bytes:
    if part is None:
        return url.read_bytes()
    if isinstance(part, RangeByteRequest):
        return url.read_range(part.start, part.end)
    size = url.info()["size"]
    start = max(size - part.suffix, 0) if isinstance(part, SuffixByteRequest) else part.offset
    return url.read_range(start, size)
