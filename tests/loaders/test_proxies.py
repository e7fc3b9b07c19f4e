"""Voxels that are read a box at a time give the very patches that arrays in memory give."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import segloader as sl
from segloader import augment, normalize
from segloader._core import proxy
from segloader._core.proxy import ArrayProxy, Part
from segloader.cache.store import Store
from segloader.engines import numba_engine
from segloader.engines.base import Labels
from segloader.loaders.base import reader_of
from segloader.loaders.parts import Wanted, read_parts, region_of
from segloader.sampling.plan import VoxelMap
from segloader.spec.normalisers import Curve
from tests.scans import noise_case, raw_spec, same_bits, train_loader, write_case

CHUNK = 3, 4, 5


class Chunks(ArrayProxy):
    """Writes only the chunks that a region touches, and spoils the image's others."""

    def __init__(self, array, log):
        self.array, self.shape, self.dtype, self.log = array, array.shape, array.dtype, log

    def read(self, box, out):
        assert all(0 <= s.start < s.stop <= n for s, n in zip(box, self.shape[-3:], strict=True))
        out[...] = self.array[..., *box]

    def request(self, region, out):
        along = [
            np.arange(side.start, side.stop) // size - side.start // size
            for side, size in zip(region.box, CHUNK, strict=True)
        ]
        needed = region.touches(CHUNK)[np.ix_(*along)]
        self.log.append(needed)

        def wait():
            self.log.append(None)
            out[...] = np.where(needed, self.array[..., *region.box], 2 + 200 * (self.ndim == 4))

        return wait


def by_boxes(patch, which=("image", "label")):
    """Make every store give proxies. Returns the log of what they are asked for."""
    log, plain = [], Store.open

    def boxed(store, index):
        voxels = plain(store, index)
        held = [name for name in which if getattr(voxels, name) is not None]
        return replace(voxels, **{name: Chunks(getattr(voxels, name), log) for name in held})

    patch.setattr(Store, "open", boxed)
    return log


def assert_same_patches(make, numbers=range(6), which=("image", "label")):
    expected = reader_of(make()).read(numbers)
    with pytest.MonkeyPatch.context() as patch:
        log = by_boxes(patch, which)
        found = reader_of(make()).read(numbers)
    assert log
    assert [one.tobytes() for one in map(np.asarray, found)] == [
        one.tobytes() for one in map(np.asarray, expected)
    ]
    return log


def median(image, label, rng):
    return sitk.Median(image, [1] * image.GetDimension()), label


