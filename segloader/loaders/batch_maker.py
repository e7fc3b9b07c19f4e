"""Which patches make up each batch, and where a stream of batches stands. No framework is used.

A pass is one loop over a dataset. It counts whole from its first batch on, finished or not, so the
next pass never depends on how far a feed has read ahead. Positions are numbers of patches.
"""

import contextlib
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from segloader._core.checks import entries, whole
from segloader.engines.base import Array
from segloader.loaders.block_reader import BlockReader
from segloader.loaders.outputs import Slot
from segloader.loaders.patch_reader import PatchReader

Shard = tuple[int, int]
_BURST_BYTES, _LONGEST_BURST = 2**25, 16
_advancing = threading.Lock()  # not a position's own, which must pickle
_live: "weakref.WeakSet[StreamState]" = weakref.WeakSet()


class StreamState:
    """An object that `streams_restored` rewinds. Its attributes are replaced, never changed."""

    def __new__(cls, *arguments: Any) -> Self:
        _live.add(state := super().__new__(cls))
        return state


@contextlib.contextmanager
def streams_restored() -> Iterator[None]:
    """After this block, every stream of the process stands where it stood before."""
    saved = [(state, dict(vars(state))) for state in list(_live)]
    try:
        yield
    finally:
        for state, attributes in saved:
            vars(state).update(attributes)


class LoaderProgress(StreamState):
    """Where a training loader's last pass ended, whichever of its feeds made that pass.

    Shards of one count go through the same passes side by side, so each rank is tracked apart.

    Attributes:
        trainings: How many of Lightning's trainings have had batches and are over.
        is_training: Whether a further one has had batches.
    """

    def __init__(self) -> None:
        self._count, self._last, self._before_shards = 1, 0, 0
        self._ends: dict[int, int] = {}
        self.trainings, self.is_training = 0, False

    def end(self, shard: Shard) -> int:
        rank, count = shard
        return self._ends.get(rank, self._before_shards) if count == self._count else self._last

    def record(self, shard: Shard, end: int) -> None:
        rank, count = shard
        if count != self._count:
            self._count, self._before_shards, self._ends = count, self._last, {}
        self._last, self._ends = end, {**self._ends, rank: end}


class Position(StreamState):
    """Where a feed's next pass over the endless stream begins.

    Without a `start_step` it goes on from the loader's last pass, until it is moved.

    Attributes:
        start: The patch that `seek` counts from.
        length: Steps in a pass.
        step_size: Patches in a step, over all shards.
        own: The next pass's first patch; None while the position follows the loader.
    """

    def __init__(
        self,
        progress: LoaderProgress,
        start_step: int | None,
        length: int,
        step_size: int,
        shard: Shard,
    ) -> None:
        self.progress, self.length, self.step_size, self.shard = progress, length, step_size, shard
        self.start, self.is_named = (start_step or 0) * step_size, start_step is not None
        self.own = self.start if self.is_named else None

    @property
    def pass_size(self) -> int:
        """Patches in a pass, over all shards."""
        return self.length * self.step_size

    @property
    def upcoming(self) -> int:
        """The next pass's first patch."""
        if self.own is not None:
            return self.own
        end = self.progress.end(self.shard)
        # Shards begin on whole steps, so they share no patch even if one rank has read more.
        return end + -end % self.step_size if self.shard[1] > 1 else end

    def move(self, patch: int) -> None:
        """Make the next pass begin with this patch."""
        self.own = patch

    def seek(self, steps: int) -> None:
        """Make the next pass begin that many steps after `start`."""
        self.move(self.start + steps * self.step_size)

    def advance(self) -> int:
        """Count a pass, and return its first patch."""
        with _advancing:
            first = self.upcoming
            self.progress.record(self.shard, first + self.pass_size)
            if self.own is not None:
                self.move(first + self.pass_size)
            return first


