"""Engines against each other, SimpleITK, SciPy and closed forms."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

import segloader as sl
from segloader import augment as a
from segloader._kernels.jobs import JobQueue
from segloader.engines import numba_engine
from tests.scans import noise_case, raw_spec, same_bits, train_loader, write_case

ENGINES = ["numba", "sitk", "torch", pytest.param("cuda", marks=pytest.mark.gpu)]
AFFINE = [a.Rotate(40), a.Scale((0.7, 1.4)), a.Flip(), a.Shear((-9, 9)), a.Translate((-3, 3))]


@pytest.fixture(params=ENGINES, scope="module")
def engine(request):
    if request.param in ("torch", "cuda"):
        torch = pytest.importorskip("torch")
        if request.param == "cuda" and not torch.cuda.is_available():
            pytest.skip("no CUDA device")
    return request.param


def scan_indices(plan, spacing):
    """Where each voxel of a patch lies in its scan, (3, *shape), from the plan's documentation."""
    n = plan.ndim
    offsets = [
        (np.arange(k) - (k - 1) / 2) * mm for k, mm in zip(plan.shape, plan.spacing, strict=True)
    ]
    moved = (
        np.stack(np.meshgrid(*offsets, indexing="ij"), -1)
        @ np.transpose(plan.matrix)
        / spacing[-n:]
    )
    indices = np.broadcast_to(plan.centre, (*plan.shape, 3)).copy()
    indices[..., -n:] += moved
    return np.moveaxis(indices, -1, 0)


def random_direction(rng):
    swap = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    return Rotation.from_rotvec(rng.uniform(-0.3, 0.3, 3)).as_matrix() @ swap


@pytest.mark.filterwarnings("ignore:.*mostly padding")
@pytest.mark.parametrize("engine", ENGINES[1:], indirect=True)
@settings(max_examples=30)
@given(
    seed=st.integers(0, 10**6),
    ndim=st.sampled_from([2, 3]),
    bend=st.booleans(),
    cubic=st.booleans(),
)
def test_engines_agree_on_random_geometry(tmp_path_factory, engine, seed, ndim, bend, cubic):
    rng = np.random.default_rng(seed)
    case = noise_case(
        tmp_path_factory.mktemp("scan"),
        shape=tuple(rng.choice([1, 2, 3, 9, 20, 37], 3).tolist()),
        channels=int(rng.integers(1, 3)),
        seed=seed,
        spacing=rng.uniform(0.5, 3, 3),
        direction=random_direction(rng),
    )
    spec = raw_spec(
        rng.choice([1, 5, 16, 35], ndim),
        spacing=rng.uniform(0.7, 2, ndim),
        interpolation="cubic" if cubic else "linear",
    )
    steps = [*AFFINE, *[a.Elastic(3, spacing=10), a.Elastic(6)] * bend][: rng.choice([0, 7, 7])]
    ours, theirs = (train_loader(case, spec, steps, engine=e, seed=seed) for e in ("numba", engine))
    for number in range(3):
        (image, label), (other_image, other_label) = ours[number], theirs[number]
        ties = 1 + label.size // 2000
        assert (label != other_label).sum() <= ties
        assert (np.abs(image - other_image).max(-1) > 0.02).sum() <= ties  # on the volume's edge


