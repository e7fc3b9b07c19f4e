"""Each kind of pipeline that can be profiled, behind the interface `base.BatchSource`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from segloader.loaders.base import AUTOTUNE, Loader
from segloader.loaders.feeds.batches import Batches, twin_of
from segloader.profiling.sources.base import BatchSource, is_a
from segloader.profiling.sources.iterables import DataLoaderSource, IterableSource, batched
from segloader.profiling.sources.loaders import BatchesSource, LoaderSource

_DATA_LOADER = "torch.utils.data.DataLoader"
_TF_DATA = "tensorflow.data.Dataset", f"{__name__}.tf_data.Pipeline"


def source_of(
    thing: Any, batch_size: int | None, read_threads: int = AUTOTUNE, cold: bool = False
) -> BatchSource:
    """`batch_size` is for what gives single patches: a loader of ours, or a torch `Dataset`."""
    if isinstance(thing, Loader):
        if batch_size is None:
            raise TypeError(f"a {type(thing).__name__} gives single patches: pass batch_size")
        return LoaderSource.of(thing, batch_size, read_threads, cold)
    if cold:
        raise ValueError("cold needs one of segloader's loaders, whose files are known")
    if isinstance(thing, Batches):
        return BatchesSource(*twin_of(thing))
    if is_a(thing, *_TF_DATA):
        from segloader.profiling.sources.tf_data import PipelineSource

        return PipelineSource.of(thing)
    if is_a(thing, _DATA_LOADER):
        return DataLoaderSource(thing)
    if is_a(thing, "torch.utils.data.Dataset") and batch_size is not None:
        return DataLoaderSource(batched(thing, batch_size))
    indexed = hasattr(type(thing), "__getitem__") and hasattr(type(thing), "__len__")
    is_iterable = isinstance(thing, Iterable) or indexed
    if not is_iterable or isinstance(thing, str | bytes | os.PathLike | Mapping):
        raise TypeError(
            "expected a loader, a tf.data dataset, a torch DataLoader or another iterable of "
            f"batches, not {type(thing).__name__}"
        )
    return IterableSource(thing)


def is_a_pipeline(thing: Any) -> bool:
    """Whether this, as an entry of a list, is surely a source and not a batch."""
    return isinstance(thing, Loader | Batches) or is_a(thing, _DATA_LOADER, *_TF_DATA)
