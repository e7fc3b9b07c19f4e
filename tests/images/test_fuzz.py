"""Seeded damage to everything that is parsed: a right result or a DataError, and nothing else.

SEGLOADER_FUZZ sets the number of rounds.
"""

import csv
import json
import os
import random
import time
import warnings

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from segloader import DataError, DataWarning
from segloader.cache.store import Store
from segloader.images.formats.nrrd import write_segmentation
from segloader.images.grid import Grid
from segloader.images.reading import read_scan
from segloader.images.scan import Segment, Source
from segloader.io import Case, load_case, read_cases, read_image
from tests.files import classes, make_case, noise, save, write_series

ROUNDS = int(os.environ.get("SEGLOADER_FUZZ", 100))
WORDS = [
    b"0",
    b"-1",
    b"nan",
    b"1e99",
    b"99999999999",
    b"\xff\xff\xff\x7f",
    b"\0",
    b"\n",
    b'"',
    b",",
]
pytestmark = pytest.mark.filterwarnings("ignore")


def mutations(data, span=None, rounds=ROUNDS):
    rng = random.Random(0)
    for _ in range(rounds):
        changed, at = bytearray(data), rng.randrange(span or len(data))
        word = rng.choice(WORDS)
        match rng.randrange(6):
            case 0:
                del changed[at:]
            case 1:
                del changed[at : at + rng.randrange(1, 9)]
            case 2:
                changed[at:at] = word
            case 3:
                changed[at : at + len(word)] = word
            case _:
                changed[at] ^= 1 << rng.randrange(8)
        yield bytes(changed)


