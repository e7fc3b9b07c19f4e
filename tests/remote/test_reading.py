"""Lists, folders and scans at URLs give what the same files give on disk."""

import json
import os
import pickle
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import segloader as sl
from segloader._core.files import user_path
from segloader.cache.store import Store
from segloader.io import read_image
from tests.dicom_labels import Study, frames_of
from tests.files import as_image, assert_same, classes, make_case, noise, save, write_list

SECRET = "s3cr3t"
SPEC = sl.PatchSpec((4, 6, 8), 3)

pytestmark = pytest.mark.usefixtures("no_unexpected_warnings")


@pytest.fixture
def table(tmp_path):
    return write_list(tmp_path / "train.csv", [make_case(tmp_path, f"c {n}", n) for n in range(3)])


def entries():
    return sorted(Path(os.environ["SEGLOADER_CACHE"]).glob("*.safetensors"))


def assert_same_cases(remote, local):
    assert [case.id for case in remote] == [case.id for case in local]
    ours, theirs = Store(remote), Store(local)
    for number in range(len(local)):
        assert ours.summaries[number].grid == theirs.summaries[number].grid
        np.testing.assert_array_equal(ours.open(number).image, theirs.open(number).image)
        np.testing.assert_array_equal(ours.open(number).label, theirs.open(number).label)


def test_a_lists_rows_are_relative_to_its_url(table, publish):
    remote, local = (sl.TrainLoader(one, SPEC) for one in (f"{publish()}/train.csv", table))
    for number in range(4):
        np.testing.assert_equal(remote[number], local[number])


def test_scans_of_each_kind_are_read(tmp_path, web):
    names = "a.nii.gz", "b.mhd", "c.nhdr", "d.hdr", "é 100%.nrrd"
    for name in names:
        save(noise(), tmp_path / name.replace("é 100%", "e"))
    (tmp_path / "e.nrrd").rename(tmp_path / names[-1])
    tifffile.imwrite(tmp_path / "f.tif", noise(dtype=np.uint8), photometric="minisblack")
    (tmp_path / "f.json").write_text('{"spacing": [2.0, 0.9, 0.7]}')
    np.save(tmp_path / "g.npy", noise())
    folder = user_path(web.url)
    for name in names:
        assert_same(read_image(folder / name), as_image(noise()))
    assert_same(read_image(folder / "f.tif"), as_image(noise(dtype=np.uint8), origin=(0, 0, 0)))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(folder / "g.npy")), noise())
    with pytest.raises(sl.DataError, match=r"/h\.nii does not exist\. Correct the URL"):
        read_image(folder / "h.nii")


def test_a_readers_function_gets_a_local_copy_with_its_voxels(tmp_path, web):
    save(noise(), tmp_path / "b.mhd")
    found = read_image(f"{web.url}/b.mhd", reader=lambda path: sitk.ReadImage(str(path)) + 1)
    assert_same(found, as_image(noise() + 1))


@pytest.mark.filterwarnings("ignore::segloader.DataWarning")
def test_a_folder_of_dicom_series_and_their_labels(tmp_path, publish):
    (tmp_path / "set" / "anna").mkdir(parents=True)
    study = Study(tmp_path / "set" / "anna")
    study.seg(frames_of(classes(study.scan.grid.shape)))
    assert_same_cases(sl.read_cases(f"{publish()}/set"), sl.read_cases(tmp_path / "set"))


