"""What Windows does differently, simulated."""

import os
import sys
import types
from pathlib import Path

import pytest

from segloader._core import files
from segloader.cache.eviction import Lease
from segloader.images.formats import itk_writer
from segloader.inference import prediction_files
from segloader.io import Case, read_image, write_image
from tests.files import as_image, assert_same, noise


def refuse(*_, **__):
    raise PermissionError(13, "Access is denied")


@pytest.mark.parametrize("ntfs", [True, False])
def test_stamps_take_the_change_time_and_not_that_of_creation(tmp_path, monkeypatch, ntfs):
    (path := tmp_path / "a").write_bytes(b"a")
    os.utime(path, ns=(0, later := 4 * 10**18))

    def information(handle, kind, info, size):
        assert (kind, size) == (0, 40)
        info[3] = 132_223_104 * 10**9 * ntfs  # the start of 2020
        return 1

    kernel = types.SimpleNamespace(GetFileInformationByHandleEx=information)
    monkeypatch.setattr(files, "WINDOWS", True)
    monkeypatch.setattr(files, "_kernel32", lambda: kernel)
    monkeypatch.setitem(sys.modules, "msvcrt", types.SimpleNamespace(get_osfhandle=int))
    assert int(files.stamp(path).split()[2]) == (1_577_836_800 * 10**9 if ntfs else later)


def test_a_file_that_is_open_for_a_moment_is_replaced(tmp_path, monkeypatch):
    attempts = iter([refuse, os.replace])
    monkeypatch.setattr(files, "WINDOWS", True)
    monkeypatch.setattr(os, "replace", lambda *names: next(attempts)(*names))
    with files.drafted(tmp_path / "a") as draft:
        draft.write_text("new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_eviction_passes_over_a_mapped_entry(tmp_path, monkeypatch):
    paths = [tmp_path / f"segloader-{digit * 32}.safetensors" for digit in "123"]
    for age, path in enumerate(paths):
        path.write_bytes(bytes(100))
        os.utime(path, (age, age))
    monkeypatch.setenv("SEGLOADER_CACHE_LIMIT", "300")
    monkeypatch.setattr("segloader.cache.eviction.remove_outdated", lambda *_: 0)
    monkeypatch.setattr(Path, "unlink", lambda p, **_: (refuse if p == paths[0] else os.unlink)(p))
    Lease(tmp_path).reserve("new", 100)
    assert [path.exists() for path in paths] == [True, False, True]


@pytest.mark.parametrize("ending", [".nii.gz", ".mhd"])
def test_names_beyond_ascii_need_no_links(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(itk_writer, "WINDOWS", True)
    monkeypatch.setattr(os, "symlink", refuse)
    write_image(as_image(noise()), path := tmp_path / "Müller" / f"a{ending}")
    assert_same(read_image(path), as_image(noise()))


def test_no_prediction_is_named_after_a_device(monkeypatch):
    monkeypatch.setattr(prediction_files, "WINDOWS", True)
    names = [prediction_files.stem(Case(name, "a.nii")) for name in ("con", "COM1.b", "control")]
    assert names == ["%63on", "%43OM1.b", "control"]
