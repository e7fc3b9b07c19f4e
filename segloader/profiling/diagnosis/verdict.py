"""What limits a loader, what a diagnosis holds, and how it is put in sentences."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from segloader._core.probe import LOAD
from segloader._core.process import usable_cores
from segloader.profiling.diagnosis.trials import Trial
from segloader.profiling.meters.usage import TOO_BUSY

CPU, GIL, DISK, WAITING = "CPU", "GIL", "disk", "waiting"
_MOST_CORES = 1024


class Cost(NamedTuple):
    """Seconds for one batch on one thread. `gil` overlaps the others."""

    cpu: float
    gil: float
    disk: float
    waiting: float  # for anything but the disk
    seconds: float  # without any wait for a core

    @classmethod
    def of(cls, steps: pd.DataFrame) -> "Cost":
        disk = disk_seconds(steps)
        busy = steps[["cpu", "mean"]].min(axis=1) + steps["waiting"]
        waiting = (steps["waiting"] - disk).clip(lower=0)
        parts = steps["cpu"], steps["gil"], disk, waiting, busy
        return cls(*(float(part.sum()) for part in parts))

    def corrected(self, plain: Trial) -> "Cost":
        """With the CPU time of a `plain` run on one thread, whose steps were not timed.

        Timing them and sampling the GIL make small patches up to a fifth costlier.
        """
        if not self.cpu or not self.seconds:
            return self
        # The process's clock also counts threads that have nothing to do with the loader.
        cpu = min(plain.cpu, plain.seconds * max(self.cpu / self.seconds, 1))
        scale, idle = cpu / self.cpu, max(self.seconds - self.cpu, 0)
        seconds = idle + (self.seconds - idle) * scale
        return self._replace(cpu=cpu, gil=self.gil * scale, seconds=seconds) if cpu else self

    def pace(self, cores: int) -> float:
        """The seconds per batch with a thread on each of so many cores.

        The GIL is a single server in a closed queueing network, solved by mean value analysis.
        """
        held = min(self.gil, self.seconds)
        queue, pace = 0.0, self.seconds
        for threads in range(1, cores + 1):
            turn = held * (1 + queue)
            pace = (self.seconds - held + turn) / threads
            queue = turn / pace if pace else 0.0
        return max(pace, self.cpu / cores)

    def cores_for(self, seconds: float) -> int | None:
        """The fewest cores on which threads make a batch in that time; None if none do."""
        if self.gil >= seconds:
            return None
        least = max(math.ceil(max(self.cpu, self.seconds) / seconds), 1)
        return next((n for n in range(least, _MOST_CORES) if self.pace(n) <= seconds), None)

    def limit(self, pace: float, gil_wait: bool = False) -> str:
        """What holds a loader to `pace` seconds a batch. `gil_wait`: training lost most to it."""
        if self.disk > 0.4 * self.seconds:
            return DISK
        if self.gil > 0.5 * self.seconds:
            return GIL
        if self.gil > 0.25 * self.seconds and (gil_wait or self.gil > 0.8 * pace):
            return GIL
        return WAITING if self.waiting > 0.5 * self.seconds else CPU


def disk_seconds(steps: pd.DataFrame) -> pd.Series:
    """Each step's time for the disk. Any wait while a file is opened counts, read or not."""
    opening = steps["waiting"] * (steps.index.get_level_values("stage") == LOAD)
    return steps["disk"].where(steps["disk"] > opening, opening)


def scaling_table(cost: Cost, cores: int) -> pd.DataFrame:
    """The predicted pace on 1, 2, 4 and so on up to 32 cores, and on `cores`."""
    counts = sorted({*(2**n for n in range(6)), cores})
    paces = pd.Series(map(cost.pace, counts), pd.Index(counts, name="cores"))
    return pd.DataFrame({"seconds": paces, "batches/s": 1 / paces})


