"""Plant known faults, and check what the profiler says against plain clocks.

    python tests/system/check_diagnosis.py [causes] [pipelines] [cores] [baseline]

causes: six loaders, each with one planted cause, feed a Keras model that stands in for a GPU.
`diagnose` must name the cause, and it and `WaitLogger` must be within 0.08 of the share of a plain
`fit` that the model does not need when it is alone. The cold cache takes 4 GB of temporary files.

pipelines: the same for a step that is planted in tf.data, MONAI and TorchIO, and a plain loop.

cores: the throughput that a process on one core predicts for two must be within 20% of a plain
loop's on two. It is the median of three rounds.

baseline: of 20 new processes with the same code, 19 must pass against one baseline. Five with a
planted slowdown of 25% must all fail, and name the step.

It needs Linux, the `bench` extra, and a quiet machine for a quarter of an hour. Exits with 1 if
a limit is missed.
"""

import argparse
import hashlib
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median
from time import perf_counter, thread_time
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "profiling/benchmarks"))
import workloads

import segloader as sl
from segloader import augment, profiling
from segloader.cache.store import Store
from segloader.loaders import planners
from segloader.loaders.base import reader_of
from segloader.loaders.block_reader import BlockReader
from segloader.profiling.meters import usage
from segloader.profiling.report import baseline

DATA = Path(__file__).resolve().parents[2] / "test_data"
BATCH = 2
SECONDS = 1.0  # for `diagnose`
SPAWN = multiprocessing.get_context("spawn")
HEADING = f"{'said':>8}{'truth':>8}{'logged':>8}{'busy':>6}  named"


def hold_the_gil(seconds):
    end = thread_time() + seconds
    while thread_time() < end:
        sum(range(500))


def free_the_gil(seconds, block=bytes(2**21)):
    end = thread_time() + seconds
    while thread_time() < end:
        hashlib.md5(block, usedforsecurity=False)


def planted(work, seconds, every=1):
    """An array step named "planted". It acts on every nth patch, so that its true cost is fixed."""
    calls = itertools.count(1)

    def planted(image, label, rng):
        if next(calls) % every == 0:
            work(seconds)
        return image, label

    return planted


def judged(title, found, truth, limit, step, logged=None):
    named = found.limit == limit and step in (None, found.bottleneck)
    shares = [found.wait_fraction, *([] if logged is None else [logged])]
    met = named and all(abs(share - truth) <= 0.08 for share in shares)
    shown = "" if logged is None else f"{logged:.3f}"
    print(
        f"{title:28}{found.wait_fraction:8.3f}{truth:8.3f}{shown:>8}"
        f"{found.busy:6.0%}  {found.limit}, {found.bottleneck}{'' if met else '  MISSED'}",
        flush=True,
    )
    return met


def stand_in(shape, seconds):
    """A model that leaves the CPU and the GIL free for that long, as one on a GPU does."""
    import keras
    import tensorflow as tf

    class Device(keras.layers.Layer):
        def call(self, x):
            zero = tf.numpy_function(lambda: np.float32(time.sleep(seconds) or 0), [], tf.float32)
            return x[:, 0, 0, 0] + tf.ensure_shape(zero, ())

        def compute_output_shape(self, shape):
            return shape[0], shape[-1]

    model = keras.Sequential([keras.Input(shape), Device(), keras.layers.Dense(1)])
    model.compile("sgd", lambda label, output: output**2, jit_compile=False)
    return model


def fit_seconds(model, dataset, steps, skipped=6):
    """Per step of a plain `fit`, once the batches that were ready at its start are used up."""
    import keras

    ends = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(perf_counter())
    )
    model.fit(dataset, steps_per_epoch=skipped + steps, shuffle=False, verbose=0, callbacks=[clock])
    return (ends[-1] - ends[skipped - 1]) / steps


def check_cause(title, make, device, steps, limit, step, passes=1):
    """`make` gives a new loader in the state that is to be measured."""
    import tensorflow as tf

    starts = itertools.count(0, 55_000)  # new patches, as a disk may have a cache of its own

    def data():
        return make().dataset(BATCH, n_epochs=10_000, start_step=next(starts))

    model = stand_in(make().image_shape, device)
    alone = fit_seconds(model, tf.data.Dataset.from_tensors(next(iter(data()))).repeat(), 20)
    found = profiling.diagnose(make(), model, batch_size=BATCH, seconds=SECONDS)
    took, logged = [], []
    for _ in range(passes):
        took.append(fit_seconds(model, data(), steps))
        options = {"steps_per_epoch": steps + 6, "shuffle": False, "verbose": 0}
        history = model.fit(data(), callbacks=[profiling.WaitLogger()], **options).history
        logged += history["wait_fraction"]
    return judged(title, found, 1 - alone / fmean(took), limit, step, fmean(logged))


