"""Cases that are read in place give the patches of their voxels in NIfTI."""

import pickle
import warnings
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import segloader as sl
from segloader import augment, normalize
from segloader.cache.store import Store
from segloader.cli import main
from segloader.decoding.labels.locations import count_label
from segloader.decoding.large import in_place, label_scan, survey, views
from segloader.images.large.chunked import Chunked
from segloader.loaders.base import reader_of
from tests.large import blobs, write_hdf5, write_ome, write_pyramid, write_svs, write_zarr, zarr
from tests.scans import raw_spec, same_bits, train_loader

zarr_arrays = pytest.importorskip("segloader.images.large.zarr_arrays")

SHAPE, CHUNKS = (20, 36, 44), (8, 16, 16)
IMAGE, LABEL = np.random.default_rng(0).integers(0, 999, SHAPE).astype(np.int16), blobs(SHAPE)
SLIDE = np.random.default_rng(1).integers(0, 255, (128, 192, 3)).astype(np.uint8)
STEPS = augment.Rotate(40), augment.Scale((0.7, 1.4)), augment.Flip()


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(in_place, "LARGE", 0)


def nifti(folder, image, label, spacing=1.0):
    """(z, y, x), or (z, y, x, c) as a file for each channel."""
    arrays = [*(np.moveaxis(image, -1, 0) if image.ndim == 4 else [image]), label]
    paths = [folder / f"plain{number}.nii" for number in range(len(arrays))]
    for array, path in zip(arrays, paths, strict=True):
        volume = sitk.GetImageFromArray(np.ascontiguousarray(array))
        volume.SetSpacing(np.broadcast_to(spacing, 3)[::-1].astype(float).tolist())
        sitk.WriteImage(volume, path)
    return sl.Case("a", paths[:-1], paths[-1])


def zarr_case(folder, image=IMAGE, label=LABEL, chunks=CHUNKS, **options):
    image = write_zarr(folder / "a.zarr", image, chunks, **options)
    return sl.Case("a", image, write_zarr(folder / "a_seg.zarr", label, chunks, **options))


def patches(loader, count=6):
    return [loader[number] for number in range(count)]


def assert_same(case, plain, spec, steps=STEPS, **options):
    found, expected = (
        train_loader(one, spec, steps, foreground_fraction=0.5, **options) for one in (case, plain)
    )
    assert reader_of(found).store.summaries[0].in_place
    assert same_bits(patches(found), patches(expected))


