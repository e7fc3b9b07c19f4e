import gc
import json
import shutil
import threading
import time

import numba
import numpy as np
import pytest

import segloader as sl
from segloader import augment, profiling
from segloader._core.probe import STAGES
from segloader._kernels import jobs
from segloader.profiling.meters import stopwatch, usage
from segloader.profiling.sources.loaders import distinctly_named, watched, without
from tests.profiling.helpers import DATA, FLAT, SPEC, nap, train_loader


@pytest.fixture
def clock(monkeypatch):
    """A stopwatch clock that moves only when a test moves it."""
    now = [0.0]
    monkeypatch.setattr(usage, "perf_counter", lambda: now[0])
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: now[0])
    monkeypatch.setattr(usage, "_reading", lambda process: (0, 0, 0.0))
    monkeypatch.setattr("segloader.loaders.patch_reader._reading", lambda: (0, 0))
    return now


def test_a_row_for_each_loader_and_dimension():
    loaders = [
        make(DATA / name, spec)
        for spec in (SPEC, FLAT)
        for make, name in [(sl.TrainLoader, "train.csv"), (sl.ValidationLoader, "validation.csv")]
    ]
    test = sl.TestLoader(DATA / "test.csv", sl.PatchSpec((16, 32, 32), 3))
    table = profiling.time_loaders([*loaders, test], batch_size=5)
    assert table.index.names == ["loader", "dim"]
    assert list(table.index) == [
        *((name, dim) for dim in ("3D", "2D") for name in ("train", "validation")),
        ("test", "3D"),
    ]
    assert list(table)[:8] == [*STAGES, "setup", "step", "total"]
    windows = [len(batch) for case in test.cases for batch in test.batches(5, case=case.id)]
    assert table["batches"].tolist() == [12, 4, 12, 4, len(windows)]
    assert np.allclose(table["patches/s"] * table["total"], [60, 16, 60, 16, sum(windows)])
    assert np.allclose(table["total"], table["setup"] + table["step"] * (table["batches"] - 1))
    assert (table["augment np"] == 0).all()
    assert (table.loc[:, :"decode"].drop(columns="augment np") > 0).all(axis=None)
    assert all(loader._reader.probe is None for loader in [*loaders, test])


def test_rows_are_named_by_keys_and_never_collide(train):
    def index(loaders):
        return list(profiling.time_loaders(loaders, batch_size=2, batches=1).index)

    assert index({"a": train, ("b", "3D"): train}) == [("a", "3D"), ("b", "3D")]
    assert index(iter([train, train])) == [("train", "3D"), ("train #2", "3D")]
    assert index(train) == [("train", "3D")]


@pytest.mark.parametrize("batches", [1, 11])
def test_batches_may_be_fewer_or_more_than_a_pass(train, batches):
    valid = sl.ValidationLoader(DATA / "validation.csv", SPEC, samples_per_volume=4)
    table = profiling.time_loaders([train, valid], batch_size=2, batches=batches)
    assert np.allclose(table["patches/s"] * table["total"], 2 * batches)


def test_a_sleep_is_charged_to_its_stage():
    slept = []

    def timed_nap(image, label, rng):
        start = time.perf_counter()
        nap(image, label, rng)
        slept.append(time.perf_counter() - start)  # a busy machine oversleeps
        return image, label

    options = {"batch_size": 2, "read_threads": 1, "batches": 24}  # among which planning is shared
    table = profiling.time_loaders(train_loader(timed_nap), **options)
    assert table["augment np"].item() == pytest.approx(2 * np.mean(slept[-48:]), rel=0.15)


def test_steps_are_exact_on_a_known_clock(clock):
    costs = {}

    def uneven(image, label, rng):
        cost = costs[len(costs)] = int(rng.integers(1, 100))
        clock[0] += cost
        return image, label

    def costing(seconds):
        def step(image, label, rng):
            clock[0] += seconds
            return image, label

        return step

    class Turn(augment.ImageStep):
        def draw(self, rng):
            clock[0] += 7

        def apply(self, plan, parameters):
            return plan

    loader = train_loader(costing(1), uneven, costing(2), image=[Turn()], samples=2)
    table = profiling.time_steps(loader, batch_size=2).loc["train", "3D"]
    each = np.reshape(list(costs.values())[-16:], (8, 2)).sum(axis=1)
    assert table.index[0] == ("augment np", "uneven")
    assert table.iloc[0][["mean", "median", "p95", "batches"]].tolist() == pytest.approx(
        [each.mean(), np.median(each), np.percentile(each, 95), 8]
    )
    assert table["mean"].iloc[1:4].to_dict() == {
        ("augment img.", "Turn"): 14,
        ("augment np", "step #2"): 4,
        ("augment np", "step"): 2,
    }
    assert table["share"].sum() == pytest.approx(1)
    stages = profiling.time_loaders(loader, batch_size=2, read_threads=1).iloc[0]
    assert stages[list(STAGES)].tolist() == pytest.approx([0, 0, 14, each.mean() + 6, 0])


