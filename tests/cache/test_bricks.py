"""Compressed entries: the same voxels and patches, from less room, and never damaged ones."""

import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import segloader as sl
from segloader import augment, cli
from segloader._core.proxy import Region
from segloader.cache import compression, fill
from segloader.cache.bricks import Bricks, DamagedBrick
from segloader.cache.entry import read_entry
from segloader.loaders.base import reader_of
from tests.files import make_case, write_list
from tests.scans import raw_spec, same_bits, train_loader

SHAPE = 18, 50, 90
SPEC = raw_spec((8, 20, 20))
TURNS = [augment.Rotate(60, p=0.7), augment.Scale((0.6, 1.5), p=0.5)]


def voxels_of(kind, shape, dtype, rng):
    if kind == "bits":  # with NaN, -0.0 and denormals
        return rng.integers(256, size=(*shape[:-1], shape[-1] * dtype.itemsize), dtype="u1").view(
            dtype
        )
    if kind == "runs":
        return np.sort(rng.choice([0, 7, 255], shape)).astype(dtype)
    if kind == "signed zeros":
        return rng.choice([0.0, -0.0, 1.0], shape).astype(dtype)
    spread = 0 if kind == "constant" else 2 ** int(rng.integers(26))
    return (rng.integers(-spread, spread + 1, shape) + rng.choice([0, 200, 2**15])).astype(dtype)


@settings(max_examples=150)
@given(
    kind=st.sampled_from(["bits", "runs", "signed zeros", "constant", "noise", "noise"]),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 10), st.integers(1, 70), st.integers(1, 140)),
    dtype=st.sampled_from(["u1", "i2", "u2", "f4"]).map(np.dtype),
    seed=st.integers(0, 2**32),
)
def test_any_box_has_the_same_bits(kind, shape, dtype, seed):
    rng = np.random.default_rng(seed)
    bricks = Bricks.of(array := voxels_of(kind, shape, dtype, rng))
    box = [slice(*np.sort(rng.choice(n + 1, 2, replace=False)).tolist()) for n in shape[1:]]
    assert bricks[:, *box].tobytes() == array[:, *box].tobytes()
    assert b"".join(layer.tobytes() for layer in bricks.layers()) == array.tobytes()


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4"])
def test_a_flipped_bit_is_found_or_changes_nothing(dtype):
    rng = np.random.default_rng(0)
    sound = Bricks.of(array := voxels_of("runs", (5, 20, 70), np.dtype(dtype), rng))
    found = 0
    for name in ["starts", "words"] * 100:
        arrays = {"starts": sound.starts.copy(), "words": sound.words.copy()}
        arrays[name].view("u1")[rng.integers(arrays[name].nbytes)] ^= 1 << int(rng.integers(8))
        for one in arrays.values():
            one.flags.writeable = False
        try:
            assert np.array_equal(Bricks(array.shape, array.dtype, **arrays)[...], array)
        except DamagedBrick:
            found += 1
    assert found > 180


def test_only_touched_bricks_are_read_and_asked_for():
    array = np.random.default_rng(0).integers(999, size=(8, 256, 256), dtype="i2")
    bricks, out = Bricks.of(array), np.full(array.shape, -1, "i2")
    box, diagonal = tuple(slice(0, n) for n in array.shape), np.array([[0, 1, -1, -2, 2.0]])
    bricks.request(Region(box, diagonal), out)()
    near = abs(np.subtract.outer(range(256), range(256))) <= 2
    assert np.array_equal(out[:, near], array[:, near]) and (out >= 0).mean() < 0.3
    runs = list(bricks.pages(Region(box, diagonal)))[1] - bricks.words.ctypes.data
    asked = np.zeros(bricks.words.nbytes, bool)
    for start, stop in runs.clip(0):
        asked[start:stop] = True
    words = (bricks.words.view("u1") * asked).view("i4")
    words.flags.writeable = False
    Bricks(array.shape, array.dtype, bricks.starts, words).request(Region(box, diagonal), out)()
    assert asked.mean() < 0.6