def outcome(function, *arguments):
    """The result, or None if it was refused; and whether there was a warning."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            return function(*arguments), any(w.category is DataWarning for w in caught)
        except DataError as error:
            assert "did not foresee" not in str(error)
            return None, False


@pytest.mark.parametrize("ending", [".nii.gz", ".mha", ".nrrd", ".png"])
def test_files_with_a_checksum_keep_their_voxels(tmp_path, ending):
    array = noise((7, 9), np.uint8) if ending == ".png" else noise()
    path, refused = save(array, tmp_path / f"x{ending}", True), 0
    for data in mutations(path.read_bytes()):
        path.write_bytes(data)
        image, warned = outcome(read_image, path)
        refused += image is None
        if image is not None and not warned:
            np.testing.assert_array_equal(sitk.GetArrayFromImage(image), array, err_msg=ascii(data))
    assert refused > ROUNDS / 3


@pytest.mark.parametrize("ending", [".nii", ".mhd", ".nhdr", ".jpg", ".tif", "dicom", "rle"])
def test_damaged_headers_give_a_sound_volume_or_an_error(tmp_path, ending):
    if ending in ("dicom", "rle"):
        (path,) = write_series(tmp_path, noise((1, 3, 4)), rle=ending == "rle")
    else:
        path = save(
            noise((7, 9) if ending == ".jpg" else (2, 3, 4), np.uint8), tmp_path / f"x{ending}"
        )
    refused = 0
    load_case(Case("a", path))
    for data in mutations(path.read_bytes()):
        path.write_bytes(data)
        volume, _ = outcome(load_case, Case("a", path))
        refused += volume is None
        if volume is not None:
            assert np.isfinite([*volume.origin, *volume.spacing, volume.image.max()]).all()
            assert min(volume.spacing) > 0 and abs(np.linalg.det(volume.direction)) > 0.01
    assert 0 < refused < ROUNDS


def _layers(path):
    segments = [Segment(1, "a"), Segment(2, "b", layer=1)]
    write_segmentation(classes((2, 2, 3, 4)), Grid((2, 3, 4)), segments, path)


def _stack(**how):
    metadata = {"axes": "ZCYX", "unit": "um", "spacing": 2, "PhysicalSizeX": 0.5}
    metadata["PhysicalSizeZ"] = 2
    return lambda path: tifffile.imwrite(
        path, noise((2, 2, 3, 5), np.uint8), resolution=(2, 3), metadata=metadata, **how
    )


def _picture(path):
    picture = Image.fromarray(classes((7, 9)))
    picture.putpalette([0, 0, 0, 200, 9, 9, 9, 200, 9])
    picture.save(path)


MAKERS = {
    "x.seg.nrrd": _layers,
    "text.nrrd": lambda path: nrrd.write(str(path), noise((2, 3, 4)), {"encoding": "ascii"}),
    "imagej.tif": _stack(imagej=True),
    "ome.tif": _stack(ome=True),
    "shaped.tif": _stack(ome=False, compression="zlib", tile=(16, 16)),
    "wide.tif": lambda path: tifffile.imwrite(path, noise((2, 3, 5), np.float64)),
    "palette.tif": _picture,
    "x.gif": _picture,
    "x.bmp": _picture,
    "x.mgh": lambda path: nib.MGHImage(noise((2, 3, 4)), np.eye(4)).to_filename(path),
    "x.npy": lambda path: np.save(path, noise((2, 3, 4))),
    "x.npz": lambda path: np.savez(path, image=noise((2, 3, 4)), spacing=[3, 2, 1]),
    "x.json": lambda path: path.write_text('{"spacing": [2.0, 0.5, 0.25]}'),
}


@pytest.mark.parametrize("name", MAKERS)
def test_damaged_labels_and_arrays_give_a_sound_scan_or_an_error(tmp_path, monkeypatch, name):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # a side file's stamp waits for the clock
    MAKERS[name](path := tmp_path / name)
    listed = save(noise(), tmp_path / "x.tif") if name == "x.json" else path
    read_scan(Source(listed))
    refused = 0
    for round_, data in enumerate(mutations(path.read_bytes())):
        path.write_bytes(data)
        scan, _ = outcome(read_scan, Source(listed, 2**22, is_label=round_ % 2 == 0))
        refused += scan is None
        if scan is not None:
            assert scan.voxels.shape[1:] == scan.grid.shape and scan.voxels.size
            assert np.isfinite(scan.grid.affine).all() and min(scan.grid.spacing) > 0
            assert all(one.layer < len(scan.voxels) for one in scan.segments)
    assert 0 < refused < ROUNDS


def test_cache_entries(tmp_path):
    case, cache = make_case(tmp_path), tmp_path / "cache"
    summaries = Store([case], cache=cache).summaries
    (path,) = cache.iterdir()
    whole, status = path.read_bytes(), path.stat()
    header = int.from_bytes(whole[:8], "little")
    for span in (header, None):
        for data in mutations(whole, span, ROUNDS // 2):
            path.write_bytes(data)
            if span:  # the header is checked even under an unbroken seal
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            try:
                store = Store([case], cache=cache)
            except DataError as error:
                assert "Upgrade" in str(error)
                continue
            assert store.summaries == summaries
            np.testing.assert_array_equal(store.open(0).image[0], noise())
            np.testing.assert_array_equal(store.open(0).label, classes())


def test_damage_to_one_row_of_a_list_spares_the_others(tmp_path):
    head, row, tail = b"id,image,label,age\n", b'b,"im/b.nii",lb/b.nii,7', b"\nc,c.nii,d.nii,8\n"
    (path := tmp_path / "cases.csv").write_bytes(head + row + tail)
    last = read_cases(path)[-1]
    for data in mutations(row, rounds=ROUNDS * 2):
        path.write_bytes(head + data + tail)
        cases, _ = outcome(read_cases, path)
        assert cases is None or cases[-1] == last, data


@pytest.mark.parametrize("name", ["cases.csv", "dataset.json"])
def test_damaged_lists(tmp_path, name):
    described = {"modality": {"0": "CT"}, "training": [{"image": "a.nii", "label": "b.nii"}]}
    text = (
        "id;image_1;image_2;seg\na;1.nii;2.nii;b.nii\n" if "csv" in name else json.dumps(described)
    )
    for encoding in ("utf-8", "utf-16"):
        for data in mutations(text.encode(encoding)):
            (tmp_path / name).write_bytes(data)
            cases, _ = outcome(read_cases, tmp_path / name)
            assert cases is None or all(case.id and case.images for case in cases)


CELLS = st.text("aZ0é ,;|\"'#.-_=", min_size=1, max_size=8).map(lambda text: f"x{text}y")


@given(
    st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=4, unique_by=lambda row: row[0]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, separator, encoding):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with open(path, "w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=separator).writerows([("id", "image", "note"), *rows])
    assert [(c.id, c.images[0].name, c.columns["note"]) for c in read_cases(path)] == rows
