import functools
import importlib
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from segloader import DataError, DataWarning
from segloader.cache import fill as fetching
from segloader.cache.code_fingerprint import fingerprint
from segloader.cache.store import Store
from segloader.io import load_case, resample
from tests.files import SHAPE, classes, make_case, noise


def add(image, amount=1):
    return image + amount


def test_functions_run_in_order_on_each_channel(tmp_path):
    array = noise((*SHAPE, 2), np.float32)
    volume = load_case(make_case(tmp_path, image=array), preprocess=[sitk.Normalize, add])
    truth = (array - array.mean((0, 1, 2))) / array.std((0, 1, 2), ddof=1) + 1
    np.testing.assert_allclose(volume.image, truth, atol=1e-5)


def test_the_label_follows_the_image(tmp_path):
    case = make_case(tmp_path)
    for crop in (lambda image: image[2:, 1:5, :], lambda a, b: (a[2:, 1:5, :], b[2:, 1:5, :])):
        store = Store([case], preprocess=crop)
        np.testing.assert_array_equal(store.open(0).image[0], noise()[:, 1:5, 2:])
        np.testing.assert_array_equal(store.open(0).label, classes()[:, 1:5, 2:])
        assert store.summaries[0].file_grid.shape == SHAPE
    finer = load_case(case, preprocess=functools.partial(resample, spacing=(1, 0.9, 0.7)))
    np.testing.assert_array_equal(finer.label, classes().repeat(2, 0))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda image: 1 / 0, "ZeroDivisionError"),
        (lambda image: None, "returned NoneType"),
        (lambda image, label: image, "return both"),
        (lambda image, label: (image[1:], label), "another grid"),
        (lambda image: sitk.GetImageFromArray(noise()), "CopyInformation"),
    ],
)
def test_a_faulty_function_is_named_with_its_case(tmp_path, step, cause):
    with pytest.raises(DataError, match=f"a  .*a.nii.gz fails in .* <lambda>: .*{cause}"):
        Store([make_case(tmp_path)], preprocess=step)


def test_results_are_cached_by_their_arguments(tmp_path, monkeypatch):
    case = make_case(tmp_path)
    for amount in (2, 3, 2):
        store = Store([case], preprocess=functools.partial(add, amount=amount))
        np.testing.assert_array_equal(store.open(0).image[0], noise() + amount)
        if amount == 3:
            monkeypatch.setattr(fetching, "decode", None)


def test_an_opaque_object_is_never_trusted(tmp_path):
    case = make_case(tmp_path)
    for amount in (1, 2):
        hidden = (n for n in [amount])
        with pytest.warns(DataWarning, match="uses a generator"):
            store = Store([case], preprocess=lambda image, g=hidden: image + next(g))
        np.testing.assert_array_equal(store.open(0).image[0], noise() + amount)


SOURCES = [
    "def f(x): return x + @",
    "def f(x, a=@): return x + a",
    "def f(x, *, a=@): return x + a",
    "f = (lambda a: lambda x: x + a)(@)",
    "A = {'k': [@, {'p', 'q', 'r'}]}\ndef f(x): return [A for _ in x]",
    "def g(x): return f(x) + @\ndef f(x): return g(x)",
    "import functools\n@functools.cache\ndef g(): return @\ndef f(x): return g()",
    "import numpy as np\nA = np.zeros(9999)\nA[5000] = @\ndef f(x): return np.sum(A)",
    "import types\nm = types.ModuleType('m')\nm.a = @\ndef f(x): return m.a",
    "class C:\n def g(s): return @\n def __call__(s, x): return s.g()\nf = C()",
    "import dataclasses as d\n@d.dataclass\nclass C:\n a: int\n def g(s, x): pass\nf = C(@).g",
    "import enum, re\nE = enum.Enum('E', {'a': @})\nR = re.compile('a')\nf = lambda x: (E.a, R)",
    "import SimpleITK as s\nm = s.MedianImageFilter()\nm.SetRadius(@)\nf = m.Execute",
    "import SimpleITK as s\nm = s.Image(2, 2, s.sitkUInt8) + @\nf = lambda x: s.Add(x, m)",
]


def digest(source, number):
    names = {"__name__": "__main__"}
    exec(source.replace("\n@", "\n\0").replace("@", str(number)).replace("\0", "@"), names)
    return fingerprint(names["f"])


@pytest.mark.parametrize("source", SOURCES)
def test_an_edit_changes_the_fingerprint_and_a_comment_does_not(source):
    assert digest(source, 1) == digest(f"# moved\nOTHER = 5\n{source}", 1) != digest(source, 2)


