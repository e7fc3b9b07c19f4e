"""Files appear whole or not at all, and drafts do not stay."""

import os
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk

from segloader._core.files import CLAIM, drafted
from segloader.images.formats import WRITTEN, nifti, nrrd, tiff
from segloader.images.grid import Grid
from segloader.images.scan import Segment
from segloader.io import read_image, write_image
from tests.files import as_image, assert_same, classes, noise

VALUES, GRID = noise((3, 30, 40), np.uint8), Grid((3, 30, 40), (3, 2, 1))
WRITERS = {
    **{f"x{end}": lambda path: write_image(as_image(VALUES[0]), path) for end in WRITTEN},
    **{f"tiny{e}": lambda p: write_image(as_image(classes((2, 2))), p) for e in (".mhd", ".nhdr")},
    "stack.tif": lambda path: write_image(GRID.to_image(VALUES), path),
    "plain.tif": lambda path: tiff.write_array(VALUES, Grid(VALUES.shape), path),
    "array.nii.gz": lambda path: nifti.write_array(VALUES.T, GRID, path),
    "array.nrrd": lambda path: nrrd.write_array(VALUES, GRID, path),
    "array.nhdr": lambda path: nrrd.write_array(VALUES, GRID, path),
    "x.seg.nrrd": lambda path: nrrd.write_segmentation(VALUES, GRID, [Segment(1)], path),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", WRITERS)
def test_a_disk_that_fills_leaves_the_old_file(tmp_path, name):
    resource = pytest.importorskip("resource")
    WRITERS[name](tmp_path / name)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    size = max(map(len, before.values()))
    for room in (0, 5, size // 2, size - 40, size - 9, size - 1):
        if room == size - 1 and name.startswith("tiny"):  # the draft names a longer file
            continue
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match=name):
                WRITERS[name](tmp_path / name)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert contents(tmp_path) == before


@pytest.mark.parametrize("spacing", [(1, 1), (0.5, 0.25), (25.4 / 300, 25.4 / 72)])
@pytest.mark.parametrize("shape", [(30, 40), (30, 40, 3)])
def test_a_jpeg_keeps_its_spacing_and_nearly_its_pixels(tmp_path, shape, spacing):
    image = sitk.GetImageFromArray(noise(shape, np.uint8), isVector=len(shape) == 3)
    image.SetSpacing(spacing)
    write_image(image, tmp_path / "x.jpg")
    written = sitk.ReadImage(tmp_path / "x.jpg")
    assert written.GetSpacing() == pytest.approx(spacing)
    assert np.abs(sitk.GetArrayFromImage(written) - noise(shape)).mean() < 4


@pytest.mark.parametrize("ending", [".mhd", ".nhdr"])
def test_names_that_are_not_utf_8_keep_their_own_voxels(tmp_path, ending):
    paths = [tmp_path / (os.fsdecode(name) + ending) for name in (b"m\xfcller", b"m\xf6ller")]
    for seed, path in enumerate(paths):
        write_image(as_image(noise(seed=seed)), path)
    for seed, path in enumerate(paths):
        assert_same(read_image(path), as_image(noise(seed=seed)))


@pytest.mark.skipif(os.name == "nt", reason="Windows goes by a draft's age alone")
def test_a_draft_stays_while_its_writer_lives_and_no_longer(tmp_path):
    code = (
        "import pathlib, sys; from segloader._core.files import drafted\n"
        "with drafted(pathlib.Path(sys.argv[1])) as draft: draft.touch(); print(); input()"
    )
    command = [sys.executable, "-uc", code, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        (folder,) = tmp_path.iterdir()
        for path in (*folder.iterdir(), folder):
            os.utime(path, (0, 0))
        write_image(as_image(noise()), tmp_path / "x.nii")
        assert (folder / "draft").exists()
        os.utime(folder)
        writer.kill()
    write_image(as_image(noise()), tmp_path / "x.nii")
    assert os.listdir(tmp_path) == ["x.nii"]


@pytest.mark.parametrize("claim", [None, b"another machine\n"])
def test_other_drafts_go_by_their_age(tmp_path, claim):
    (folder := tmp_path / ".writing-0123456789ab").mkdir()
    (folder / "draft").touch()
    if claim:
        (folder / CLAIM).write_bytes(claim)
    for is_old in (False, True):
        for path in (*folder.iterdir(), folder) if is_old else ():
            os.utime(path, (0, 0))
        with drafted(tmp_path / "a") as first, drafted(tmp_path / "b") as second:
            first.touch()
            second.touch()
        assert folder.exists() != is_old