@pytest.mark.parametrize("kind", ["zarr", "hdf5", "ome", "nifti label"])
def test_patches_equal_those_of_nifti(tmp_path, kind):
    both = np.stack([IMAGE, IMAGE // 3], axis=-1)
    plain = nifti(tmp_path, both, LABEL)
    if kind == "hdf5":
        paths = (
            write_hdf5(tmp_path / "a.h5", a, CHUNKS, str(n)) for n, a in enumerate([IMAGE, LABEL])
        )
        first, label = paths
        case = sl.Case(
            "a", [first, write_zarr(tmp_path / "b.zarr", IMAGE // 3, (5, 20, 20))], label
        )
    elif kind == "ome":
        image = write_ome(
            tmp_path / "a.zarr", [np.moveaxis(both, -1, 0)], "czyx", (1,) * 4, chunk=16
        )
        case = sl.Case("a", image, write_ome(image / "labels/cells", [LABEL], chunk=20))
    else:
        image = write_zarr(tmp_path / "a.zarr", both, (*CHUNKS, 1), zarr_format=2)
        label = write_zarr(tmp_path / "b.zarr", LABEL.astype("f4"), CHUNKS, shards=(16, 32, 32))
        case = sl.Case("a", image, plain.label if kind == "nifti label" else label)
    assert_same(case, plain, sl.PatchSpec((8, 12, 16), 3, spacing=(1.3, 1, 0.8), orientation="ASR"))


def test_undefined_voxels_smoothing_and_large_values_are_as_in_nifti(tmp_path):
    image, label = IMAGE + np.float32(5), blobs(SHAPE, (300, 70_000), dtype=np.uint32)
    image[::3, ::5, ::2], image[1::3, ::4], image[2::5, 3] = np.nan, np.inf, -np.inf
    spec = sl.PatchSpec(
        (6, 8, 8), 3, spacing=(2,) * 3, antialias=True, label_map={300: 1, 70_000: 2}
    )
    with pytest.warns(sl.DataWarning, match="NaN") as caught:
        assert_same(zarr_case(tmp_path, image, label), nifti(tmp_path, image, label), spec)
    assert len(caught) == 2


@settings(max_examples=20)
@given(
    shape=st.sampled_from([(1, 90, 150), (12, 30, 40), (30, 5, 9)]),
    chunks=st.tuples(st.integers(5, 12), st.integers(17, 50), st.integers(22, 60)),
    values=st.sampled_from([(), (1,), (1, 2, 200), (-1, 5), tuple(range(250, 400))]),
    fill=st.sampled_from([0, 0, 1]),
    orientation=st.sampled_from(["LPS", "RAI", "SLA"]),
    seed=st.integers(0, 99),
)
def test_the_scan_finds_what_counting_the_whole_label_does(
    tmp_path_factory, shape, chunks, values, fill, orientation, seed
):
    folder, label = tmp_path_factory.mktemp("scan"), blobs(shape, values, seed, np.int16)
    image = write_hdf5(folder / "a.h5", label, None)
    case = sl.Case("a", image, write_zarr(folder / "b.zarr", label, chunks, fill_value=fill))
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(label_scan, "_BLOCK", seed % 3 * np.prod(chunks))
        store = Store([case], cache=False, orientation=orientation)
        whole = sl.load_case(case, orientation=orientation).label
    summary, voxels, expected = store.summaries[0], store.open(0), count_label(whole)
    assert summary.in_place and list(summary.label_values) == expected.values.tolist()
    assert list(summary.label_counts) == expected.counts
    for found, places in zip(voxels.locations.values(), expected.locations, strict=True):
        np.testing.assert_array_equal(found, places)
    codes = voxels.label[...]
    np.testing.assert_array_equal(expected.values[codes] if expected.indexed else codes, whole)
    codes[*map(slice, summary.label_box[::2], summary.label_box[1::2])] = 0
    assert not codes.any()


@pytest.mark.parametrize(("spacing", "level"), [(None, 0), (0.5, 0), (1.9, 0), (2, 1), (5, 2)])
def test_the_level_is_the_nearest_that_is_no_coarser(tmp_path, spacing, level):
    images = [IMAGE[:, ::n, ::n] + np.int16(n) for n in (1, 2, 4)]
    labels = [blobs(one.shape, seed=n) for n, one in enumerate(images)]
    image = write_ome(tmp_path / "a.zarr", images, scale=(3, 1, 1), chunk=16)
    label = write_ome(image / "labels/a", labels, scale=(3, 1, 1), chunk=16)
    plain = nifti(tmp_path, images[level], labels[level], (3, 2**level, 2**level))
    spec = raw_spec((4, 6, 6), spacing=spacing and (None, spacing, spacing))
    assert_same(sl.Case("a", image, label), plain, spec)


@pytest.mark.parametrize("mask", ["coarse.png", "coarse.ome.tif", "fine.ome.tif", "strips.tif"])
def test_a_slides_mask_may_have_any_levels(tmp_path, mask, monkeypatch):
    monkeypatch.setattr("segloader.images.large.LARGE", 0)
    slide = write_svs(tmp_path / "a.svs", [SLIDE, SLIDE[::2, ::2]], 1000, "zlib")
    coarse = blobs((16, 24))
    fine = coarse.repeat(8, 0).repeat(8, 1)
    if mask == "coarse.png":
        Image.fromarray(coarse).save(tmp_path / mask)
    elif mask == "strips.tif":
        tifffile.imwrite(tmp_path / mask, fine, rowsperstrip=7, compression="zlib")
    else:
        write_pyramid(tmp_path / mask, [fine if "fine" in mask else coarse, coarse[::2, ::2] * 0])
    spec = raw_spec((16, 16), spacing=(2, 2))
    loader = sl.TrainLoader([sl.Case("a", slide, tmp_path / mask)], spec, foreground_fraction=1)
    store, expected = reader_of(loader).store, fine[None, ::2, ::2]
    voxels = store.open(0)
    np.testing.assert_array_equal(voxels.image[...][:, 0], np.moveaxis(SLIDE[::2, ::2], -1, 0))
    np.testing.assert_array_equal(voxels.label[...], expected)
    assert list(store.summaries[0].label_counts) == np.bincount(expected.ravel()).tolist()
    assert all((expected.flat[at] == value).all() for value, at in voxels.locations.items())
    assert all(label.any() for _, label in patches(loader))


def test_from_cases_takes_a_black_and_white_mask(tmp_path):
    slide = write_svs(tmp_path / "a.svs", [SLIDE, SLIDE[::2, ::2]])
    mask = blobs(SLIDE.shape[:2], (255,))
    case = sl.Case("a", slide, write_pyramid(tmp_path / "m.ome.tif", [mask, mask[::2, ::2]]))
    spec = sl.PatchSpec.from_cases([case], labels="sparse")
    assert (spec.num_classes, spec.spacing, spec.binary_masks) == (2, (0.0005, 0.0005), True)
    np.testing.assert_array_equal(sl.ValidationLoader([case], spec)[0][1].squeeze(), mask // 255)


def test_what_needs_the_whole_image_gets_it_or_is_refused(tmp_path, monkeypatch):
    case, spec = zarr_case(tmp_path), raw_spec((4, 4, 4))
    plain, small = nifti(tmp_path, IMAGE, LABEL), {"max_voxels": 10_000}
    found, expected = (train_loader(one, spec, preprocess=sitk.Square) for one in (case, plain))
    assert same_bits(patches(found), patches(expected))
    with pytest.raises(sl.DataError, match="But preprocess needs it whole"):
        train_loader(case, spec, preprocess=sitk.Square, **small)
    with pytest.raises(sl.DataError, match=r"plain0\.nii cannot be\. Save it as Zarr"):
        train_loader(replace(case, images=(*case.images, *plain.images)), spec, **small)
    assert len(train_loader(case, spec, reader=lambda path: None, **small)[0]) == 2
    coarse = train_loader(case, raw_spec((8, 8, 8), spacing=(5, 5, 5)), **small)
    monkeypatch.setattr(views, "MAX_VOXELS", 1)
    with pytest.raises(sl.DataError, match="finer spacing"):
        coarse[0]


@pytest.mark.parametrize("label", [LABEL[:, :-3], LABEL[:, ::2], LABEL[::2], "shifted"])
def test_a_label_of_another_box_is_refused(tmp_path, label):
    image = write_ome(tmp_path / "a.zarr", [IMAGE], chunk=44)
    if isinstance(label, str):
        path = write_ome(tmp_path / "b.zarr", [LABEL], shift=1, chunk=44)
    else:
        path = write_zarr(tmp_path / "b.zarr", label, CHUNKS)
    with pytest.raises(sl.DataError, match="does not cover the same box"):
        train_loader(sl.Case("a", image, path), raw_spec((4, 4, 4)), max_voxels=10_000)


@pytest.mark.parametrize(("listed", "version"), [(256, 3), (0, 3), (0, 2)])
def test_the_cache_holds_the_scan_alone_until_the_label_changes(
    tmp_path, monkeypatch, listed, version
):
    monkeypatch.setattr(zarr_arrays, "_LISTED", listed)
    monkeypatch.setattr(zarr_arrays, "_WATCHED", 1)
    case, spec, cache = (
        zarr_case(tmp_path, zarr_format=version),
        raw_spec((4, 8, 8), 4),
        tmp_path / "cache",
    )
    expected = patches(train_loader(case, spec, cache=cache))
    (entry,) = cache.glob("*.safetensors")
    assert entry.stat().st_size < LABEL.nbytes
    with monkeypatch.context() as patch:
        patch.setattr(Chunked, "read_chunk", None)
        warm = train_loader(case, spec, cache=cache)
    assert same_bits(patches(pickle.loads(pickle.dumps(warm))), expected)
    zarr.open_array(case.label)[-1, -1, -1] = 3
    assert reader_of(train_loader(case, spec, cache=cache)).store.summaries[0].label_values[-1] == 3


def test_a_vast_sparse_volume_costs_only_its_stored_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_DECODED", 0)
    monkeypatch.setattr(label_scan, "_AT_ONCE", 1)
    place = slice(9000, 9003), slice(5000, 5004), slice(70, 75)
    for name, value in (("a", 500), ("b", 1)):
        array = zarr.create_array(tmp_path / name, shape=(10**4,) * 3, chunks=(32,) * 3, dtype="u2")
        array[place] = value
    with pytest.warns(sl.DataWarning, match="constant wherever it was sampled"):
        case = sl.Case("a", tmp_path / "a", tmp_path / "b")
        loader = train_loader(case, raw_spec((16, 16, 16), 2), foreground_fraction=1)
    assert reader_of(loader).store.summaries[0].label_counts == (10**12 - 60, 60)
    image, label = loader[0]
    assert label.sum() == 60 and np.array_equal(image.squeeze(), 500.0 * label.squeeze())


def test_a_sample_gives_nearly_the_statistics_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_EXACT", 5000)
    monkeypatch.setattr(survey, "_DECODED", 0)
    image = IMAGE + np.arange(0, 2000, 100, dtype=np.int16)[:, None, None]
    path = write_hdf5(tmp_path / "a.h5", image, (2, 9, 11))
    summary = Store([sl.Case("a", path)], require_labels=False, quantiles=[0.5]).summaries[0]
    found = *summary.mean, *summary.std, *summary.quantiles[0]
    assert found == pytest.approx((image.mean(), image.std(), np.median(image)), rel=0.04)
    assert summary.mean[0] != image.mean()


def test_worker_processes_give_the_same_batches(tmp_path):
    image = write_hdf5(tmp_path / "a.h5", IMAGE, CHUNKS)
    case = sl.Case("a", image, write_zarr(tmp_path / "b.zarr", LABEL, CHUNKS))
    loader = sl.TrainLoader([case], sl.PatchSpec((4, 8, 8), 3, normalize=normalize.ZScore()))
    found, expected = (list(loader.batches(4, processes=n, start_step=0)) for n in (1, 0))
    assert same_bits(found, expected)


def test_check_and_the_profiler_read_nothing_whole(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("segloader.images.reading.read_whole", None)
    case = zarr_case(tmp_path)
    (tmp_path / "list.csv").write_text("id,image,label\na,a.zarr,a_seg.zarr\nb,a.zarr,a_seg.zarr")
    assert main(["check", str(tmp_path / "list.csv")]) == 0
    assert "is the same scan as a" in capsys.readouterr().out
    table = sl.profiling.time_cases(train_loader(case, raw_spec((4, 4, 4))))
    assert "statistics" in table.to_string()


def test_folders_and_patterns_take_each_as_one_scan(tmp_path):
    for name in "ab":
        write_zarr(tmp_path / f"z/images/{name}.zarr", IMAGE, SHAPE)
        write_zarr(tmp_path / f"z/labels/{name}.zarr", LABEL, SHAPE)
        write_hdf5(tmp_path / f"{name}.h5", IMAGE, None)
    assert [(c.id, c.label.name) for c in sl.read_cases(tmp_path / "z")] == [
        ("a", "a.zarr"),
        ("b", "b.zarr"),
    ]
    cases = sl.read_cases(tmp_path, images="{id}.h5/volumes/raw", label="z/labels/{id}.zarr")
    assert [case.images for case in cases] == [(tmp_path / f"{n}.h5/volumes/raw",) for n in "ab"]
    np.testing.assert_array_equal(sl.load_case(cases[1]).label, LABEL)


@pytest.mark.parametrize("kind", ["ome without units", "element_size_um"])
def test_a_cropped_label_is_not_taken_for_a_coarse_one(tmp_path, kind):
    def written(name, array, step, shift=0):
        if kind != "element_size_um":
            return write_ome(tmp_path / name, [array], "zyx", (step,) * 3, shift, None, 44)
        return write_zarr(tmp_path / name, array, SHAPE, attributes={kind: [step] * 3})

    image, half, spec = written("a.zarr", IMAGE, 1), LABEL[::2, ::2, ::2], raw_spec((4, 4, 4))
    train_loader(sl.Case("a", image, written("coarse.zarr", half, 2)), spec, max_voxels=10_000)
    with pytest.raises(sl.DataError, match="does not cover the same box"):
        train_loader(sl.Case("a", image, written("crop.zarr", half, 1, 5)), spec, max_voxels=10_000)


@pytest.mark.parametrize("options", [{}, {"format": "seg.nrrd"}, {"probabilities": True}])
def test_a_small_hdf5_array_is_predicted_and_scored(tmp_path, options):
    paths = (write_hdf5(tmp_path / "a.h5", LABEL, CHUNKS, name) for name in ("raw", "labels"))
    cases, out = [sl.Case("a", *paths)], tmp_path / "out"
    loader = sl.TestLoader(cases, raw_spec(SHAPE))
    scores = loader.predict(lambda x: np.float32(x == np.arange(3)), out, tolerance=None, **options)
    for table in (scores, sl.inference.score_folder(cases, 3, out, tolerance=None)):
        assert table[["dice_1", "dice_2"]].eq(1).all(axis=None)
    with pytest.raises(sl.DataError, match="was not read as DICOM"):
        sl.TestLoader([zarr_case(tmp_path)], loader.spec).predict(np.cos, out, format="dicom-seg")


def test_a_zarr_of_instances_in_a_mask_column_is_one_class(tmp_path):
    zarr_case(tmp_path)
    (tmp_path / "list.csv").write_text("id,image,label_cell\na,a.zarr,a_seg.zarr")
    store = reader_of(sl.TrainLoader(tmp_path / "list.csv", raw_spec((4, 4, 4), 2))).store
    np.testing.assert_array_equal(store.open(0).label[...], LABEL > 0)
