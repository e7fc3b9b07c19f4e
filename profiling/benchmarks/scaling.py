"""How the train loader scales: with threads, volume size, the number of cases, and time.

    python profiling/benchmarks/scaling.py [threads] [volume] [copy] [cases] [memory]

All use compare_peers.py's recipe through tf.data. Figures are medians of alternating rounds.
"""

import argparse
import ctypes
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import psutil
from workloads import SLICES, VOLUMES, Workload, make_loader, make_scan, time_loader, write_cases

import segloader as sl

WORKLOADS = {"3D": (VOLUMES, 128), "2D": (SLICES, 2048)}  # with the patches in a round
START = """
import sys, segloader as sl
sl.TrainLoader(sys.argv[1], sl.PatchSpec((32, 32, 32), 3), cache=sys.argv[2])
"""


def medians(timers, rounds=7):
    """Each timer's median result, after a round of warming up."""
    runs = np.array([[timer() for timer in timers] for _ in range(rounds + 1)])
    return np.median(runs[1:], axis=0)


def loader_for(workload, folder, cases=4, **options):
    scans = (make_scan(workload.volume, seed) for seed in range(cases))
    files = write_cases(scans, folder / str(workload.volume), np.float32)
    return make_loader(files, workload.patch, folder / "cache", **options)


def gil_share(task):
    """The share of time that the GIL is held during a task, sampled from a second thread.

    The sampler sleeps outside Python. On waking it has the GIL at once only if that was free.
    """
    usleep, waits, done = ctypes.CDLL(None).usleep, [], threading.Event()

    def work():
        try:
            task()
        finally:
            done.set()

    def sleeps():
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    worker = threading.Thread(target=work)
    worker.start()
    while not done.is_set():
        before = sleeps()
        usleep(3000)
        waits.append(sleeps() - before > 1)
    worker.join()
    return float(np.mean(waits))


def threads(folder):
    for name, (workload, patches) in WORKLOADS.items():
        loader = loader_for(workload, folder)
        timers = [partial(time_loader, loader, workload.batch, patches, n) for n in (1, 2)]
        runs = np.array([[timer()[1] for timer in timers] for _ in range(22)])[1:]
        one, two = np.median(runs, axis=0)
        low, ratio, high = np.quantile(runs[:, 0] / runs[:, 1], (0.25, 0.5, 0.75))
        print(f"{name}: {one:.3f} ms a patch on one thread, {two:.3f} on two")
        print(f"{name}: {ratio:.2f}× within a round, with quartiles {low:.2f} and {high:.2f}")
        if sys.platform == "linux":
            share = gil_share(partial(time_loader, loader, workload.batch, 8 * patches))
            print(f"{name}: the GIL is held {share:.1%} of the time: at most {1 / share:.0f} cores")


def volume(folder):
    for name, (workload, patches) in WORKLOADS.items():
        larger = tuple(round(n * 10 ** (1 / 3)) for n in workload.volume)
        loaders = [loader_for(w, folder, 2) for w in (workload, workload._replace(volume=larger))]
        (small, _), (large, _) = medians(
            [partial(time_fresh, loader, workload.batch, patches) for loader in loaders], 5
        )
        print(
            f"{name}: {small:.3f} CPU ms a patch from {workload.volume}, "
            f"{large:.3f} from {larger}: {large / small:.2f}×"
        )


def time_fresh(loader, batch, patches):
    """Patches that no earlier round has drawn."""
    return time_loader(loader, batch, patches, start_step=time.monotonic_ns() % 10**7)


def copy(folder):
    for name, (workload, patches) in WORKLOADS.items():
        scans = [make_scan(workload.volume, seed) for seed in range(4)]
        scans = [(image.astype(np.float32), label) for image, label in scans]
        timers = [partial(time_copy, scans, workload, patches)]
        for options in ({"recipe": None}, {}, {"labels": "one_hot"}, {"interpolation": "cubic"}):
            loader = loader_for(workload, folder, **options)
            count = patches // (8 if "interpolation" in options else 1)
            timers.append(lambda l=loader, w=workload, n=count: time_fresh(l, w.batch, n)[0])  # noqa: E741
        times = medians(timers, 5)
        titles = ("NumPy copy", "no augmentation", "the recipe", "with one-hot", "with cubic")
        for title, ms in zip(titles, times, strict=True):
            print(f"{name}: {title:16}{ms:8.3f} CPU ms a patch, {ms / times[0]:5.1f}× the copy")


def time_copy(scans, workload, patches):
    rng, shape = np.random.default_rng(), (1, *workload.patch)[-3:]
    outs = [np.ones((workload.batch, *shape), array.dtype) for array in scans[0]]
    corners = rng.integers(np.subtract(workload.volume, shape) + 1, size=(patches, 3)).tolist()
    start = time.process_time()
    for number, corner in enumerate(corners):
        box = tuple(slice(a, a + n) for a, n in zip(corner, shape, strict=True))
        for out, array in zip(outs, scans[number % len(scans)], strict=True):
            out[number % workload.batch] = array[box]
    return (time.process_time() - start) * 1e3 / patches


def cases(folder):
    """Small cases, so that the cost of opening one is as large a share as it can be.

    A start is a new process, from its launch until it has a loader.
    """
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    workload = Workload((40, 48, 48), (32, 32, 32), 4)
    listed = copies(
        write_cases([make_scan(workload.volume, 0)], folder, np.int16)[0], 10_000, folder
    )
    make_loader(listed[:2], workload.patch, False)
    loaders, starts = [], []
    for count in (1000, 10_000):
        table, cache = folder / f"{count}.csv", folder / f"cache{count}"
        rows = (f"{case.images[0].name},{case.label.name}" for case in listed[:count])
        table.write_text("\n".join(["image,label", *rows]))
        start = partial(subprocess.run, [sys.executable, "-c", START, table, cache], check=True)
        build = partial(make_loader, table, workload.patch, cache)
        warm = [partial(seconds, start), partial(seconds, build)]
        starts.append([seconds(start), *medians(warm, 3)])
        loaders.append(build())
    timers = [partial(time_fresh, loader, workload.batch, 8000) for loader in loaders]
    figures = np.column_stack([starts, medians(timers, 3)[:, 0]])
    titles = "cold start, s", "warm start, s", "of which the loader", "CPU ms a patch"
    for title, (few, many) in zip(titles, figures.T, strict=True):
        print(f"{title:20}{few:8.3f} with 1,000 cases,{many:8.3f} with 10,000: {many / few:.2f}×")


def copies(case, count, folder):
    return [
        sl.Case(
            str(n),
            shutil.copy(case.images[0], folder / f"copy{n}.mha"),
            shutil.copy(case.label, folder / f"copy{n}_label.mha"),
        )
        for n in range(count)
    ]


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def memory(folder):
    loader = loader_for(Workload((40, 128, 128), (32, 48, 48), 2), folder, 40)
    dataset, made = loader.dataset(2), 0
    while made < 20_000:  # many passes, as in training
        for _ in dataset:
            made += 1
            if made == 1000 or made % 5000 == 0:
                print(
                    f"after {made:6,} batches: {psutil.Process().memory_info().rss / 2**20:.0f} MiB"
                )


def main():
    parts = {part.__name__: part for part in (threads, volume, copy, cases, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="by default all")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    for name in names:
        print(f"\n{name}")
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