@pytest.mark.parametrize("shape", [(9, 14, 21), (14, 150)])
@pytest.mark.parametrize("order", [1, 3])
def test_patches_equal_scipys_at_the_plans_points(tmp_path, engine, shape, order):
    spacing = np.array([2.5, 0.9, 1.2])
    case = noise_case(tmp_path, shape=(10, 24, 120), spacing=spacing)
    volume = sl.load_case(case)
    spec = raw_spec(
        shape, spacing=(1,) * len(shape), interpolation={1: "linear", 3: "cubic"}[order]
    )
    loader = train_loader(case, spec, AFFINE, engine=engine)
    for number in range(4):
        points = scan_indices(loader.plan(number), spacing)
        size = np.reshape(volume.label.shape, (3, *[1] * len(shape)))
        inside = ((points >= -0.5) & (points < size - 0.5)).all(0)
        clear = (np.abs(points % 1 - 0.5) > 1e-3).all(0)
        mode = "nearest" if order == 1 else "mirror"
        wanted = ndimage.map_coordinates(volume.image[..., 0], points, order=order, mode=mode)
        classes = ndimage.map_coordinates(volume.label, points, order=0, mode="nearest")
        image, label = loader[number]
        assert inside.sum() > 0 and clear.mean() > 0.98
        np.testing.assert_allclose(image[..., 0][clear], (wanted * inside)[clear], atol=0.02)
        np.testing.assert_array_equal(label[clear], (classes * inside)[clear])


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([(7, 12, 37), (5, 6, 150), (14, 37), (6, 280)]),
    values=st.sampled_from([(0, 1, 2), (1, 0, 2), (2, 1, 1), (-5, 0, 300), (0, -5, 300)]),
    steps=st.sampled_from([AFFINE, [a.Scale((0.5, 2))], [a.QuarterTurn(), a.Translate(0.5)]]),
    interpolation=st.sampled_from(["linear", "cubic"]),
)
def test_no_voxel_of_a_small_structure_is_skipped(
    tmp_path_factory, seed, shape, values, steps, interpolation
):
    """The first of `values` is the background, which need not be the file's 0 or class 0."""
    rng = np.random.default_rng(seed)
    classes = np.zeros((8, 30, 200), np.uint8)
    corner = rng.integers(classes.shape)
    part = classes[*map(slice, corner, corner + rng.integers(1, (4, 9, 40)))]
    part[...] = rng.integers(1, 3, part.shape)
    image = rng.random(classes.shape, np.float32)
    case = write_case(tmp_path_factory.mktemp("scan"), "a", image, np.int16(values)[classes])
    label_map = {value: number for number, value in enumerate(values)}
    classes = np.uint8([label_map[value] for value in values])[classes]
    spec = raw_spec(shape, label_map=label_map, interpolation=interpolation)
    loader = train_loader(case, spec, steps, seed=seed, foreground_fraction=0.75)
    for number in range(4):
        points = scan_indices(loader.plan(number), np.ones(3))
        exact = (points % 0.5 == 0) | (np.abs(points % 1 - 0.5) > 1e-3)
        nearest = np.floor(points + 0.5)
        wanted = ndimage.map_coordinates(classes, nearest, order=0, mode="constant")
        np.testing.assert_array_equal(loader[number][1][exact.all(0)], wanted[exact.all(0)])


@pytest.mark.filterwarnings("ignore::segloader.DataWarning")  # the constant channel
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6))
def test_a_ramp_stays_that_ramp_and_a_sphere_keeps_its_size(tmp_path_factory, engine, seed):
    rng = np.random.default_rng(seed)
    spacing, direction = rng.uniform(0.5, 1.5, 3), random_direction(rng)
    shape = np.ceil(30 / spacing).astype(int)
    world = ((np.moveaxis(np.indices(shape), 0, -1) - (shape - 1) / 2) * spacing) @ direction.T
    sphere = (np.linalg.norm(world, axis=-1) < 9).astype(np.uint8)
    ramps = np.concatenate([world, np.ones_like(world[..., :1])], -1).astype(np.float32)
    case = write_case(tmp_path_factory.mktemp("scan"), "a", ramps, sphere, spacing, direction)
    zoom = rng.uniform(0.8, 1.25)
    steps = [a.Rotate(180), a.Scale(zoom), a.Flip()]
    spec = raw_spec((34, 42, 50), spacing=(1, 0.8, 0.7))  # larger than the scan
    loader = train_loader(case, spec, steps, engine=engine, seed=seed, foreground_fraction=0)
    (image, label), plan = loader[0], loader.plan(0)

    # Each voxel's intensities are its place in the patient, so a rigid zoom of the patch.
    core = (image[..., 3] > 0.5) & (np.linalg.norm(image[..., :3], axis=-1) < 13)
    places = np.column_stack([np.argwhere(core) * plan.spacing, np.ones(core.sum())])
    fit = np.linalg.lstsq(places, image[core][:, :3], rcond=None)[0]
    np.testing.assert_allclose(places @ fit, image[core][:, :3], atol=1e-3)
    np.testing.assert_allclose(fit[:3] @ fit[:3].T, np.eye(3) / zoom**2, atol=1e-4)

    points = np.argwhere(label == 1) * plan.spacing
    assert len(points) * np.prod(plan.spacing) == pytest.approx(
        4 / 3 * np.pi * (9 * zoom) ** 3, rel=0.05
    )
    np.testing.assert_allclose(np.linalg.eigvalsh(np.cov(points.T)), (9 * zoom) ** 2 / 5, rtol=0.08)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.float32, np.int32, np.float64])
