"""Machine code on disk is never stale, and trouble with it only costs a compilation."""

import ast
import importlib.util
import sys

import numpy as np
import pytest
from numba.core.codegen import JITCPUCodegen

from segloader._kernels import code_cache
from segloader._kernels.compiling import kernel
from segloader._kernels.jobs import Routine
from segloader._kernels.samplers.nearest import Codes, read_codes


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Makes the same kernel anew, as a new process would, and calls it: (result, cache hits)."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "halving.py").write_text("def halve(x):\n    return x / 2\n")
    found = importlib.util.spec_from_file_location("halving", tmp_path / "halving.py")
    module = importlib.util.module_from_spec(found)
    monkeypatch.setitem(sys.modules, "halving", module)
    found.loader.exec_module(module)

    def call(value=3):
        halve = kernel(module.halve)
        return halve(value), sum(halve.stats.cache_hits.values())

    assert call() == (1.5, 0) and call() == (1.5, 1)
    return call


def test_compiling_a_routine_is_announced_once_and_loading_it_is_not(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def notices(*dtypes):
        """In a new process, as it were."""
        code_cache._announce.cache_clear()
        caplog.clear()
        anew = Routine(Codes, read_codes.py_func)
        assert all(anew.address(np.dtype(dtype)) for dtype in dtypes)
        return sum("is compiling" in message for message in caplog.messages)

    assert notices(np.uint8, np.uint16) == 1 and notices(np.uint8) == 0


def test_a_change_to_a_called_kernels_file_renews_the_code(fresh, monkeypatch):
    monkeypatch.setattr(code_cache, "_source_digest", lambda module: "after an edit")
    assert fresh() == (1.5, 0)


def test_a_kernel_depends_on_the_modules_that_its_own_imports(monkeypatch):
    def renews(module, edited):
        before = code_cache._source_digest(module)
        with monkeypatch.context() as patch:
            patch.setitem(code_cache._SOURCES, edited, code_cache._SOURCES[edited] + "# edit")
            return code_cache._source_digest.__wrapped__(module) != before

    for module, text in code_cache._SOURCES.items():
        for node in ast.walk(ast.parse(text)):
            names = [alias.name for alias in getattr(node, "names", ()) if hasattr(alias, "name")]
            if isinstance(node, ast.ImportFrom):
                assert not node.level
                names = [node.module, *(f"{node.module}.{name}" for name in names)]
            assert all(renews(module, name) for name in names if name in code_cache._SOURCES)
    warp, kernels = "segloader._kernels.samplers.warp", "segloader._kernels"
    assert renews(warp, f"{kernels}.simd.vector") and not renews(warp, f"{kernels}.volumes")


DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[:-1],
    "a block zeroed": lambda data: data[:512] + bytes(1024) + data[1536:],
    "a bit": lambda data: data[:700] + bytes([data[700] ^ 1]) + data[701:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_replaced(fresh, tmp_path, damage):
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert fresh() == (1.5, 0) and fresh() == (1.5, 1)


def test_code_filed_under_other_types_is_not_used(fresh, tmp_path):
    (for_ints,) = tmp_path.rglob("*.nbc")
    fresh(2.5)
    (for_floats,) = set(tmp_path.rglob("*.nbc")) - {for_ints}
    for_floats.write_bytes(for_ints.read_bytes())
    assert fresh(2.5) == (1.25, 0)


def test_another_cpu_has_a_file_of_its_own_and_its_code_is_never_run(fresh, tmp_path, monkeypatch):
    (ours,) = tmp_path.rglob("*.nbc")
    real = JITCPUCodegen.magic_tuple
    with monkeypatch.context() as patch:
        patch.setattr(JITCPUCodegen, "magic_tuple", lambda self: (*real(self)[:2], "+newer"))
        assert fresh() == (1.5, 0)
    (theirs,) = set(tmp_path.rglob("*.nbc")) - {ours}
    assert fresh() == (1.5, 1)
    ours.write_bytes(theirs.read_bytes())
    assert fresh() == (1.5, 0)


def test_shipped_code_serves_every_cpu_of_its_level_and_no_other(fresh, tmp_path, monkeypatch):
    def on(name, features, cache):
        monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / cache))
        monkeypatch.setattr(JITCPUCodegen, "magic_tuple", lambda self: ("linux", name, features))
        return fresh()[1]

    v4, v3 = (",".join(f"+{n}" for n in needs.split()) for needs in code_cache._LEVELS.values())
    assert not on(*code_cache.portable_cpu("builder", f"+sha,{v3},-avx512f"), "built")
    (path,) = (tmp_path / "built").rglob("*.nbc")
    monkeypatch.setattr(code_cache, "SHIPPED", path.parent)
    assert on("other", f"+adx,{v3},+avx512f", "a") and not on("newer", v4, "b")
    assert not on("older", v3.replace("+avx2", "-avx2"), "c")
    with monkeypatch.context() as patch:
        patch.setattr("numba.__version__", "later")
        assert not on("other", v3, "d")
    path.write_bytes(DAMAGE["a bit"](path.read_bytes()))
    assert not on("other", v3, "e")


def test_a_full_disk_is_no_error(fresh, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    assert fresh(2.5) == (1.25, 0) and len(list(tmp_path.rglob("*.nbc"))) == 1