def test_folders_patterns_and_data_sets(tmp_path, publish):
    for name in ("imagesTr", "labelsTr"):
        (tmp_path / "set" / name).mkdir(parents=True)
    for number in range(2):
        save(noise(seed=number), tmp_path / f"set/imagesTr/p{number}_0000.nii.gz")
        save(classes(seed=number), tmp_path / f"set/labelsTr/p{number}.nii.gz")
    (tmp_path / "set/imagesTr/.p9_0000.nii.gz").write_text("hidden")
    patterns = {"images": "imagesTr/{id}_0000.nii.gz", "label": "labels*/{id}.nii.gz"}
    url, local = f"{publish()}/set", sl.read_cases(tmp_path / "set", **patterns)
    assert_same_cases(sl.read_cases(url), local)
    assert sl.read_cases(url, **patterns) == sl.read_cases(url)
    whole = {name: f"{url}/{text}" for name, text in patterns.items()}
    assert sl.read_cases(tmp_path, **whole) == sl.read_cases(url)
    described = {"file_ending": ".nii.gz", "channel_names": {"0": "CT"}}
    (tmp_path / "set/dataset.json").write_text(json.dumps(described))
    assert_same_cases(sl.read_cases(f"{publish()}/set"), local)


def test_a_warm_start_downloads_no_scan_and_a_changed_one_replaces_its_entry(web, tmp_path):
    case = make_case(tmp_path, ending=".mhd")
    login = web.url.replace("//", f"//me:{SECRET}@")
    web.fault = lambda request: None if request.has_password() else 401
    remote = sl.Case("a", f"{login}/a.mhd", f"{login}/a_label.mhd")
    Store([remote])
    before, web.requests = entries(), []
    Store([remote])
    assert web.requests and web.downloads() == []
    assert SECRET.encode() not in before[0].read_bytes()

    (raw := case.images[0].with_suffix(".raw")).write_bytes(noise(seed=5).tobytes())
    os.utime(raw, (1, 1))
    np.testing.assert_array_equal(Store([remote]).open(0).image[0], noise(seed=5))
    case.images[0].write_text(f"Comment = changed\n{case.images[0].read_text()}")
    Store([remote])
    assert len(entries()) == 1 and entries() != before


@pytest.mark.parametrize("field", ["sig", "token"])
def test_a_later_run_asks_with_each_folders_own_credentials(field, web, tmp_path, monkeypatch):
    for name, voxels in ("a", noise()), ("b", classes()):
        (tmp_path / name).mkdir()
        save(voxels, tmp_path / name / "c.mhd")
    web.fault = lambda request: not request.path.endswith(f"={request.path[1]}") and 403
    case = sl.Case("c", *(f"{web.url}/{name}/c.mhd?{field}={name}" for name in "ab"))
    for _ in range(2):
        monkeypatch.setattr("segloader._core.files._stamped", {})
        web.requests = []
        np.testing.assert_array_equal(Store([case]).open(0).label, classes())
    assert web.downloads() == []


def test_entries_stay_while_their_server_is_away(web, table, tmp_path):
    Store(f"{web.url}/train.csv")
    before = entries()
    web.go_away()
    Store([make_case(tmp_path, "local")])
    assert len(before) == 3 and set(before) < set(entries())


def test_presigned_links_share_an_entry_and_leave_no_signature(bucket, tmp_path):
    make_case(tmp_path, ending=".tif", image=noise(dtype=np.uint8))
    bucket.publish(tmp_path)
    for seconds in (600, 700):
        links = [bucket.link(f"data/{name}.tif", seconds) for name in ("a", "a_label")]
        (tmp_path / "links.csv").write_text("image,label\n" + ",".join(links))
        store = Store(tmp_path / "links.csv")
        np.testing.assert_array_equal(store.open(0).label, classes())
        assert store.cases[0].id == "a" and "X-Amz" not in repr(store.cases)
        assert [b"X-Amz" in path.read_bytes() for path in entries()] == [False]