STEPS = {
    "turn": augment.Rotate(180, p=0.7),
    "zoom": augment.Scale((0.4, 2.5), p=0.7),
    "flip": augment.Flip(),
    "shift": augment.Translate(30, p=0.5),
    "bend": augment.Elastic(4, p=0.7),
    "sitk": median,
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxies")
    kinds = [((40, 70, 90), np.int16, 2), ((5, 90, 70), np.float32, 1), ((30, 40, 1), np.uint8, 1)]
    made = [noise_case(folder, str(n), *kind) for n, kind in enumerate(kinds)]
    label = np.zeros((30, 60, 60), np.uint8)
    label[20:24, 5:40:7, 40:43] = 2  # so thin that a coarser lattice steps over most of it
    image = np.random.default_rng(0).integers(0, 999, label.shape).astype(np.uint16)
    return [*made, write_case(folder, "thin", image, label)]


@settings(max_examples=80)
@given(
    case=st.integers(0, 3),
    shape=st.sampled_from([(6, 10, 18), (4, 4, 4), (1, 8, 20), (12, 20), (40, 7), (8, 100, 100)]),
    spacing=st.sampled_from([None, 0.7, 2.0, 2.6]),
    interpolation=st.sampled_from(["linear", "linear", "cubic"]),
    steps=st.sets(st.sampled_from(list(STEPS)), max_size=4),
    normaliser=st.sampled_from([None, normalize.ZScore(nonzero=True), normalize.Mask()]),
    is_huge=st.sampled_from([False, False, True]),
    seed=st.integers(0, 2**16),
)
def test_patches_have_the_same_bits(
    cases, case, shape, spacing, interpolation, steps, normaliser, is_huge, seed
):
    if isinstance(normaliser, normalize.Mask) and case == 1:
        normaliser = None
    options = {"context": seed % 2} if len(shape) == 2 else {}
    spec = raw_spec(
        shape,
        spacing=spacing and (spacing,) * len(shape),
        interpolation=interpolation,
        normalize=normaliser,
        **options,
    )
    chosen = [step for name, step in STEPS.items() if name in steps]
    with pytest.MonkeyPatch.context() as patch:
        if is_huge:  # as scans of over 2³¹ voxels are sampled, from a copy of a box
            patch.setattr(numba_engine, "is_huge", lambda voxels: voxels > 100)
        assert_same_patches(
            lambda: train_loader(cases[case], spec, chosen, seed=seed, foreground_fraction=0.5)
        )


@pytest.mark.parametrize("cubic", [False, True])
@pytest.mark.parametrize("turn", [0, 0.5])
def test_a_scan_of_over_two_billion_voxels(cubic, turn):
    scan, engine = np.zeros((1, 1300, 1300, 1300), np.uint8), numba_engine.NumbaEngine()
    scan[0, -40:, -40:, -40:] = np.random.default_rng(0).integers(3, size=(40, 40, 40))
    linear = Rotation.from_rotvec([turn] * 3).as_matrix()
    mapping, shape = VoxelMap(np.column_stack([linear, [1280.3] * 3]), ()), (12, 16, 24)
    region, box = region_of(mapping, None, shape, scan.shape[1:], cubic), (1260, 1300) * 3
    wanted = Wanted("a", region, Chunks(scan, []), Chunks(scan[0], []), box)
    made = []
    for image, label in [(scan, scan[0]), *read_parts([wanted], engine)]:
        out, classes = np.empty((1, *shape), np.float32), np.empty(shape, np.uint8)
        labels = Labels(label, None, classes, box)
        engine.sample(mapping, None, image, (Curve(),), cubic, out, labels)
        engine.finish()
        made.append([(out, classes)])
    assert same_bits(*made) and out.any() and classes.any()


TURNS = [STEPS["turn"], STEPS["zoom"], STEPS["bend"]]


@pytest.mark.parametrize("engine", ["sitk", "torch"])
@pytest.mark.parametrize("shape", [(6, 10, 18), (12, 20)])
@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_other_engines(cases, engine, shape, interpolation):
    spec = raw_spec(shape, interpolation=interpolation)
    assert_same_patches(lambda: train_loader(cases[0], spec, TURNS, engine=engine))


@pytest.mark.parametrize("which", ["image", "label"])
def test_one_array_may_be_in_memory(cases, which):
    assert_same_patches(lambda: train_loader(cases[0], raw_spec((6, 10, 18)), TURNS), which=[which])


@pytest.mark.parametrize("shape", [(6, 10, 18), (12, 20)])
def test_views_maps_and_windows(cases, shape):
    case, spec = replace(cases[0], columns={"dose": str(cases[0].images[1])}), raw_spec(shape)
    targets = {"dose": sl.targets.Map("dose"), "view": sl.targets.View()}
    assert_same_patches(lambda: train_loader(case, spec, TURNS, targets=targets))
    spec = raw_spec(shape, spacing=(1.3,) * len(shape))
    assert_same_patches(lambda: sl.TestLoader([case], spec, cache=False), range(0, 200, 20))


def test_a_batch_is_requested_at_once_and_turned_patches_skip_chunks(cases):
    spec, turn = raw_spec((24, 24, 24)), [augment.Rotate((35, 45), p=1)]
    log = assert_same_patches(lambda: train_loader(cases[0], spec, turn, foreground_fraction=0))
    assert [entry is None for entry in log] == [False] * 12 + [True] * 12
    assert np.mean([needed.mean() for needed in log[:12]]) < 0.75


def test_indexing_is_numpys():
    array = np.arange(2 * 3 * 4 * 5).reshape(2, 3, 4, 5)
    picks = [1, -1, slice(None), slice(1, 99), slice(None, None, -2), slice(2, 1)]
    for key in [..., 0, *itertools.product(picks, repeat=4)]:
        assert np.array_equal(Chunks(array, [])[key], array[key])
    with pytest.raises(TypeError, match="not in memory"):
        np.asarray(Chunks(array, []))
    part = Part(array[:, 1:, 1:3], (0, 1, 1, 0), array.shape)
    assert np.array_equal(part[1][2:, 1:3], array[1, 2:, 1:3])
    assert isinstance(part[1, :2, 1:3], Part)


def test_statistics_of_large_cases_come_from_boxes(tmp_path, monkeypatch):
    label = np.zeros((40, 80, 80), np.uint8)
    label[5:15, 50:70, 10:30] = 1
    image = np.random.default_rng(0).normal(-900 + 1000.0 * label, 20).astype(np.int16)
    case, spec = write_case(tmp_path, "a", image, label), sl.PatchSpec((8, 8, 8), 2)
    for module in (proxy, sl.spec.normalisers):
        monkeypatch.setattr(module, "LARGE", 1000)
    monkeypatch.setattr(proxy, "_SAMPLED_VOXELS", 6**3)
    log = by_boxes(monkeypatch)
    fitted = replace(spec, normalize=normalize.CT()).fit([case], cache=False).normalize
    assert (fitted.mean, fitted.std) == pytest.approx((100, 20), abs=2)
    assert 0 < sum(needed.size for needed in log if needed is not None) < image.size / 10


def test_a_large_label_with_few_voxels_is_sampled_round_each(monkeypatch):
    monkeypatch.setattr(proxy, "LARGE", 8)
    label = np.eye(4, dtype=np.uint8)[None]
    assert proxy.sample_of(label, np.flatnonzero(label)).shape == (4, 4, 4)
