"""Memory: each stage's peak, and what torch and TensorFlow hold."""

import copy
import gc
import math
import sys
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, TypeVar

import pandas as pd
import psutil

from segloader._core.probe import STAGES
from segloader.loaders.base import Loader, reader_of, with_reader
from segloader.profiling.meters.usage import repeating
from segloader.profiling.sources.loaders import LoaderSource, kind_of, watched

T = TypeVar("T")
MIB = 2**20


def stage_memory(loader: Loader, *, batch_size: int, batches: int | None = 8) -> pd.DataFrame:
    """Measure each stage's peak memory while batches are made on one thread.

    This resets the peaks that `tracemalloc` and, with a CUDA engine, torch keep. `batches` is how
    many to make, or None for one pass.

    Returns:
        A row for each stage, in MiB. `allocated` is the most that one of its steps took at once
        from Python, NumPy and numba, on top of what was held before. `resident` is the whole
        process's peak during the stage, which also covers SimpleITK, torch and the pages read
        from the cache. With a CUDA engine, `device` is like `allocated` for the GPU.
    """
    source = LoaderSource(watched(loader), batch_size, 1)
    source.waits(batches)  # compiling is very slow under tracemalloc
    gauge, reader = _Gauge(source.device), reader_of(source.loader)
    if not source.device:  # a copy has no spare buffers to hide allocations
        reader = replace(reader, engine=copy.deepcopy(reader.engine))
    with ExitStack() as stack, repeating(gauge.watch):
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        replace(source, loader=with_reader(loader, reader)).waits(batches, probe=gauge)
    columns = ["allocated", "resident", "device"]
    table = pd.DataFrame(list(gauge.peaks.values()), pd.Index(STAGES, name="stage"), columns) / MIB
    return table if source.device else table.drop(columns="device")


class _Gauge:
    """A probe for one worker. `watch`, on a second thread, catches peaks inside a step."""

    def __init__(self, device: str | None) -> None:
        self.peaks = dict.fromkeys(STAGES, (0, 0, 0))
        self._process, self._device = psutil.Process(), device
        self._held = self._held_on_device = self._resident = 0

    def watch(self) -> None:
        time.sleep(0.001)
        now = self._process.memory_info().rss
        self._resident = max(self._resident, now)

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        self._restart()
        return make(*args)

    def lap(self, stage: str, step: str) -> None:
        allocated, on_device = tracemalloc.get_traced_memory()[1] - self._held, 0
        if self._device:
            peak = sys.modules["torch"].cuda.max_memory_allocated(self._device)
            on_device = peak - self._held_on_device
        resident = max(self._resident, self._process.memory_info().rss)
        a, b, c = self.peaks[stage]
        self.peaks[stage] = max(a, allocated), max(b, resident), max(c, on_device)
        self._restart()

    def queued(self) -> None:
        pass

    def run_queued(self, run: Callable[[], object]) -> None:
        run()

    def _restart(self) -> None:
        self._resident = 0
        if self._device:
            cuda = sys.modules["torch"].cuda
            cuda.reset_peak_memory_stats(self._device)
            self._held_on_device = cuda.memory_allocated(self._device)
        tracemalloc.reset_peak()
        self._held = tracemalloc.get_traced_memory()[0]


