"""A cProfile of the work that a pipeline does, on whichever threads and processes it does it."""

import marshal
from pathlib import Path
from typing import Any

from segloader._core.checks import whole
from segloader._core.files import StrPath
from segloader.profiling.function_statistics import check_no_other_profiler
from segloader.profiling.sources.finding import source_of
from segloader.profiling.support import writable


def profile(
    loader: Any, path: StrPath, *, batch_size: int | None = None, batches: int | None = None
) -> Path:
    """Write a standard cProfile file of making batches, for snakeviz or `read_profile`.

    `loader`, `batch_size` and `batches` are as for `time_steps`. The work is recorded where it is
    done: on tf.data's threads, one batch at a time, or in a `DataLoader`'s workers. Compiled
    kernels appear under their own names, and compiling ours is left out. Returns the path.
    """
    source = source_of(loader, batch_size, 1)
    batches = None if batches is None else whole("batches", batches)
    path = writable(path)
    check_no_other_profiler()
    with source.untouched():
        path.write_bytes(marshal.dumps(source.profile(batches)))
    return path
