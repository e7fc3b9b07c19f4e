"""A class of the patient's left is never shown on the right."""

import numpy as np
import pytest
import SimpleITK as sitk

import segloader as sl
from segloader import augment as a
from segloader.spec.sides import sided_classes

KIDNEYS = ("background", "kidney_left", "kidney_right")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sides")
    label = np.ones((24, 24, 24), np.uint8)
    label[..., :12] = 2  # the patient's left is at high x
    noise = np.random.default_rng(0).random(label.shape, np.float32)
    for name, array in (("image", noise), ("label", label)):
        sitk.WriteImage(sitk.GetImageFromArray(array), folder / f"{name}.nii")
    return sl.Case("a", folder / "image.nii", folder / "label.nii")


def spec_of(shape=(24, 24, 24), names=KIDNEYS, **options):
    return sl.PatchSpec(shape, 3, class_names=names, labels="sparse", **options)


@pytest.mark.parametrize(
    ("shape", "orientation", "axis"),
    [
        ((24, 24, 24), "LPS", -1),
        ((4, 24, 24), "LPS", -1),
        ((24, 24), "LPS", -1),
        ((24, 24, 24), "PSL", 0),
        ((24, 24), "PLS", 0),
    ],
)
def test_nnunets_recipe_keeps_named_sides(case, shape, orientation, axis):
    spec = spec_of(shape, orientation=orientation)
    recipe = a.Augmentation(image=a.nnunet(spec).image)
    loader = sl.TrainLoader([case], spec, augment=recipe, samples_per_volume=100)
    for number in range(100):
        label = loader[number][1]
        assert np.nonzero(label == 1)[axis].mean() > np.nonzero(label == 2)[axis].mean()
        assert np.linalg.det(loader.plan(number).matrix) > 0


def test_the_argument_overrules_the_names(case):
    assert a.nnunet(spec_of(names=None), sided=True) == a.nnunet(spec_of())
    recipe = a.nnunet(spec_of(), sided=False)
    loader = sl.TrainLoader([case], spec_of(), augment=recipe)
    assert min(loader.plan(number).matrix[2][2] for number in range(20)) < 0


@pytest.mark.parametrize(
    ("names", "sided"),
    [
        (("Left-Hippocampus", "liver"), 1),
        (("LeftLung", "lungright"), 2),
        (("Parotid_L", "Parotid_R"), 2),
        (("KidneyL", "KidneyR"), 2),
        (("LT FEMUR", "Rt Femur"), 2),
        (("ctx-lh-insula", "ctx-rh-insula"), 2),
        (("Niere li.", "Niere re."), 2),
        (("Linke Niere", "Rechte Niere"), 2),
        (("rein gauche", "rein droit"), 2),
        (("riñón izquierdo", "riñón derecho"), 2),
        (("左腎", "右腎"), 2),
        (("lkidney", "rkidney"), 2),
        (("LUL", "RUL"), 2),
        (("Rib_L1", "Rib_R1"), 2),
        (("Parotid_L", "Brainstem"), 1),
        (("cleft", "bright lesion"), 0),
        (("vertebra_L1", "PTV RT"), 0),
        (("LV", "RV"), 0),
    ],
)
def test_the_names_that_say_a_side(names, sided):
    assert sided_classes(spec_of(names=("background", *names))) == dict(enumerate(names[:sided], 1))


def test_a_label_map_names_sides_too_unless_it_merges_them():
    apart = spec_of(names=None, label_map={"kidney_left": 1, "kidney_right": 2})
    merged = spec_of(names=None, label_map={"kidney_left": 1, "kidney_right": 1})
    assert a.nnunet(apart) == a.nnunet(spec_of())
    assert a.nnunet(merged) == a.nnunet(spec_of(names=None))


@pytest.mark.parametrize(
    ("steps", "options", "cause"),
    [
        ([a.Flip()], {}, "'kidney_left' names a side"),
        ([a.OneOf([a.Flip(axes="z")])], {"orientation": "PSL"}, "lie along z"),
        ([a.Flip(axes="zy")], {"orientation": "PSL", "names": None}, "seems to spare"),
        ([a.Flip(swap=[(1, 2)], swap_axis="x")], {"orientation": "PSL"}, "Leave out swap_axis"),
        ([a.Rotate(z=180), a.Flip(axes="y")], {}, "together mirror"),
        ([a.Flip(swap=[(1, 2)]), a.QuarterTurn()], {"names": None}, "together mirror"),
        ([a.Rotate(z=60), a.OneOf([a.Rotate(50)]), a.Flip(axes="y")], {}, "together mirror"),
        ([a.Flip(swap=[(1, 1)])], {}, "'kidney_right' names a side"),
        ([a.Flip(swap=[(1, 2)], swap_axis="y")], {}, "'kidney_left' names a side"),
        ([a.Rotate(y=(-120, 0)), a.Flip(swap=[(1, 2)])], {}, "together mirror"),
    ],
)
def test_a_recipe_that_exchanges_sides_is_refused(case, steps, options, cause):
    with pytest.raises(ValueError, match=cause):
        sl.TrainLoader([case], spec_of(**options), augment=a.Augmentation(image=steps))


@pytest.mark.parametrize(
    "steps",
    [
        [a.Flip(axes="zy"), a.Rotate(30)],
        [a.Flip(axes="zy"), a.Rotate(x=180)],
        [a.Flip(swap=[(1, 2)]), a.Rotate(30)],
        [a.Flip(axes="y"), a.OneOf([a.Rotate(z=45), a.Rotate(z=60)])],
    ],
)
def test_a_recipe_that_keeps_them_is_taken(case, steps):
    loader = sl.TrainLoader([case], spec_of(), augment=a.Augmentation(image=steps))
    for number in range(30):
        label = loader[number][1]
        assert np.nonzero(label == 1)[2].mean() > np.nonzero(label == 2)[2].mean()


def test_a_class_that_is_paired_with_itself_keeps_its_number(case):
    steps = [a.Flip(axes="x", swap=[(1, 1), (2, 2)])]
    loader = sl.TrainLoader([case], spec_of(), augment=a.Augmentation(image=steps))
    for number in range(8):
        is_mirrored = loader.plan(number).matrix[2][2] < 0
        assert loader[number][1][0, 0, 0] == (1 if is_mirrored else 2)
