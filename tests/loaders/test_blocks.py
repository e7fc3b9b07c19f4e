"""A stream's batches come from tables, and hold the very patches that are made one by one."""

import copy
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import segloader as sl
from segloader import augment as a
from segloader.loaders import block_reader, patch_reader
from segloader.loaders.base import reader_of
from segloader.loaders.patch_reader import PatchReader
from tests.scans import noise_case, raw_spec, same_bits, train_loader, write_case

MOVES = [
    a.Rotate(25, p=0.3),
    a.OneOf([a.Scale((0.7, 1.4), x=(0.9, 1.1)), a.Shear((-9, 9), p=0.5)], weights=[2, 1], p=0.4),
    a.Translate((-3, 3), p=0.2),
    a.QuarterTurn(p=0.3),
    a.Rotate(z=(np.float32(-80), np.float32(80)), inverse=True, p=0.2),
    a.Flip(),
]
SHADES = [
    a.GaussianNoise((0, 0.2), same_sigma=True, p=0.3, p_channel=0.7),
    a.Blur((0, 1.4), p=0.3, p_channel=0.5),
    a.Brightness((0.7, 1.3), shift=(-1, 1), p=0.5),
    a.LowResolution((0.3, 1), p=0.3, channels=[0]),
    a.OneOf([a.Contrast((0.7, 1.3)), a.Gamma((0.5, 2), balanced=True, invert=True)], p=0.6),
    a.Gamma((0.7, 1.5), keep_stats=True, p=0.4),
]


@dataclass(frozen=True)
class Lift(a.ArrayStep):
    def draw(self, rng, shape):
        return rng.normal()

    def apply(self, x, level):
        return x + level


class Nudge(a.ImageStep):
    p = 0.7

    def draw(self, rng):
        return rng.normal(size=3)

    def apply(self, plan, offset):
        factor = 1 + int(plan.case) / 9 + sum(plan.foreground or plan.centre) / 99
        return plan.shifted(offset[: plan.ndim] * plan.spacing).transformed(
            np.eye(plan.ndim) * factor
        )


class Mirror(a.Flip):
    pass


def relabel(image, label, rng):
    return image * rng.uniform(), label[::-1]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    scans = [
        ((12, 20, 22), np.float32, (1, 1, 1), "1;2"),
        ((5, 33, 17), np.float32, (2, 1, 1), "1;2"),
        ((9, 24, 40), np.uint8, (1.5, 0.7, 0.4), "1"),
    ]
    return [
        noise_case(folder, str(n), shape, dtype, 2, n, spacing=spacing, has=has, age=str(n))
        for n, (shape, dtype, spacing, has) in enumerate(scans)
    ]


@pytest.fixture(autouse=True)
def no_disk(monkeypatch):
    """Any read from disk, even of a kernel, would take the next batches out of their table."""
    monkeypatch.setattr(patch_reader, "_reading", lambda: (0, 0))


@pytest.fixture
def one_by_one(monkeypatch):
    """The numbers of the patches that are planned alone."""
    numbers, planned = [], PatchReader.planned
    monkeypatch.setattr(PatchReader, "planned", lambda *g: numbers.append(g[1]) or planned(*g))
    monkeypatch.setattr(block_reader, "_MOST_PATCHES", 40)
    return numbers


def streamed(loader, one_by_one, size=5, steps=20, **options):
    """Checks a stream against its patches, and returns the share that no table held."""
    reader = reader_of(loader)
    reader.read([0])
    one_by_one.clear()
    maker = loader._endless_maker(
        size, 1, options.get("start"), steps, options.get("shard", (0, 1))
    )
    firsts = maker.next_pass()
    batches = list(map(maker.make_from, firsts))
    share = len(set(one_by_one)) / (size * steps)
    assert same_bits(batches, [reader.read(range(first, first + size)) for first in firsts])
    return share


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 12, 18), {}),
        ((8, 12, 16), {"spacing": (2, 1, 1), "deep_supervision": 2, "labels": "one_hot"}),
        ((1, 9, 9), {"normalize": sl.normalize.ZScore(nonzero=True), "label_map": {1: 2, 2: 1}}),
        ((16, 19), {"spacing": (1, 1), "normalize": sl.normalize.Quantiles(0.1, 0.9)}),
        ((16, 16), {"context": 1, "ignore_label": 2, "deep_supervision": 1}),
        ((16, 16), {"resize": "pad"}),
    ],
)
def test_built_in_steps_need_no_planning_of_single_patches(cases, one_by_one, shape, options):
    spec = raw_spec(shape, 2 if "ignore_label" in options else 3, **options)
    assert streamed(train_loader(cases, spec, MOVES, SHADES), one_by_one) == 0


@pytest.mark.parametrize(
    "options", [{"size": 1}, {"size": 50, "steps": 3}, {"shard": (2, 3), "start": 2**40}]
)
def test_batch_size_shard_and_position_change_no_patch(cases, one_by_one, options):
    loader = train_loader(cases, raw_spec((12, 16)), MOVES, SHADES)
    assert streamed(loader, one_by_one, **options) == 0


