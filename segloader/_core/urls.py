"""Files on servers, reached through fsspec.

A `Url` stands wherever a `Path` does. It prints without its password and query, so it is safe in
any message or record. Inside `files.downloading()` it is also a path that `open` and libraries
take, as `os.fspath` then downloads it.
"""

import contextvars
import errno
import fnmatch
import io
import os
import posixpath
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote, unquote

import xxhash

from segloader.errors import LOGIN, DataError

T = TypeVar("T")

REQUESTS = 32  # under way at once
_MOST_RESENT = 2**28  # bytes of a file that a server may send whole, when asked for a part
_URL = re.compile(
    rf"(?P<scheme>[A-Za-z][A-Za-z0-9+]+)://(?P<login>{LOGIN})?"
    r"(?P<host>[^/?]*)(?P<path>[^?]*)\??(?P<query>.*)",
    re.DOTALL,
)
# The fields by which S3, Google and Azure sign a link. They differ between links to one file.
# Any other may choose the file, even a `token`, and so may Azure's short names without its `sig`.
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|access_token)=",
    re.IGNORECASE,
)
_AZURE = re.compile(r"s([eiprstv]|pr|rt|ip|dd|k\w+)=")
_VERSIONS = "ETag", "etag", "Last-Modified", "LastModified", "mtime", "updated", "created"
_THIS_RUN = f"run:{secrets.token_hex(8)}"  # the version of a file whose server states none
_share = contextvars.ContextVar("share", default=REQUESTS)  # of them, for a nested call
_systems: dict[tuple[int, str], Any] = {}


class Unreachable(DataError):
    """The connection or the credentials failed, so nothing is known of the file."""


class Refused(Unreachable):
    """The server answers, but refuses the credentials."""


def is_url(path: object) -> bool:
    """Whether it is a `Url`, or the text of one."""
    if isinstance(path, str):
        return "://" in path and _URL.match(path) is not None
    return isinstance(path, Url)


def is_changed(old: str, new: str) -> bool:
    """Whether two stamps from one run differ, whichever of its processes took them."""
    return old.partition(" run:")[0] != new.partition(" run:")[0]


