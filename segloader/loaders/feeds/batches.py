"""A batch maker as a plain iterable of NumPy arrays or torch tensors."""

import functools
import operator
import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from segloader._core.checks import one_of, whole
from segloader._core.process import usable_cores
from segloader.loaders.base import AUTOTUNE
from segloader.loaders.batch_maker import BatchMaker, Position, checked_shard
from segloader.loaders.feeds.lookahead import Crew, Form, Lookahead, ProcessCrew, ThreadCrew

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


def warn_if_torch_asks() -> None:
    """Call this from `__len__`, which torch's samplers call in the trainer's own process."""
    frame, level = sys._getframe(2), 3
    if not frame.f_globals.get("__name__", "").startswith("torch.utils.data."):
        return
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        "torch's DataLoader gives the same patches in every epoch, as it always asks for the same "
        'numbers. Loop over loader.batches(batch_size, framework="torch") in its place.',
        stacklevel=level,
    )


_STATE_VERSION = 2  # 1 has no "untaken"
_APART = 2**30  # steps between the stretches of the stream that epochs have to themselves


class Cursor:
    """What a `Position`, which only counts passes, does not know: the place within one.

    A cursor that has loaded another's state goes on as that one would.
    """

    def __init__(self) -> None:
        self._skip = 0  # batches of the next pass that were taken before a checkpoint
        self._open: list[int] | None = None  # the running pass's first step, and batches given
        self._untaken = 0  # batches of the last pass, if its loop was left before the end
        self._is_fresh = True  # at most looked at: no pass has ended, and no position was set
        self._is_loaded = False  # no batch has been given since a state was loaded
        self._epoch: int | None = None  # the one that `begin_epoch` has named

    def one_pass(self, maker: BatchMaker, make: Callable[[int], Any]) -> Iterator[Any]:
        position, length, skip = maker.patches, len(maker), self._skip
        if isinstance(position, Position):
            if skip > length or (skip == length and self._epoch is None):
                position.upcoming, skip = position.upcoming + skip, 0  # passes were longer then
            if self._epoch is not None and _gone(position) == (self._epoch + 1) * length:
                position.seek((self._epoch + 1) * _APART)
        elif skip >= length:
            skip = 0
        own, numbers = [upcoming(maker), skip], maker.next_pass()
        self._move(0)
        self._open = own if skip < length else None
        try:
            for number in numbers[skip:]:
                batch = make(number)
                own[1] += 1
                if own[1] == length and self._open is own:
                    self._open, self._is_fresh = None, False
                yield batch
        finally:  # Python closes a generator as soon as its loop is left
            if self._open is own:
                self._open, self._untaken = None, length - own[1]

    def state(self, maker: BatchMaker) -> dict[str, int]:
        start, taken = self._open or (upcoming(maker), self._skip)
        return {"version": _STATE_VERSION, "start": start, "taken": taken, "untaken": self._untaken}

    def load(self, maker: BatchMaker, state: Mapping[str, int]) -> None:
        if not isinstance(state, Mapping) or state.get("version") not in (1, _STATE_VERSION):
            raise ValueError(
                f"expected what state_dict gave in this or an earlier segloader, not {state!r}"
            )
        state = {"untaken": 0, **state}
        start, taken, untaken = (whole(n, state.get(n), 0) for n in ("start", "taken", "untaken"))
        if isinstance(maker.patches, Position):
            maker.patches.upcoming = start
        self._move(taken)
        self._untaken, self._is_fresh, self._is_loaded, self._epoch = untaken, False, True, None

    def seek(self, position: Position, steps: int) -> None:
        """Begin the next pass that many steps after the first."""
        position.seek(steps)
        self._move(0)
        self._is_fresh, self._epoch = False, None

    def set_epoch(self, position: Position, epoch: int) -> None:
        """Skip forward to this pass, or take it up again if its loop was left."""
        steps, self._epoch = epoch * position.length, None
        if self._is_fresh or steps > _gone(position):
            self.seek(position, steps)
        elif _gone(position) == steps + position.length and self._untaken:
            self._reopen(position)

    def begin_epoch(self, position: Position, epoch: int) -> None:
        """Make the batches depend on the epoch alone, however many passes each epoch takes.

        Its first pass is number `epoch`. Further ones come from a distant stretch of the stream
        that is this epoch's own. A state that was saved within the epoch is kept.
        """
        length = position.length
        if self._is_loaded and self._untaken:
            self._reopen(position)
            self._is_loaded = True
        gone, first = _gone(position), epoch * length
        if not self._is_loaded:
            self.seek(position, first)
        elif gone == first + length and not self._skip:
            self._skip, position.upcoming = length, position.upcoming - length  # nothing is left
        elif first < gone < _APART:  # the earlier epochs were longer: do not go back over them
            position.start += gone - first
        elif gone != first and gone // _APART != epoch + 1:
            self.seek(position, first)
        self._is_loaded, self._epoch = False, epoch

    def _reopen(self, position: Position) -> None:
        untaken = min(self._untaken, position.length)
        position.upcoming -= position.length
        self._move(position.length - untaken)

    def _move(self, skip: int) -> None:
        self._skip, self._open, self._untaken, self._is_loaded = skip, None, 0, False


def upcoming(maker: BatchMaker) -> int:
    """The step that the next pass begins with."""
    return maker.patches.upcoming if isinstance(maker.patches, Position) else 0


def _gone(position: Position) -> int:
    return position.upcoming - position.start


class KerasProtocol(ABC):
    """Keras shuffles a `PyDataset`'s indices, and reads some batches just to build the model.

    It ends one epoch between building and training. Until then an index is looked up, which moves
    nothing. From then on an endless stream gives its next batch, whichever is asked for.
    """

    use_multiprocessing = False
    _is_training = False
    _reading: Iterator[Any] = iter(())

    @abstractmethod
    def __len__(self) -> int: ...
    @abstractmethod
    def _is_endless(self) -> bool: ...
    @abstractmethod
    def _check_ranks_agree(self) -> None: ...
    @abstractmethod
    def _coming_pass(self) -> range: ...
    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...
    @abstractmethod
    def _batch(self, number: int) -> Any: ...

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this too. Importing Keras for its base class would load TensorFlow."""
        base = getattr(getattr(sys.modules.get("keras"), "utils", None), "PyDataset", None)
        return type(self) if base is None else _joined(type(self), base)

    @property
    def workers(self) -> int:
        """Keras needs none of its own. It asks once, as `fit`, `evaluate` or `predict` begins."""
        self._is_training, self._reading = False, iter(())
        return 1

    @property
    def num_batches(self) -> int:
        """Keras divides this among its processes, but the batches are this one's share already."""
        self._check_ranks_agree()
        return len(self) * _keras_shards()

    def on_epoch_begin(self) -> None:  # noqa: B027
        pass

    def on_epoch_end(self) -> None:
        self._is_training = self._is_endless()

    def __getitem__(self, index: int) -> Any:
        if not self._is_training:
            return self._batch(self._coming_pass()[operator.index(index) // _keras_shards()])
        while (batch := next(self._reading, None)) is None:
            self._reading = iter(self)
        return batch


def _keras_shards() -> int:
    return (keras_shard(only_if_automatic=True) or (0, 1))[1]


@functools.cache
def _joined(own: type, base: type) -> type:
    return type(own.__name__, (own, base), {"__module__": own.__module__})


if TYPE_CHECKING:
    from segloader.loaders.feeds.workers.pool import Processes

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
