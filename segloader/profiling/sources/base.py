"""What the profiler needs of a pipeline."""

import math
import random
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from segloader.loaders.batch_maker import streams_restored
from segloader.profiling.meters.functions import Statistics
from segloader.profiling.meters.stopwatch import Recording, Wait, with_gil
from segloader.profiling.meters.usage import (
    MachineLoad,
    sampling_gil,
    undisturbed,
)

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
    in_workers = False
    """Whether its steps run in other processes, each with a GIL of its own."""
    is_foreign = True
    """Whether it may read from a loader of ours that the profiler has no copy of."""
    device: str | None = None
    """The GPU that it makes its batches on."""
    cold_cases = 0
    notes: tuple[str, ...] = ()
    """What the verdict must add about this kind of pipeline."""

    @abstractmethod
    def stream(self) -> Generator[Any, None, None]:
        """Its batches, as a training loop would read them, in pass after pass."""

    @abstractmethod
    def laps(self, batches: int | None, seconds: float) -> tuple[list[Wait], pd.DataFrame]:
        """Time the steps of so many batches, or of fewer if `seconds` have passed."""

    @abstractmethod
    def profile(self, batches: int | None) -> Statistics:
        """Profile the functions that make so many batches."""

    def record(
        self, batches: int | None, seconds: float = math.inf, sample_gil: bool = True
    ) -> Recording:
        """`laps`, with the GIL and the machine's load. Sampling the GIL costs a little time."""

        def once() -> Recording:
            load = MachineLoad()
            with sampling_gil(sample_gil and not self.in_workers) as samples:
                waits, laps = self.laps(batches, seconds)
            if not waits:
                raise self.no_batches()
            laps = laps.assign(gil=0.0) if self.in_workers else with_gil(laps, samples)
            return Recording(laps, waits, busy=load.share())

        run, compiling = (once(), 0.0) if self.once else undisturbed(once, self.device)
        return run._replace(compile_seconds=compiling)

    def dataset(self) -> Any:
        """The same batches as an endless tf.data dataset, if Keras's `fit` would read one."""
        return None

    def changes(self, steps: pd.DataFrame, thorough: bool) -> Iterator[tuple[str, "BatchSource"]]:
        """Changed pipelines to try, by name. Unless `thorough`, only one or two."""
        return iter(())

    def no_batches(self) -> ValueError:
        return ValueError(
            f"the {self.kind} gave too few batches to be timed. If it can be read only once, pass "
            "a new or longer one, or an object that can be iterated again."
        )

    def undisturbed(self, run: Callable[[], T]) -> T:
        """The result of a `run` that had nothing to compile, if it can be repeated."""
        return run() if self.once else undisturbed(run, self.device)[0]

    def attributes(self) -> Iterable[Any]:
        """The user's objects that reading shares with them, random generators among them."""
        return ()

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Restore afterwards what reading moves on: random generators, and our loaders' streams."""
        with ExitStack() as stack:
            if self.is_foreign and not self.once:
                stack.enter_context(streams_restored())
            if torch := sys.modules.get("torch"):
                stack.callback(torch.set_rng_state, torch.get_rng_state())
            for each in (random, np.random, *self.attributes()):
                if each is random or type(each) is random.Random:
                    stack.callback(each.setstate, each.getstate())
                elif isinstance(each, np.random.Generator):
                    stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
                elif each is np.random or is_a(each, "numpy.random.RandomState", "torch.Generator"):
                    stack.callback(each.set_state, each.get_state())
            yield


def default_count(iterable: Any) -> int:
    """How many batches to time: one pass, unless that is long or its length is not known."""
    with suppress(TypeError, NotImplementedError, OverflowError):
        return max(min(len(iterable), _MOST_BATCHES), 1)
    return _MOST_BATCHES


def is_a(thing: Any, *classes: str) -> bool:
    """`isinstance` by dotted names, without importing their packages."""
    for package, *path in (name.split(".") for name in classes):
        found: Any = sys.modules.get(package)
        for name in path:
            found = getattr(found, name, None)
        if found is not None and isinstance(thing, found):
            return True
    return False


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
