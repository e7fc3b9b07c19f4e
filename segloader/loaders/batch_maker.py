"""Which patches make up each batch, and where a stream of batches stands. No framework is used."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from segloader._core.checks import entries, whole
from segloader.engines.base import Array
from segloader.loaders.outputs import Slot
from segloader.loaders.patch_reader import PatchReader

_advancing = threading.Lock()  # not a position's own, which must pickle


class Position:
    """Counts the passes over an endless stream, each `length` steps long.

    `upcoming` is the step that the next pass begins with.
    """

    def __init__(self, start: int, length: int) -> None:
        self.start, self.length = start, length
        self.seek(0)

    def seek(self, steps: int) -> None:
        """Make the next pass begin that many steps after the first one did."""
        self.upcoming = self.start + steps

    def advance(self) -> int:
        """The first step of the next pass."""
        with _advancing:
            self.upcoming += self.length
            return self.upcoming - self.length


@dataclass(frozen=True)
class BatchMaker:
    """All that a feed needs: `next_pass` gives batch numbers, and `make` the batch of each.

    Attributes:
        reader: What makes the patches.
        batch_size: Patches in a batch.
        patches: The numbers of all patches, which every pass covers; or, for an endless stream,
            the position from which the next pass goes on.
        slots: The shape and type of each of a batch's arrays.
        pack: Puts items in the order of `slots` into a batch's structure.
        shard: `(rank, count)`: every `count`th batch from number `rank` on.
        per_step: How many of this shard's batches one step of the position takes.
        began: When the stream was made. Cache entries that were checked since are trusted.
    """

    reader: PatchReader
    batch_size: int
    patches: range | Position
    slots: Sequence[Slot]
    pack: Callable[[Sequence[Any]], Any]
    shard: tuple[int, int] = (0, 1)
    per_step: int = 1
    began: float = field(default_factory=time.time)

    def __len__(self) -> int:
        """The batches in a pass."""
        if isinstance(self.patches, Position):
            return self.patches.length * self.per_step
        return len(self.next_pass())

    @property
    def fixed_size(self) -> int | None:
        """The size of every batch; None if the last one is short."""
        short = isinstance(self.patches, range) and len(self.patches) % self.batch_size
        return None if short else self.batch_size

    def next_pass(self) -> range:
        """The numbers of a pass's batches in the unsharded stream. An endless one moves on."""
        return self.pass_from(self.patches.advance() if isinstance(self.patches, Position) else 0)

    def pass_from(self, step: int) -> range:
        """The numbers of a pass that begins with this step, if the stream is endless."""
        rank, count = self.shard
        if isinstance(self.patches, range):
            total = -(-len(self.patches) // self.batch_size)
            return range(min(rank, total), total, count)
        stride = count * self.per_step
        return range(step * stride + rank, (step + self.patches.length) * stride, count)

    @property
    def end(self) -> int:
        """What every batch's number is below."""
        return self.pass_from(0).stop if isinstance(self.patches, range) else sys.maxsize

    def patches_of(self, number: int) -> range:
        first, end = number * self.batch_size, (number + 1) * self.batch_size
        return self.patches[first:end] if isinstance(self.patches, range) else range(first, end)

    def make(self, number: int) -> list[Array]:
        """A batch's arrays in the order of `slots`. Any thread may call this, in any order."""
        return self.reader.read(self.patches_of(number), self.began)


def checked_shard(shard: Any) -> tuple[int, int]:
    pair = entries("shard", shard)
    if len(pair) != 2 or whole("a shard's rank", pair[0], 0) >= whole("the shard count", pair[1]):
        raise ValueError(f"shard must be (rank, count), with rank below count, not {shard!r}")
    return int(pair[0]), int(pair[1])
