"""Labels by name: Slicer files, masks, colours; and channels by name."""

import ast
import re

import nrrd
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import segloader as sl
from segloader.decoding.labels import locations
from tests.scans import raw_spec

SHAPE = (4, 8, 10)
RED, GREEN = (255, 0, 0), (0, 255, 0)
NAMES = ("background", "liver", "tumour")


def box(*sides, shape=SHAPE):
    mask = np.zeros(shape, np.uint8)
    mask[..., *(slice(*side) for side in sides)] = 1
    return mask


LIVER, TUMOUR, SPLEEN = box((1, 6), (1, 6)), box((2, 4), (2, 4)), box((0, 8), (8, 10))
TRUTH = LIVER + TUMOUR


def write(path, array):
    path.parent.mkdir(exist_ok=True)
    sitk.WriteImage(sitk.GetImageFromArray(array), path)
    return path


@pytest.fixture
def scan(tmp_path):
    return write(tmp_path / "scan.mha", np.random.default_rng(0).random(SHAPE, np.float32))


def slicer(scan, name, *segments):
    """Each segment is (name, value, layer, mask)."""
    layers = np.zeros((max(s[2] for s in segments) + 1, *SHAPE), np.uint8)
    header = {"space": "left-posterior-superior", "space origin": np.zeros(3)}
    for n, (title, value, layer, mask) in enumerate(segments):
        layers[layer][mask > 0] = value
        fields = {"ID": n, "Name": title, "LabelValue": value, "Layer": layer, "Color": "1 0 0"}
        header |= {f"Segment{n}_{key}": str(text) for key, text in fields.items()}
    header |= {"space directions": np.eye(3), "kinds": ["domain"] * 3}
    voxels = layers.transpose(0, 3, 2, 1)
    if len(layers) > 1:
        header["space directions"] = np.vstack([[np.nan] * 3, np.eye(3)])
        header["kinds"].insert(0, "list")
    nrrd.write(str(path := scan.with_name(f"{name}.seg.nrrd")), voxels.squeeze(), header)
    return sl.Case(name, scan, path)


def labels(cases, count=3, shape=SHAPE, **options):
    """Each case's whole label, by id."""
    spec = count if isinstance(count, sl.PatchSpec) else raw_spec(shape, count, **options)
    loader = sl.ValidationLoader(cases, spec, samples_per_volume=1)
    return {loader.plan(n).case: loader[n][1] for n in range(len(loader))}


def advice(error):
    """The arguments that a message tells us to pass."""
    count, name, value = re.search(
        r"num_classes=(\d+) and (\w+)=(\(.*?'\)|\{.*?\})", str(error.value)
    ).groups()
    return {"count": int(count), name: ast.literal_eval(value)}


def proposed(cases, shape=SHAPE, **given):
    return sl.PatchSpec.from_cases(cases, shape=shape, labels="sparse", verbose=False, **given)


@pytest.fixture
def traded(scan):
    return [
        slicer(scan, "a", ("Liver", 1, 0, LIVER), ("tumour", 2, 0, TUMOUR)),
        slicer(scan, "b", ("LI-VER", 2, 0, LIVER), ("Tu_mour ", 1, 0, TUMOUR)),
    ]


def test_traded_numbers_are_refused_with_the_names_that_mend_them(traded):
    with pytest.raises(sl.DataError, match=r"b\.seg\.nrrd has LI-VER as 2, but a has") as error:
        labels(traded)
    found = labels(traded, **advice(error))
    assert np.array_equal(found["a"], TRUTH) and np.array_equal(found["b"], TRUTH)
    assert np.array_equal(labels(traded, proposed(traded))["b"], TRUTH)


def test_the_cache_keeps_specs_with_other_names_apart(traded):
    for names, expected in ((NAMES, TRUTH), (("air", "tumour", "liver"), 2 * LIVER - TUMOUR)):
        assert np.array_equal(labels(traded, class_names=names)["b"], expected)