@pytest.mark.parametrize("shape", [(4, 12, 16), (12, 16)])
def test_users_steps_leave_the_rest_in_the_table(cases, one_by_one, shape):
    steps = [SHADES[2], Lift(p=0.5), SHADES[5], relabel, a.CutOut(0.3, p=0.3), *SHADES]
    loader = train_loader(
        cases, raw_spec(shape, deep_supervision=1), [*MOVES, Nudge(), *MOVES], steps
    )
    assert streamed(loader, one_by_one) == 0


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (a.Elastic(3, p=0.3), {"deep_supervision": 1}),
        (Mirror(axes="x", swap=[(1, 2)], p=0.6), {}),
        (a.Rotate(9, p=0.3), {"interpolation": "cubic"}),
    ],
)
def test_only_patches_that_need_it_are_made_one_by_one(cases, one_by_one, step, options):
    loader = train_loader(
        cases, raw_spec((4, 12, 16), **options), [step, a.Scale(1.2, p=0.5)], SHADES
    )
    assert 0.15 < streamed(loader, one_by_one) < 0.45


@pytest.mark.filterwarnings("ignore::segloader.DataWarning")
def test_swaps_partial_labels_and_targets(cases, one_by_one):
    steps = [a.Flip(axes="x", swap=[(1, 2)], p=0.8), a.Rotate(20, p=0.5)]
    targets = {"age": sl.targets.Column("age"), "other": sl.targets.View()}
    spec = raw_spec((4, 12, 16))
    assert streamed(train_loader(cases, spec, steps, targets=targets), one_by_one) == 0
    streamed(train_loader(cases, spec, steps, labelled="has"), one_by_one)


@pytest.mark.parametrize("step", [a.Scale(1e-300, p=0.5), a.Scale(1e30), a.Translate(1e30)])
def test_absurd_maps_are_no_different(cases, one_by_one, step):
    streamed(train_loader(cases, raw_spec((4, 4, 20)), [step], foreground_fraction=0), one_by_one)


def test_a_failing_step_is_named_with_its_case(cases):
    class Broken(Lift):
        def draw(self, rng, shape):
            raise KeyError("level")

    loader = train_loader(cases[2], raw_spec((8, 8)), array=[Broken(p=0.02)], seed=1)
    with pytest.raises(RuntimeError, match="Broken failed on case 2: KeyError"):
        list(loader.batches(1, steps=400, read_threads=1))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_takes_no_table_along(cases, one_by_one, copied):
    loader = train_loader(cases, raw_spec((8, 8)), MOVES)
    streamed(loader, one_by_one)
    assert reader_of(loader)._memory.blocks and not copied(reader_of(loader))._memory.blocks


@pytest.mark.parametrize("method", ["batches", "dataset"])
@pytest.mark.parametrize("shard", [(0, 1), (1, 3)])
def test_batches_that_are_made_in_bursts_keep_their_order_and_number(cases, method, shard):
    loader = train_loader(cases, raw_spec((7, 9)), MOVES, SHADES)
    feed = getattr(loader, method)(3, steps=21, shard=shard, read_threads=2)
    found = [tuple(map(np.asarray, batch)) for _ in range(2) for batch in feed]
    firsts = range(3 * shard[0], 42 * 3 * shard[1], 3 * shard[1])
    assert len(feed) == 21
    assert same_bits(found, [reader_of(loader).read(range(n, n + 3)) for n in firsts])


def test_a_block_restores_no_case_ahead_of_its_patch(tmp_path):
    cases = [noise_case(tmp_path, str(n), (2, 8, 8), seed=n) for n in range(6)]
    loader = train_loader(cases, raw_spec((8, 8)), cache=tmp_path / "cache", samples_per_volume=1)
    reader = reader_of(loader)
    expected = [reader.read([n]) for n in range(2)]
    paths = list(map(Path, reader.store.paths().values()))
    for path in paths:
        path.unlink()
    maker = loader._endless_maker(1, 1, None, 2, (0, 1))
    assert same_bits(list(map(maker.make_from, maker.next_pass())), expected)
    assert sum(map(Path.exists, paths)) == 2


@pytest.mark.filterwarnings("ignore::segloader.DataWarning")
def test_only_so_many_sets_of_labelled_classes_get_jobs(cases, one_by_one, monkeypatch):
    monkeypatch.setattr(block_reader, "_MOST_TABLES", 1)
    loader = train_loader(cases, raw_spec((8, 8)), MOVES, labelled="has")
    streamed(loader, one_by_one)
    is_left = [
        left for block in reader_of(loader)._memory.blocks.values() for left in block.is_left
    ]
    assert 0.2 < np.mean(is_left) < 0.45


@pytest.mark.parametrize(
    ("normalize", "compress", "bursts"),
    [(None, False, True), (None, True, False), (sl.normalize.HistogramMatch(), False, False)],
)
def test_patches_that_copy_their_boxes_come_in_no_bursts(tmp_path, normalize, compress, bursts):
    case = write_case(tmp_path, "a", *[np.tri(64, dtype=np.uint8)[None].repeat(32, 0)] * 2)
    spec = raw_spec((8, 8), normalize=normalize).fit([case], cache=False)
    loader = train_loader(case, spec, compress=compress)
    assert (loader._endless_maker(2, 1, None, 9, (0, 1)).burst > 1) == bursts
