"""The cache never serves voxels that the files and today's code would not give."""

import os
import time

import numpy as np
import pytest
import SimpleITK as sitk

import segloader as sl
from segloader.cache import keys

SPEC = sl.PatchSpec((2, 4, 4), 2, normalize=None)
SECOND = 10**9


class CoarseDisk:
    """A file system whose times move in ticks, on a clock that moves only while someone sleeps."""

    def __init__(self, tick, monkeypatch):
        self.tick, self.written, self.real_stat = tick, {}, os.stat
        self.now = time.time_ns() // (2 * SECOND) * 2 * SECOND + SECOND // 10 + 1000
        monkeypatch.setattr(os, "stat", self.stat)
        monkeypatch.setattr(time, "sleep", self.sleep)
        monkeypatch.setattr(time, "time", lambda: self.now / SECOND)
        monkeypatch.setattr(time, "time_ns", lambda: self.now)

    def sleep(self, seconds):
        self.now += round(seconds * SECOND) + 1000  # a sleep never ends early

    def write(self, path, content):
        path.write_bytes(content)  # in place, so the inode stays
        self.written[self.real_stat(path).st_ino] = self.now // self.tick * self.tick

    def stat(self, *arguments, **options):
        status = self.real_stat(*arguments, **options)
        if (when := self.written.get(status.st_ino)) is None:
            return status
        numbers, named = status.__reduce__()[1]
        for name in ("st_mtime", "st_ctime"):
            named |= {name: when / SECOND, f"{name}_ns": when}
        return os.stat_result((*numbers[:8], when // SECOND, when // SECOND), named)


def scan_of(value, path):
    """Write a scan that holds 0 and this value, and return its bytes."""
    sitk.WriteImage(sitk.GetImageFromArray(np.resize(np.uint8([0, value]), (2, 4, 4))), path)
    return path.read_bytes()


@pytest.fixture
def case(tmp_path):
    scan_of(1, tmp_path / "label.nii")
    scan_of(7, tmp_path / "image.nii")
    return sl.Case("case", [tmp_path / "image.nii"], tmp_path / "label.nii")


def served(case, cache):
    return sl.ValidationLoader([case], SPEC, cache=cache)[0][0].max()


@pytest.mark.parametrize("tick", [2 * SECOND, SECOND, SECOND // 100], ids=["2 s", "1 s", "10 ms"])
def test_a_file_rewritten_within_a_tick_of_the_clock_is_read_again(
    tick, case, tmp_path, monkeypatch
):
    scans = {value: scan_of(value, tmp_path / "draft.nii") for value in (10, 20, 30)}
    disk = CoarseDisk(tick, monkeypatch)
    disk.now -= 60 * SECOND
    disk.write(tmp_path / "label.nii", (tmp_path / "label.nii").read_bytes())
    disk.now += 60 * SECOND
    for value, content in scans.items():
        disk.write(tmp_path / "image.nii", content)
        assert served(case, tmp_path / "cache") == value


def test_another_decoder_makes_an_entry_of_its_own(case, tmp_path, monkeypatch):
    """So it takes no other version's voxels, and two versions can share a folder."""
    cache = tmp_path / "cache"

    def entries():
        assert served(case, cache) == 7
        return {path.name: path.read_bytes() for path in cache.iterdir()}

    before = entries()
    assert len(before) == 1
    assert entries() == before
    with monkeypatch.context() as patch:
        patch.setattr(keys, "DECODER", keys.DECODER + 1)
        after = entries()
    assert len(after) == 2
    assert before.items() < after.items()
    assert entries() == after
