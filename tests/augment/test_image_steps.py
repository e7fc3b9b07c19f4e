from dataclasses import dataclass, field

import numpy as np
import pytest
from scipy import ndimage

import segloader as sl
from segloader import augment as a
from tests.scans import noise_case, raw_spec, train_loader, write_case

STEPS = [
    a.Rotate(45),
    a.Scale((0.6, 1.6)),
    a.Scale(y=(0.6, 1.6), x=1.3),
    a.Flip(),
    a.QuarterTurn(),
    a.Shear((-20, 20)),
    a.Translate((-6, 6)),
    a.Elastic(4, spacing=10),
    a.OneOf([a.Rotate(z=180), a.Scale(0.5)]),
]


@pytest.fixture
def scan(tmp_path):
    case = noise_case(tmp_path, shape=(9, 9, 9))
    volume = sl.load_case(case)
    return case, volume.image[..., 0], volume.label


def whole(case, step, shape=(9, 9, 9), **options):
    return train_loader(case, raw_spec(shape), [step], foreground_fraction=0, **options)


def places_case(folder, shape=(24, 24, 24), spacing=(1, 1, 1)):
    """Each voxel's intensities are its index plus one, and its label a hash of that."""
    places = np.moveaxis(np.indices(shape), 0, -1) + 1
    return write_case(
        folder, "a", places.astype(np.float32), hashed(places).astype(np.uint8), spacing
    )


def hashed(places):
    return places @ (1, 5, 25) % 127


@pytest.mark.parametrize("shape", [(10, 12, 14), (12, 14)])
@pytest.mark.parametrize("step", STEPS, ids=repr)
def test_image_and_label_stay_aligned(tmp_path, step, shape):
    spec = raw_spec(shape, 127, spacing=(1.1,) * len(shape))
    for image, label in train_loader(places_case(tmp_path, spacing=(2, 1, 0.8)), spec, [step]):
        clear = (np.abs(image % 1 - 0.5) > 1e-3).all(-1)
        assert clear.mean() > 0.5
        np.testing.assert_array_equal(label[clear], hashed(np.rint(image))[clear])


@pytest.mark.parametrize("spacing", [None, 2.0, 3.3])
@pytest.mark.parametrize("shape", [(6, 8, 8), (8, 8)])
@pytest.mark.parametrize("steps", [[], *([step] for step in STEPS), STEPS], ids=repr)
def test_a_single_foreground_voxel_stays_in_the_patch(tmp_path, steps, shape, spacing):
    cases = []
    for voxel in [(0, 0, 0), (10, 13, 29), (5, 14, 15)]:
        label = np.zeros((12, 30, 30), np.uint8)
        label[voxel] = 1
        cases.append(write_case(tmp_path, str(voxel[0]), label.astype(np.float32), label))
    spec = raw_spec(shape, spacing=spacing and (spacing,) * len(shape))
    assert all(label.any() for _, label in train_loader(cases, spec, steps, foreground_fraction=1))


@pytest.mark.parametrize(("axis", "plane"), [("z", (1, 2)), ("y", (2, 0)), ("x", (0, 1))])
def test_rotate_is_scipys(scan, axis, plane):
    case, image, _ = scan
    wanted = ndimage.rotate(
        image, 25 if axis != "y" else -25, plane, reshape=False, order=1, cval=np.nan
    )
    patch = whole(case, a.Rotate(**{axis: (25, 25)}))[0][0][..., 0]
    inside = ~np.isnan(wanted)
    np.testing.assert_allclose(patch[inside], wanted[inside], atol=1e-3)
    np.testing.assert_array_equal(
        whole(case, a.Rotate(**{axis: (90, 90)}))[0][0][..., 0], np.rot90(image, 1, plane)
    )


def test_rotate_draws_either_way_about_the_named_axes():
    rng = np.random.default_rng(0)
    angles = np.array([a.Rotate(30, z=180, x=(5, 10)).draw(rng) for _ in range(2000)])
    np.testing.assert_allclose(
        [angles.min(0), angles.max(0)], [[-180, -30, 5], [180, 30, 10]], atol=1
    )
    assert a.Rotate(z=180).draw(rng)[1:] == (0, 0)


@pytest.mark.parametrize(
    ("step", "matrix", "shift"),
    [
        (a.Scale(2), np.eye(3) / 2, 0),
        (a.Scale(2, z=1, x=1.25), np.diag([1, 0.5, 0.8]), 0),
        (a.Translate(1.5, y=-2), np.eye(3), (-1.5, 2, -1.5)),
        (a.Shear(z=45), [[1, 0, 0], [0, 1, 0], [0, -1, 1]], 0),
        (a.Shear(y=45, x=-45), [[1, 0, 0], [1, 1, 0], [-1, 0, 1]], 0),
    ],
)
def test_affine_steps_are_scipys(scan, step, matrix, shift):
    case, image, _ = scan
    offset = 4 - np.dot(matrix, (4, 4, 4)) + shift
    wanted = ndimage.affine_transform(image, np.array(matrix), offset, order=1, cval=np.nan)
    inside = ~np.isnan(wanted)
    np.testing.assert_allclose(whole(case, step)[0][0][..., 0][inside], wanted[inside], atol=1e-3)