def check_causes(folder):
    spec = sl.PatchSpec((32, 48, 48), 3, labels="sparse")

    def loader(*steps):
        recipe = augment.Augmentation(image=[augment.Rotate(30)], array=steps)
        return partial(sl.TrainLoader, DATA / "train.csv", spec, augment=recipe)

    def slow_open(*arguments, opened=Store.open):
        time.sleep(0.05)
        return opened(*arguments)

    print(f"\n{'Planted in our loader':28}{HEADING}")
    causes = [
        ("nothing", loader(), 80, None, None),
        ("a step that frees the GIL", loader(planted(free_the_gil, 0.06)), 60, "CPU", "planted"),
        ("a step that holds it", loader(planted(hold_the_gil, 0.03)), 50, "GIL", "planted"),
        ("a rare long step", loader(planted(free_the_gil, 0.4, 25)), 125, "CPU", "planted"),
        ("a slow file server", loader(), 30, "disk", "open case"),
    ]
    met = True
    for title, make, steps, limit, step in causes:
        slowed = mock.patch.object(Store, "open", slow_open)
        each_batch_opens = mock.patch.object(BlockReader, "_has_tables", False)
        with ExitStack() as stack:
            for patch in (slowed, each_batch_opens) if step == "open case" else ():
                stack.enter_context(patch)
            met &= check_cause(title, make, 0.02, steps, limit, step)

    # So many cases that the plain `fit` meets each only once.
    scans = itertools.repeat(workloads.make_scan((64, 256, 256), 0), 110)
    cases = workloads.write_cases(scans, folder / "cold", np.float32)

    spec = sl.PatchSpec((64, 192, 12), 3, labels="sparse")  # few voxels on many pages
    made = sl.TrainLoader(cases, spec, samples_per_volume=1, cache=folder / "cold cache")
    os.sync()

    def cold():
        store = reader_of(made).store
        store._maps.clear()  # pages stay while a map holds them
        for path in store.paths().values():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return made

    return met & check_cause("a cold cache", cold, 0.003, 44, "disk", "read from disk", passes=3)


def in_tf_data(work):
    import tensorflow as tf

    def planted(image):
        work()
        return image

    zeros = tf.data.Dataset.from_tensors(np.zeros((32, 48, 48), np.float32))
    images = profiling.Pipeline(zeros).repeat()
    images = images.map(lambda image: image + tf.random.normal(image.shape))
    images = images.map(
        lambda image: tf.numpy_function(planted, [image], tf.float32), name="planted"
    )
    return images.map(lambda image: tf.reverse(image, [0])).batch(BATCH).prefetch(2)


def in_monai(work, workers):
    import torch
    from monai import data, transforms

    def planted(item):
        work()
        return item

    steps = [transforms.RandFlipd("x", 0.5), planted, transforms.RandGaussianNoised("x", 1)]
    dataset = data.Dataset([{"x": torch.rand(1, 32, 48, 48)}] * 4096, transforms.Compose(steps))
    return data.DataLoader(dataset, batch_size=BATCH, num_workers=workers)


def in_torchio(work, workers):
    import torch
    import torchio as tio

    def planted(image):
        work()
        return image

    subjects = [tio.Subject(x=tio.ScalarImage(tensor=torch.rand(1, 32, 48, 48)))] * 4096
    compose = tio.Compose([tio.RandomFlip(), tio.Lambda(planted), tio.RandomNoise()])
    dataset = tio.SubjectsDataset(subjects, compose)
    return tio.SubjectsLoader(dataset, batch_size=BATCH, num_workers=workers)


def loop_seconds(batches, device, steps, skipped=8):
    ends = []
    for _ in itertools.islice(batches, skipped + steps):
        if device:
            time.sleep(device)
        ends.append(perf_counter())
    return (ends[-1] - ends[skipped - 1]) / steps


def check_pipelines(folder):
    free, hold = partial(free_the_gil, 0.025), partial(hold_the_gil, 0.025)
    pipelines = [  # a worker's GIL is its own, so there the limit is the CPU
        ("tf.data, frees the GIL", in_tf_data(free), "CPU"),
        ("tf.data, holds it", in_tf_data(hold), "GIL"),
        ("MONAI, frees it, no workers", in_monai(free, 0), "CPU"),
        ("MONAI, holds it, 2 workers", in_monai(hold, 2), "CPU"),
        ("TorchIO, frees it, 1 worker", in_torchio(free, 1), "CPU"),
        ("TorchIO, holds it, none", in_torchio(hold, 0), "GIL"),
    ]
    print(f"\n{'Planted in others':28}{HEADING}")
    met, device = True, 0.02
    for title, pipeline, limit in pipelines:
        found = profiling.diagnose(pipeline, device, seconds=SECONDS)
        plain = pipeline.dataset if isinstance(pipeline, profiling.Pipeline) else pipeline
        met &= judged(title, found, 1 - device / loop_seconds(plain, device, 40), limit, "planted")
    return met


@cache
def scaling_loader(folder, flat, holds):
    workload = workloads.SLICES if flat else workloads.VOLUMES
    cases = sl.read_cases(folder / f"{flat}.csv")
    extra = [planted(hold_the_gil, holds)] if holds else []
    recipe = replace(workloads.RECIPE, array=[*workloads.RECIPE.array, *extra])
    return workloads.make_loader(cases, workload.patch, folder / "cache", recipe), workload.batch