@pytest.fixture
def cases(tmp_path):
    z, y, x = np.indices(SHAPE)
    label = ((z + y // 2 + x // 3) // 15 % 3).astype(np.uint8)
    noise = np.random.default_rng(0).integers(-8, 8, (3, *SHAPE), np.int16)
    return [
        make_case(tmp_path, str(n), image=one + 100 * label, label=label, ending=".mha")
        for n, one in enumerate(noise)
    ]


def patches(loader):
    return [reader_of(loader).read(range(12))]


def forms(cache):
    """Whether each entry is compressed."""
    return [bool(read_entry(str(path)).record.brick_words) for path in cache.glob("*.safetensors")]


def test_patches_are_the_same_and_entries_smaller(cases, tmp_path):
    caches = [tmp_path / "plain", tmp_path / "bricks"]
    plain = train_loader(cases, SPEC, TURNS, cache=caches[0], compress=False)
    for cache in (caches[1], caches[1], False):
        loader = train_loader(cases, SPEC, TURNS, cache=cache, compress=True)
        assert isinstance(reader_of(loader).store.open(0).label, Bricks)
        reader_of(loader).pager.is_on = os.name == "posix"
        assert same_bits(patches(loader), patches(plain))
        assert same_bits(patches(pickle.loads(pickle.dumps(loader))), patches(plain))
    sizes = [sum(path.stat().st_size for path in one.glob("*.safetensors")) for one in caches]
    assert sizes[1] < 0.7 * sizes[0]
    assert "image_words" in safetensors.numpy.load_file(next(caches[1].glob("*.safetensors")))


def test_entries_change_form_without_decoding_unless_in_use(cases, tmp_path, monkeypatch):
    def build(compress):
        return train_loader(cases, SPEC, TURNS, cache=tmp_path / "cache", compress=compress)

    expected = patches(running := build(None))
    monkeypatch.setattr(fill, "decode", None)
    assert same_bits(patches(build(True)), expected) and forms(tmp_path / "cache") == [False] * 3
    del running
    for compress, form in [(True, True), (None, True), (False, False)]:
        assert same_bits(patches(build(compress)), expected)
        assert forms(tmp_path / "cache") == [form] * 3
    with pytest.raises(TypeError, match="True, False or None"):
        build("zstd")


@pytest.mark.filterwarnings("error::segloader.DataWarning")
@pytest.mark.parametrize("is_over", [False, True])
@pytest.mark.parametrize("bound", ["memory", "limit"])
def test_a_list_is_compressed_by_its_whole_size(cases, tmp_path, monkeypatch, bound, is_over):
    small = make_case(tmp_path, "small", image=np.indices((8, 50, 50), np.int16)[2], ending=".mha")
    cases = [small, *cases] if is_over else [*cases, small]  # the first case misleads
    sl.ValidationLoader(cases, SPEC, cache=tmp_path / "plain", compress=False)
    size = sum(path.stat().st_size for path in (tmp_path / "plain").glob("*.safetensors"))
    room = int(size * (0.9 if is_over else 1.05))
    if bound == "memory":
        monkeypatch.setattr(compression, "usable_memory", lambda: 2 * room)
    else:
        monkeypatch.setenv("SEGLOADER_CACHE_LIMIT", str(room))
    sl.ValidationLoader(cases, SPEC, cache=tmp_path / "cache")
    assert forms(tmp_path / "cache") == [is_over] * 4


def test_shards_go_by_the_whole_list(cases, tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "usable_memory", lambda: 2 * 500_000)
    table = write_list(tmp_path / "list.csv", cases)
    for name, options, expected in [
        ("a", ["--shard", "0/3"], [True]),
        ("b", ["--no-compress"], [False] * 3),
    ]:
        assert (
            cli.main(["cache", "fill", str(table), "--folder", str(tmp_path / name), *options]) == 0
        )
        assert forms(tmp_path / name) == expected


def damage(path):
    """Zero a page of the image, as a disk might: the file's times stay as they were."""
    status = path.stat()
    path.chmod(0o600)
    with open(path, "r+b") as file:
        file.seek(read_entry(str(path)).start + 4096)
        file.write(bytes(4096))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_damaged_brick_is_restored_or_refused(cases, tmp_path, capsys):
    case, spec = replace(cases[0], label=None), raw_spec(SHAPE)

    def build():
        return sl.TestLoader([case], spec, cache=tmp_path / "cache", compress=True)

    expected = reader_of(build()).read([0])
    (path,) = (tmp_path / "cache").glob("*.safetensors")
    damage(path)
    assert same_bits([reader_of(build()).read([0])], [expected])
    assert cli.main(["cache", "verify", "--folder", str(path.parent)]) == 0
    damage(path)
    loader = build()
    assert cli.main(["cache", "verify", "--folder", str(path.parent)]) == 1
    assert "a brick of its voxels fails" in capsys.readouterr().out
    case.images[0].unlink()
    with pytest.raises(sl.DataError, match="cannot be restored"):
        reader_of(loader).read([0])