def test_a_module_imported_inside_the_function_counts(tmp_path, monkeypatch):
    (tmp_path / "my_filters.py").write_text("def g(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    source = "def f(x):\n from my_filters import g\n return g()"
    before = digest(source, 0)
    sys.modules["my_filters"].g = lambda: 2
    assert digest(source, 0) != before
    del sys.modules["my_filters"]


def test_fingerprints_are_the_same_in_another_process():
    code = "from tests.decoding.test_preprocess import *; print([digest(s, 1) for s in SOURCES])"
    env = os.environ | {"PYTHONHASHSEED": "5", "PYTHONPATH": os.pathsep.join(sys.path)}
    other = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert other.strip() == str([digest(source, 1) for source in SOURCES])


@pytest.mark.parametrize("gain", [1, 3])
def test_the_label_follows_a_repaired_header(tmp_path, gain):
    def repair(image):
        image = sitk.Cast(image, sitk.sitkFloat32) * gain
        image.SetOrigin((12, -18, 31))
        image.SetSpacing((0.7, 0.9, 3))
        return image

    case = make_case(tmp_path)
    volume = load_case(case, preprocess=repair)
    assert (volume.origin, volume.spacing) == ((31, -18, 12), (3, 0.9, 0.7))
    np.testing.assert_array_equal(volume.label, load_case(case).label)


def widen(image):
    image = sitk.Image(image)
    image.SetSpacing([1.2 * size for size in image.GetSpacing()])
    return image


def trim(image):
    return image[1:-1, 1:-1, :]


def refine_and_window(image):
    size = [round(1.3 * n) + 2 for n in image.GetSize()]
    spacing = [size / 1.3 for size in image.GetSpacing()]
    where = image.GetOrigin(), spacing, image.GetDirection()
    finer = sitk.Resample(image, size, sitk.Transform(), sitk.sitkLinear, *where)
    return sitk.Clamp(finer, upperBound=float(np.median(sitk.GetArrayViewFromImage(image))))


def keep_origin(image):
    """A crop by NumPy, which forgets to move the origin."""
    cropped = sitk.GetImageFromArray(sitk.GetArrayFromImage(image)[:, 1:, 2:-1])
    for part in ("Spacing", "Origin", "Direction"):
        getattr(cropped, f"Set{part}")(getattr(image, f"Get{part}")())
    return cropped


def nudge(image):
    image = sitk.Image(image)
    image.SetOrigin(image.TransformContinuousIndexToPhysicalPoint((1.5, 0, 0)))
    return image


def turn_and_forget(image):
    turned = sitk.PermuteAxes(image, (1, 0, 2))
    turned.SetDirection(image.GetDirection())
    return turned


def smooth(shape=(12, 20, 24)):
    return ndimage.gaussian_filter(noise(shape, np.float32), 3)


@pytest.mark.parametrize("image", [noise((12, 20, 24)), smooth()], ids=["noise", "smooth"])
@pytest.mark.parametrize(
    "step",
    [
        lambda image: trim(widen(image)),
        lambda image: sitk.Normalize(trim(nudge(image))),
        lambda image: resample(widen(image), 1.1),
        keep_origin,
        turn_and_forget,
    ],
)
def test_a_new_header_and_size_at_once_are_refused(tmp_path, step, image):
    with pytest.raises(DataError, match=r"label cannot follow.*in another"):
        load_case(make_case(tmp_path, image=image), preprocess=step)


@pytest.mark.parametrize("image", [noise((12, 20, 24)), smooth()], ids=["noise", "smooth"])
def test_functions_that_keep_the_anatomy_in_place_pass(tmp_path, image):
    case = make_case(tmp_path, image=image)
    for step in (
        refine_and_window,
        lambda image: sitk.Median(trim(image)),
        [trim, sitk.GradientMagnitude],
        lambda image: sitk.MirrorPad(image, (3, 2, 1), (0, 5, 2)),
        lambda image: sitk.BinShrink(image, (3, 3, 1)),
        lambda image: sitk.Shrink(image, (2, 3, 2)),
        lambda image: sitk.DICOMOrient(image, "SAR"),
    ):
        load_case(case, preprocess=step)
    with warnings.catch_warnings(action="error", category=DataWarning):
        apart = load_case(case, preprocess=[widen, trim])
    np.testing.assert_array_equal(apart.label, classes(image.shape)[:, 1:-1, 1:-1])


def test_a_place_that_a_strong_filter_hides_gets_a_warning(tmp_path):
    def refine_and_blur(image):
        return sitk.DiscreteGaussian(resample(image, 0.6)[1:, 1:, 1:], 0.4)

    with pytest.warns(DataWarning, match="cannot be confirmed"):
        load_case(make_case(tmp_path, image=noise((12, 20, 24))), preprocess=refine_and_blur)


def test_a_module_that_is_imported_by_its_name_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def clamp(image):
        return sitk.Clamp(image, upperBound=importlib.import_module("by_its_name").HIGH)

    digests = set()
    for high in (200, 5000):
        (tmp_path / "by_its_name.py").write_text(f"HIGH = {high}")
        importlib.invalidate_caches()
        digests.add(fingerprint(clamp))
    assert len(digests) == 2
