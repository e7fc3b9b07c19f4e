"""What a worker process does: make the patches that it is asked for, in shared memory."""

import math
import pickle
import struct
import traceback
from collections import Counter
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import DTypeLike

from segloader._core.buffers import BufferPool
from segloader.engines.numba_engine import NumbaEngine
from segloader.loaders.feeds.batch_format import BatchFormat
from segloader.loaders.feeds.workers import transport
from segloader.loaders.patch_reader import PatchReader

ORDER = struct.Struct("4q")
"""The start and stop of a block in the shared memory, and those of the patches' numbers.

A message is a burst of them, filled up with `NO_ORDER`. One that begins so ends the worker. The
reply is a byte for each order. For each `FAILED` a pickled exception follows on the connection.
"""
NO_ORDER = bytes(ORDER.size)
DONE, FAILED = 0, 1


def serve(connection: Connection, burst: int) -> None:
    parcel = transport.receive(connection, private=True)
    memory = np.frombuffer(transport.receive(connection), np.uint8)
    writer = None
    with closing(transport.accept(connection)) as line:
        while (message := line.read(burst * ORDER.size)) and not message.startswith(NO_ORDER):
            replies, reports = [], []
            orders = list(filter(any, ORDER.iter_unpack(message)))
            for start, stop, first, end in orders:
                try:
                    writer = writer or BlockWriter(*_unpacked(parcel))
                    writer.write(range(first, end), memory[start:stop])
                    replies.append(DONE)
                except Exception as error:
                    replies.append(FAILED)
                    reports.append(_pickled(error))
            line.write(bytes(replies))
            for report in reports:
                connection.send_bytes(report)


class BlockWriter(BufferPool):
    """Writes batches into blocks. As the engine's pool, it lets the engine work in the block.

    The engine asks for scratch arrays too. So the writer notes which requests became the batch's
    arrays, and serves those from the block next time. An array that lies elsewhere is copied.
    """

    def __init__(self, reader: PatchReader, form: BatchFormat) -> None:
        super().__init__()
        if type(reader.engine) is NumbaEngine:
            reader = replace(reader, engine=NumbaEngine(self))
        self._reader, self._form = reader, form
        self._starts: dict[Any, int] = {}  # by request

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._asked[size] += 1
        request = size, self._asked[size]
        if request in self._starts:
            array = np.ndarray(shape, dtype, self._target, self._starts[request])
        else:
            array = super().empty(shape, dtype)
        self._requests[array.ctypes.data, size] = request
        return array

    def write(self, patches: range, block: np.ndarray) -> None:
        self._target, self._asked = block, Counter[int]()
        self._requests: dict[tuple[int, int], Any] = {}  # by address and size
        arrays = list(map(self._reader.engine.to_numpy, self._reader.read(patches, since=0)))
        spans, starts, copies = self._form.spans(array.shape for array in arrays), {}, []
        for view, span in zip(self._form.views(arrays), spans, strict=True):
            if view.flags.c_contiguous and view.dtype == span.dtype:
                if request := self._requests.pop((view.ctypes.data, view.nbytes), None):
                    starts[request] = span.start
                if view.ctypes.data == block.ctypes.data + span.start:
                    continue
            copies.append((span, view.copy() if np.may_share_memory(view, block) else view))
        for span, view in copies:
            span.within(block)[...] = view
        self._starts = starts


def _unpacked(parcel: Any) -> Any:
    try:
        return transport.unstow(parcel)
    except Exception as error:
        raise RuntimeError(
            f"a worker process cannot rebuild the loader ({type(error).__name__}: {error}). Your "
            "steps must come from the script, a notebook or a module that can be imported. "
            "Otherwise pass processes=0."
        ) from error


def _pickled(error: Exception) -> bytes:
    text = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"\nIn the worker process:\n{text}")
    return bytes(cloudpickle.dumps(error))
