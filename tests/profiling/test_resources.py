"""The CPU, the GIL and the disk are told apart."""

import os
import resource
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import SimpleITK as sitk

import segloader as sl
from segloader import profiling
from segloader.cache.store import Store
from segloader.loaders import patch_reader as paging
from segloader.loaders.base import reader_of
from segloader.profiling.diagnosis.verdict import Cost
from segloader.profiling.meters import stopwatch, usage
from segloader.profiling.sources import cold
from tests.files import classes, make_case, noise
from tests.profiling.helpers import crunch, linux, nap, spin, train_loader

pytestmark = linux
REAL_SHARE = usage.MachineLoad.share


def test_each_step_has_its_own_cpu_time_gil_time_and_waiting():
    def holds(image, label, rng):
        spin(0.02)
        return image, label

    def frees(image, label, rng):
        crunch(0.02)
        return image, label

    steps = profiling.time_steps(train_loader(holds, frees, nap), batch_size=1, batches=6)
    steps = steps.droplevel([0, 1, 2]).loc[["holds", "frees", "nap"]]
    assert steps["cpu"].tolist() == pytest.approx([0.02, 0.022, 0], abs=0.005)
    assert (steps["gil"] > 0.01).tolist() == [True, False, False]
    assert steps.loc["nap", "waiting"] > 0.015 > steps.loc["frees", "waiting"]


def test_a_slow_look_at_a_file_is_the_disks(train, monkeypatch):
    opened = Store.at_hand  # a block of patches opens each case once
    monkeypatch.setattr(Store, "at_hand", lambda *given: (time.sleep(0.1), opened(*given))[1])
    steps = profiling.time_steps(train, batch_size=2, batches=3).droplevel([0, 1])
    assert steps.index[0] == ("load file", "open case")
    assert Cost.of(steps).limit(0.02) == "disk"


def test_a_cache_on_disk_is_read_in_every_pass_and_charged_to_loading(tmp_path, monkeypatch):
    # Brief laps that never wait skip the system's counters, and a quick disk gives such laps.
    monkeypatch.setattr(usage, "_LONG", 0)
    cases, shape = [], (32, 128, 128)
    for name in "ab":
        cases.append(sl.Case(name, [tmp_path / f"{name}.mha"]))
        voxels = np.random.default_rng(0).random(shape, np.float32)
        sitk.WriteImage(sitk.GetImageFromArray(voxels), cases[-1].images[0])
    loader = sl.TestLoader(cases, sl.PatchSpec(shape, 2), cache=tmp_path / "cache")
    options = {"batch_size": 1, "read_threads": 1, "batches": 4}
    assert cold.as_found(loader) is loader
    for path in (tmp_path / "cache").glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cold.as_found(loader) is loader:
        pytest.skip("this file system keeps its files in memory")
    assert profiling.time_loaders(loader, **options)["read MiB"].item() > 1.9

    expected = next(iter(loader.dataset(1, case="b")))
    assert np.array_equal(next(iter(cold.as_found(loader, True).dataset(1, case="b"))), expected)
    steps = profiling.time_steps(loader, cold=True, **options).droplevel([0, 1])
    assert steps.loc[("load file", "read from disk"), "batches"] == 4
    assert steps.index[steps["disk"] > 0].tolist() == [("load file", "read from disk")]
    with pytest.raises(ValueError, match="cache on disk"):
        profiling.time_loaders(train_loader(cache=False), batch_size=1, cold=True)


def test_only_other_programs_make_a_machine_busy(monkeypatch):
    """Others take a quarter of our one core and all of another; we and a worker take half."""
    now = [0.0]

    def cores(percpu):
        return [SimpleNamespace(user=n * now[0], nice=0, system=0, steal=0) for n in (0.75, 1)]

    monkeypatch.setattr(usage, "perf_counter", lambda: now[0])
    monkeypatch.setattr(usage, "sleep", lambda seconds: now.insert(0, now[0] + seconds))
    monkeypatch.setattr(usage, "usable_cores", lambda: 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setattr(psutil, "cpu_times", cores)
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (now[0] / 4, 0, 0, 0))
    monkeypatch.setattr(psutil.Process, "children", lambda self, recursive: [self])
    load = usage.MachineLoad()
    now[0] = 0.01
    assert np.isnan(REAL_SHARE(load))
    assert REAL_SHARE(load, patient=True) == pytest.approx(0.25)


@pytest.mark.parametrize("read", [0, 4096])
def test_waiting_for_pages_that_were_asked_for_is_the_disks(read):
    def mark(stage, step, cpu, waiting, read=0):
        return (
            stage,
            step,
            (0, cpu + waiting, cpu, 0, waiting, (cpu + waiting) * bool(read), read, 0),
        )

    marks = [
        mark("load file", paging.ASK, 1, 0, read),
        stopwatch.QUEUED,
        mark("augment img.", "interpolate", 2, 0),
        mark("augment np", "nap", 0, 4),
        mark("ran", [(None, 24)], 8, 16),
        mark("conv. img.", "clean up", 0, 0),
    ]
    seconds = Counter()
    for _, step, used in stopwatch.laps_of(marks):
        seconds[step] += used.seconds
    own = {"read from disk": 17, "interpolate": 10} if read else {"open case": 1, "interpolate": 26}
    assert +seconds == {**own, "nap": 4}


def test_every_training_batch_of_a_cold_run_reads_its_case(tmp_path):
    shape = (16, 128, 128)
    case = make_case(tmp_path, image=noise(shape), label=classes(shape), ending=".mha")
    loader = sl.TrainLoader([case], sl.PatchSpec(shape, 3), cache=tmp_path / "cache")
    reader, read = reader_of(cold.as_found(loader, cold=True)), []
    for number in range(4):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        reader.read([number])
        read.append((resource.getrusage(resource.RUSAGE_THREAD).ru_inblock - before) * 512)
    if not read[0]:
        pytest.skip("this file system keeps its files in memory")
    assert min(read) >= 3 * np.prod(shape)
