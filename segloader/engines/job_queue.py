"""A batch's commonest kernel calls, put off and made as one.

Each call that releases the GIL must win it back, and with small patches threads would spend their
time on that. The results are the same, bit for bit.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from segloader._core.probe import Probe
from segloader._kernels import array_operations as at_once
from segloader._kernels.clock import clock_address
from segloader._kernels.compiling import address
from segloader._kernels.job_runner import COPY, GAMMA, JOB, KERNELS, LINEAR, NOISE, Job, run_jobs
from segloader._kernels.taps import Taps
from segloader.engines.base import Labels


class _Types(NamedTuple):
    """What the sampling jobs of one call must share."""

    source: np.dtype
    solid: bool | None
    codes: np.dtype
    has_table: bool
    label: np.dtype


class JobQueue:
    """For one thread. Sampling waits for `run`, and so do the noise and gamma that follow it.

    It is also the array steps' `Operations`: each of the others first runs all that waits.
    """

    def __init__(self, probe: Probe | None = None) -> None:
        self._probe = probe
        self._jobs: list[Job] = []
        self._alive: list[object] = []  # the arrays that the jobs point to
        self._types: _Types | None = None
        self._like: tuple[Any, ...] = ()

    def run(self) -> None:
        if not self._jobs:
            return
        jobs = np.array(self._jobs, JOB)
        if self._probe:
            self._probe.run_queued(lambda: self._timed(jobs))
        else:
            run_jobs(jobs, 0, *self._like)
        self._jobs, self._alive = [], []

    def _timed(self, jobs: np.ndarray) -> Sequence[tuple[Any, float]]:
        run_jobs(jobs, clock_address(), *self._like)
        took = jobs["nanoseconds"].tolist()
        return [(KERNELS[job.kind], n / 1e9) for job, n in zip(self._jobs, took, strict=True)]

    def _add(self, job: Job) -> None:
        self._jobs.append(job)
        if self._probe:
            self._probe.queued()

    def sample(
        self,
        whole: bool,
        solid: bool | None,
        source: np.ndarray,
        affine: np.ndarray,
        curve: tuple[float, ...],
        out: np.ndarray,
        labels: Labels,
    ) -> None:
        """Copy `whole` voxels, or else interpolate linearly with no field."""
        codes, table, label, box = labels
        if codes.size or self._types is None or self._types[:2] != (source.dtype, solid):
            types = source.dtype, solid, codes.dtype, table is not None, label.dtype
            if types != self._types:
                self.run()
                self._types = _Types(*types)
                arrays = map(_like, (out, source, affine))
                self._like = *arrays, solid, _like(codes), table, _like(label)
        self._alive += source, affine, labels
        self._add(
            Job(
                COPY if whole else LINEAR,
                address(out),
                out.shape,
                source=address(source),
                extent=source.shape,
                affine=address(affine),
                curve=curve,
                codes=codes.size and address(codes),
                table=0 if table is None else address(table),
                label=address(label),
                box=box,
            )
        )

    def add_noise(self, x: np.ndarray, sigma: float, seed: int) -> None:
        if self._jobs:
            self._add(Job(NOISE, address(x), x.shape, sigma, seed))
        else:
            at_once.add_noise(x, sigma, seed)

    def apply_gamma(self, x: np.ndarray, gamma: float, invert: bool) -> None:
        if self._jobs:
            self._add(Job(GAMMA, address(x), x.shape, gamma, invert=invert))
        else:
            at_once.apply_gamma(x, gamma, invert)

    def like(self, x: np.ndarray, values: np.ndarray) -> np.ndarray:
        return at_once.like(x, values)

    def clear(self, x: np.ndarray) -> None:
        self.run()
        at_once.clear(x)

    def extremes(self, x: np.ndarray) -> tuple[float, float]:
        self.run()
        return at_once.extremes(x)

    def moments(self, x: np.ndarray) -> tuple[float, float]:
        self.run()
        return at_once.moments(x)

    def mix(self, x: np.ndarray, z: Taps, y: Taps, along_x: Taps) -> np.ndarray:
        self.run()
        return at_once.mix(x, z, y, along_x)

    def rescale(
        self, x: np.ndarray, origin: float, scale: float, shift: float, low: float, high: float
    ) -> None:
        self.run()
        at_once.rescale(x, origin, scale, shift, low, high)

    def amplify(self, x: np.ndarray, origin: float, log_gain: np.ndarray) -> None:
        self.run()
        at_once.amplify(x, origin, log_gain)

    def add_rician_noise(self, x: np.ndarray, origin: float, sigma: float, seed: int) -> None:
        self.run()
        at_once.add_rician_noise(x, origin, sigma, seed)

    def count_photons(self, x: np.ndarray, origin: float, gain: float, seed: int) -> None:
        self.run()
        at_once.count_photons(x, origin, gain, seed)


def _like(array: np.ndarray) -> np.ndarray:
    return np.empty(0, array.dtype)
