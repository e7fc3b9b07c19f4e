"""The one hook through which the profiler watches a loader at work.

A loader's probe is None unless it is being profiled, so the hook costs one test per step.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

LOAD = "load file"
PLAN = "get sample"
SAMPLE = "augment img."
ARRAY = "augment np"
CONVERT = "conv. img."
STAGES = (LOAD, PLAN, SAMPLE, ARRAY, CONVERT)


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