def predicted_for_two(*which):
    assert len(os.sched_getaffinity(0)) == 1
    loader, batch = scaling_loader(*which)
    return profiling.diagnose(loader, 0, batch_size=batch, seconds=0.6).scaling["batches/s"][2]


def measured_on_two(*which):
    assert len(os.sched_getaffinity(0)) == 2
    loader, batch = scaling_loader(*which)
    dataset = loader.batches(batch, n_epochs=10_000, read_threads=2)
    steps = round(2 / loop_seconds(dataset, 0, 10))  # the machine's speed wavers within a second
    return 1 / loop_seconds(dataset, 0, max(steps, 100))


def check_cores(folder):
    for flat, workload in enumerate([workloads.VOLUMES, workloads.SLICES]):
        scans = [workloads.make_scan(workload.volume, seed) for seed in range(2)]
        cases = workloads.write_cases(scans, folder / str(flat), np.int16)
        rows = "".join(f"{case.id},{case.images[0]},{case.label}\n" for case in cases)
        (folder / f"{flat}.csv").write_text("id,image,label\n" + rows)
    cores, met = sorted(os.sched_getaffinity(0)), True
    one, two = (ProcessPoolExecutor(1, SPAWN, os.sched_setaffinity, (0, cores[:n])) for n in (1, 2))
    print(f"\n{'Batches/s on two cores':28}{'said':>8}{'truth':>8}{'apart':>8}  in each round")
    with one, two:
        for title, *which in [("3D", 0, 0), ("2D", 1, 0), ("3D, a step holds the GIL", 0, 0.012)]:
            turns = [(one, predicted_for_two), (two, measured_on_two)] * 3
            rates = [pool.submit(run, folder, *which).result() for pool, run in turns]
            said, truth = rates[::2], rates[1::2]
            apart = np.divide(said, truth) - 1
            met &= abs(median(apart)) <= 0.2
            each = " ".join(f"{share:+.0%}" for share in apart)
            print(f"{title:28}{median(said):8.1f}{median(truth):8.1f}{median(apart):+8.0%}  {each}")
    return met


def baseline_run(folder, before, slowdown=0.0):
    """What `segloader profile --baseline` does, on its six loaders, without its other tables."""
    loaders = {}
    for spec in (
        sl.PatchSpec((64,) * 3, 3, spacing=(0.5,) * 3),
        sl.PatchSpec((256,) * 2, 3, spacing=(0.125,) * 2),
    ):
        cases, dim = DATA / "train.csv", f"{spec.ndim}D"
        loaders[f"train-{dim}"] = sl.TrainLoader(cases, spec, augment=augment.nnunet(spec))
        loaders[f"validation-{dim}"] = sl.ValidationLoader(cases, spec)
        loaders[f"test-{dim}"] = sl.TestLoader(cases, spec)
    if slowdown:
        slow_down(loaders["train-3D"], slowdown)
    return baseline.update(folder, loaders, BATCH, 1.0, before and baseline.load(before))


def slow_down(loader, share):
    """Add to the step "keep foreground" a fixed amount of work: that share of a 3D patch's."""

    def cpu_seconds(work):
        start = thread_time()
        work()
        return thread_time() - start

    def patches():
        for first in range(0, 24, BATCH):
            reader_of(loader).read(range(first, first + BATCH))

    ratios = [cpu_seconds(patches) / cpu_seconds(lambda: sum(range(10**6))) for _ in range(8)]
    count, holding = round(share * median(ratios[1:]) / 24 * 10**6), planners.holding_foreground

    def slowed(plan, *more):
        patches = len(plan.case) if more else 1  # a whole block is planned at once
        sum(range(count * patches * (len(plan.shape) == 3)))
        return holding(plan, *more)

    planners.holding_foreground = slowed


def check_baseline(folder):
    with ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as pool:
        pool.submit(baseline_run, before := folder / "before", None).result()
        passed = caught = 0
        for slowdown in [0, 0, 0, 0, 0.25] * 5:
            lines, status = pool.submit(baseline_run, folder / "after", before, slowdown).result()
            passed += not slowdown and status == baseline.PASSED
            named = any("train-3D" in line and "keep foreground" in line for line in lines)
            caught += bool(slowdown) and status == baseline.SLOWER and named
            print(
                f"{'train-3D 25% slower' if slowdown else 'the same code':22}{lines[0]}", flush=True
            )
    print(f"{passed} of 20 runs passed, and {caught} of 5 slowdowns were caught and named.")
    return passed >= 19 and caught == 5


def main() -> int:
    checks = {
        "causes": check_causes,
        "pipelines": check_pipelines,
        "cores": check_cores,
        "baseline": check_baseline,
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(checks))
    names = parser.parse_args().checks or list(checks)
    if not set(names) <= set(checks):
        parser.error(f"the checks are {', '.join(checks)}")
    others = usage.MachineLoad()
    with tempfile.TemporaryDirectory() as folder:
        missed = [name for name in names if not checks[name](Path(folder))]
    print(f"\nOther programs took {others.share():.0%} of the cores.")
    print(f"Missed: {', '.join(missed)}" if missed else "All limits are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
