"""Zarr's store for writing an array to a folder or a `Url`. Import it only where zarr is needed."""

import asyncio
from pathlib import Path
from typing import Any, NoReturn

from zarr.abc.store import Store
from zarr.storage import LocalStore

from segloader._core.urls import Url


def zarr_store(path: Path, *, read_only: bool = True) -> Store:
    kind: Any = UrlStore if isinstance(path, Url) else LocalStore
    return kind(path, read_only=read_only)


class UrlStore(Store):
    """Unlike zarr's own for fsspec, it keeps a URL's query and never takes a failure for a gap."""

    supports_writes = supports_deletes = True
    supports_listing = False

    def __init__(self, root: Url, *, read_only: bool = True) -> None:
        super().__init__(read_only=read_only)
        self.root = root

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UrlStore) and self.root == other.root

    def __repr__(self) -> str:
        return str(self.root)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        assert byte_range is None, "only a shard is read in parts"
        try:
            data = await asyncio.to_thread((self.root / key).read_bytes)
        except FileNotFoundError:
            return None
        return prototype.buffer.from_bytes(data)

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread((self.root / key).is_file)

    async def set(self, key: str, value: Any) -> None:
        await asyncio.to_thread((self.root / key).write_bytes, value.to_bytes())

    async def delete(self, key: str) -> None:
        await asyncio.to_thread((self.root / key).unlink, missing_ok=True)

    def _unused(self, *arguments: Any, **named: Any) -> NoReturn:
        raise NotImplementedError

    get_partial_values = list = list_prefix = list_dir = _unused
