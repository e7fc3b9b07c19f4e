"""What `segloader train` chooses: the patches, the flips and what to keep."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from segloader import PatchSpec, TestLoader, TrainLoader, augment
from segloader.cases.reading import case_list
from segloader.loaders.base import reader_of
from segloader.spec.stores import Reading
from segloader.workflow import proposals as patches
from segloader.workflow import resolution
from segloader.workflow.postprocessing import choose_postprocessing, gain_of
from segloader.workflow.proposals import mirrored_axes
from tests.inference import scans
from tests.inference.scans import plain_spec, write_case

SIDES = ("background", "kidney_right", "kidney_left")
READING = Reading(False, None, None, False, 2**31, None)


def test_no_axis_is_mirrored_along_which_classes_are_known_by_their_side(tmp_path):
    def axes(size, *starts, scarce=False):
        cases = []
        for number, (one, two) in enumerate(starts):
            label = np.zeros((6, 8, 20), np.uint8)
            label[2:4, 2:6, one : one + 4], label[2:4, 2:6, two : two + 4] = 1, 2
            cases.append(write_case(tmp_path, f"c{number}", label))
        loader = TrainLoader(cases, spec := plain_spec(), cache=False)
        sided = patches.sided_axes(spec, reader_of(loader).store, [case.id for case in cases])
        return mirrored_axes(patches.proposed_recipe(spec, size, sided, scarce), spec)

    kidneys, anywhere = [(2, 14), (3, 13)], [(2, 14), (13, 3)]
    assert (axes("small", *kidneys), axes("large", *kidneys)) == ("", "zy")
    assert (axes("small", *anywhere), axes("large", *anywhere)) == ("x", "zyx")
    assert axes("small", *kidneys, scarce=True) == "zy"


def test_prediction_mirrors_what_the_recipe_does_unless_classes_would_change_sides():
    def axes(spec, **options):
        return mirrored_axes(augment.Augmentation(image=[augment.Flip(**options)]), spec)

    assert axes(plain_spec((8, 8)), axes="zx") == "x"
    assert axes(plain_spec(), swap=[(1, 2)]) == ""
    assert axes(plain_spec(class_names=SIDES), swap=()) == "zy"
    assert axes(plain_spec(class_names=SIDES, orientation=None), axes="y") == ""


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("shape", [(4, 16, 16), (16, 16)])
@pytest.mark.parametrize("names", [None, SIDES])
def test_no_proposed_recipe_puts_the_left_class_on_the_right(tmp_path, size, shape, names):
    label = np.zeros((4, 16, 16), np.uint8)
    label[:, 5:11, 2:6], label[:, 5:11, 10:14] = 1, 2
    cases = [write_case(tmp_path, "a", label, spacing=(1, 1, 4))]
    spec = plain_spec(shape, class_names=names, labels="sparse")
    store = reader_of(TrainLoader(cases, spec, cache=False)).store
    recipe = patches.proposed_recipe(spec, size, patches.sided_axes(spec, store, ["a"]), True)
    loader = TrainLoader(cases, spec, augment=recipe, cache=False, foreground_fraction=0)
    for number in range(100):
        one, two = (np.nonzero(loader[number][1] == n)[len(shape) - 1] for n in (1, 2))
        assert one.mean() < two.mean()


def test_the_small_network_gets_a_large_scan_coarser_and_the_large_one_as_it_is(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(resolution._QUICK_SCAN, 3, 16**3)
    monkeypatch.setitem(resolution._LEAST_SCAN, 3, 16**3)
    label = np.pad(np.ones((8, 32, 32), np.uint8), [(4, 4), (16, 16), (16, 16)])
    listed = case_list([write_case(tmp_path, "a", label, spacing=(1, 1, 4))])
    small, large = (
        patches.proposed_patches(listed, READING, size, {}, own_model=False)[0]
        for size in ("small", "large")
    )
    assert small.spacing == pytest.approx((4, 4, 4), rel=0.03) and small.labels == "sparse"
    assert large.spacing == (4, 1, 1) and not small.deep_supervision
    assert large.deep_supervision == ((1, 2, 2), (1, 4, 4), (2, 8, 8))


def ball(shape, radius, spacing):
    axes = np.ogrid[tuple(map(slice, shape))]
    steps = zip(axes, shape, spacing, strict=True)
    return (sum(((a - n / 2) * mm) ** 2 for a, n, mm in steps) < radius**2).astype(np.uint8)


def proposal(cases, size="small", **given):
    return patches.proposed_patches(case_list(cases), READING, size, given, own_model=False)[0]


@pytest.mark.parametrize(("spacing", "mean_chord"), [((2, 1, 1), 4 / 3), ((0.5, 1), np.pi / 2)])
def test_thickness_is_the_mean_chord(tmp_path, spacing, mean_chord):
    label = ball((100,) * len(spacing), 20, spacing)
    cases = [write_case(tmp_path, "a", label, spacing=spacing[::-1])]
    spec = plain_spec((8,) * len(spacing), 2, spacing=spacing)
    store = reader_of(TrainLoader(cases, spec, cache=False)).store
    assert resolution.thicknesses(spec, store) == [pytest.approx(20 * mean_chord, rel=0.02)]


def test_a_thick_class_is_seen_whole_and_a_thin_one_keeps_every_voxel(tmp_path):
    label = ball((96, 96, 96), 36, (1, 1, 1))
    thick = proposal([write_case(tmp_path, "thick", label, spacing=(1, 1, 1))])
    assert thick.spacing == pytest.approx((2, 2, 2), rel=0.03) and thick.antialias
    label[:, 2:4, 2:4] = 2
    assert proposal([write_case(tmp_path, "thin", label, spacing=(1, 1, 1))]).spacing == (1, 1, 1)


def test_a_picture_is_shrunk_into_one_patch_unless_its_classes_are_thin(tmp_path):
    label = ball((540, 800), 150, (1, 1))
    head = [write_case(tmp_path, "head", label, ending=".png")]
    assert (proposal(head).resize, proposal(head).shape) == ("pad", (160, 256))
    assert not proposal(head, "large").resize and not proposal(head, shape=(64, 64)).resize
    label[::8] = label[:, ::8] = 0
    vessels = proposal([write_case(tmp_path, "vessels", label, ending=".png")])
    assert (vessels.resize, vessels.spacing, vessels.shape) == (None, None, (256, 256))


def test_thin_sheets_in_a_large_scan_are_not_coarsened_away(tmp_path, monkeypatch):
    monkeypatch.setitem(resolution._QUICK_SCAN, 3, 16**3)
    label = np.zeros((64, 64, 64), np.uint8)
    label[::8] = 1
    assert proposal([write_case(tmp_path, "a", label, spacing=(1, 1, 1))]).spacing == (1, 1, 1)


@pytest.mark.parametrize(
    ("second", "coarse", "expected"),
    [("pet", "abc", True), ("pet", "a", False), ("pet", "", False), ("t2", "abc", False)],
)
def test_only_a_pet_that_always_has_its_own_grid_is_resampled(tmp_path, second, coarse, expected):
    rows = []
    for name in "abc":
        ct = write_case(tmp_path, name, label := ball((8, 8, 8), 3, (1, 1, 1)))
        own = label[::2, ::2, ::2] if name in coarse else label
        spacing = (1.4, 2.6, 5) if name in coarse else None
        other = write_case(tmp_path, f"{name}2", own, spacing=spacing)
        rows.append({"id": name, "image_ct": ct.images[0], f"image_{second}": other.images[0]})
    assert patches.pet_has_own_grid(case_list(pd.DataFrame(rows)), READING) == expected


def test_a_gain_within_the_noise_does_not_count():
    def gain(*after, before=0.5):
        tables = (pd.DataFrame({"d": values}) for values in ([before] * len(after), after))
        return gain_of(*tables, ["d"])

    assert gain(0.6, 0.6, 0.5) == (pytest.approx(0.2 / 3), True)
    assert gain(0.6, 0.5, 0.5)[1]
    assert gain(0.8, 0.3, 0.5) == (pytest.approx(0.1 / 3), False)
    assert not gain(0.5, 0.5)[1]
    assert not gain(0.9)[1]
    assert gain(np.nan, np.nan, before=0.0) == (1, True)  # false finds are gone


def test_parts_are_removed_for_the_class_that_gains_and_mirroring_only_if_it_does(tmp_path):
    label = np.zeros((8, 16, 16), np.uint8)
    label[1:6, 1:6, 1:6], label[1:6, 9:14, 1:6] = 1, 1  # two organs, so the largest is not enough
    label[1:4, 1:4, 10:13], label[6, 8, 10] = 2, 2  # and a true speck
    image = label.copy()
    image[6, 14, 14] = 1  # a false one
    image[7, 14, 8] = 3  # and one of a class that no label has, whose true size is unknown
    cases = [write_case(tmp_path, name, label, image=image, spacing=(1, 1, 1)) for name in "ab"]
    oracle = partial(scans.oracle, classes=4)
    loader = TestLoader(cases, PatchSpec(label.shape, 4, normalize=None), cache=False)
    finish, alone = choose_postprocessing([(loader, oracle)], ["ab", "a"], "x", False)
    assert not any(alone.options.values())
    assert finish.options == {"mirror": "", "largest_component": [], "min_volume": {1: 0.01}}

    def doubtful_on_one_side(images):
        scores = oracle(images)
        scores[:, :, :, :3] = 0.4, 0.3, 0.3, 0
        return scores

    trials = [(loader, doubtful_on_one_side)]
    assert choose_postprocessing(trials, ["ab"], "x", False)[0].mirror == "x"
