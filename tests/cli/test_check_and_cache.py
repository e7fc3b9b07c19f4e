import csv
import os

import numpy as np
import pytest
import SimpleITK as sitk

from segloader import DataError, PatchSpec
from segloader.cache.store import Store
from segloader.cli import cache, check, main
from segloader.io import Case, read_cases
from tests.files import as_image, classes, flip_bit, make_case, noise, save, write_list


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_check_describes_a_sound_list_and_marks_outliers(tmp_path, run):
    cases = [make_case(tmp_path, f"c{n}", n) for n in range(6)]
    cases.append(make_case(tmp_path, "thick", 6, spacing=(0.7, 0.9, 8)))
    cases.append(make_case(tmp_path, "bright", 7, noise(seed=7) + 1000))
    status, out = run(check, write_list(tmp_path / "a.csv", cases), "-o", tmp_path / "out.csv")
    assert status == 0 and out.endswith("0 errors, 0 warnings, 2 outliers\n")
    assert "thick   spacing_z is 8 (median 2)" in out and "bright  mean_0 is" in out
    assert ["spacing_z", "2", "2", "8", "8"] in [line.split() for line in out.splitlines()]
    first = table(tmp_path / "out.csv")[0]
    assert float(first["mean_0"]) == pytest.approx(noise().mean())
    assert float(first["share_2"]) == pytest.approx((classes() == 2).mean())


def test_check_reports_everything_in_one_pass(tmp_path, run):
    cases = [make_case(tmp_path, f"c{n}", n) for n in range(3)]
    cases[0].images[0].unlink()
    save(classes() * 7, cases[1].label)
    save(classes() * 0, cases[2].label)
    listed = write_list(tmp_path / "a.csv", cases)
    status, out = run(check, tmp_path / "gone.csv", listed, "--num-classes", 3)
    assert status == 1 and "3 errors, 1 warning" in out
    for text in (
        "gone.csv does not",
        "c0.nii.gz does not",
        "holds the values 7 and 14",
        "c2_label.nii.gz is empty",
    ):
        assert text in out
    with pytest.raises(DataError, match="one of the inputs"):
        run(check, listed, "-o", listed)


def test_check_takes_classes_from_a_spec(tmp_path, run):
    listed = write_list(tmp_path / "a.csv", [make_case(tmp_path, label=classes() * 7)])
    for status, label_map in enumerate([{7: 1, 14: 2}, {7: 1}]):
        PatchSpec((4, 4), 3, label_map=label_map).save(tmp_path / "spec.json")
        assert run(check, listed, "--spec", tmp_path / "spec.json")[0] == status


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        (["Image_T1", "image_t2"], "0 warnings"),
        (["image_t2", "image_t1"], "has the channels t2 and t1, but"),
        (["image"], "has 1 channel, but"),
    ],
)
def test_check_compares_the_channels_of_lists(tmp_path, run, columns, warning):
    for n, (name, header) in enumerate([("a", ["image_t1", "image_t2"]), ("b", columns)]):
        files = [save(noise(seed=2 * n + c), tmp_path / f"{name}{c}.nii") for c in (0, 1)]
        row = ",".join(path.name for path in files[: len(header)])
        (tmp_path / f"{name}.csv").write_text(f"{','.join(header)}\n{row}\n")
    assert warning in run(check, tmp_path / "a.csv", tmp_path / "b.csv")[1]


def test_flags_cannot_be_abbreviated(capsys):
    with pytest.raises(SystemExit):
        main(["check", "a.csv", "--no-c"])
    assert "unrecognized arguments: --no-c" in capsys.readouterr().err


def test_check_finds_a_scan_in_two_lists_whatever_its_format(tmp_path, run, monkeypatch):
    monkeypatch.setenv("SEGLOADER_CACHE", str(tmp_path / "cache"))
    first = make_case(tmp_path)
    copy = sitk.DICOMOrient(as_image(noise().astype(np.float32)), "SAR")
    copy = Case("copy", save(copy, tmp_path / "copy.mha"), first.label)
    shuffled = make_case(tmp_path, "shuffled", image=np.roll(noise(), 1))
    lists = (
        write_list(tmp_path / "a.csv", [first]),
        write_list(tmp_path / "b.csv", [copy, shuffled]),
    )
    status, out = run(check, *lists, "--no-cache")
    assert status == 1 and "copy  is the same scan as a in a.csv" in out
    assert "1 error," in out and not (tmp_path / "cache").exists()


def test_text_stays_text_in_a_spreadsheet(tmp_path, run):
    case = make_case(tmp_path)
    risky, safe = ["=1+1", "+a", "-a", "@a", "007", "1e5", "3-4", "MAR1"], ["12", "Müller"]
    cases = [Case(name, case.images, case.label) for name in risky + safe]
    run(check, write_list(tmp_path / "a.csv", cases), "-o", tmp_path / "out.csv")
    assert [row["id"] for row in table(tmp_path / "out.csv")] == [f"'{n}" for n in risky] + safe


def test_cache_show_verify_and_clear(tmp_path, run):
    folder = tmp_path / "cache"
    assert "entries     0" in run(cache, "--folder", folder)[1]
    Store([make_case(tmp_path, f"c{n}", n) for n in range(3)], cache=folder)
    entry = min(folder.iterdir())
    theirs = {folder / "model.safetensors", folder / f"segloader-{'0' * 32}.safetensors"}
    min(theirs).write_text("mine")
    max(theirs).symlink_to(min(theirs))
    assert "entries     3" in run(cache, "show", "--folder", folder)[1]
    assert run(cache, "verify", "--folder", folder) == (0, "3 sound, 0 damaged\n")
    before = entry.stat()
    flip_bit(entry, -5)
    os.utime(entry, ns=(before.st_atime_ns, before.st_mtime_ns))  # as a failing disk would
    status, out = run(cache, "verify", "--folder", folder)
    assert status == 1 and "2 sound, 1 damaged" in out and not entry.exists()
    assert "removed 2 files" in run(cache, "clear", "--folder", folder)[1]
    assert set(folder.iterdir()) == theirs


def test_check_writes_a_folders_list_for_editing(tmp_path, run):
    (folder := tmp_path / "data").mkdir()
    cases = [make_case(folder, name, seed) for seed, name in enumerate("abc")]
    listed = tmp_path / "cases.csv"
    for _ in range(2):
        assert run(check, folder, "--write-list", listed)[0] == 0
    assert read_cases(listed) == cases
    cases[1].label.rename(folder / "typo_label.nii.gz")
    with pytest.raises(DataError, match="exists already"):
        run(check, folder, "--write-list", listed)
    listed.unlink()
    status, out = run(check, folder, "--write-list", listed)
    assert status == 1 and "b.nii.gz has no label" in out and "2 errors" in out
    listed.write_text(listed.read_text().replace(",\n", ",data/typo_label.nii.gz\n"))
    assert run(check, listed)[0] == 0
    with pytest.raises(DataError, match="single folder"):
        run(check, listed, "--write-list", tmp_path / "other.csv")