@dataclass(frozen=True)
class BatchMaker:
    """All that a feed needs: `next_pass` gives each batch's first patch, and `make_from` the batch.

    Attributes:
        reader: What makes the patches.
        batch_size: Patches in a batch.
        patches: The patches that every pass covers; or the position in an endless stream.
        slots: The shape and type of each of a batch's arrays.
        pack: Puts items in the order of `slots` into a batch's structure.
        shard: `(rank, count)`: every `count`th batch from number `rank` on.
        began: When the stream was made. Cache entries that were checked since are trusted.
    """

    reader: PatchReader
    batch_size: int
    patches: range | Position
    slots: Sequence[Slot]
    pack: Callable[[Sequence[Any]], Any]
    shard: Shard = (0, 1)
    began: float = field(default_factory=time.time)

    def __len__(self) -> int:
        """The batches in a pass."""
        return len(self.pass_from(0))

    @property
    def position(self) -> Position | None:
        """None unless the stream is endless."""
        return self.patches if isinstance(self.patches, Position) else None

    @property
    def fixed_size(self) -> int | None:
        """The size of every batch; None if the last one is short."""
        short = isinstance(self.patches, range) and len(self.patches) % self.batch_size
        return None if short else self.batch_size

    @property
    def stride(self) -> int:
        """Patches from one of this shard's batches to the next."""
        return self.batch_size * self.shard[1]

    @property
    def end(self) -> int:
        """What every batch's first patch is below."""
        return len(self.patches) if isinstance(self.patches, range) else sys.maxsize

    @property
    def burst(self) -> int:
        """How many batches to make at once. Python's share of a small one is too large."""
        if not (self.position and isinstance(self.reader, BlockReader) and self.reader.is_compiled):
            return 1
        patch = sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in self.slots)
        return max(min(_BURST_BYTES // (patch * self.batch_size), _LONGEST_BURST, len(self)), 1)

    def make_burst(self, firsts: range) -> list[list[Array]]:
        """`make_from` for each of some batches that follow one another."""
        size, count = self.batch_size, self.batch_size * len(firsts)
        if len(firsts) == 1 or self.stride != size:
            return list(map(self.make_from, firsts))
        arrays = self.reader.read(range(firsts[0], firsts[0] + count), self.began, count)
        return [[array[n : n + size] for array in arrays] for n in range(0, count, size)]

    def next_pass(self) -> range:
        """The first patch of each batch in a pass. An endless stream moves on."""
        return self.pass_from(self.position.advance() if self.position else 0)

    def pass_from(self, first: int) -> range:
        """The same for a pass that begins with this patch. Nothing moves."""
        end = first + self.position.pass_size if self.position else self.end
        return range(min(first + self.shard[0] * self.batch_size, end), end, self.stride)

    def patches_from(self, first: int) -> range:
        end = first + self.batch_size
        return self.patches[first:end] if isinstance(self.patches, range) else range(first, end)

    def make_from(self, first: int) -> list[Array]:
        """A batch's arrays in the order of `slots`. Any thread may call this, in any order."""
        patches = self.patches_from(first)
        if self.reader.reads_remotely:
            self.reader.expect([*patches, *self.patches_from(first + self.stride)])
        return self.reader.read(
            patches, self.began, self.stride * (len(patches) == self.batch_size)
        )


def checked_shard(shard: Any) -> Shard:
    pair = entries("shard", shard)
    if len(pair) != 2 or whole("a shard's rank", pair[0], 0) >= whole("the shard count", pair[1]):
        raise ValueError(f"shard must be (rank, count), with rank below count, not {shard!r}")
    return int(pair[0]), int(pair[1])


def job_shard() -> Shard:
    """This process's shard in a distributed job, or `(0, 1)`. No framework is imported for it."""
    if shard := keras_shard():
        return shard
    group: Any = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    jax: Any = sys.modules.get("jax")
    if jax is not None and getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return 0, 1


def keras_shard(*, only_if_automatic: bool = False) -> Shard | None:
    """The shard in Keras's distribution, where processes that share one model share their data."""
    module = getattr(sys.modules.get("keras"), "distribution", None)
    found: Any = module and module.distribution()
    if not hasattr(found, "num_data_shards"):
        return None
    if only_if_automatic and not found.auto_shard_dataset:
        return None
    return found.data_shard_id, found.num_data_shards
