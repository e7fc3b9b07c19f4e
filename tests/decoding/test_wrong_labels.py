"""Labels that could be misread: nested masks, misspelt names, binary pictures and ids in names."""

import itertools

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

import segloader as sl
from tests.decoding.test_names import (
    LIVER,
    SHAPE,
    SPLEEN,
    TUMOUR,
    box,
    labels,
    proposed,
    slicer,
    write,
)
from tests.scans import raw_spec

LESION = box((0, 4), (2, 4))  # a quarter lies outside the liver
FLAT = (48, 64)
DISC = np.hypot(*np.ogrid[-22:26, -30:34]) < 15
SOFT = np.rint(ndimage.gaussian_filter(255.0 * DISC, 1.2)).astype(np.uint8)


@pytest.fixture
def scan(tmp_path):
    return write(tmp_path / "scan.mha", np.random.default_rng(0).random(SHAPE, np.float32))


def labelled(scan, form, masks, name="a"):
    """A case whose label has these masks, by their names."""
    if form == "layers":
        return slicer(scan, name, *((key, 1, n, masks[key]) for n, key in enumerate(masks)))
    paths = {f"label_{k}": write(scan.parent / name / f"{k}.mha", m) for k, m in masks.items()}
    label = paths if form == "columns" else {"label": scan.parent / name}
    return sl.read_cases(pd.DataFrame([{"id": name, "image": scan, **label}]))[0]


@pytest.mark.parametrize("form", ["columns", "folder", "layers"])
def test_nested_structures_survive_in_any_order(scan, form):
    masks = {"lesion": LESION, "liver": LIVER, "body": box((0, 7), (0, 7))}
    truth = np.select([m > 0 for m in masks.values()], list(masks), "background")
    case = labelled(scan, form, masks)
    specs = [
        raw_spec(SHAPE, 4, class_names=("background", *p)) for p in itertools.permutations(masks)
    ]
    for spec in (proposed([case]), *specs):
        assert np.array_equal(np.array(spec.class_names)[labels([case], spec)["a"]], truth)


def test_a_small_part_of_a_class_survives_and_a_mere_overlap_goes_by_order(scan):
    lesions = TUMOUR + box((5, 8), (5, 8))
    case = labelled(scan, "columns", {"lesions": lesions, "liver": LIVER})
    with pytest.warns(sl.DataWarning, match="liver takes 4 voxels from lesions"):
        assert np.array_equal(sl.load_case(case).label, np.where(LIVER - TUMOUR, 2, lesions))


@pytest.mark.parametrize("form", ["folder", "layers"])
def test_two_classes_cannot_have_the_same_voxels(scan, form):
    with pytest.raises(sl.DataError, match="same voxels for ctv and gtv"):
        proposed([labelled(scan, form, {"ctv": LIVER, "gtv": LIVER})])


@pytest.mark.parametrize("form", ["folder", "layers"])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("bladder", "Bladder1"),
        ("bladder", "Blader"),
        ("bladder", "bladder_old"),
        ("tumour", "Tumor"),
        ("liver", "livar"),
        ("kidney_left", "L_Kidney"),
    ],
)
def test_a_name_that_is_nearly_a_class_is_refused(scan, form, right, wrong):
    cases = [
        labelled(scan, form, {n: LIVER, "rectum": SPLEEN}, f"c{k}")
        for k, n in enumerate((right, wrong))
    ]
    names = ("background", right, "rectum")
    with pytest.raises(sl.DataError, match=f"{wrong}, which is nearly"):
        labels(cases, class_names=names)
    with pytest.raises(sl.DataError, match="If they are one class"):
        proposed(cases)
    found = labels(cases, class_names=names, label_map={wrong: 1})
    assert np.array_equal(found["c1"], LIVER + 2 * SPLEEN)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("parotid_l", "Parotid_R"),
        ("kidney_left", "right_kidney"),
        ("rib_1", "rib_11"),
        ("vertebrae_L1", "vertebrae_T1"),
    ],
)
def test_another_side_or_number_is_no_misspelling(scan, one, other):
    case = labelled(scan, "layers", {other: LIVER, "rectum": SPLEEN})
    with pytest.warns(sl.DataWarning, match="are background"):
        assert np.array_equal(labels([case], class_names=("b", "rectum", one))["a"], SPLEEN)


def test_ids_never_become_names(scan):
    ids = "MRN4711", "MRN4712"
    folders = [labelled(scan, "folder", {f"{n}_liver": LIVER, f"{n}_x": SPLEEN}, n) for n in ids]
    assert proposed(folders).class_names == ("background", "liver", "x")
    with pytest.raises(sl.DataError, match="holds the case's id"):
        proposed([labelled(scan, "layers", {f"{n} liver": LIVER, "x": SPLEEN}, n) for n in ids])
    with pytest.raises(sl.DataError, match="If they are one class"):
        proposed(
            [labelled(scan, "folder", {f"{n}_x": LIVER}, k) for k, n in zip("ab", ids, strict=True)]
        )
    assert proposed([slicer(scan, ids[0], (ids[0], 1, 0, LIVER))]).class_names is None
    row = {"id": ids[0], f"image_{ids[0]}_t1": scan, "label": write(scan.with_name("l.mha"), LIVER)}
    assert proposed(pd.DataFrame([row])).channel_names is None


