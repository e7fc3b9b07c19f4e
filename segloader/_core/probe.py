"""The hooks through which the profiler watches a loader at work.

A loader's probe is None unless it is being profiled, so that hook costs one test per step. Work
that is done once for a case, such as decoding and prediction, is marked with `span`.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from time import perf_counter
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

LOAD = "load file"
PLAN = "get sample"
SAMPLE = "augment img."
ARRAY = "augment np"
CONVERT = "conv. img."
STAGES = (LOAD, PLAN, SAMPLE, ARRAY, CONVERT)
DECODE = "decode"
PREDICT = "predict"


class Probe(Protocol):
    """Called on whichever thread makes a batch, and by several threads at once."""

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        """Return `make(*args)`, which is all the work of one batch."""

    def lap(self, stage: str, step: str) -> None:
        """Charge to `step` the time since this thread's last lap, or since its batch began."""

    def queued(self) -> None:
        """The step that is under way has put off one kernel call."""

    def run_queued(self, run: Callable[[], Sequence[tuple[Any, float]]]) -> None:
        """Call `run`, which makes the calls put off, and gives each one's kernel and seconds."""


observer: ContextVar[Callable[[str, str], AbstractContextManager[None]] | None] = ContextVar(
    "observer", default=None
)
"""What `span` calls on this thread. While it is set, work must not be passed to other threads."""
_UNOBSERVED = nullcontext()
_waits = threading.local()


def span(stage: str, step: str) -> AbstractContextManager[None]:
    """Charge to `step` the time in this block, apart from the spans inside it."""
    observe = observer.get()
    return _UNOBSERVED if observe is None else observe(stage, step)


@contextmanager
def holding(lock: Any, stage: str) -> Iterator[None]:
    """Hold the lock. The wait for it is a step of its own, and stops `working_seconds`."""
    asked = perf_counter()
    with span(stage, "wait for a lock"):
        lock.acquire()
    try:
        _waits.seconds = getattr(_waits, "seconds", 0.0) + perf_counter() - asked
        yield
    finally:
        lock.release()


def working_seconds() -> float:
    """A clock that stands still while this thread waits in `holding`."""
    return perf_counter() - getattr(_waits, "seconds", 0.0)