def test_threads_laps_are_kept_apart(clock):
    watch = stopwatch.Stopwatch()

    def inner():
        clock[0] += 2
        watch.lap("augment np", "inner")
        return [np.zeros(1)]

    def outer():
        clock[0] += 1
        thread = threading.Thread(target=watch.batch, args=[inner])
        thread.start()
        thread.join()
        watch.lap("augment np", "outer")
        return [np.zeros(3)]

    watch.batch(outer)
    laps = watch.laps().set_index("step").drop("clean up")
    assert laps[["batch", "patches", "seconds"]].T.to_dict("list") == {
        "inner": [1, 1, 2],
        "outer": [0, 3, 3],
    }


def test_the_meters_own_time_is_in_no_lap(clock, monkeypatch):
    def slow_count(_):
        clock[0] += 100
        return (0,) * 5

    def make():
        for step in "ab":
            clock[0] += 1
            watch.lap("augment np", step)
        return [np.zeros(1)]

    monkeypatch.setattr(usage.ThreadMeter, "_count", slow_count)
    watch = stopwatch.Stopwatch()
    watch.batch(make), watch.batch(make)
    assert watch.laps()["seconds"].tolist() == [1, 1, 0] * 2


def test_a_run_that_met_a_full_collection_does_not_count(clock):
    def collects(image, label, rng):
        if not clock[0]:
            gc.collect()
            clock[0] += 1000
        clock[0] += 1
        return image, label

    loader = train_loader(collects)
    list(train_loader(lambda x, y, rng: (x, y)).batches(2))  # compiles
    assert profiling.time_loaders(loader, batch_size=2, read_threads=1)["augment np"].item() == 2


def test_a_lap_on_a_gpu_waits_for_the_device(clock, monkeypatch):
    torch = pytest.importorskip("torch")
    queued = [100.0]  # earlier work, which is not this batch's

    def synchronize(device):
        assert device == "cuda:1"
        clock[0] += sum(queued)
        queued.clear()

    def make():
        queued.append(5.0)
        watch.lap("augment img.", "interpolate")
        return [np.zeros(1)]

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    watch = stopwatch.Stopwatch(device="cuda:1")
    watch.batch(make)
    assert watch.laps()["seconds"].tolist() == [5, 0]


def test_compiling_is_reported_apart(clock):
    double = numba.njit(lambda x: 2 * x)

    def compiles(image, label, rng):
        clock[0] += 1 if double.signatures else 1000
        double(1.0)
        return image, label

    loader = train_loader(compiles)
    first, second = (
        profiling.time_loaders(loader, batch_size=2, read_threads=1).iloc[0] for _ in range(2)
    )
    assert first["augment np"] == second["augment np"] == 2
    assert first["compile"] > 0 == second["compile"]


def test_decoding_time_survives_deleted_files(tmp_path):
    shutil.copytree(DATA, tmp_path / "data")
    loader = sl.ValidationLoader(tmp_path / "data/validation.csv", SPEC, cache=False)
    shutil.rmtree(tmp_path / "data")
    table = profiling.time_loaders(loader, batch_size=8)
    assert table["decode"].item() == pytest.approx(np.mean(loader._reader.store.decode_seconds))


def test_watching_changes_no_patch():
    dim = augment.Brightness((0.5, 1))
    loader = train_loader(
        dim,
        augment.OneOf([dim, lambda x, y, rng: (x + rng.random(), y), lambda x, y, rng: (-x, y)]),
        image=[augment.Flip(), augment.Flip(p=0.5)],
    )
    twin = watched(loader, stopwatch.Stopwatch())
    for number in range(8):
        assert all(map(np.array_equal, loader[number], twin[number]))
    assert "__name__" not in vars(dim)


def test_dropping_a_step_drops_that_one_alone():
    a, b, c = augment.Gamma(0.5), augment.Gamma(2), augment.Blur(1)
    recipe = augment.Augmentation(array=[a, augment.OneOf([b, c], weights=[1, 3], p=0.5)])
    recipe = distinctly_named(recipe)
    assert without(recipe, "Gamma").array == recipe.array[1:]
    assert without(recipe, "Gamma #2").array == (a, augment.OneOf([c], weights=[3], p=0.5))
    assert without(without(recipe, "Blur"), "Gamma #2").array == (a,)


def test_time_threads_uses_the_threads():
    running, most = set(), []

    def crowd(image, label, rng):
        running.add(threading.get_ident())
        time.sleep(0.005)
        most.append(len(running))
        running.discard(threading.get_ident())
        return image, label

    loader = train_loader(crowd)
    profiling.time_threads(loader, batch_size=1, threads=[1])
    assert max(most) == 1
    table = profiling.time_threads(loader, batch_size=1, threads=[1, 2])
    assert list(table.index) == [("train", "3D", 1), ("train", "3D", 2)]
    assert np.allclose(table["speedup"], table["patches/s"] / table["patches/s"].iloc[0])


