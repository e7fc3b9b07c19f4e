"""A batch maker as a plain iterable of NumPy arrays or torch tensors."""

import os
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from segloader._core.checks import one_of, whole
from segloader.loaders.base import AUTOTUNE
from segloader.loaders.batch_maker import BatchMaker, Position, checked_shard
from segloader.loaders.feeds.cursor import Cursor, upcoming
from segloader.loaders.feeds.forms import Form
from segloader.loaders.feeds.keras_protocol import KerasProtocol
from segloader.loaders.feeds.lookahead import Crew, Lookahead, ProcessCrew, ThreadCrew
from segloader.loaders.feeds.ranks import own_shard, own_threads
from segloader.loaders.feeds.torch_misuse import warn_if_torch_asks

if TYPE_CHECKING:
    from segloader.loaders.feeds.processes import Processes

Framework = Literal["numpy", "torch"]
Shard = tuple[int, int]


class Batches(KerasProtocol):
    """What a loader's `batches` returns. It has a length, and each loop over it is one pass.

    A batch stays valid for as long as it is held. Threads and worker processes start with the
    first batch, and end with this object, with `close`, or with a `with` block round it.
    """

    batch_sampler = None  # Lightning reads this of whatever has a `sampler`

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
        self._cursor, self._pack = Cursor(), self._made.pack

    def __len__(self) -> int:
        """The batches in a pass."""
        if self._is_endless():
            warn_if_torch_asks()
        return len(self._maker())

    def __iter__(self) -> Iterator[Any]:
        """A generator, so that a pass counts only once a batch is asked for."""
        yield from self._cursor.one_pass(self._maker(), self._batch)

    def state_dict(self) -> dict[str, int]:
        """Where the stream stands, to be saved in a checkpoint."""
        return self._cursor.state(self._made)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on from there: with the rest of the pass, if it was saved inside a loop."""
        self._cursor.load(self._made, state)
        self._reading = iter(())

    def set_epoch(self, epoch: int) -> None:
        """Skip forward to pass number `epoch`, counted from 0.

        If that pass's loop was left early, the next loop is its rest. No batch is given twice,
        except those that were looked at before training.
        """
        position, epoch = position_of(self), whole("epoch", epoch, 0)
        if position is not None:
            self._cursor.set_epoch(position, epoch)

    @property
    def sampler(self) -> "_Sampler":
        """Where Lightning calls `set_epoch`."""
        return _Sampler(self)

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
        state.update(_lookahead=None, _is_training=False, _cursor=copy(self._cursor))
        return object.__new__, (Batches,), state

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
        return self._maker().pass_from(upcoming(self._made))

    def _batch(self, number: int) -> Any:
        if self._lookahead is None or self._lookahead.pid != os.getpid():
            self._lookahead = Lookahead(self._made, self._crew())
            places = tuple(range(len(self._made.slots)))
            self._pack = tuple if self._made.pack(places) == places else self._made.pack  # quicker
        arrays = self._lookahead.make(number)
        if self._framework == "torch":
            import torch

            arrays = list(map(torch.as_tensor, arrays))
        return self._pack(arrays)

    def _crew(self) -> Crew:
        maker, form = self._made, Form.of(self._made.slots, self._framework)
        if self._processes is not None:
            return ProcessCrew(maker, form, self._processes)
        if maker.reader.engine.device is not None:
            return ThreadCrew(maker, form, 1, self._framework == "torch")
        count = own_threads() if self._threads == AUTOTUNE else self._threads
        return ThreadCrew(maker, form, count, False)


class _Sampler:
    """Lightning restores no state from an epoch's end, so the epoch must decide the batches."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def set_epoch(self, epoch: int) -> None:
        position, epoch = position_of(self._batches), whole("epoch", epoch, 0)
        if position is not None:
            self._batches._cursor.begin_epoch(position, epoch)


def seek(batches: Batches, steps: int) -> None:
    """Make a training loader's next pass begin that many steps after its first."""
    if (position := position_of(batches)) is not None:
        batches._cursor.seek(position, steps)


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
