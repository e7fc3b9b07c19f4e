"""Kernels are compiled while the cases are read."""

import threading

import numpy as np
import pytest

import segloader as sl
from segloader._kernels.jobs import JobQueue, Routine
from segloader.loaders import base
from tests.scans import noise_case


@pytest.mark.parametrize("shape", [(8, 8, 8), (8, 8)])
def test_patches_need_no_routine_that_was_not_warmed_up(tmp_path, monkeypatch, shape):
    asked, finished = {}, threading.Event()
    address, add, pieces = Routine.address, JobQueue.add, base._pieces

    def note(routine, dtype=None):
        asked.setdefault(threading.current_thread().name, set()).add((routine, dtype))

    def all_pieces(*given):
        yield from pieces(*given)
        finished.set()

    def slow_reader(path):
        assert finished.wait(300)

    monkeypatch.setattr(Routine, "address", lambda *given: note(*given) or address(*given))
    monkeypatch.setattr(JobQueue, "add", lambda queue, *job: note(job[0]) or add(queue, *job))
    monkeypatch.setattr(base, "_pieces", all_pieces)
    monkeypatch.setattr(base, "PATIENCE", 0)
    spec, case = sl.PatchSpec(shape, 3, labels="sparse"), noise_case(tmp_path, dtype=np.int16)
    recipe = sl.augment.nnunet(spec)
    loader = sl.TrainLoader([case], spec, augment=recipe, reader=slow_reader, cache=False)
    assert "segloader-compile" not in [thread.name for thread in threading.enumerate()]
    for number in range(60):
        loader[number]
    needed = asked[threading.current_thread().name]
    assert len(needed) >= 12 and needed <= asked["segloader-compile"]
