"""SimpleITK functions as image steps."""

from functools import partial

import numpy as np
import pytest
import SimpleITK as sitk

import segloader as sl
from segloader import augment as a
from segloader import profiling
from tests.scans import noise_case, raw_spec, same_bits, train_loader, write_case

ENGINES = ["numba", "sitk", "torch"]
TURNED = [[0, 0, 1], [0, -1, 0], [1, 0, 0]]
LARGE = (30, 44, 46)  # so that a part is less than the scan


def median(image, label, rng):
    return sitk.Median(image, [2] * image.GetDimension()), label


def bspline(image, label, rng):
    transform = sitk.BSplineTransformInitializer(image, [2] * image.GetDimension())
    transform.SetParameters(rng.uniform(-3, 3, len(transform.GetParameters())).tolist())
    return (
        sitk.Resample(image, transform, sitk.sitkLinear),
        sitk.Resample(label, transform, sitk.sitkNearestNeighbor),
    )


def bias_field(image, label, rng):
    coarse = sitk.GetImageFromArray(rng.normal(0, 0.2, (4,) * 3).astype(np.float32))
    coarse.SetSpacing([size / 3 for size in image.GetSize()])
    field = sitk.Resample(coarse, image.GetSize(), interpolator=sitk.sitkBSpline)
    field.CopyInformation(image)
    return image * sitk.Exp(field), label


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 6, 8), {}),
        ((4, 6, 8), {"spacing": (1.3, 0.9, 1.7), "interpolation": "cubic"}),
        ((6, 8), {"context": 1, "spacing": (1.1, 1.4)}),
    ],
)
def test_a_median_step_equals_that_median_in_preprocess(tmp_path, engine, shape, options):
    case = noise_case(tmp_path, shape=LARGE, dtype=np.int16, channels=2, direction=TURNED)
    spec, moves = raw_spec(shape, **options), [a.Rotate(40, p=0.5), a.Flip(swap=[(1, 2)])]
    stepped = train_loader(case, spec, [*moves, median], engine=engine)
    before = train_loader(case, spec, moves, preprocess=lambda image: median(image, None, None)[0])
    for number in range(8):
        (image, label), (expected, classes) = stepped[number], before[number]
        np.testing.assert_allclose(image, expected, atol=0.01)
        assert (label != classes).mean() < 0.01


@pytest.mark.parametrize("step", [bspline, bias_field])
def test_random_steps_repeat_on_every_engine_and_thread(tmp_path, step):
    case, spec = noise_case(tmp_path, shape=LARGE), sl.PatchSpec((4, 6, 8), 3, labels="sparse")
    loader = train_loader(case, spec, [step])
    patches = [loader[number] for number in range(8)]
    batches = loader.dataset(1, read_threads=2).as_numpy_iterator()
    assert same_bits(patches, [(image[0], label[0]) for image, label in batches])
    assert not np.allclose(patches[0][0], train_loader(case, spec)[0][0], atol=0.01)
    for engine in ENGINES[1:]:
        image, label = train_loader(case, spec, [step], engine=engine)[3]
        np.testing.assert_allclose(image, patches[3][0], atol=1e-5)
        np.testing.assert_array_equal(label, patches[3][1])


def test_a_step_sees_its_part_at_its_true_place_with_its_margin(tmp_path):
    case = noise_case(tmp_path, shape=(60, 60, 60), spacing=(2, 1, 0.5), direction=TURNED)
    scan, seen = sitk.ReadImage(case.images[0]), []

    def look(image, label, rng):
        seen.append(image)
        return image, label

    wide = partial(look)
    wide.margin = 3
    for steps, margin in (([look], 8), ([wide], 3), ([wide, look], 11)):
        loader = train_loader(case, sl.PatchSpec((2, 2, 2), 3), steps, foreground_fraction=0)
        central = next(n for n in range(99) if all(15 < c < 45 for c in loader.plan(n).centre))
        loader[central]
        assert all(0 <= size - (2 + 2 * margin) <= 2 for size in seen[-1].GetSize())
        there = sitk.Resample(scan, seen[-1], interpolator=sitk.sitkNearestNeighbor)
        np.testing.assert_array_equal(*map(sitk.GetArrayFromImage, (seen[-1], there)))


@pytest.mark.parametrize("count", [3, 300])
def test_steps_run_in_order_on_class_numbers(tmp_path, count):
    label = np.zeros((6, 6, 6), np.int16)
    label[:2], label[2:4] = 1000, 7
    case = write_case(tmp_path, "a", np.arange(216.0).reshape(6, 6, 6), label)
    spec = raw_spec((6, 6, 6), count, label_map={1000: count - 1}, ignore_label=7)

    def add(image, label, rng):
        assert set(sitk.GetArrayViewFromImage(label).ravel()) == {0, count - 1, count}
        return image + 1, label

    def double(image, label, rng):
        return image * 2, sitk.ChangeLabel(label, {0: 1})

    image, classes, weights = train_loader(case, spec, [add, a.OneOf([double])])[0]
    np.testing.assert_array_equal(image.ravel(), (np.arange(216) + 1) * 2)
    assert classes[::2, 0, 0].tolist() == [count - 1, 0, 1]
    assert weights[::2, 0, 0].tolist() == [1, 0, 1]


def test_a_picture_is_a_2d_image(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (20, 24, 3), np.uint8)
    sitk.WriteImage(picture := sitk.GetImageFromArray(pixels, isVector=True), tmp_path / "a.png")
    sitk.WriteImage(sitk.GetImageFromArray(pixels[..., 0] % 2), tmp_path / "b.png")
    case = sl.Case("a", tmp_path / "a.png", tmp_path / "b.png")
    image, _ = train_loader(case, raw_spec((20, 24)), [median])[0]
    np.testing.assert_array_equal(image, sitk.GetArrayFromImage(sitk.Median(picture, [2, 2])))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda image, label, rng: image, r"must return \(image, label\)"),
        (lambda image, label, rng: (np.zeros(3), label), "belongs in array"),
        (lambda image, label, rng: (image[1:], label), "must keep the size"),
        (lambda image, label, rng: (image, sitk.Flip(label, [True] * 3)), "label must keep"),
        (lambda image, label, rng: (sitk.Compose(image, image), label), "keep 1 real channel"),
        (lambda image, label, rng: (image + float("nan"), label), "NaN"),
        (lambda image, label, rng: (image, label + 3), "from 0 to 2"),
    ],
)
def test_a_bad_result_is_refused_with_its_step_and_case(tmp_path, step, message):
    with pytest.raises(RuntimeError, match=f"<lambda> failed on case a: .*{message}"):
        train_loader(noise_case(tmp_path), raw_spec((4, 4, 4)), [step])[0]


@pytest.mark.parametrize("step", [sitk.MedianImageFilter(), lambda image: image])
def test_what_is_no_step_is_refused_at_once(step):
    with pytest.raises(ValueError, match=r"function \(image, label, rng\)"):
        a.Augmentation(image=[step])


def test_the_profiler_names_each_step(tmp_path):
    loader = train_loader(noise_case(tmp_path), raw_spec((4, 4, 4)), [median, median])
    steps = profiling.time_steps(loader, batch_size=2, batches=2).loc["train", "3D"].index
    assert {("augment img.", "median"), ("augment img.", "median #2")} <= set(steps)
