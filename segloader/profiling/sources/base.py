"""What the profiler needs of a pipeline."""

import math
import random
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from segloader.loaders.batch_maker import streams_restored
from segloader.profiling.meters.functions import Statistics
from segloader.profiling.meters.stopwatch import Recording
from segloader.profiling.meters.usage import compiled_first

T = TypeVar("T")
_MOST_BATCHES = 32
COSTLIEST = 3
"""How many of the costliest steps `diagnose` tries leaving out."""


class BatchSource(ABC):
    """A pipeline of batches. None of its methods changes the user's objects for good."""

    kind: str
    dim = ""
    burst = 1
    """How many batches are made at once, and so tend to arrive together."""
    ahead = 2
    """How many more may lie ready."""
    once = False
    """Whether it gives each batch only once, as a generator does."""
    device: str | None = None
    """The GPU that it makes its batches on."""
    cold_cases = 0
    notes: tuple[str, ...] = ()
    """What the verdict must add about this kind of pipeline."""

    @abstractmethod
    def stream(self) -> Generator[Any, None, None]:
        """Its batches, as a training loop would read them, in pass after pass."""

    @abstractmethod
    def record(self, batches: int | None, seconds: float = math.inf) -> Recording:
        """Time the steps of so many batches, or of fewer if `seconds` have passed."""

    @abstractmethod
    def profile(self, batches: int | None) -> Statistics:
        """Profile the functions that make so many batches."""

    def dataset(self) -> Any:
        """The same batches as an endless tf.data dataset, if Keras's `fit` would read one."""
        return None

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, "BatchSource"]]:
        """Changed pipelines to try, by name. Unless `thorough`, only one or two."""
        return iter(())

    def default_count(self, iterable: Any) -> int:
        """How many batches to time: one pass, unless that is long or its length is not known."""
        with suppress(TypeError, NotImplementedError, OverflowError):
            return max(min(len(iterable), _MOST_BATCHES), 1)
        return _MOST_BATCHES

    def no_batches(self) -> ValueError:
        return ValueError(
            f"the {self.kind} gave too few batches to be timed. If it can be read only once, pass "
            "a new or longer one, or an object that can be iterated again."
        )

    def compiled(self, run: Callable[[], T]) -> T:
        """The result of a `run` that had nothing to compile."""
        return run() if self.once else compiled_first(run, self.device)[0]

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Restore afterwards what reading changes. Any pipeline may read from a loader of ours."""
        with generators_restored(), nullcontext() if self.once else streams_restored():
            yield


@contextmanager
def generators_restored() -> Iterator[None]:
    """After this block, the global random generators are as they were."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


class StepNames:
    """Gives out names, with those that repeat as "Flip", "Flip #2" and so on."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def __call__(self, name: str) -> str:
        self._seen[name] += 1
        return name if self._seen[name] == 1 else f"{name} #{self._seen[name]}"


def name_of(thing: Any) -> str:
    """A function's name, also behind `functools.partial`, or else the name of its class."""
    for each in (thing, getattr(thing, "func", None)):
        if isinstance(name := getattr(each, "__name__", None), str):
            return name
    return type(thing).__name__


def passes(iterable: Any) -> Generator[Any, None, None]:
    """Pass after pass, until one is empty."""
    while True:
        empty = True
        for batch in iterable:
            empty = False
            yield batch
        if empty:
            return
