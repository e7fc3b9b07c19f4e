"""Which batch a loop gets next, through broken-off passes, checkpoints and numbered epochs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from segloader._core.checks import whole
from segloader.loaders.batch_maker import BatchMaker, Position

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
