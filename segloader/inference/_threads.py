"""Run the stages of prediction side by side, each at most a little ahead of the next."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from segloader._core.probe import observer

T = TypeVar("T")


def read_ahead(jobs: Iterable[Callable[[], T]], depth: int = 2) -> Generator[T, None, None]:
    """Yield the jobs' results in order, while the next `depth` are being made."""
    if observer.get():
        yield from (job() for job in jobs)
        return
    pool = ThreadPoolExecutor(depth, "segloader-read")
    waiting: deque[Future[T]] = deque()
    try:
        for job in jobs:
            waiting.append(pool.submit(job))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Background:
    """Runs one job at a time on another thread. Its error is raised by the next call."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(1, f"segloader-{name}")
        self._running: Future[Any] | None = None

    def start(self, job: Callable[..., Any], *args: Any) -> None:
        """Wait for the last job, then start this one."""
        self.wait()
        if observer.get():  # the profiler times each job on its own
            job(*args)
        else:
            self._running = self._pool.submit(job, *args)

    def wait(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def close(self) -> None:
        """Let the running job finish, so that a finished case is not lost to a later error."""
        self._pool.shutdown()