def test_probabilities_are_no_mask(scan):
    case = labelled(scan, "columns", {"liver": 0.01 + 0.9 * LIVER})
    with pytest.raises(sl.DataError, match="fractions"):
        sl.load_case(case)


def pictures(folder, **masks):
    """A case for each mask, whose name ends with its format."""
    Image.fromarray(np.random.default_rng(0).integers(0, 255, FLAT, np.uint8)).save(
        folder / "i.png"
    )
    for name, mask in masks.items():
        picture = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
        picture.save(folder / name.replace("_", "."))
    return [sl.Case(name, folder / "i.png", folder / name.replace("_", ".")) for name in masks]


def test_black_and_white_pictures_are_one_class_however_they_are_saved(tmp_path):
    white = Image.fromarray(DISC).convert("L")
    reversed_palette = Image.fromarray((~DISC).view(np.uint8))
    reversed_palette.putpalette([255, 255, 255, 0, 0, 0])
    cases = pictures(
        tmp_path,
        bit_png=DISC,
        bit_tif=DISC,
        ones_png=DISC.view(np.uint8),
        grey_bmp=white,
        deep_png=DISC * np.uint16(65535),
        clear_png=np.dstack([white] * 4),
        palette_png=reversed_palette,
        grey_jpg=white,
        colour_jpg=white.convert("RGB"),
        soft_png=SOFT,
        soft_gif=SOFT,
        softdeep_png=SOFT * np.uint16(257),
    )
    proposed(cases, FLAT).save(tmp_path / "spec.json")
    spec = sl.PatchSpec.load(tmp_path / "spec.json")
    assert spec.binary_masks and spec.num_classes == 2
    for name, label in labels(cases, spec).items():
        assert np.array_equal(label, SOFT > 127 if "soft" in name else DISC), name
    for case in cases[-5:]:  # as one of several masks, too
        row = {"image": case.images[0], "label_disc": case.label}
        found = sl.load_case(sl.read_cases(pd.DataFrame([row]))[0]).label[0]
        assert np.array_equal(found, SOFT > 127 if "soft" in case.id else DISC)
    with pytest.raises(sl.DataError, match="binary_masks=True"):
        labels(cases[-3:-2], 2, FLAT, label_map={255: 1})


@pytest.mark.parametrize("factor", [0.25, 0.5, 0.8, 3])
@pytest.mark.parametrize("kernel", [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS])
def test_a_resized_mask_is_still_black_and_white(tmp_path, kernel, factor):
    square = Image.fromarray(np.pad(np.full((50, 50), 255, np.uint8), (21, 29)))
    square.resize((int(100 * factor),) * 2, kernel).save(path := tmp_path / "a.png")
    assert proposed([sl.Case("a", path, path)], FLAT).binary_masks


@pytest.mark.parametrize("thin", [False, True])
def test_evenly_filled_greys_are_classes(tmp_path, thin):
    greys = DISC * np.uint8(255)
    greys[2 : 3 if thin else 6] = 128
    cases = pictures(tmp_path, a_png=greys, b_png=DISC * np.uint8(255))
    assert proposed(cases, FLAT).label_map == {128: 1, 255: 2}
    with pytest.raises(sl.DataError, match=r"a\.png is not black and white"):
        labels(cases, proposed(cases[1:], FLAT))


def test_several_classes_that_were_smoothed_or_compressed_are_refused(tmp_path):
    greys = np.where(DISC, 255, 128 * (np.arange(64) < 12)).astype(np.uint8)
    blurred, lossy = pictures(tmp_path, a_png=ndimage.gaussian_filter(greys, 1), b_jpg=greys)
    with pytest.raises(sl.DataError, match="smoothed edges"):
        proposed([blurred], FLAT)
    with pytest.raises(sl.DataError, match="mask that was smoothed"):
        proposed(pictures(tmp_path, d_png=np.dstack([SOFT // 8 * 8, 0 * SOFT, 0 * SOFT])), FLAT)
    for case in (lossy, *pictures(tmp_path, c_jpg=DISC.view(np.uint8))):
        with pytest.raises(sl.DataError, match="JPEG compression"):
            sl.load_case(case)


def test_volumes_of_1_beside_volumes_of_255_are_one_class(scan):
    cases = [sl.Case(str(n), scan, write(scan.with_name(f"{n}.nii"), LIVER * n)) for n in (1, 255)]
    assert all(np.array_equal(one, LIVER) for one in labels(cases, proposed(cases)).values())


def test_names_that_every_case_lists_are_two_classes_though_never_both_drawn(scan):
    names = "lung", "lung_nodule"
    cases = [labelled(scan, "folder", {n: LIVER * (n == k) for n in names}, k[-2:]) for k in names]
    assert proposed(cases).class_names[1:] == names


@pytest.mark.parametrize("alpha", [0, 255])
def test_an_empty_mask_with_transparency_is_black_and_white(tmp_path, alpha):
    empty = np.broadcast_to(np.uint8([0, 0, 0, alpha]), (*FLAT, 4)).copy()
    cases = pictures(tmp_path, a_png=SOFT, b_png=empty)
    with pytest.warns(sl.DataWarning, match="is empty"):
        assert not labels(cases, proposed(cases, FLAT))["b_png"].any()
