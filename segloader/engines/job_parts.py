"""What the jobs of all samplers are given."""

import numpy as np

from segloader._kernels.job_queue import JobQueue
from segloader.spec.normalisers import Curve

NOTHING = 1e-13  # voxels of the scan for one of the patch: what a turn by 180° leaves of a sine


def curve_numbers(curve: Curve) -> tuple[float, ...]:
    shift, scale, low, high, keep_zero = curve[:5]
    return shift, scale, low, high, shift if keep_zero else min(max(0.0, low), high)


def table_address(queue: JobQueue, table: np.ndarray | None) -> int:
    return 0 if table is None else queue.hold(table.astype(np.int32, copy=False))
