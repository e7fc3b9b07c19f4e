"""This process's place in a distributed job. Only frameworks that are already loaded are asked."""

import os
import sys
from typing import Any

from segloader._core.process import usable_cores

_MOST_THREADS = 8  # more only wait for the GIL, and each holds a batch


def own_shard() -> tuple[int, int]:
    """`(rank, count)`; `(0, 1)` outside such a job."""
    if shard := keras_shard():
        return shard
    group: Any = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    jax: Any = sys.modules.get("jax")
    if jax is not None and getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return 0, 1


def keras_shard(*, only_if_automatic: bool = False) -> tuple[int, int] | None:
    """That of Keras's distribution, in which processes that share one model share their data."""
    module = getattr(sys.modules.get("keras"), "distribution", None)
    found = module and module.distribution()
    if not hasattr(found, "num_data_shards"):
        return None
    assert found is not None
    if only_if_automatic and not found.auto_shard_dataset:
        return None
    return found.data_shard_id, found.num_data_shards


def own_threads() -> int:
    """A fair number of reading threads, as torchrun's ranks share their machine's cores."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = usable_cores() // max(int(ranks) if ranks.isdecimal() else 1, 1)
    return min(max(cores, 1), _MOST_THREADS)
