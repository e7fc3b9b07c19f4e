import cProfile
import gc
import marshal
import pstats
import sys

import numba
import pytest

import segloader as sl
from segloader import augment, profiling
from tests.profiling.helpers import DATA, SPEC, nap, train_loader


def test_the_profile_holds_the_workers_calls_and_no_others(tmp_path):
    loader = train_loader(nap, image=[augment.Rotate(30)])
    gc.collect()  # or the finalisers of earlier tests' objects could run among the calls
    path = profiling.profile(loader, tmp_path / "new/train.prof", batch_size=2)
    table = profiling.read_profile(path)
    assert list(table) == ["function", "file", "line", "ncalls", "tottime", "cumtime"]
    assert table["cumtime"].is_monotonic_decreasing
    row = table.set_index("function").loc["nap"]
    assert (row["ncalls"], row["line"]) == (8, nap.__code__.co_firstlineno)
    assert 8 * 0.02 <= row["cumtime"] <= table["cumtime"].iloc[0]
    assert {"warp", "encode_memberships"} <= set(table["function"])
    assert not table["file"].str.contains("(?<!/feeds)/tensorflow/|/numba/core/comp").any()
    # Calls from another thread, or a kernel that never returns, would break this sum.
    inside = table[~table["function"].str.contains("'disable' of")]
    assert inside["tottime"].sum() == pytest.approx(table["cumtime"].iloc[0], rel=0.02)
    assert pstats.Stats(str(path)).total_calls == table["ncalls"].sum()
    assert loader._reader.probe is None


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="needs NUMBA_ENABLE_SYS_MONITORING")
def test_a_users_kernel_appears(tmp_path):
    @numba.njit
    def halve(x):
        return x / 2

    def step(image, label, rng):
        return image * halve(1.0), label

    path = profiling.profile(train_loader(step), tmp_path / "a.prof", batch_size=2, batches=3)
    assert profiling.read_profile(path).set_index("function").loc["halve", "ncalls"] == 6


def test_every_test_case_is_profiled(tmp_path):
    loader = sl.TestLoader(DATA / "test.csv", SPEC, overlap=0)
    batches = sum(len(loader.batches(16, case=case.id)) for case in loader.cases)
    table = profiling.read_profile(profiling.profile(loader, tmp_path / "a.prof", batch_size=16))
    assert table["ncalls"].iloc[0] == batches


@pytest.mark.skipif(sys.version_info < (3, 12), reason="before 3.12 each thread has its profiler")
def test_a_second_profiler_is_refused(train, tmp_path):
    with pytest.raises(RuntimeError, match="only one profiler"):
        cProfile.Profile().runcall(profiling.profile, train, tmp_path / "a.prof", batch_size=2)


def test_an_unwritable_path_is_refused(train, tmp_path):
    with pytest.raises(sl.DataError, match="cannot be written"):
        profiling.profile(train, tmp_path, batch_size=2)


def written(path, functions):
    path.write_bytes(marshal.dumps({key: (*row, {}) for key, row in functions.items()}))
    return path


def test_recursive_calls_are_counted(tmp_path):
    def countdown(n):
        return n and countdown(n - 1)

    profiler = cProfile.Profile()
    profiler.runcall(countdown, 5)
    profiler.dump_stats(tmp_path / "a.prof")
    table = profiling.read_profile(tmp_path / "a.prof")
    assert table.set_index("function").loc["countdown", "ncalls"] == 6


@pytest.mark.parametrize(
    "content",
    [None, b"", b"id,image\n", marshal.dumps([1]), marshal.dumps({1: 2}), b"{\xa9\x03\xfa\x04a"],
)
def test_what_is_no_profile_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.prof").write_bytes(content)
    with pytest.raises(sl.DataError, match=r"bad\.prof"):
        profiling.read_profile(tmp_path / "bad.prof")


def test_comparing_follows_functions_that_moved(tmp_path):
    before = {
        ("/old/a/core.py", 1, "run"): (2, 2, 1.0, 9.0),
        ("/old/b/core.py", 1, "run"): (1, 1, 5.0, 5.0),
        ("/old/gone.py", 1, "gone"): (1, 1, 0.5, 0.5),
        ("~", 0, "<method at 0x1f>"): (1, 1, 1.0, 1.0),
    }
    after = {
        ("C:\\new\\a\\core.py", 8, "run"): (3, 3, 4.0, 8.0),
        ("C:\\new\\b\\core.py", 1, "run"): (1, 1, 1.0, 1.0),
        ("C:\\new\\fresh.py", 1, "fresh"): (7, 7, 2.0, 2.0),
        ("~", 0, "<method at 0x2e>"): (1, 1, 1.0, 1.0),
    }
    table = profiling.compare_profiles(
        written(tmp_path / "a", before), profiling.read_profile(written(tmp_path / "b", after))
    )
    columns = ["file", "ncalls_before", "ncalls_after", "tottime_change", "cumtime_change"]
    assert table[columns].to_numpy().tolist() == [
        ["a/core.py", 2, 3, 3, -1],
        ["fresh.py", 0, 7, 2, 2],
        ["~", 1, 1, 0, 0],
        ["gone.py", 1, 0, -0.5, -0.5],
        ["b/core.py", 1, 1, -4, -4],
    ]