BOUND = 0.1  # the share of waiting from which training counts as input-bound
WARM = "with the cache in memory"
_WORTH = 1.05  # the least speed-up that counts as one


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it for a summary.

    If `busy` is above 0.15 the times do not count, and there is no verdict: `input_bound`,
    `bottleneck`, `limit` and `cores_needed` are None, the three fractions and `scaling` are NaN,
    and `what_if` is empty.

    Attributes:
        input_bound: Whether `wait_fraction` is above a tenth.
        wait_fraction: The share of a step, from 0 to 1, for which the device idles because of the
            data: waiting for a batch, or for the GIL that the loader holds.
        bottleneck: The name of the loader's costliest step, input-bound or not.
        what_if: A row for each change that was tried, such as "read_threads=4" or "without Blur",
            best first: `step` (seconds per training step), `speedup` and `wait_fraction`.
        loader_seconds: Seconds per batch of the loader alone.
        model_seconds: Seconds per training step on one repeated batch.
        step_seconds: Seconds per training step of both together.
        steps: Each `(stage, step)` on one thread, with the columns of `time_steps`.
        limit: What holds the loader back: "CPU", "GIL", "disk" or other "waiting". None if
            training is not input-bound.
        gil_fraction: The part of `wait_fraction` that passes inside the step.
        sharing_fraction: The share of a step that a model on the CPU loses by sharing cores with
            the loader. It is no part of `wait_fraction`.
        cores_needed: The cores on which the loader would keep up; None if no number would do.
        scaling: The loader's predicted `seconds` per batch and `batches/s`, by `cores`.
        spread: The standard error of `step_seconds`, as a share of it.
        busy: The share of the cores that other programs took; NaN if that is not known.
        cold_cases: How many cases were read from disk, because they were not in memory.
        notes: What else the verdict says about this kind of pipeline.
    """

    input_bound: bool | None
    wait_fraction: float
    bottleneck: str | None
    what_if: pd.DataFrame
    loader_seconds: float
    model_seconds: float
    step_seconds: float
    steps: pd.DataFrame
    limit: str | None = None
    gil_fraction: float = 0.0
    sharing_fraction: float = 0.0
    cores_needed: int | None = None
    scaling: pd.DataFrame | None = None
    spread: float = math.nan
    busy: float = math.nan
    cold_cases: int = 0
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.is_valid:
            return
        withheld = {
            **dict.fromkeys(["input_bound", "bottleneck", "limit", "cores_needed"]),
            **dict.fromkeys(["wait_fraction", "gil_fraction", "sharing_fraction"], math.nan),
            "what_if": self.what_if[:0],
            "scaling": None if self.scaling is None else self.scaling * math.nan,
        }
        vars(self).update(withheld)

    @property
    def is_valid(self) -> bool:
        """Whether the machine was quiet enough for a verdict."""
        return not self.busy > TOO_BUSY

    def __repr__(self) -> str:
        return "\n".join(verdict(self, is_measured=True))


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def verdict(found: Diagnosis, is_measured: bool = False) -> list[str]:
    """The diagnosis in sentences. Unless the model `is_measured`, it is a GPU of a given speed."""
    if not found.is_valid:
        return [
            f"No verdict: the machine was too busy. Other programs took {found.busy:.0%} of its "
            "cores. Measure again when it is quiet."
        ]
    cost = Cost.of(found.steps)
    limit = found.limit or cost.limit(found.loader_seconds)
    lines = [_opening(found, is_measured), _cores(found, limit), _limit(found, cost, limit)]
    if found.gil_fraction > 0.05 and cost.gil > 0.1 * cost.seconds:
        lines.append(
            f"For {found.gil_fraction:.0%} of each step the batch is there, but the training "
            "thread waits for the GIL."
        )
    if found.sharing_fraction > 0.05:
        lines.append(
            f"The model runs on the CPU, and loses {found.sharing_fraction:.0%} of each step by "
            "sharing cores with the loader. That is not counted as waiting."
        )
    changes = [
        f"{change}: {duration(row.step)} a step, {row.speedup:.2f}× as fast"
        for change, row in found.what_if.iterrows()
    ]
    if is_measured:
        lines += [f"  {change}" for change in changes]
    elif not found.input_bound:
        lines.append("No change is needed.")
    elif changes and found.what_if["speedup"].iloc[0] >= _WORTH:
        best = changes[0] if changes[0].startswith("with") else f"with {changes[0]}"
        lines.append(f"The best change is to run {best}.")
    else:
        lines.append("None of the changes that were tried gains as much as 5%.")
    return [line for line in (*lines, *found.notes) if line]


def _opening(found: Diagnosis, is_measured: bool) -> str:
    model, loader = duration(found.model_seconds), duration(found.loader_seconds)
    spread = "" if math.isnan(found.spread) else f" (±{found.spread:.0%})"
    step, share = duration(found.step_seconds) + spread, f"{found.wait_fraction:.0%} of the time"
    if is_measured:
        return (
            f"Training is {'' if found.input_bound else 'not '}input-bound: it waits for data "
            f"{share}.\nA step takes {step}; the model alone {model}, the loader alone {loader}."
        )
    if not found.model_seconds:
        return (
            f"This machine can feed a GPU whose step takes {step} or more; a faster one will "
            "wait. Pass --step-ms to ask about yours."
        )
    gpu = f"A GPU that takes {model} a step"
    if found.input_bound:
        return f"{gpu} will wait for data {share}: here a step takes {step}."
    return f"{gpu} will not wait for data: it idles {share}, and a batch is ready every {loader}."


def _cores(found: Diagnosis, limit: str) -> str:
    needed, cores = found.cores_needed, usable_cores()
    if not found.model_seconds:
        if limit == DISK or found.scaling is None:
            return ""
        more = found.scaling["seconds"][found.scaling.index > cores].head(2)
        paces = "".join(f"; on {n}, about {duration(pace)}" for n, pace in more.items())
        return f"That is on {_plural(cores)}{paces}."
    if found.input_bound and limit == DISK:
        return "More cores will not help while the disk is the limit."
    if needed is None:
        one = Cost.of(found.steps).seconds if found.scaling is None else found.scaling["seconds"][1]
        enough = math.ceil(one / found.model_seconds)
        return (
            "No number of threads can keep up, since only one at a time can hold the GIL. Worker "
            f"processes would need about {_plural(enough)}, and there are {cores} here."
        )
    return f"The loader needs {_plural(needed)} to keep up, and has {cores} here."


def _plural(cores: int) -> str:
    return f"{cores} core" + "s" * (cores != 1)


def _limit(found: Diagnosis, cost: Cost, limit: str) -> str:
    steps = found.steps
    column, seconds, text = {
        DISK: (disk_seconds(steps), cost.disk, "the disk, above all in {step}. It takes {share}"),
        GIL: (steps["gil"], cost.gil, "the GIL, above all in {step}. It is held for {share}"),
        WAITING: (steps["waiting"], steps["waiting"].max(), "waiting: {step} is idle for {share}"),
        CPU: (steps["share"], steps["share"].max() * cost.seconds, "the CPU. {step} takes {share}"),
    }[limit]
    stage, step = column.idxmax()
    name = step if step == stage else f"{step} ({stage})"
    cause = text.format(step=name, share=f"{min(seconds / cost.seconds, 1):.0%}")
    opening = "The limit is" if found.input_bound else "With a faster model, the limit would be"
    return f"{opening} {cause} of the loader's time."
