"""The cheapest way for the trainer and a worker to send each other a few bytes.

A `Connection` costs several times as much. It frames each message in Python, and as it is a
socket, the worker wakes the waiting trainer even by reading from it.
"""

import os
import sys
from contextlib import ExitStack
from io import FileIO
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Protocol


class Line(Protocol):
    """Messages under 512 bytes, which arrive whole but may run together. b"" is the end."""

    def write(self, message: bytes, /) -> object: ...
    def read(self, size: int, /) -> bytes: ...
    def close(self) -> None: ...


def offer(connection: Connection, pid: int) -> Line:
    """A line to the process at the other end, which must `accept` it."""
    if sys.platform == "win32":
        return _Framed(connection)
    with ExitStack() as theirs:
        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        line = _Pipes(our_in, our_out)
        theirs.callback(os.close, their_in)
        theirs.callback(os.close, their_out)
        for end in (their_in, their_out):
            reduction.send_handle(connection, end, pid)
    return line


def accept(connection: Connection) -> Line:
    if sys.platform == "win32":
        return _Framed(connection)
    ends = reduction.recv_handle(connection), reduction.recv_handle(connection)
    for end in ends:
        os.set_inheritable(end, False)
    return _Pipes(*ends)


class _Pipes:
    def __init__(self, reading: int, writing: int) -> None:
        self._ends = FileIO(reading, "r"), FileIO(writing, "w")
        self.read, self.write = self._ends[0].read, self._ends[1].write

    def close(self) -> None:
        for end in self._ends:
            end.close()


class _Framed:
    def __init__(self, connection: Connection) -> None:
        self.write, self.read = connection.send_bytes, connection.recv_bytes
        self.close = connection.close