def test_the_trace_nests_steps_in_batches(tmp_path):
    path = profiling.trace(train_loader(nap), tmp_path / "new/t.json", batch_size=2, read_threads=2)
    events = json.loads(path.read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    batches = [span for span in spans if span["cat"] == "batch"]
    assert len(batches) == sum(span["cat"] == "wait" for span in spans) == 4
    assert {span["tid"] for span in spans} == {e["tid"] for e in events if e["ph"] == "M"}
    assert sum(span["name"] == "nap" and span["dur"] >= 19_999 for span in spans) == 8
    for step in (span for span in spans if span["cat"] in STAGES):
        assert any(
            batch["tid"] == step["tid"]
            and batch["ts"] <= step["ts"] <= batch["ts"] + batch["dur"] - step["dur"]
            for batch in batches
        )


def test_bad_arguments(train):
    for wrong in (train.dataset(2), "train.csv", [train, None], {"a": 3}, None):
        with pytest.raises(TypeError, match="Pass the loader itself"):
            profiling.time_loaders(wrong, batch_size=2)
    with pytest.raises(ValueError, match="no loaders"):
        profiling.time_loaders([], batch_size=2)
    for name in ("batch_size", "batches", "read_threads"):
        with pytest.raises(ValueError, match=name):
            profiling.time_loaders(train, **{"batch_size": 2, name: 0})
    with pytest.raises(ValueError, match="threads"):
        profiling.time_threads(train, batch_size=2, threads=[])


def test_a_failing_step_is_named():
    def broken(image, label, rng):
        raise KeyError("oops")

    with pytest.raises(Exception, match="the step broken failed"):
        profiling.time_loaders(train_loader(broken), batch_size=2)


def test_a_test_loaders_stages_fit_its_total_on_scans_of_one_batch():
    loader = sl.TestLoader(DATA / "test.csv", sl.PatchSpec((64, 64, 64), 3))
    row = profiling.time_loaders(loader, batch_size=2, read_threads=1).iloc[0]
    assert row["batches"] == len(loader.cases) > 1
    assert 0 < row[list(STAGES)].sum() * row["batches"] <= row["total"]


def test_calls_that_were_put_off_are_charged_to_their_own_steps(clock):
    watch = stopwatch.Stopwatch()

    def run():
        clock[0] += 40
        return [(None, 0.003), (None, 0.001)]

    def make():
        for step in ("interpolate", "Gamma"):
            clock[0] += 1
            watch.queued()
            watch.lap("augment np", step)
        clock[0] += 2
        watch.run_queued(run)  # as Blur must, before it can begin
        clock[0] += 5
        watch.lap("augment np", "Blur")
        return [np.zeros(1)]

    watch.batch(make)
    seconds = watch.laps().groupby("step")["seconds"].sum().to_dict()
    assert seconds == pytest.approx({"interpolate": 31, "Gamma": 11, "Blur": 7, "clean up": 0})


def test_a_watched_batch_makes_the_kernel_calls_of_an_unwatched_one(monkeypatch):
    calls, run_jobs = [], jobs.run_jobs

    def counted(words, clock, took):
        run_jobs(words, clock, took)
        calls.append(((len(words), len(took)), (took > 0).all()))

    monkeypatch.setattr(jobs, "run_jobs", counted)
    loader = train_loader(augment.GaussianNoise(0.1), image=[augment.Rotate(30)])
    loader[0], watched(loader, stopwatch.Stopwatch())[0]
    (plain, plain_is_timed), (timed, is_timed) = calls
    assert plain == timed and plain[1] >= 4 and is_timed and not plain_is_timed


class Images:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (image for image, _ in self.loader.batches(1))


@pytest.mark.parametrize(
    "look",
    [
        lambda loader, _: profiling.time_loaders(loader, batch_size=1),
        lambda loader, _: profiling.time_threads(loader, batch_size=1, batches=2),
        lambda loader, _: profiling.stage_memory(loader, batch_size=1, batches=1),
        lambda loader, _: profiling.preview_grid(loader, count=2),
        lambda loader, path: profiling.trace(loader, path, batch_size=1),
        lambda loader, path: profiling.profile(loader.batches(1), path, batches=2),
        lambda loader, _: profiling.diagnose(loader, 0.01, batch_size=1, seconds=0.001),
        lambda loader, _: profiling.time_steps(loader.dataset(1), batches=2),
        lambda loader, _: profiling.time_steps(loader.dataset(1).map(lambda x, y: x), batches=2),
        lambda loader, _: profiling.time_steps(Images(loader), batches=2),
    ],
)
def test_looking_at_a_loader_does_not_move_its_stream(look, tmp_path):
    loader = train_loader()
    taken = len(list(loader.batches(1)))
    look(loader, tmp_path / "result")
    assert np.array_equal(next(iter(loader.batches(1)))[0][0], loader[taken][0])
