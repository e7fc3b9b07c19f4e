"""A batch maker as a plain iterable of NumPy arrays or torch tensors, which can be resumed."""

import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from segloader._core.checks import one_of, whole
from segloader.loaders.batch_maker import (
    BatchMaker,
    Position,
    Shard,
    StreamState,
    checked_shard,
    job_shard,
    keras_shard,
)
from segloader.loaders.feeds.lookahead import Lookahead, checked_threads, workers_for

if TYPE_CHECKING:
    from segloader.loaders.feeds.workers.pool import ProcessPool

Framework = Literal["numpy", "torch"]
_STATE_VERSION = 3  # 1 and 2 count steps, and 1 has no "untaken"
_EPOCHS_APART = 2**40  # patches between the parts of the stream kept for each epoch's extra passes
_TRAININGS_APART = 2**32  # patches between the parts that Lightning's trainings on one loader read


def data_loader_error() -> TypeError:
    return TypeError(
        "torch's DataLoader would give the same patches in every epoch. Loop over "
        'loader.batches(batch_size, framework="torch") in its place; processes= adds workers.'
    )


def in_data_loader_worker() -> bool:
    """Whether this is a DataLoader's worker, which has a new copy of the loader in each epoch."""
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return worker_info is not None and worker_info() is not None


class Batches:
    """What a loader's `batches` returns. It has a length, and each loop over it is one pass.

    A batch stays valid for as long as it is held. Threads and worker processes start with the
    first batch, and end with this object, with `close`, or with a `with` block round it.
    """

    batch_sampler = None  # Lightning reads this of whatever has a `sampler`

    def __new__(cls, *arguments: Any) -> "Batches":
        keras: Any = sys.modules.get("keras")  # importing it would load TensorFlow
        return super().__new__(cls if keras is None else _py_dataset(keras.utils.PyDataset))

    def __init__(
        self,
        maker_for: Callable[[Shard], BatchMaker],
        shard: Shard | None,
        framework: Framework,
        read_threads: int,
        pool_for: Callable[[BatchMaker], "ProcessPool | None"],
    ) -> None:
        one_of("framework", framework, ("numpy", "torch"))
        self._framework, self._threads = framework, checked_threads(read_threads)
        self._maker_for, self._follows_job = maker_for, shard is None
        self._made = maker_for(job_shard() if shard is None else checked_shard(shard))
        self._pool = pool_for(self._made)
        self._lookahead: Lookahead | None = None
        self._cursor, self._pack, self._pid = _Cursor(), self._made.pack, os.getpid()

    def __len__(self) -> int:
        """The batches in a pass."""
        return len(self._maker())

    def __iter__(self) -> Iterator[Any]:
        """A generator, so that a pass counts only once a batch is asked for."""
        maker = self._maker()
        is_named_here = maker.position and maker.position.is_named and self._pid == os.getpid()
        if maker.position and in_data_loader_worker() and not is_named_here:
            raise data_loader_error()
        yield from self._cursor.one_pass(maker, self._batch)

    def __getitem__(self, index: int) -> Any:
        """A batch of a fixed set. An endless stream has no numbered batches."""
        if self._made.position:
            raise data_loader_error()
        return self._batch(self._maker().next_pass()[index])

    def state_dict(self) -> dict[str, int]:
        """Where the stream stands, in patches, to be saved in a checkpoint."""
        return self._cursor.state(self._made)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on with the next patch: in the rest of the pass, if the state was saved in a loop.

        The batch size and the number of shards may have changed.
        """
        self._cursor.load(self._maker(), state)

    def set_epoch(self, epoch: int) -> None:
        """Skip forward to pass number `epoch`, counted from 0.

        If that pass's loop was left early, the next loop is its rest. No batch is given twice,
        except those that were looked at before training.
        """
        position, epoch = position_of(self), whole("epoch", epoch, 0)
        if position is not None:
            self._cursor.set_epoch(position, epoch)

    @property
    def sampler(self) -> "_LightningSampler":
        """Where Lightning calls `set_epoch`."""
        return _LightningSampler(self)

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
        state = {name: value for name, value in vars(self).items() if name != "_keras_pass"}
        return Batches.__new__, (Batches,), state | {"_lookahead": None}

    def _maker(self) -> BatchMaker:
        """Lightning forms its group of processes after the batches are made, so keep asking."""
        if self._follows_job and (shard := job_shard()) != self._made.shard:
            old, self._made = self._made.position, self._maker_for(shard)
            if self._cursor.loaded is not None:
                self._cursor.load(self._made, self._cursor.loaded)
            elif old and self._made.position and old.own not in (None, old.start):
                self._made.position.move(old.upcoming)
            self.close()
        return self._made

    def _batch(self, first: int) -> Any:
        if self._lookahead is None or self._lookahead.pid != os.getpid():
            maker, places = self._made, tuple(range(len(self._made.slots)))
            workers = workers_for(maker, self._framework, self._threads, self._pool)
            self._lookahead = Lookahead(maker, workers)
            self._pack = tuple if maker.pack(places) == places else maker.pack  # quicker
        arrays = self._lookahead.make(first)
        if self._framework == "torch":
            import torch

            arrays = list(map(torch.as_tensor, arrays))
        return self._pack(arrays)


class _KerasBatches(Batches):
    """The methods of a `keras.utils.PyDataset`.

    Keras reads some batches to build the model, ends an epoch, and then trains on shuffled
    indices. Until that end an index is looked up, which moves nothing. After it, an endless stream
    gives its next batch whichever is asked for.
    """

    use_multiprocessing = False
    _is_in_keras = False
    _keras_pass: Iterator[Any] | None = None  # None until training begins

    @property
    def workers(self) -> int:
        """Keras needs none of its own. It asks once, as `fit`, `evaluate` or `predict` begins."""
        self._is_in_keras, self._keras_pass = True, None
        return 1

    @property
    def num_batches(self) -> int:
        """Keras divides this among its processes, but the batches are this one's share already."""
        maker = self._maker()
        is_shared = self._follows_job and maker.shard[1] > 1
        if is_shared and not maker.position and maker.end % maker.stride:
            raise ValueError(
                f"Keras's {maker.shard[1]} processes must take equal steps, but {maker.end} "
                f"patches are no multiple of {maker.stride}. Change samples_per_volume or "
                "batch_size, or pass shard=(0, 1) to give each all of them."
            )
        return len(maker) * _keras_shards()

    def on_epoch_end(self) -> None:
        if self._made.position and self._keras_pass is None:
            self._keras_pass = iter(())

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        super().load_state_dict(state)
        self._keras_pass = self._keras_pass and iter(())

    def __getitem__(self, index: int) -> Any:
        if not self._is_in_keras:
            return super().__getitem__(index)
        if self._keras_pass is None:
            firsts = self._maker().pass_from(_upcoming(self._made))
            return self._batch(firsts[operator.index(index) // _keras_shards()])
        while (batch := next(self._keras_pass, None)) is None:
            self._keras_pass = iter(self)
        return batch


@functools.cache
def _py_dataset(base: type) -> type[Batches]:
    return type("Batches", (_KerasBatches, base), {"__module__": __name__})


def _keras_shards() -> int:
    return (keras_shard(only_if_automatic=True) or (0, 1))[1]


class _LightningSampler:
    """Lightning restores no state from an epoch's end, so the epoch must decide the batches."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def set_epoch(self, epoch: int) -> None:
        position, epoch = position_of(self._batches), whole("epoch", epoch, 0)
        if position is not None:
            self._batches._cursor.begin_epoch(position, epoch)


class _Cursor(StreamState):
    """The place within a pass, which a `Position` does not know, and the state that saves both.

    A state holds the next `patch`, the patches `taken` from the running pass, and those left
    `untaken` by the last pass if its loop was broken off.

    Attributes:
        loaded: The state that was loaded, until a batch is given.
    """

    def __init__(self) -> None:
        self._skip = 0  # batches of the next pass that were taken before a checkpoint
        self._running: list[int] | None = None  # that pass's first patch, and its batches given
        self._untaken = 0
        self._is_fresh = True  # no pass has ended, and no position was set
        self._epoch: int | None = None  # the one that Lightning has named
        self.loaded: Mapping[str, int] | None = None

    def one_pass(self, maker: BatchMaker, make: Callable[[int], Any]) -> Iterator[Any]:
        position, length, skip = maker.position, len(maker), self._skip
        if skip > length or (skip == length and self._epoch is None):  # passes were longer then
            if position:
                position.move(position.upcoming + skip * position.step_size)
            skip = 0
        if position and self._epoch is not None:
            position.progress.is_training = True
            if position.upcoming == _epoch_start(position, self._epoch + 1):  # an extra pass
                position.move(_epoch_start(position, 0) + (self._epoch + 1) * _EPOCHS_APART)
        first = position.advance() if position else 0
        self._reset(0)
        running = [first, skip]
        self._running = running if skip < length else None
        try:
            for patch in maker.pass_from(first)[skip:]:
                batch = make(patch)
                running[1] += 1
                if running[1] == length and self._running is running:
                    self._running, self._is_fresh = None, False
                yield batch
        finally:  # Python closes a generator as soon as its loop is left
            if self._running is running:
                self._running, self._untaken = None, (length - running[1]) * maker.stride

    def state(self, maker: BatchMaker) -> dict[str, int]:
        first, batches = self._running or (_upcoming(maker), self._skip)
        taken = batches * maker.stride
        state = {"patch": first + taken, "taken": taken, "untaken": self._untaken}
        return {"version": _STATE_VERSION, **state}

    def load(self, maker: BatchMaker, state: Mapping[str, int]) -> None:
        patch, taken, untaken = _read_state(state, maker.stride)
        self._reset(taken // maker.stride)
        if position := maker.position:
            position.move(patch - self._skip * maker.stride)
            position.progress.record(position.shard, patch)
        self._untaken, self._is_fresh, self._epoch, self.loaded = untaken, False, None, dict(state)

    def move(self, position: Position, patch: int) -> None:
        """Begin a whole pass with this patch."""
        position.move(patch)
        self._reset(0)
        self._is_fresh, self._epoch = False, None

    def set_epoch(self, position: Position, epoch: int) -> None:
        """Skip forward to this pass, or take it up again if its loop was left."""
        first, self._epoch = position.start + epoch * position.pass_size, None
        if self._is_fresh or first > position.upcoming:
            self.move(position, first)
        elif position.upcoming == first + position.pass_size and self._untaken:
            self._reopen(position)

    def begin_epoch(self, position: Position, epoch: int) -> None:
        """Make the batches depend on the epoch alone, however many passes each epoch takes.

        Extra passes, and a further training on the same loader, use new patches that no later
        epoch repeats. A state that was saved within the epoch is kept.
        """
        progress, is_loaded = position.progress, self.loaded is not None
        if epoch == 0 and progress.is_training and not is_loaded:
            progress.trainings, progress.is_training = progress.trainings + 1, False
        if is_loaded and self._untaken:
            self._reopen(position)
        first = _epoch_start(position, epoch)
        ahead = position.upcoming - first
        next_patch = position.upcoming + self._skip * position.step_size
        part = (next_patch - _epoch_start(position, 0)) // _EPOCHS_APART
        if not is_loaded or next_patch < first or part not in (0, epoch + 1):
            self.move(position, first)
        elif ahead == position.pass_size and not self._skip:  # nothing of the epoch is left
            position.move(first)
            self._skip = position.length
        elif part == 0:  # the earlier epochs may have been longer: do not go back over them
            position.start += ahead
        self.loaded, self._epoch = None, epoch

    def _reopen(self, position: Position) -> None:
        """Make the next pass the rest of the one that was broken off."""
        skip = max(position.length - self._untaken // position.step_size, 0)
        position.move(position.upcoming - self._untaken - skip * position.step_size)
        self._reset(skip)

    def _reset(self, skip: int) -> None:
        self._skip, self._running, self._untaken, self.loaded = skip, None, 0, None


def _read_state(state: Any, step_size: int) -> tuple[int, int, int]:
    """A state's `patch`, `taken` and `untaken`. An older one needs its own run's `step_size`."""
    if not isinstance(state, Mapping) or state.get("version") not in (1, 2, _STATE_VERSION):
        raise ValueError(
            f"expected what state_dict gave in this or an earlier segloader, not {state!r}"
        )
    taken, untaken = (whole(name, state.get(name, 0), 0) for name in ("taken", "untaken"))
    if state["version"] == _STATE_VERSION:
        return whole("patch", state.get("patch"), 0), taken, untaken
    part, start = divmod(whole("start", state.get("start"), 0), 2**30)  # its epochs' extra passes
    patch = part * _EPOCHS_APART + (start + taken) * step_size
    return patch, taken * step_size, untaken * step_size


def _epoch_start(position: Position, epoch: int) -> int:
    """The first patch of one of Lightning's epochs."""
    trainings = 0 if position.is_named else position.progress.trainings
    return position.start + trainings * _TRAININGS_APART + epoch * position.pass_size


def _upcoming(maker: BatchMaker) -> int:
    return maker.position.upcoming if maker.position else 0


def seek(batches: Batches, steps: int) -> None:
    """Make a training loader's next pass begin that many steps after its `start_step`."""
    if (position := position_of(batches)) is not None:
        batches._cursor.move(position, position.start + steps * position.step_size)


def position_of(batches: Batches) -> Position | None:
    """Where a training loader's batches stand; None for the other loaders'."""
    return batches._maker().position


def twin_of(batches: Batches) -> tuple[Batches, BatchMaker, int]:
    """For the profiler: a copy with its own position and workers, its maker, and its processes."""
    maker, pool = batches._maker(), batches._pool
    maker = replace(maker, patches=copy(maker.patches))
    if maker.position:
        maker.position.progress = copy(maker.position.progress)
    settings = maker.shard, batches._framework, batches._threads
    twin = Batches(lambda _: maker, *settings, lambda _: copy(pool))
    return twin, maker, pool.count if pool else 0
