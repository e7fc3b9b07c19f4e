import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import load_file
from scipy import ndimage

from segloader import DataError, DataWarning
from segloader.cache import fill
from segloader.cache.entry import Entry
from segloader.cache.store import Store
from segloader.decoding.labels.locations import LOCATIONS, count_label
from segloader.io import Case, load_case
from tests.files import SHAPE, classes, make_case, noise, save, write_list


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.float32])
@pytest.mark.parametrize("values", [(0, 3, 255), (-1, 0, 70000)])
def test_voxels_and_summaries_cold_warm_and_in_memory(tmp_path, dtype, values):
    rng, shape = np.random.default_rng(0), (9, 31, 37, 2)
    if dtype == np.float32:
        array = rng.normal(1e6, 1, shape).astype(dtype)
    else:
        array = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    array[:4] = 0
    label = np.array(values, np.int32)[classes(shape[:3])]
    case = make_case(tmp_path, image=array, label=label, direction=np.diag([-1.0, 1, 1]))
    array, label, levels = np.moveaxis(array[:, :, ::-1], -1, 0), label[..., ::-1], (0, 0.7003, 1)
    stores = [Store([case], cache=c, quantiles=levels) for c in (tmp_path, tmp_path, False)]
    for store in [*stores, *pickle.loads(pickle.dumps(stores))]:
        voxels, (summary,) = store.open(0), store.summaries
        assert summary == stores[0].summaries[0]
        np.testing.assert_array_equal(voxels.image, array, strict=True)
        assert summary.label_is_indexed == (values[0] < 0) == (voxels.label.dtype == np.uint16)
        held = np.take(values, voxels.label) if summary.label_is_indexed else voxels.label
        np.testing.assert_array_equal(held, label)
        for value in values:
            np.testing.assert_array_equal(voxels.locations[value], np.flatnonzero(label == value))
        for one in (voxels.image, voxels.label, *voxels.locations.values()):
            assert type(one) is np.ndarray
            assert one.flags.c_contiguous and one.flags.aligned and not one.flags.writeable
    assert summary.label_values == values
    assert summary.label_counts == tuple((label == value).sum() for value in values)
    assert (summary.file_grid.direction[2][2], summary.grid.direction[2][2]) == (-1, 1)
    for c, channel in enumerate(array.astype(np.float64)):
        some = channel[channel != 0]
        names = "minimum", "maximum", "mean", "std", "nonzero_mean", "nonzero_std"
        truth = channel.min(), channel.max(), channel.mean(), channel.std(), some.mean(), some.std()
        assert [getattr(summary, name)[c] for name in names] == pytest.approx(truth, rel=1e-10)
        assert summary.quantiles[c] == tuple(np.quantile(channel, levels))
    (entry,) = tmp_path.glob("*.safetensors")
    np.testing.assert_array_equal(load_file(entry)["image"], array)
    assert entry.stat().st_mode & 0o777 == 0o400


@given(st.lists(st.tuples(st.integers(-2, 3), st.integers(1, 200_000)), min_size=1, max_size=6))
def test_locations_are_spread_evenly(runs):
    label = np.repeat(*zip(*runs, strict=True)).astype(np.int8)
    found = count_label(label)
    assert found.values.tolist() == sorted({value for value, _ in runs})
    for value, count, some in zip(found.values, found.counts, found.locations, strict=True):
        every = np.flatnonzero(label == value)
        assert count == len(every) and len(set(some)) == min(count, LOCATIONS)
        assert (label[some] == value).all()
        share = np.searchsorted(every, some) / count
        assert np.abs(share - np.arange(len(some)) / len(some)).max() <= 2 / len(some)


@given(arrays(np.int16, array_shapes(min_dims=3, max_dims=3), elements=st.integers(-1, 2)))
def test_the_box_is_the_smallest_round_what_is_not_stored_as_zero(label):
    marked = np.uint8(label != min(label.min(), 0))
    (parts,) = ndimage.find_objects(marked) or [[slice(0, 0)] * 3]
    assert count_label(label).box == tuple(
        edge for part in parts for edge in (part.start, part.stop)
    )


def test_locations_do_not_beat_with_the_rows():
    (some,) = count_label(np.ones((16, 256, 64), np.uint8)).locations
    assert np.bincount(some % 64, minlength=64).min() > 30


def test_one_error_lists_every_bad_case(tmp_path):
    cases = [make_case(tmp_path, f"c{n}", n) for n in range(6)]
    cases[1].images[0].unlink()
    cases[1].label.write_bytes(b"")
    save(noise((*SHAPE, 2)), cases[2].images[0])
    save(classes() * 9, cases[3].label)
    path = write_list(tmp_path / "train.csv", cases)
    path.write_text(path.read_text() + "c4,c5.nii.gz,c5_label.nii.gz\nc6,c5.nii.gz,\nc7,,\n")
    for _ in ("cold", "warm"):
        with pytest.raises(DataError) as error:
            Store(path, check=lambda case, s: "is past 2" if 18 in s.label_values else None)
        title, *lines = str(error.value).splitlines()
        assert title == f"6 of 9 cases in {path} cannot be used"
        starts = [
            "c7  line 10 has nothing",
            "c1  c1.nii.gz does not exist",
            "c1  c1_label.nii.gz is empty",
            "c2  c2.nii.gz has 2 channels",
            "c3  is past 2",
            "c4  c5.nii.gz has the same id",
            "c6  c5.nii.gz has no label",
        ]
        assert [line[2 : 2 + len(s)] for line, s in zip(lines, starts, strict=True)] == starts


def test_a_warm_start_reads_no_voxels_and_still_warns(tmp_path, monkeypatch):
    case = make_case(tmp_path, label=np.zeros(SHAPE, np.uint8))
    with pytest.warns(DataWarning, match="a_label.nii.gz is empty"):
        cold = Store([case])
    monkeypatch.setattr(fill, "decode", None)
    monkeypatch.setattr(Entry, "open", None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warm = Store(cold.cases, **cold.settings)
    assert [w.category for w in caught] == [DataWarning]
    assert warm.decode_seconds == cold.decode_seconds and cold.decode_seconds[0] > 0


def test_settings_have_entries_of_their_own(tmp_path):
    case = make_case(tmp_path)
    for orientation in ("LPS", "SAR", None, "LPS"):
        image = Store([case], orientation=orientation).open(0).image
        np.testing.assert_array_equal(
            image[0], load_case(case, orientation=orientation).image[..., 0]
        )
    assert Store([case], quantiles=[0.5]).summaries[0].quantiles == ((np.median(noise()),),)
    both = Store([Case("a", [*case.images, case.label])], require_labels=False).open(0)
    assert (len(both.image), both.label, both.locations) == (2, None, {})


def test_relative_paths_outlive_a_change_of_directory(tmp_path, monkeypatch):
    make_case(tmp_path)
    monkeypatch.chdir(tmp_path)
    store = Store([Case("a", "a.nii.gz", "a_label.nii.gz")], cache="cache")
    monkeypatch.chdir(tmp_path.parent)
    next(tmp_path.glob("cache/*.safetensors")).unlink()
    np.testing.assert_array_equal(store.open(0).image[0], noise())


def test_bad_arguments():
    with pytest.raises(DataError, match="no cases"):
        Store([])
    with pytest.raises(TypeError, match="Cases"):
        Store(["a.nii"])
    with pytest.raises(TypeError, match="cache"):
        Store([], cache=None)
