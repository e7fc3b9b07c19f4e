"""The numba engine for one batch, with its commonest kernel calls put off and made as one.

Each call that releases the GIL must win it back, and with small patches threads would spend their
time on that. The results are the same, bit for bit.
"""

from typing import Any

import numpy as np

from segloader._core.buffers import BufferPool
from segloader._kernels import array_operations as compiled
from segloader._kernels import job_runner as jobs
from segloader._kernels.compiling import address
from segloader.engines.base import Labels
from segloader.engines.numba_engine import NumbaEngine


class QueuedEngine(NumbaEngine):
    """Also its own backend for the array steps."""

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._rows: list[float] = []
        self._alive: list[Any] = []  # the arrays that the rows point to
        self._types: tuple[Any, ...] | None = None
        self._like: tuple[Any, ...] = ()

    @property
    def backend(self) -> Any:  # type: ignore[override]
        return self

    def finish(self) -> None:
        if self._rows:
            jobs.run_jobs(np.array(self._rows, np.float64).reshape(-1, jobs.WIDTH), *self._like)
            self._rows, self._alive = [], []

    def _run(
        self,
        whole: bool,
        solid: bool | None,
        source: np.ndarray,
        affine: np.ndarray,
        curve: tuple[float, ...],
        out: np.ndarray,
        labels: Labels,
    ) -> None:
        codes, table, label, box = labels
        if codes.size or self._types is None or self._types[:2] != (source.dtype, solid):
            types = source.dtype, solid, codes.dtype, table is None, label.dtype
            if types != self._types:
                self.finish()
                self._types = types
                self._like = _like(out), _like(source), solid, _like(codes), table, _like(label)
        self._alive += source, affine, labels
        self._rows += (
            jobs.COPY if whole else jobs.LINEAR,
            address(out),
            *out.shape,
            address(source),
            *source.shape,
            address(affine),
            *curve,
            codes.size and address(codes),
            0 if table is None else address(table),
            address(label),
            *box,
        )

    def add_noise(self, x: np.ndarray, sigma: float, seed: int) -> None:
        if self._rows:
            self._rows += jobs.NOISE, address(x), *x.shape, sigma, seed, *_PADDING
        else:
            compiled.add_noise(x, sigma, seed)

    def apply_gamma(self, x: np.ndarray, gamma: float, invert: bool) -> None:
        if self._rows:
            self._rows += jobs.GAMMA, address(x), *x.shape, gamma, invert, *_PADDING
        else:
            compiled.apply_gamma(x, gamma, invert)

    def __getattr__(self, operation: str) -> Any:
        """The backend's other operations run at once, after all that came before them."""
        self.finish()
        return getattr(compiled, operation)


_PADDING = (0,) * (jobs.WIDTH - 7)


def _like(array: np.ndarray) -> np.ndarray:
    return np.empty(0, array.dtype)