def test_translate_is_in_millimetres(tmp_path):
    case = places_case(tmp_path, (8, 8, 8), (4, 2, 0.5))
    spec = raw_spec((8, 8, 8), 127)
    image, _ = train_loader(case, spec, [a.Translate(2)], foreground_fraction=0)[0]
    np.testing.assert_allclose(image[5, 5, 5], (5.5, 5, 2))


def test_flips_are_numpys_and_swap_pairs_with_x(tmp_path):
    case = noise_case(tmp_path, shape=(4, 5, 37))
    volume, seen = sl.load_case(case), set()
    loader = whole(case, a.Flip(swap=[(1, 2)]), (4, 5, 37), samples_per_volume=64)
    for number, (image, label) in enumerate(loader):
        axes = loader.plan(number).image_steps[0].parameters
        flipped = ["zyx".index(axis) for axis in axes]
        classes = np.array([0, 2, 1] if "x" in axes else [0, 1, 2])
        np.testing.assert_array_equal(image, np.flip(volume.image, flipped))
        np.testing.assert_array_equal(label, classes[np.flip(volume.label, flipped)])
        seen.add(axes)
    assert len(seen) == 8
    assert {a.Flip(axes="yx").draw(np.random.default_rng(n)) for n in range(40)} == {
        "",
        "y",
        "x",
        "yx",
    }


@pytest.mark.parametrize(("axes", "plane"), [("yx", (1, 2)), ("zx", (0, 2))])
def test_quarter_turns_are_numpys(scan, axes, plane):
    case, image, label = scan
    loader = whole(case, a.QuarterTurn(axes=axes), samples_per_volume=24)
    turns = [loader.plan(number).image_steps[0].parameters for number in range(24)]
    assert set(turns) == {0, 1, 2, 3}
    for k, (patch, classes) in zip(turns, loader, strict=True):
        np.testing.assert_array_equal(patch[..., 0], np.rot90(image, k, plane))
        np.testing.assert_array_equal(classes, np.rot90(label, k, plane))
    for patch, _ in whole(case, a.QuarterTurn(axes=axes), (4, 4, 5)):  # an odd and an even side
        assert np.isin(patch, [0, *image.ravel()]).all()


def test_elastic_is_a_bounded_b_spline_in_millimetres_that_does_not_fold(tmp_path):
    spacing, shape = np.array([2, 1, 0.5]), (20, 40, 80)
    loader = train_loader(
        places_case(tmp_path, shape, spacing),
        raw_spec(shape, 127),
        [a.Elastic(4, spacing=10)],
        foreground_fraction=0,
    )
    core = np.s_[2:-3, 4:-5, 8:-9]
    voxels = np.indices(shape)
    moves = (np.moveaxis(loader[0][0], -1, 0) - 1 - voxels) * spacing[:, None, None, None]
    knots = voxels * spacing[:, None, None, None] / 10 + 1
    for move, control in zip(moves, loader.plan(0)._fields[0].control, strict=True):
        wanted = ndimage.map_coordinates(control, knots, order=3, prefilter=False)
        np.testing.assert_allclose(move[core], wanted[core], atol=1e-3)
        assert 1 < np.abs(move[core]).max() <= 4
    jacobian = np.array([np.gradient(move[core], *spacing) for move in moves]).T + np.eye(3)
    assert np.linalg.det(jacobian).min() > 0


def test_elastic_moves_along_its_axes_alone(tmp_path):
    spec = raw_spec((24, 24, 24), 127)
    image, _ = train_loader(
        places_case(tmp_path), spec, [a.Elastic(4, axes="yx")], foreground_fraction=0
    )[0]
    moved = np.abs(np.moveaxis(image, -1, 0) - 1 - np.indices(spec.shape))[:, :, 5:-5, 5:-5].max(
        (1, 2, 3)
    )
    assert moved[0] < 1e-4 and min(moved[1:]) > 0.2


@dataclass(frozen=True)
class Mirror(a.ImageStep):
    p: float = field(default=1.0, kw_only=True)

    def draw(self, rng):
        return None

    def apply(self, plan, parameters):
        return plan.transformed(-np.eye(plan.ndim))


def test_a_users_step_and_probabilities(scan):
    case, image, _ = scan
    np.testing.assert_array_equal(whole(case, Mirror())[0][0][..., 0], image[::-1, ::-1, ::-1])
    loader = whole(case, a.OneOf([Mirror(p=0.5), a.Flip(), a.Scale(2)], weights=[3, 1, 0], p=0.8))
    names = [type(s.step).__name__ for n in range(3000) for s in loader.plan(n).image_steps]
    shares = [names.count(name) / 3000 for name in ("Mirror", "Flip", "Scale")]
    np.testing.assert_allclose(shares, [0.3, 0.2, 0], atol=0.03)
