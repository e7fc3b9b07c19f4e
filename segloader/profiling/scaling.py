"""What limits a loader, and how fast it would be on more cores."""

import math
from typing import NamedTuple

import pandas as pd

from segloader._core.probe import LOAD
from segloader.profiling.trials import Trial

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

        Timing them and sampling the GIL make small patches up to a fifth dearer.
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

        Threads queue for the GIL as machines do for one repairer, and mean value analysis gives
        the length of that queue.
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
