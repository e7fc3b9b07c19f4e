"""What worker processes gain with a step that holds the GIL, and what they cost the trainer.

    python profiling/benchmarks/time_processes.py

The gain needs two idle cores, so the cores that the workers got are shown too. The cost is a ratio
of CPU times. Give `gain` or `cost` to measure only that.
"""

import os
import sys
import tempfile
import time
from itertools import islice
from multiprocessing import active_children
from pathlib import Path

import numpy as np
import psutil
from workloads import RECIPE, SLICES, make_loader, make_scan, write_cases

from segloader import PatchSpec, augment

ROUNDS, SECONDS = 5, 1.5


def holds_the_gil(image, label, rng):
    return image + sum(number * number for number in range(30_000)) % 2, label


def started(loader, **options):
    """A stream whose workers have all made batches, and those workers."""
    before = set(active_children())
    stream = iter(loader.batches(SLICES.batch, steps=10**9, **options))
    for _ in islice(stream, 24):
        pass
    return stream, [psutil.Process(child.pid) for child in set(active_children()) - before]


def turn(stream, workers):
    """Seconds per batch: on the clock, of this process's CPU, and of the workers'."""

    def now():
        theirs = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        return np.array([time.perf_counter(), time.process_time(), theirs])

    for _ in islice(stream, 12):  # those made ahead, while the last turn's workers come to rest
        pass
    start, count = now(), 0
    while time.perf_counter() < start[0] + SECONDS or count % 4:  # a pair from each worker
        next(stream)
        count += 1
    return (now() - start) / count


def gain(cases, folder):
    recipe = augment.Augmentation(image=RECIPE.image, array=[*RECIPE.array, holds_the_gil])
    loader = make_loader(cases, SLICES.patch, folder / "cache", recipe)
    feeds = [started(loader, processes=count, read_threads=2) for count in (0, 1, 2)]
    rounds = np.array([[turn(*feed) for feed in feeds] for _ in range(ROUNDS)])
    threads, one, two = np.median(rounds[:, :, 0], axis=0) * 1e3
    gains, cores = rounds[:, 1, 0] / rounds[:, 2, 0], np.median(rounds[:, 2, 2] / rounds[:, 2, 0])
    print(
        f"a step that holds the GIL, ms per batch: two threads {threads:.1f}, one process "
        f"{one:.1f}, two {two:.1f}. Two are {np.median(gains):.2f}× one "
        f"({min(gains):.2f} to {max(gains):.2f}), on {cores:.2f} cores"
    )


def cost(cases, folder):
    nnunet = augment.nnunet(PatchSpec(SLICES.patch, 3))
    for name, steps, labels in [
        ("nnU-Net's steps, one-hot", nnunet, "one_hot"),
        ("nnU-Net's steps, sparse", nnunet, "sparse"),
        ("the benchmarks' steps, sparse", RECIPE, "sparse"),
        ("no steps, sparse", None, "sparse"),
    ]:
        loader = make_loader(cases, SLICES.patch, folder / "cache", steps, labels=labels)
        feed = started(loader, processes=2)
        _, ours, theirs = np.mean([turn(*feed) for _ in range(2)], axis=0) * 1e3
        print(f"{name}: trainer {ours:.3f} ms, workers {theirs:.2f} ms, {ours / theirs:.1%}")


def main(folder):
    cases = write_cases([make_scan(SLICES.volume, seed) for seed in range(4)], folder, np.int16)
    for measure in (gain, cost):
        if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
            measure(cases, folder)
    print(f"load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