def test_one_number_with_two_names_is_refused(scan):
    cases = [slicer(scan, name, (name, 1, 0, LIVER)) for name in ("liver", "Leber")]
    for use in (labels, proposed):
        with pytest.raises(sl.DataError, match="Leber as 1, but liver has liver as 1"):
            use(cases)
    assert np.array_equal(labels(cases, 2, label_map={"liver": 1, "Leber": 1})["Leber"], LIVER)


def test_other_segments_are_background_in_one_warning(scan):
    cases = [
        slicer(scan, name, ("Lung_L", 7, 0, LIVER), ("lung r", 3, 0, SPLEEN), (name, 1, 0, TUMOUR))
        for name in ("cyst", "stone")
    ]
    lungs = {"Lung_L": 1, "Lung_R": 1}
    with pytest.warns(sl.DataWarning, match="are background: cyst and stone") as caught:
        assert np.array_equal(labels(cases, 2, label_map=lungs)["cyst"], LIVER - TUMOUR + SPLEEN)
    assert len(caught) == 1
    labels(cases, 2, label_map={**lungs, "cyst": 0, "stone": 0})


@pytest.mark.parametrize("numbers", [{1: 2, 2: 1}, {1: 2}, {0: 1, 9: 0}])
def test_numbers_in_label_map_leave_named_segments_alone(traded, numbers):
    assert np.array_equal(labels(traded, class_names=NAMES, label_map=numbers)["a"], TRUTH)


def test_a_listed_number_never_becomes_background_by_its_name(scan):
    case = slicer(scan, "a", ("liver", 1, 0, LIVER), ("unsure", 9, 0, SPLEEN))
    with pytest.raises(sl.DataError, match="has unsure as 9"):
        labels([case], class_names=NAMES, ignore_label=9)


def test_layers_merge_by_class(scan):
    case = slicer(scan, "a", ("tumour", 1, 1, TUMOUR), ("liver", 1, 0, LIVER))
    with pytest.raises(sl.DataError, match="1 means both liver and tumour"):
        sl.load_case(case)
    assert np.array_equal(labels([case], class_names=NAMES)["a"], TRUTH)
    assert np.array_equal(labels([case], proposed([case]))["a"], TRUTH)


def test_from_cases_never_makes_a_segment_background(scan):
    case = slicer(scan, "a", ("Background", 4, 0, LIVER), ("tumour", 9, 0, TUMOUR))
    spec = proposed([case])
    assert spec.class_names[1:] == ("Background", "tumour")
    assert np.array_equal(labels([case], spec)["a"], TRUTH)
    merged = proposed([case], label_map={4: 1, 9: 1})
    assert np.array_equal(labels([case], merged)["a"], LIVER)


@pytest.mark.parametrize("form", ["columns", "folder"])
def test_a_mask_for_each_class(scan, form):
    masks = {"liver": LIVER * 255, "tumour": TUMOUR * np.float32(0.3)}
    paths = {name: write(scan.parent / "a" / f"{name}.nii.gz", m) for name, m in masks.items()}
    columns = {f"label_{name}": path for name, path in paths.items()}
    row = {
        "id": "a",
        "image": scan,
        **(columns if form == "columns" else {"label": scan.parent / "a"}),
    }
    cases = pd.DataFrame([row])
    assert np.array_equal(sl.load_case(sl.read_cases(cases)[0]).label, TRUTH)
    assert proposed(cases).class_names == NAMES
    with pytest.warns(sl.DataWarning, match="are background: liver"):
        assert np.array_equal(labels(cases, 2, class_names=NAMES[::2])["a"], TUMOUR)
    write(paths["tumour"], box((2, 4), (5, 8)))  # the cache sees it
    with pytest.warns(sl.DataWarning, match="tumour takes 8 voxels from liver"):
        assert labels(cases)["a"][0, 2, 4:8].tolist() == [1, 2, 2, 2]