def test_every_type_is_read_exactly(tmp_path, engine, dtype):
    rng = np.random.default_rng(0)
    info = np.iinfo(dtype) if np.dtype(dtype).itemsize < 4 else np.iinfo(np.int32)
    image = rng.integers(max(info.min, -(2**23)), min(info.max, 2**23), (5, 9, 37), endpoint=True)
    label = rng.integers(0, 3, image.shape, np.uint8)
    case = write_case(tmp_path, "a", image.astype(dtype), label)
    patch, classes = train_loader(case, raw_spec(image.shape), engine=engine)[0]
    assert patch.dtype == np.float32 and classes.dtype == np.uint8
    np.testing.assert_array_equal(patch[..., 0], image)
    np.testing.assert_array_equal(classes, label)
    steps = [a.Translate(x=-0.5)]
    moved, _ = train_loader(
        case, raw_spec(image.shape), steps, engine=engine, foreground_fraction=0
    )[0]
    np.testing.assert_allclose(moved[..., :-1, 0], (image[..., 1:] + image[..., :-1]) / 2, atol=1)


@pytest.mark.parametrize("spacing", [(2, 2, 2), (0.5, 1.5, 2 / 3), (3, 0.8, 1.2)])
def test_resampling_covers_the_same_extent_and_halves_round_up(tmp_path, engine, spacing):
    case = noise_case(tmp_path, shape=(6, 12, 36))
    volume = sl.load_case(case)
    shape = np.round(np.divide((6, 12, 36), spacing)).astype(int)
    image, label = train_loader(
        case, raw_spec(shape, spacing=spacing), engine=engine, foreground_fraction=0
    )[0]
    picks = [(2 * np.arange(m) + 1) * n // (2 * m) for n, m in zip((6, 12, 36), shape, strict=True)]
    np.testing.assert_array_equal(label, volume.label[np.ix_(*picks)])
    wanted = sitk.Resample(
        sitk.ReadImage(case.images[0]),
        shape[::-1].tolist(),
        outputSpacing=spacing[::-1],
        outputOrigin=[(size - 1) / 2 for size in spacing[::-1]],
    )
    np.testing.assert_allclose(image[..., 0], sitk.GetArrayFromImage(wanted), atol=1e-3)


def test_a_small_volume_is_centred_on_zeros_after_normalisation(tmp_path, engine):
    case = noise_case(tmp_path, shape=(3, 4, 5))
    volume = sl.load_case(case)
    spec = sl.PatchSpec((8, 8, 40), 3, labels="sparse", label_map={0: 1, 1: 0})
    image, label = train_loader(case, spec, engine=engine)[0]
    pad = [(2, 3), (2, 2), (17, 18)]
    scores = (volume.image[..., 0] - volume.image.mean()) / volume.image.std()
    np.testing.assert_allclose(image[..., 0], np.pad(scores, pad), atol=1e-5)
    np.testing.assert_array_equal(label, np.pad(np.array([1, 0, 2])[volume.label], pad))


def test_neighbouring_slices_become_channels(tmp_path, engine):
    case = noise_case(tmp_path, shape=(3, 6, 7), channels=2)
    volume = sl.load_case(case)
    padded = np.pad(volume.image, [(2, 2), (0, 0), (0, 0), (0, 0)])
    loader = train_loader(case, raw_spec((6, 7), context=2), engine=engine)
    assert loader.image_shape == (6, 7, 10)
    for number, (image, label) in enumerate(loader):
        z = int(loader.plan(number).centre[0])
        np.testing.assert_array_equal(
            image, padded[z : z + 5].transpose(1, 2, 3, 0).reshape(6, 7, 10)
        )
        np.testing.assert_array_equal(label, volume.label[z])


@pytest.mark.parametrize("steps", [[], AFFINE])
def test_hundreds_of_classes_with_wide_values(tmp_path, engine, steps):
    classes = np.arange(6 * 10 * 10).reshape(6, 10, 10) % 300
    image = classes.astype(np.float32)
    wide = write_case(tmp_path, "wide", image, (classes * 1000).astype(np.int32))
    spec = raw_spec(classes.shape, 300, label_map={n * 1000: n for n in range(300)})
    loader = train_loader(wide, spec, steps, engine=engine, foreground_fraction=0)
    points = scan_indices(loader.plan(0), np.ones(3))
    label = loader[0][1]
    assert label.dtype == np.int32
    np.testing.assert_array_equal(
        label, ndimage.map_coordinates(classes, points, order=0, mode="grid-constant")
    )


def test_volumes_past_the_index_range_go_through_a_crop(tmp_path, monkeypatch):
    loader = train_loader(noise_case(tmp_path, shape=(40, 40, 40)), raw_spec((6, 6, 6)), AFFINE)
    wanted = list(loader)
    monkeypatch.setattr(numba_engine, "_INT32", 40**3 - 1)
    for (image, label), (other_image, other_label) in zip(loader, wanted, strict=True):
        np.testing.assert_allclose(image, other_image, atol=0.01)
        np.testing.assert_array_equal(label, other_label)


@pytest.mark.parametrize(
    "step", [a.Scale(1e-30), a.Scale(1e-300), a.Translate(1e30), a.Translate(1e9)]
)
def test_absurd_maps_read_nothing_out_of_bounds(tmp_path, step):
    loader = train_loader(noise_case(tmp_path), raw_spec((4, 4, 20)), [step], foreground_fraction=0)
    image, label = loader[0]
    assert not image.any() and not label.any()


@pytest.mark.parametrize("shape", [(8, 12, 20), (12, 20)])
def test_putting_kernel_calls_off_changes_no_bit(tmp_path, monkeypatch, shape):
    """Cases of several types, and steps that are put off between steps that are not."""
    cases = [
        noise_case(tmp_path, str(n), dtype=dtype, channels=2, seed=n)
        for n, dtype in enumerate([np.uint8, np.float32, np.int16])
    ]
    image = [a.Rotate(20, p=0.5), a.Flip(swap=[(1, 2)]), a.Elastic(3, p=0.2)]
    array = [a.GaussianNoise(0.1), a.CutOut(0.3, p=0.3), a.Gamma((0.7, 1.5)), a.Blur(1, p=0.3)]
    loader = train_loader(cases, sl.PatchSpec(shape, 3), image, array)
    held = []  # a job may use what was made ready for the one before
    together, add = loader._reader.read(range(24)), JobQueue.add
    monkeypatch.setattr(
        JobQueue,
        "add",
        lambda queue, *job: (add(queue, *job), held.extend(queue._alive), queue.run()),
    )
    assert same_bits([together], [loader._reader.read(range(24))])


@pytest.mark.parametrize("normaliser", [sl.normalize.ZScore(), sl.normalize.HistogramMatch()])
def test_context_beyond_the_scan_is_blank_whatever_came_before_in_the_batch(tmp_path, normaliser):
    case = noise_case(tmp_path, shape=(4, 12, 12))
    loader = train_loader(
        case, sl.PatchSpec((8, 8), 3, context=2, normalize=normaliser).fit([case])
    )
    for number, image in enumerate(loader._reader.read(range(12))[0]):
        slices = round(loader.plan(number).centre[0]) + np.arange(-2, 3)
        np.testing.assert_array_equal(image.any(axis=(0, 1)), (slices >= 0) & (slices < 4))


@pytest.mark.parametrize("shape", [(2, 5, 6), (5, 6, 2)])
def test_whole_images_with_an_axis_of_two_resample_as_in_scipy(shape):
    values = np.random.default_rng(0).random(shape)
    finer = sitk.GetArrayFromImage(sl.io.resample(sitk.GetImageFromArray(values), 0.5))
    points = (np.indices(finer.shape) + 0.5) / 2 - 0.5
    np.testing.assert_allclose(
        finer, ndimage.map_coordinates(values, points, mode="mirror"), atol=1e-6
    )


@pytest.mark.parametrize(("size", "resampled"), [(40, 30), (180, 50), (1500, 450), (14, 21)])
def test_halves_round_up_wherever_a_flipped_patch_lies(tmp_path, engine, size, resampled):
    values = (np.arange(size) % 200).astype(np.uint8)
    label = np.broadcast_to(values, (1, 2, size))
    case = write_case(tmp_path, "a", label.astype(np.float32), label, (1, 1, resampled / size))
    wanted = values[(2 * np.arange(resampled) + 1) * size // (2 * resampled)]
    spec = raw_spec((2, 16), 200, spacing=(1, 1))
    loader = train_loader(
        case, spec, [a.Flip()], engine=engine, samples_per_volume=150, foreground_fraction=0
    )
    for number, (_, classes) in enumerate(loader):
        plan = loader.plan(number)
        start = round((plan.centre[2] + 0.5) * resampled / size - 8)
        np.testing.assert_array_equal(
            classes[0], wanted[start : start + 16][:: int(plan.matrix[1][1])]
        )