def concurrently(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """`map` for a function that waits on a server."""
    if (count := min(len(items := list(items)), _share.get())) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(count, "segloader-request")
    token = _share.set(_share.get() // count)
    try:
        jobs = [pool.submit(contextvars.copy_context().run, function, item) for item in items]
        return [job.result() for job in jobs]
    finally:
        _share.reset(token)
        pool.shutdown(cancel_futures=True)


def for_each(
    function: Callable[[Any], T], items: Sequence[Any], paths: Iterable[object]
) -> list[T]:
    """`map`, which runs concurrently if any of the `paths` that it concerns is a URL."""
    return concurrently(function, items) if any(map(is_url, paths)) else list(map(function, items))


@dataclass
class Downloads:
    """What one `files.downloading()` block has learnt and fetched, and its first failure."""

    folder: Callable[[], Path]
    listings: dict["Url", dict[str, "Url"]] = field(default_factory=dict)
    copies: dict["Url", str] = field(default_factory=dict)
    failure: Unreachable | None = None


downloads = contextvars.ContextVar[Downloads | None]("downloads", default=None)


@dataclass(unsafe_hash=True, repr=False)
class Url:
    """A file or folder on a server, with those of `Path`'s methods that make sense there.

    What is missing raises FileNotFoundError, and every other failure `Unreachable`. A URL that is
    derived from another keeps its login and query.
    """

    root: str  # the scheme and the host
    path: PurePosixPath
    choice: str = ""  # a digest of the query's fields that may choose the file
    login: str = field(default="", compare=False)
    query: str = field(default="", compare=False)
    spelt: str = field(default="", compare=False)  # the path as given, which a signature covers
    kind: str = field(default="", compare=False)  # "file" or "directory", once that is known

    @classmethod
    def parse(cls, text: str) -> "Url":
        parts = _URL.fullmatch(text)
        assert parts is not None
        root = f"{parts['scheme'].lower()}://{parts['host']}"
        path, query = parts.group("path", "query")
        signing = (_SIGNING, _AZURE) if "&sig=" in f"&{query}" else (_SIGNING,)
        fields = "&".join(f for f in query.split("&") if not any(s.match(f) for s in signing))
        choice = fields and xxhash.xxh3_64_hexdigest(fields.encode())
        url = cls(root, PurePosixPath("/"), choice, parts["login"] or "", query)
        if url.is_http:
            return replace(url.at(unquote(path := path.partition("#")[0])), spelt=_quoted(path))
        return url.at(path)

    @classmethod
    def named(cls, name: str) -> "Url":
        """One that prints as this name."""
        place, *choice = re.split(r"#([0-9a-f]{16})$", name)
        return replace(cls.parse(place), choice="".join(choice))

    def at(self, path: object) -> "Url":
        """Another path on the same server."""
        normal = posixpath.normpath(f"/{str(path).lstrip('/')}")
        return replace(self, path=PurePosixPath(normal), spelt="", kind="")

    def __str__(self) -> str:
        path = quote(str(self.path), "/@:,=+{}*") if self.is_http else str(self.path)
        return f"{self.root}{path.rstrip('/')}{self.choice and '#'}{self.choice}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __lt__(self, other: object) -> bool:
        return str(self).split("/") < str(other).split("/")

    def __gt__(self, other: object) -> bool:
        return str(self).split("/") > str(other).split("/")

    def __truediv__(self, name: str | os.PathLike[str]) -> "Url":
        return self.at(self.path / name)

    def joined(self, text: str) -> "Url":
        """What a relative link in this folder leads to. Over HTTP it may bring its own query."""
        if not self.is_http or "?" not in text:
            return self / text
        link = Url.parse(f"{self.root}{quote(str(self.path))}/{text}")
        return replace(link, login=self.login, spelt=quote(str(link.path)))

    is_http = property(lambda self: self.root.startswith(("http:", "https:")))
    name = property(lambda self: self.path.name)
    stem = property(lambda self: self.path.stem)
    suffix = property(lambda self: self.path.suffix)
    parts = property(lambda self: (self.root.partition("://")[2], *self.path.parts[1:]))
    parent = property(lambda self: self.at(self.path.parent))
    parents = property(lambda self: tuple(map(self.at, self.path.parents)))
    as_posix = __str__

    def with_name(self, name: str) -> "Url":
        return self.at(self.path.with_name(name))

    def with_suffix(self, suffix: str) -> "Url":
        return self.at(self.path.with_suffix(suffix))

    def is_relative_to(self, other: object) -> bool:
        return self == other or other in self.parents

    def relative_to(self, other: "Url") -> Path:
        return Path(self.path.relative_to(other.path))

    def absolute(self) -> "Url":
        return self

    resolve = absolute

    def is_absolute(self) -> bool:
        return True

    def is_symlink(self) -> bool:
        return False

    def samefile(self, other: object) -> bool:
        return self == other

    def request(self, action: Callable[[Any, str], T]) -> T:
        """`action(file system, path)`. The libraries' errors quote the URL, so none is chained."""
        path = self.spelt or (quote(str(self.path)) if self.is_http else str(self.path))
        key = os.getpid(), (top := self.root.replace("://", f"://{self.login}"))
        try:
            if (system := _systems.get(key)) is None:
                system = _systems.setdefault(key, _file_system(top, self.is_http))
            return action(system, f"{top}{path}{self.query and '?'}{self.query}")
        except Exception as error:
            failure = self._failure(error)
        if isinstance(failure, Unreachable):
            _systems.pop(key, None)  # the next attempt looks for credentials again
            if block := downloads.get():
                block.failure = block.failure or failure
        raise failure

    def _failure(self, error: BaseException) -> Exception:
        if self.is_http and isinstance(error, FileNotFoundError):  # fsspec's word for any failure
            error = error.__cause__ or error
        status = getattr(error, "status", None)
        is_refused = status in (401, 403) or isinstance(error, PermissionError)
        # A presigned link opens one file, so nothing beside it can be seen.
        is_for_one = self.is_http and "Signature=" in self.query and "Policy=" not in self.query
        is_beside = is_for_one and not self.spelt
        if isinstance(error, FileNotFoundError) or status in (404, 410) or is_refused * is_beside:
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        if isinstance(error, ImportError):
            scheme = "http" if self.is_http else self.root.partition(":")[0]
            extra = "segloader[s3]" if scheme == "s3" else f"fsspec[{scheme}]"
            return Unreachable(f"{self} needs a further package. Run: pip install '{extra}'")
        cause = type(error).__name__ if self.login or self.query else str(error) or repr(error)
        cause = f"HTTP {status}" if status else " ".join(cause.split()).rstrip(".")[:200]
        if is_refused or "Credentials" in type(error).__name__:
            return Refused(f"{self} is refused ({cause}). Check or renew the credentials.")
        return Unreachable(f"{self} cannot be reached ({cause}). Check the URL and the connection.")

    def info(self) -> dict[str, Any]:
        """What the server says of it now, such as its "size"."""
        info = self.request(lambda system, path: system.info(path))
        is_index = info.get("mimetype") == "text/html" and info["url"].split("?")[0][-1] == "/"
        self.kind = "directory" if is_index else info["type"]
        return info

    def exists(self) -> bool:
        if (block := downloads.get()) and (held := block.listings.get(self.parent)) is not None:
            self.kind = held[self.name].kind if self.name in held else ""
            return self.name in held
        try:
            return bool(self.info())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        return bool(self.kind or self.exists()) and self.kind == "directory"

    def is_file(self) -> bool:
        return bool(self.kind or self.exists()) and self.kind != "directory"

    def _listing(self) -> dict["Url", dict[str, Any]]:
        if not self.is_http:
            found = self.request(lambda system, path: system.ls(path, detail=True))
            own = "/".join(self.parts).strip("/")  # a console marks a folder with an empty file
            named = ((info["name"].strip("/"), info) for info in found)
            return {
                replace(self / posixpath.basename(name), kind=info["type"]): info
                for name, info in named
                if name != own and posixpath.basename(name) not in (".", "..")
            }
        page = replace(self, spelt=quote(f"{self.path}/".replace("//", "/")))
        links = page.request(lambda system, path: system.ls(path.partition("?")[0], detail=True))
        urls = [(self.at(Url.parse(one["name"]).path), one["type"]) for one in links]
        return {replace(url, kind=kind): {} for url, kind in urls if url != self == url.parent}

    def iterdir(self) -> Iterator["Url"]:
        listings = block.listings if (block := downloads.get()) else {}
        if self not in listings:
            listings[self] = {url.name: url for url in sorted(self._listing())}
        return iter(listings[self].values())

    def glob(self, pattern: str) -> list["Url"]:
        """As in a shell, a wildcard matches no leading dot."""
        found = [self]
        for part in filter(None, pattern.split("/")):
            if part in (".", ".."):
                found = [url / part for url in found]
            else:
                held = (url for listing in concurrently(Url.held, found) for url in listing)
                held = (url for url in held if url.name[0] != "." or part[0] == ".")
                found = [url for url in held if fnmatch.fnmatchcase(url.name, part)]
        return [url for url in found if not pattern.endswith("/") or url.is_dir()]

    def rglob(self, pattern: str) -> list["Url"]:
        found, level = [], [self]
        while level := [url for held in concurrently(Url.held, level) for url in held]:
            found += [url for url in level if fnmatch.fnmatchcase(url.name, pattern)]
        return found

    def held(self) -> list["Url"]:
        """What is directly in it. That is nothing, if it is no folder."""
        try:
            return [] if self.kind == "file" else list(self.iterdir())
        except FileNotFoundError:
            return []

    def stamp(self, *, deep: bool = False) -> str:
        """The size and the ETag or time. For a folder, a digest of those of its files."""
        try:
            if self.kind != "directory" and (info := self.info()) and self.kind != "directory":
                return _version(info)

            def of(item: tuple[Url, dict[str, Any]]) -> str:
                url, info = item
                if url.kind == "directory":
                    return f"{url.name}/{url.stamp(deep=True)}" if deep else ""
                return f"{url.name} {_version(info or url.info())}"

            stamps = sorted(filter(None, concurrently(of, self._listing().items())))
        except FileNotFoundError:
            return "missing"
        return xxhash.xxh3_128_hexdigest(ascii(stamps).encode())

    def read_bytes(self) -> bytes:
        return self.request(lambda system, path: system.cat_file(path))

    def read_text(self, encoding: str, errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def read_range(self, start: int, end: int) -> bytes:
        """Bytes `start` to `end`, which must lie in the file. Any thread may call this."""
        if end <= start:
            return b""
        data = self.request(lambda system, path: system.cat_file(path, start=start, end=end))
        return data[start:end] if len(data) > end - start else data  # some servers send it all

    def open(self, mode: str = "rb", buffering: int = 1 << 16) -> BinaryIO:
        """A file to read and seek in, which fetches only what is read."""
        assert mode == "rb", "a URL is written by `files.drafted`"
        if (block := downloads.get()) and self in block.copies:
            return open(self, "rb")
        return io.BufferedReader(_Ranges(self), buffering or 1)

    def __fspath__(self) -> str:
        """A local copy, of a whole folder too. That of a missing file does not exist."""
        if (block := downloads.get()) is None:
            raise TypeError(f"{self} is no local path. Read it with segloader.io.read_image.")
        if self not in block.copies:
            server = xxhash.xxh3_64_hexdigest(f"{self.root}{self.choice}".encode())
            copy = block.folder().joinpath(server, *self.parts[1:])
            (copy if self.is_dir() else copy.parent).mkdir(parents=True, exist_ok=True)
            if self.kind == "directory":
                concurrently(os.fspath, self.iterdir())
            elif self.kind:
                self.request(lambda system, path: system.get_file(path, str(copy)))
            block.copies[self] = str(copy)
        return block.copies[self]

    def stat(self) -> os.stat_result:
        return os.stat(self)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Folders come into being with their files."""
        if self.is_http:
            raise DataError(f"{self} cannot be written, as HTTP is only read. Use a bucket's URL.")

    def upload(self, file: Path) -> None:
        """Make it a copy of a local file. A bucket shows that whole or not at all."""
        self._change(lambda system, path: system.put_file(str(file), path))

    def write_bytes(self, data: bytes) -> None:
        self._change(lambda system, path: system.pipe_file(path, data))

    def write_text(self, text: str, encoding: str = "utf-8") -> None:
        self.write_bytes(text.encode(encoding))

    def touch(self) -> None:
        if not self.exists():
            self.write_bytes(b"")

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            self._change(lambda system, path: system.rm_file(path))

    def remove_tree(self) -> None:
        """Remove a file, or a folder with all that it holds, if there is one."""
        concurrently(Url.unlink, filter(Url.is_file, [self, *self.rglob("*")]))

    def _change(self, action: Callable[[Any, str], object]) -> None:
        self.mkdir()
        if block := downloads.get():
            block.listings.clear()
            block.copies.pop(self, None)
        self.kind = ""
        self.request(action)


class _Ranges(io.RawIOBase):
    def __init__(self, url: Url) -> None:
        self.name, self._url, self._at, self._size = str(url), url, 0, url.info()["size"]
        if self._size is None:
            self._size = len(url.read_bytes())
        if url.is_http and self._size > _MOST_RESENT and not url.request(self._has_ranges):
            raise DataError(f"{url} is large, and its server sends no parts of files. Download it.")
        self._own = threading.local()

    def _has_ranges(self, system: Any, path: str) -> bool:
        """fsspec's file tells by the headers, before the whole of it arrives."""
        with suppress(ValueError), system.open(path, size=self._size, cache_type="none") as file:
            return file.seek(1) == len(file.read(1))
        return False

    def hold(self, start: int, end: int) -> None:
        """Fetch these bytes now, for this thread's next reads."""
        self._own.held = start, self._url.read_range(start, end)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + len(buffer), self._size)
        start, held = getattr(self._own, "held", (0, b""))
        data = held[self._at - start : end - start] if start <= self._at else b""
        data = data or self._url.read_range(self._at, end)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self._size - self._at, 0)) or b""


def _file_system(top: str, is_http: bool) -> Any:
    """With no cache of listings, which would hide changes. fsspec's configuration comes first."""
    import fsspec

    scheme, options = top.partition(":")[0], dict[str, Any]()
    if is_http:
        import aiohttp

        patience = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)  # no limit on the whole
        session = {"timeout": patience, "requote_redirect_url": False}  # which breaks signatures
        options = {"encoded": True, "client_kwargs": session}
    elif scheme == "s3":  # to read a file in parts, s3fs would first ask for its size
        options = {"max_concurrency": 1, "config_kwargs": {"max_pool_connections": 2 * REQUESTS}}
    options |= fsspec.config.conf.get(scheme, {})
    options |= {"use_listings_cache": False, "skip_instance_cache": True}
    return fsspec.core.url_to_fs(top, **options)[0]


def _quoted(path: str) -> str:
    """With spaces and the like escaped, and what is escaped already left as it is."""
    return quote(path or "/", "/%@:,=+!$&'()*;")


def _version(info: dict[str, Any]) -> str:
    return f"{info['size']} {next((info[key] for key in _VERSIONS if info.get(key)), _THIS_RUN)}"