def device_memory(*holders: Any) -> pd.DataFrame:
    """List what torch and TensorFlow hold on each device, if they have been imported.

    Args:
        holders: Whose tensors to count: tensors, models, optimisers, and lists or dicts of them.
            `globals()` counts all that a script or notebook has a name for.

    Returns:
        A row for each `(framework, device)`. `tensors` counts the holders' tensors and variables,
        and `live` is their MiB; both are NaN without holders. For a GPU, `in use` and `peak` are
        the MiB that the framework's allocator has handed out, and `cached` is what torch keeps for
        reuse. A figure that the framework does not give is NaN.
    """
    blocks: defaultdict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    torch, tf = sys.modules.get("torch"), sys.modules.get("tensorflow")
    allocators: dict[tuple[str, str], tuple[float, ...]] = {}
    objects = _contents(holders)
    if torch:
        blocks["torch", "cpu"] = {}
        for tensor in (each for each in objects if issubclass(type(each), torch.Tensor)):
            with suppress(RuntimeError):  # sparse tensors and tracing's stand-ins have no storage
                storage = tensor.untyped_storage()  # views share one
                if storage.device.type != "meta" and (address := storage.data_ptr()):
                    blocks["torch", str(tensor.device)][address] = storage.nbytes()
        for n in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            used, peak = torch.cuda.memory_allocated(n), torch.cuda.max_memory_allocated(n)
            allocators["torch", f"cuda:{n}"] = used, peak, torch.cuda.memory_reserved(n) - used
    if tf:
        blocks["tensorflow", "CPU:0"] = {}
        for tensor in (each for each in objects if issubclass(type(each), tf.Tensor | tf.Variable)):
            size = 0 if tf.is_symbolic_tensor(tensor) else _tensorflow_bytes(tensor)
            if size and (device := tensor.device.rpartition("device:")[2]):
                blocks["tensorflow", device][id(tensor)] = size
        # Asking about a GPU that TensorFlow has not started would make it take that GPU's memory.
        if any(framework == "tensorflow" and found for (framework, _), found in blocks.items()):
            for n, _ in enumerate(tf.config.list_logical_devices("GPU")):
                info = tf.config.experimental.get_memory_info(f"GPU:{n}")
                allocators["tensorflow", f"GPU:{n}"] = info["current"], info["peak"], math.nan
    keys, rows = sorted({*blocks, *allocators}), []
    for key in keys:
        counted = (len(blocks[key]), sum(blocks[key].values()) / MIB) if holders else [math.nan] * 2
        rows.append([*counted, *(size / MIB for size in allocators.get(key, [math.nan] * 3))])
    index = pd.MultiIndex.from_tuples(keys, names=["framework", "device"])
    return pd.DataFrame(rows, index, ["tensors", "live", "in use", "peak", "cached"])


def _contents(holders: Iterable[Any]) -> list[Any]:
    """The holders, and all that is inside their containers, models and optimisers."""
    torch, keras, tf = map(sys.modules.get, ("torch", "keras", "tensorflow"))
    found: dict[int, Any] = {}
    waiting = list(holders)
    while waiting:
        if id(each := waiting.pop()) in found:
            continue
        found[id(each)], kind = each, type(each)  # `isinstance` would wake lazy modules
        if issubclass(kind, dict | list | tuple | set):
            waiting += list(each.values() if issubclass(kind, dict) else each)
        elif keras and issubclass(kind, keras.Variable):
            waiting.append(each.value)
        elif keras and issubclass(kind, keras.Layer | keras.Optimizer):
            waiting += [*each.variables, getattr(each, "optimizer", None)]
        elif tf and issubclass(kind, tf.Module):
            waiting += each.variables
        elif tf and issubclass(kind, tf.distribute.DistributedValues):
            waiting += each.values
        elif torch and issubclass(kind, torch.nn.Module):
            waiting += [*each.buffers(), *((one, one.grad) for one in each.parameters())]
        elif torch and issubclass(kind, torch.optim.Optimizer):
            waiting.append(each.state)
    return list(found.values())


def _tensorflow_bytes(tensor: Any) -> int:
    if hasattr(type(tensor), "values") or not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        return 0  # a handle, text, or a distributed variable, whose parts are counted
    return int(tensor.shape.num_elements() or 0) * int(tensor.dtype.size)


def release_memory(*loaders: Loader) -> None:
    """Free unreachable tensors and the GPU memory that torch keeps for reuse.

    Any loaders that are given also let go of their spare buffers and their volumes on the GPU,
    and fetch them again when needed. TensorFlow never gives GPU memory back before it exits.
    """
    for loader in loaders:
        kind_of(loader)
        reader_of(loader).engine.release()
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