def test_bad_masks_are_all_named(scan):
    folder = scan.parent / "a"
    write(folder / "liver.nii.gz", LIVER[1:])
    write(folder / "tumour.mha", np.where(TUMOUR, np.nan, 0))
    with pytest.raises(
        sl.DataError, match=r"(?s)liver.nii.gz is not on the grid.*tumour.mha holds NaN"
    ):
        sl.load_case(sl.Case("a", scan, folder))
    write(folder / "Liver.mha", LIVER)
    with pytest.raises(sl.DataError, match="two masks of one name"):
        sl.load_case(sl.Case("a", scan, folder))


def test_folders_with_other_masks_are_refused_until_names_decide(scan):
    for case, names in (("a", ["liver", "tumour"]), ("b", ["aorta", "liver", "tumour"])):
        for name in names:
            write(
                scan.parent / case / f"{name}.mha",
                {"liver": LIVER, "tumour": TUMOUR}.get(name, SPLEEN),
            )
    cases = [sl.Case(name, scan, scan.parent / name) for name in "ab"]
    with pytest.raises(sl.DataError, match="liver as 2, but a has liver as 1"):
        labels(cases, 4)
    spec = proposed(cases)
    named = np.array(spec.class_names)[labels(cases, spec)["b"]]
    assert np.array_equal(named, np.array([*NAMES, "aorta"])[TRUTH + 3 * SPLEEN])


def picture(folder, name, pixels, palette=None):
    image = Image.fromarray(pixels.astype(np.uint8))
    if palette:
        image.putpalette([part for colour in palette for part in colour])
    image.save(folder / f"{name}_mask.png")
    Image.fromarray(np.arange(80, dtype=np.uint8).reshape(8, 10)).save(folder / f"{name}.png")
    return sl.Case(name, folder / f"{name}.png", folder / f"{name}_mask.png")


def test_colour_masks(tmp_path):
    colours, flat = np.array([(0, 0, 0), RED, (255, 255, 255)]), {"shape": SHAPE[1:]}
    cases = [
        picture(tmp_path, "a", colours[TRUTH[0]]),
        picture(tmp_path, "white", colours[2 * TUMOUR[0]]),
        picture(tmp_path, "grey", 255 * TUMOUR[0]),
        picture(tmp_path, "alpha", np.dstack([colours[TRUTH[0] | 1 - LIVER[0]], 255 * LIVER[0]])),
    ]
    with pytest.raises(sl.DataError, match="its colours have no classes") as error:
        labels(cases[:1], **flat)
    for found in (labels(cases, **flat, **advice(error)), labels(cases, proposed(cases, **flat))):
        assert np.array_equal(found["a"], TRUTH[0]) and np.array_equal(found["alpha"], TRUTH[0])
        assert np.array_equal(found["white"], 2 * TUMOUR[0])
        assert np.array_equal(found["grey"], 2 * TUMOUR[0])
    with pytest.raises(sl.DataError, match=r"colour \(255, 255, 255\), which label_map leaves"):
        labels(cases[:1], label_map={RED: 1}, **flat)
    black = labels(cases[:1], label_map={RED: 0, (0, 0, 0): 1, 255: 2}, **flat)["a"]
    assert np.array_equal(black, np.array([1, 0, 2])[TRUTH[0]])


def test_palettes_that_trade_colours(tmp_path):
    cases = [
        picture(tmp_path, "a", TRUTH[0], [(0, 0, 0), RED, GREEN]),
        picture(tmp_path, "b", 2 * LIVER[0] - TUMOUR[0], [(0, 0, 0), GREEN, RED]),
    ]
    with pytest.raises(sl.DataError, match="palette's colour") as error:
        labels(cases, shape=SHAPE[1:])
    assert np.array_equal(labels(cases, shape=SHAPE[1:], **advice(error))["b"], TRUTH[0])
    found = labels(cases, proposed(cases, SHAPE[1:]))
    assert np.array_equal(found["a"], found["b"])


