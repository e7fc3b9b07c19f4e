"""How the trainer and its workers share memory and send each other orders.

The memory goes with the last process that uses it, however that ends. The named files of
`multiprocessing.shared_memory` would outlive a killed job, and Docker allows them only 64 MB.

Orders go through plain pipes. A `Connection` costs several times as much: it frames each message
in Python, and as it is a socket, the worker wakes the waiting trainer even by reading from it.
"""

import mmap
import os
import pickle
import secrets
import shutil
import sys
import tempfile
from contextlib import closing
from io import FileIO
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from segloader.loaders.outputs import aligned

_SMALL = 4096  # bytes below which an array is simply copied
_TRIES = 5


class SharedBlock:
    """Zeroed bytes, which take up memory only once they are written."""

    def __init__(self, size: int) -> None:
        self._name = f"segloader-{secrets.token_hex(8)}"
        if sys.platform == "win32":
            self.memory = mmap.mmap(-1, size, tagname=self._name)
        else:
            self._file = _nameless_file(self._name, size)
            self._file.truncate(size)
            self.memory = mmap.mmap(self._file.fileno(), size)

    def send(self, connection: Connection, pid: int) -> None:
        """Let the process at the other end `receive` this."""
        connection.send((self._name, len(self.memory)))
        if sys.platform != "win32":
            reduction.send_handle(connection, self._file.fileno(), pid)

    def seal(self) -> None:
        """No further process will be sent this."""
        if sys.platform != "win32":
            self._file.close()


def receive(connection: Connection, *, private: bool = False) -> mmap.mmap:
    """A segment's memory. If it is `private`, other processes do not see what is written to it."""
    name, size = connection.recv()
    access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=name, access=access)
    with open(reduction.recv_handle(connection), "r+b", buffering=0) as file:
        return mmap.mmap(file.fileno(), size, access=access)


def _nameless_file(name: str, size: int) -> Any:
    try:
        return open(os.memfd_create(name), "r+b", buffering=0)
    except (AttributeError, OSError):  # macOS, and Pythons that were built for an old Linux
        pass
    folders = [folder for folder in ("/dev/shm", tempfile.gettempdir()) if os.path.isdir(folder)]
    for folder in folders:
        if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > size:
            return tempfile.TemporaryFile(dir=folder, buffering=0)
    raise MemoryError(
        f"worker processes need {size / 1e6:,.0f} MB to share, and there is less room in "
        f"{' and in '.join(folders)}. Set TMPDIR to a folder with room, give Docker a larger "
        "--shm-size, or use fewer processes."
    )


def stow(thing: object) -> SharedBlock:
    """A pickle of `thing`, lambdas included, whose arrays `unstow` uses where they lie."""
    parts = _pickled(thing)
    spans, end = [], 0
    for part in parts:
        spans.append((end, end + len(part)))
        end = aligned(end + len(part))
    index = pickle.dumps(spans)
    segment = SharedBlock(end + len(index) + 8)
    for (start, stop), part in zip(spans, parts, strict=True):
        segment.memory[start:stop] = part
    segment.memory[end:] = index + end.to_bytes(8, "little")
    return segment


def unstow(memory: mmap.mmap) -> Any:
    view = memoryview(memory)
    spans = pickle.loads(view[int.from_bytes(view[-8:], "little") : -8])
    first, *buffers = (view[start:stop] for start, stop in spans)
    return pickle.loads(first, buffers=buffers)


def _pickled(thing: object, tries: int = _TRIES) -> list[memoryview]:
    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) >= _SMALL:
            buffers.append(raw)
        return len(raw) < _SMALL

    try:
        data = cloudpickle.dumps(thing, 5, stays_inside)
    except RuntimeError as error:  # the loader's threads may be noting a case's first use
        if "during iteration" not in str(error) or tries == 1:
            raise
        return _pickled(thing, tries - 1)
    return [memoryview(data), *buffers]


class OrderPipe:
    """Messages under 512 bytes, which arrive whole but may run together. b"" is the end.

    `ends` are the descriptors to read and to write. Without them the connection itself serves.
    """

    def __init__(self, connection: Connection, *ends: int) -> None:
        self._files = [FileIO(end, mode) for end, mode in zip(ends, "rw", strict=False)]
        self.read = self._files[0].read if ends else connection.recv_bytes
        self.write = self._files[1].write if ends else connection.send_bytes

    def close(self) -> None:
        for file in self._files:
            file.close()


def offer(connection: Connection, pid: int) -> OrderPipe:
    """A line to the process at the other end, which must `accept` it."""
    if sys.platform == "win32":
        return OrderPipe(connection)
    (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
    line = OrderPipe(connection, our_in, our_out)
    with closing(OrderPipe(connection, their_in, their_out)):
        for end in (their_in, their_out):
            reduction.send_handle(connection, end, pid)
    return line


def accept(connection: Connection) -> OrderPipe:
    ends = [] if sys.platform == "win32" else [reduction.recv_handle(connection) for _ in "rw"]
    for end in ends:
        os.set_inheritable(end, False)
    return OrderPipe(connection, *ends)
