"""A batch maker as a plain iterable of NumPy arrays or torch tensors."""

import os
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from segloader._core.checks import one_of, whole
from segloader.loaders.base import AUTOTUNE
from segloader.loaders.batch_maker import BatchMaker, Position, checked_shard
from segloader.loaders.feeds.forms import Form
from segloader.loaders.feeds.keras_protocol import KerasProtocol
from segloader.loaders.feeds.lookahead import Crew, Lookahead, ProcessCrew, ThreadCrew
from segloader.loaders.feeds.ranks import own_shard, own_threads
from segloader.loaders.feeds.torch_misuse import warn_if_torch_asks

if TYPE_CHECKING:
    from segloader.loaders.feeds.processes import Processes

Framework = Literal["numpy", "torch"]
Shard = tuple[int, int]

_STATE_VERSION = 1


class Batches(KerasProtocol):
    """What a loader's `batches` returns. It has a length, and each loop over it is one pass.

    A batch stays valid for as long as it is held. Threads and worker processes start with the
    first batch, and end with this object, with `close`, or with a `with` block round it.
    """

    def __init__(
        self,
        maker_for: Callable[[Shard], BatchMaker],
        shard: Shard | None,
        framework: Framework,
        read_threads: int,
        processes_for: Callable[[BatchMaker], "Processes | None"],
    ) -> None:
        one_of("framework", framework, ("numpy", "torch"))
        if read_threads != AUTOTUNE:
            whole("read_threads, unless it is AUTOTUNE,", read_threads)
        self._maker_for, self._follows_job = maker_for, shard is None
        self._made = maker_for(own_shard() if shard is None else checked_shard(shard))
        self._framework, self._threads = framework, read_threads
        self._processes = processes_for(self._made)
        self._lookahead: Lookahead | None = None
        self._skip = 0  # batches of the next pass that were taken before a break
        self._unfinished: tuple[int, int] | None = None  # a pass's first step, and batches given
        self._is_fresh = True  # at most looked at: no pass has ended, and no position was set

    def __len__(self) -> int:
        """The batches in a pass."""
        if self._is_endless():
            warn_if_torch_asks()
        return len(self._maker())

    def __iter__(self) -> Iterator[Any]:
        """A generator, so that a pass counts only once a batch is asked for."""
        maker, skip, self._skip = self._maker(), self._skip, 0
        if skip >= len(maker):  # the passes were longer before the break
            if isinstance(maker.patches, Position):
                maker.patches.upcoming += skip
            skip = 0
        start, numbers = self._upcoming(), maker.next_pass()
        self._unfinished = (start, skip) if numbers else None
        for taken, number in enumerate(numbers[skip:], skip + 1):
            batch = self._batch(number)
            self._unfinished = (start, taken) if taken < len(numbers) else None
            self._is_fresh &= taken < len(numbers)
            yield batch

    def state_dict(self) -> dict[str, int]:
        """Where the stream stands, to be saved in a checkpoint."""
        start, taken = self._unfinished or (self._upcoming(), self._skip)
        return {"version": _STATE_VERSION, "start": start, "taken": taken}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on from there. After a break within a pass, the next loop is the rest of that pass."""
        if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"expected what state_dict gave in this version of segloader, not {state!r}"
            )
        start, taken = (whole(name, state.get(name), 0) for name in ("start", "taken"))
        if isinstance(position := self._made.patches, Position):
            position.upcoming = start
        self._skip, self._unfinished, self._reading = taken, None, iter(())
        self._is_fresh = False

    def set_epoch(self, epoch: int) -> None:
        """Skip forward to pass number `epoch`, counted from 0.

        The stream never goes back, except over batches that were looked at before training.
        """
        position, epoch = self._maker().patches, whole("epoch", epoch, 0)
        if isinstance(position, Position):
            steps = epoch * position.length
            if self._is_fresh or position.start + steps > position.upcoming:
                position.seek(steps)
                self._skip, self._unfinished = 0, None
        self._is_fresh = False

    @property
    def sampler(self) -> Self:
        """Where Lightning calls `set_epoch`. It restores no state from the end of an epoch."""
        return self

    def close(self) -> None:
        """End the threads or worker processes now. Another pass would start new ones."""
        lookahead, self._lookahead = self._lookahead, None
        if lookahead is not None and lookahead.pid == os.getpid():
            lookahead.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_reading"}
        return object.__new__, (Batches,), {**state, "_lookahead": None, "_is_training": False}

    def _maker(self) -> BatchMaker:
        """Lightning forms its group of processes after the batches are made, so keep asking."""
        if self._follows_job and (shard := own_shard()) != self._made.shard:
            old, self._made = self._made.patches, self._maker_for(shard)
            if isinstance(old, Position) and isinstance(new := self._made.patches, Position):
                new.upcoming = old.upcoming
            self.close()
        return self._made

    def _is_endless(self) -> bool:
        return isinstance(self._made.patches, Position)

    def _upcoming(self) -> int:
        return position.upcoming if isinstance(position := self._made.patches, Position) else 0

    def _check_ranks_agree(self) -> None:
        maker = self._maker()
        step = maker.batch_size * maker.shard[1]
        is_shared = self._follows_job and maker.shard[1] > 1
        if is_shared and isinstance(maker.patches, range) and len(maker.patches) % step:
            raise ValueError(
                f"Keras's {maker.shard[1]} processes must take equal steps, but "
                f"{len(maker.patches)} patches are no multiple of {step}. Change "
                "samples_per_volume or batch_size, or pass shard=(0, 1) to give each all of them."
            )

    def _coming_pass(self) -> range:
        return self._maker().pass_from(self._upcoming())

    def _batch(self, number: int) -> Any:
        if self._lookahead is None or self._lookahead.pid != os.getpid():
            self._lookahead = Lookahead(self._made, self._crew())
        arrays = self._lookahead.make(number)
        if self._framework == "torch":
            import torch

            arrays = list(map(torch.as_tensor, arrays))
        return self._made.pack(arrays)

    def _crew(self) -> Crew:
        maker, form = self._made, Form.of(self._made.slots, self._framework)
        if self._processes is not None:
            return ProcessCrew(maker, form, self._processes)
        if maker.reader.engine.device is not None:
            return ThreadCrew(maker, form, 1, self._framework == "torch")
        count = own_threads() if self._threads == AUTOTUNE else self._threads
        return ThreadCrew(maker, form, count, False)


def position_of(batches: Batches) -> Position | None:
    """Where a training loader's batches stand; None for the other loaders'."""
    position = batches._maker().patches
    return position if isinstance(position, Position) else None


def twin_of(batches: Batches) -> tuple[Batches, BatchMaker, int]:
    """For the profiler: a copy with its own position and workers, its maker, and its processes."""
    maker, processes = batches._maker(), batches._processes
    maker = replace(maker, patches=copy(maker.patches))
    settings = maker.shard, batches._framework, batches._threads
    twin = Batches(lambda _: maker, *settings, lambda _: copy(processes))
    return twin, maker, processes.count if processes else 0