def test_channels_are_taken_by_name(tmp_path):
    paths = {n: write(tmp_path / f"{n}.mha", TRUTH + np.int16(k)) for k, n in enumerate("abc")}

    def first_voxel(**columns):
        row = {f"image_{name}": paths[file] for name, file in columns.items()}
        loader = sl.TestLoader(pd.DataFrame([row]), raw_spec(SHAPE, channel_names=("flair", "t1")))
        return loader._reader.read([0])[0][0, 0, 0, 0].tolist()

    assert first_voxel(T1="b", flair="a") == [0, 1]
    with pytest.warns(sl.DataWarning, match="channels t2, which the spec lacks"):
        assert first_voxel(t2="c", t1="b", FLAIR="a") == [0, 1]
    with pytest.raises(sl.DataError, match="the channel t2 where the spec has flair"):
        first_voxel(t1="b", t2="c")
    with pytest.raises(sl.DataError, match="has 1 channel, but the spec has 2: flair, t1"):
        first_voxel(t1="b")


def test_the_layered_real_file_trains_by_name(shared):
    folder = shared / "data/clinical/slicerio"
    spec = raw_spec(
        (34, 128, 128),
        class_names=("background", "Left Lung", "overlapping_sphere"),
        orientation=None,
    )
    with pytest.warns(sl.DataWarning):
        (label,) = labels(folder / "slicerio_overlapping.csv", spec).values()
    layers = nrrd.read(str(folder / "SegmentationOverlapping.seg.nrrd"))[0].transpose(0, 3, 2, 1)
    assert np.array_equal(label, np.where(layers[1] == 1, 2, layers[0] == 6))


@given(st.integers(0, 99), st.sampled_from([2, 300]), st.sampled_from([7, 64, 999]))
def test_counting_in_pieces_equals_counting_runs(seed, values, piece):
    label = np.random.default_rng(seed).integers(-1, values, (3, 9, 11)).astype(np.int16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(locations, "LOCATIONS", 20)
        whole = locations.count_label(label)
        patch.setattr(locations, "_PIECE", piece)
        found = locations.count_label(label)
    assert (found.values.tolist(), found.counts) == (whole.values.tolist(), whole.counts)
    assert all(map(np.array_equal, found.locations, whole.locations)) and found.box == whole.box
    assert whole.counts == np.unique(label, return_counts=True)[1].tolist()


def test_a_scan_listed_as_a_label_is_refused_before_it_is_counted(tmp_path):
    noise = np.random.default_rng(0).integers(-999, 999, (6, 512, 512), np.int16)
    case = sl.Case("a", path := write(tmp_path / "ct.nii", noise), path)
    with pytest.raises(sl.DataError, match=r"ct.nii holds over 256 .* columns swapped"):
        labels([case])


def test_names_let_no_stray_value_through(scan):
    case = sl.Case("a", scan, write(scan.with_name("label.mha"), 3 * LIVER))
    with pytest.raises(sl.DataError, match="holds the value 3"):
        labels([case], class_names=NAMES, label_map={1: 1, 2: 1})


def test_a_grey_colour_is_predicted_and_scored_as_itself(tmp_path):
    cases = [picture(tmp_path, "a", 255 * LIVER[0])]
    assert proposed(cases, SHAPE[1:], label_map={(255, 255, 255): 1}).num_classes == 2
    spec = raw_spec(SHAPE[1:], 2, label_map={(255, 255, 255): 0, (0, 0, 0): 1})
    sl.TestLoader(cases, spec).predict(lambda x: 1.0 - LIVER[:1, ..., None], tmp_path / "out")
    assert sl.inference.score_folder(cases, spec, tmp_path / "out")["dice_1"].item() == 1


def test_masks_are_scored_by_name(scan):
    for name, mask in (("cyst", TUMOUR), ("kidney", LIVER)):
        write(scan.parent / "a" / f"{name}.mha", mask)
    cases, out = [sl.Case("a", scan, scan.parent / "a")], scan.parent / "out"
    spec = proposed(cases, class_names=("background", "kidney", "cyst"))
    sl.TestLoader(cases, spec).predict(lambda x: np.eye(3)[TRUTH[None]], out, format="seg.nrrd")
    assert sl.inference.score_folder(cases, spec, out)["dice_2"].item() == 1
    with pytest.raises(sl.DataError, match="has kidney as 1, but its label as 2"):
        sl.inference.score_folder(cases, 3, out)