@pytest.mark.parametrize("field", ["file", "token", "se", "sku"])
def test_urls_that_differ_only_in_their_query_are_different_files(field, web, tmp_path):
    for number in range(2):  # of one size and time
        os.utime(save(noise(seed=number), tmp_path / f"{number}.nii"), (1, 1))

    def choose(request):
        request.path = f"/{request.path[-1]}.nii"

    web.fault = choose
    for number in range(2):
        store = Store([sl.Case("a", f"{web.url}/get?{field}={number}")], require_labels=False)
        np.testing.assert_array_equal(store.open(0).image[0], noise(seed=number))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(403, "is refused"), (503, "cannot be reached"), ("cut", "be reached"), ("gone", "reached")],
)
def test_a_failure_names_the_place_and_no_secret(fault, cause, web, table, told):
    login = web.url.replace("//", f"//me:{SECRET}@")
    cases = sl.read_cases(f"{login}/train.csv?token={SECRET}")
    if fault == "gone":
        web.go_away()
    web.cuts, web.fault = fault == "cut", lambda _: isinstance(fault, int) and fault
    for work in (
        lambda: sl.TrainLoader(cases, SPEC),
        lambda: sl.load_case(cases[0]),
        lambda: sl.read_cases(f"{login}/train.csv?token={SECRET}"),
        lambda: sl.PatchSpec.load(f"{login}/train.csv?token={SECRET}"),
    ):
        with pytest.raises(sl.DataError, match=cause) as caught:
            work()
        assert web.url in str(caught.value) and SECRET not in told(caught.value)
    assert entries() == []


def test_a_side_file_that_is_refused_is_not_taken_for_missing(web, tmp_path):
    tifffile.imwrite(tmp_path / "f.tif", noise(dtype=np.uint8), photometric="minisblack")
    web.fault = lambda request: request.path.endswith(".json") and 403
    with pytest.raises(sl.DataError, match=r"f\.json is refused \(HTTP 403\)"):
        read_image(f"{web.url}/f.tif")


def test_s3_refuses_unknown_keys(bucket, table, tmp_path, monkeypatch):
    cases = sl.read_cases(f"{bucket.publish(tmp_path)}/train.csv")
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)  # it now checks them
    with pytest.raises(sl.DataError, match=rf"(?s)3 of 3.*{bucket.url}/data/c 1.nii.gz is refused"):
        Store(cases)


def test_a_scan_that_changes_during_a_run_is_refused(bucket, table, tmp_path):
    store = Store(f"{bucket.publish(tmp_path)}/train.csv")
    store = pickle.loads(pickle.dumps(store))  # as a worker gets it
    for path in entries():
        path.unlink()
    bucket.put("data/c 1.nii.gz", (tmp_path / "c 2.nii.gz").read_bytes())
    np.testing.assert_array_equal(store.open(0).image[0], noise(seed=0))
    with pytest.raises(sl.DataError, match=r"c 1\.nii\.gz has changed"):
        store.open(1)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_file_is_read_by_ranges(has_ranges, web, tmp_path, monkeypatch):
    (tmp_path / "bytes").write_bytes(data := np.random.default_rng(0).bytes(5000))
    web.has_ranges = has_ranges
    with user_path(f"{web.url}/bytes").open("rb", 100) as file:
        for start, count in (10, 20), (4990, 100), (5000, 1), (1000, 3000), (4000, -1):
            file.seek(start)
            assert file.read(count) == data[start:][: None if count < 0 else count]
    monkeypatch.setattr("segloader._core.urls._MOST_RESENT", 4999)
    with nullcontext() if has_ranges else pytest.raises(sl.DataError, match="sends no parts"):
        assert user_path(f"{web.url}/bytes").open().read() == data


@given(st.text("abc/:+%=-", min_size=1), st.sampled_from(["s3", "https"]))
def test_no_password_or_query_shows(text, scheme):
    whole = f"{scheme}://me:{SECRET}{text}@host/a/b.nii?sv=1&se=2&sig={SECRET}{text}0"
    name = f"{scheme}://host/a/b.nii"
    assert str(user_path(whole)) == name and user_path(whole) == user_path(name)
    assert str(sl.DataError(f"{whole} is bad")) == f"{name} is bad"
    assert SECRET not in repr(sl.Case("a", whole, columns={"roi": whole}))


def test_the_cache_must_be_local(table):
    with pytest.raises(sl.DataError, match="local folder"):
        Store(table, cache="memory://cache")
