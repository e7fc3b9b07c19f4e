"""The pages that are asked for ahead are all that a patch needs, and little more."""

import itertools
import mmap
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import segloader as sl
from segloader import augment
from segloader._kernels.storage import paging as kernels
from segloader.loaders import patch_reader as paging
from segloader.loaders.base import reader_of
from tests.files import classes, make_case, noise

SHAPE = (24, 96, 80)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paging")
    return make_case(folder, image=noise((*SHAPE, 2)), label=classes(SHAPE), ending=".mha")


def asked(runs, address, size):
    """Which of `size` bytes from `address` on lie in the runs."""
    marks = np.zeros(size, bool)
    for start, stop in (runs - address).clip(0):
        marks[start:stop] = True
    return marks


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([0, 0.1, 3]))
def test_the_rows_hold_every_neighbour_of_every_point_and_few_others(seed, turn):
    rng, extent, width = np.random.default_rng(seed), (40, 40, 8), 2**15  # each voxel is a page
    size, centre = rng.integers(2, 14, 3), rng.uniform(0, extent)
    steps = Rotation.from_rotvec(rng.uniform(-turn, turn, 3)).as_matrix() * rng.uniform(0.4, 1, 3)
    volumes, edges = np.array([[0, width]]), np.ascontiguousarray(steps * (size - 1))
    runs = kernels.page_runs(volumes, extent, tuple(centre), edges, (1.01,) * 3, width, 0)
    marks = asked(runs // width, 0, np.prod(extent)).reshape(extent)
    points = (np.indices(size).reshape(3, -1).T - (size - 1) / 2) @ steps.T + centre
    read = np.zeros(extent, bool)
    for corner in itertools.product((0, 1), repeat=3):
        read[tuple((np.floor(points).astype(int) + corner).clip(0, np.array(extent) - 1).T)] = True
    assert marks[read].all()
    rows, needed = (one.any(axis=2)[1:-1].sum() for one in (marks, read))
    assert rows <= 1.25 * needed + 8


def unchanged(image, label, rng):
    return image, label


TURNS = [augment.Rotate(40, p=0.7), augment.Scale((0.6, 1.5), p=0.7), augment.Flip()]


@pytest.mark.parametrize(
    ("shape", "options", "steps"),
    [
        ((8, 16, 24), {}, TURNS),
        ((8, 16, 24), {"spacing": (2.2, 1.1, 0.6)}, TURNS),
        ((8, 16, 24), {}, [*TURNS, augment.Elastic(4)]),
        ((4, 8, 8), {"interpolation": "cubic"}, TURNS),
        ((4, 8, 8), {}, [*TURNS, unchanged]),
        ((16, 24), {"context": 1}, TURNS),
    ],
)
def test_no_byte_that_was_not_asked_for_matters(case, monkeypatch, shape, options, steps):
    spec = sl.PatchSpec(shape, 3, labels="sparse", **options)
    loader = sl.TrainLoader([case], spec, augment=augment.Augmentation(image=steps), cache=False)
    reader, shares = reader_of(loader), []
    monkeypatch.setattr(mmap, "PAGESIZE", 16)  # so that no page's edge hides a row that is missed

    def only_asked(array, runs):
        marks = asked(runs, array.ctypes.data, array.nbytes)[:: array.itemsize]
        shares.append(marks.mean())
        spoilt = np.where(marks.reshape(array.shape), array, array.dtype.type(200))
        spoilt.flags.writeable = False
        return spoilt

    class Spoiling(type(reader)):
        def planned(self, number):
            _, voxels, plan = patch = super().planned(number)
            runs = paging.pages_of(voxels, plan, spec, False, gap=0)
            image, label = (only_asked(one, runs) for one in (voxels.image, voxels.label))
            return patch._replace(voxels=replace(voxels, image=image, label=label))

    spoiling = Spoiling(reader.store, spec, reader.engine, reader.planner, reader.outputs)
    assert all(map(np.array_equal, spoiling.read(range(12)), reader.read(range(12))))
    assert np.mean(shares) < 0.25


def test_pages_are_asked_for_only_while_batches_read_from_disk(case, monkeypatch):
    read, calls = itertools.repeat(0), []
    monkeypatch.setattr(paging, "_reading", lambda: (next(read), 0))
    monkeypatch.setattr(paging, "will_need", calls.append)
    monkeypatch.setattr(paging, "_MOST_CREDIT", 3)
    monkeypatch.setattr(paging, "_QUICK", 0)
    spec = sl.PatchSpec((8, 16, 24), 3)
    loader = sl.TrainLoader([case], spec)

    def asks(work):
        calls.clear()
        work()
        return len(calls)

    assert asks(lambda: list(loader)) == 0
    read = itertools.count(0, 2**20)
    assert asks(lambda: list(loader)) == len(loader) - 1
    assert asks(lambda: loader.plan(0)) == 0
    assert asks(lambda: list(sl.TestLoader([case], spec).batches(4, case=case.id))) == 0
    read = itertools.repeat(0)
    assert asks(lambda: list(loader)) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a thread's reading")
def test_a_patch_from_disk_reads_little(tmp_path):
    shape = (48, 256, 256)
    case = make_case(tmp_path, image=noise(shape), label=np.ones(shape, np.uint8), ending=".mha")
    spec = sl.PatchSpec((24, 16, 16), 2)

    def bytes_read(is_on):
        loader = sl.TrainLoader([case], spec, foreground_fraction=0, cache=tmp_path / "cache")
        reader = reader_of(loader)
        with open(reader.store.paths()[0], "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        reader.store.open(0)
        reader.pager.is_on, before = is_on, paging._reading()[0]
        loader[0]
        return paging._reading()[0] - before

    bytes_read(True)  # which loads the kernels
    if (usual := bytes_read(False)) < 2**21:
        pytest.skip("this file system reads nothing round a page, or keeps its files in memory")
    assert bytes_read(True) < usual / 3
