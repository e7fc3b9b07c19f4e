"""The record of one timed run, and the tables that follow from it."""

import math
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from segloader._core.probe import STAGES
from segloader.profiling import gil
from segloader.profiling.garbage import no_full_collections

MIB = 2**20
LEAST_BATCHES = 4
Wait = tuple[float, float]
"""When a batch was asked for, and when it came."""


class Recording(NamedTuple):
    """The workers' laps, the waits for their batches, and how busy the machine was."""

    laps: pd.DataFrame
    waits: list[Wait]
    compile_seconds: float = 0.0
    busy: float = math.nan

    @property
    def patches(self) -> int:
        return int(self.laps.drop_duplicates("batch")["patches"].sum())

    @property
    def seconds(self) -> list[float]:
        return [came - asked for asked, came in self.waits]

    @property
    def batches(self) -> int:
        return int(self.laps["batch"].nunique())

    def batch_seconds(self) -> np.ndarray:
        """How long each batch took to make."""
        return self.laps.groupby("batch")["seconds"].sum().to_numpy()

    def stages(self) -> dict[str, float]:
        """Seconds per batch."""
        sums = self.laps.groupby("stage")["seconds"].sum() / self.batches
        return {stage: float(sums.get(stage, 0)) for stage in STAGES}

    def resources(self) -> dict[str, float]:
        """The last columns of `time_loaders`."""
        means = self.laps[["cpu", "waiting", "read", "faults"]].sum() / self.batches
        return {
            "cpu": means["cpu"],
            "waiting": means["waiting"],
            "read MiB": means["read"] / MIB,
            "faults": means["faults"],
            "spread": spread(self.batch_seconds()),
            "busy": self.busy,
        }

    def steps(self) -> pd.DataFrame:
        """A row for each (stage, step), dearest first, with the columns of `time_steps`."""
        each = self.laps.groupby(["stage", "step", "batch"])["seconds"].sum()
        steps, count = each.groupby(["stage", "step"]), self.batches
        parts = ["cpu", "gil", "waiting", "disk"]
        columns = {
            "mean": steps.sum() / count,
            "share": steps.sum() / each.sum(),
            "median": steps.median(),
            "p95": steps.quantile(0.95),
            "batches": steps.size(),
            **self.laps.groupby(["stage", "step"])[parts].sum(min_count=1) / count,
        }
        return pd.DataFrame(columns).sort_values("mean", ascending=False)


def spread(values: Sequence[float] | np.ndarray) -> float:
    """The standard error of the values' mean, as a share of that mean."""
    if len(values) < 2 or not np.mean(values):
        return math.nan
    return float(np.std(values, ddof=1) / np.mean(values) / math.sqrt(len(values)))


@no_full_collections()
def take(batches: Iterable[Any], most: float, seconds: float = math.inf) -> list[Wait]:
    """Take batches as fast as they come: `most`, or for `seconds` after the first few."""
    waits: list[Wait] = []
    asked = perf_counter()
    for _ in batches:
        waits.append((asked, asked := perf_counter()))
        if len(waits) >= most or (len(waits) >= LEAST_BATCHES and asked - waits[0][1] >= seconds):
            break
    return waits


def with_gil(laps: pd.DataFrame, looks: Sequence[gil.Look]) -> pd.DataFrame:
    """Add `gil`: each lap's seconds, times the share of its step's samples that found it held.

    A step that is too short to have been sampled takes its stage's share, or else the run's.
    """
    times, held = gil.samples(looks)
    running = np.append(0, np.cumsum(held))
    first, end = (np.searchsorted(times, at) for at in (laps.start, laps.start + laps.seconds))
    counts = laps[["stage", "step"]].assign(held=running[end] - running[first], all=end - first)
    share = pd.Series(math.nan, laps.index)
    for keys in (["stage", "step"], ["stage"], np.zeros(len(laps))):
        sums = counts.groupby(keys)[["held", "all"]].transform("sum")
        share = share.fillna(sums["held"] / sums["all"].where(sums["all"] > 0))
    return laps.assign(gil=share * (laps["seconds"] - laps["crowded"]))
