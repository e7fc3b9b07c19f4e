"""Numba's disk cache of machine code, made safe against upgrades, damage and other CPUs.

A wheel also brings code that was compiled when it was built. That has the same checks.

Numba has no public way to do this. Without these classes, kernels are compiled in every run.
"""

import contextlib
import functools
import hashlib
import logging
import pickle
import re
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

import segloader
from segloader._core.files import drafted

_PACKAGE = Path(__file__).parent
_SOURCES = {  # read now, since an upgrade may replace the files while this process runs
    ".".join((__package__, *path.relative_to(_PACKAGE).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path.read_text("utf-8")
    for path in _PACKAGE.rglob("*.py")
}
_IMPORT = re.compile(r"^ *(?:from|import) (segloader[\w.]*)(?: import (\([^)]*|.*))?", re.MULTILINE)
_DIGEST = 32  # bytes
SHIPPED = _PACKAGE / "shipped"
_V3 = "sse3 ssse3 sse4.1 sse4.2 popcnt cx16 sahf xsave avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_LEVELS = {"x86-64-v4": f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl", "x86-64-v3": _V3}


def portable_cpu(name: str, features: str) -> tuple[str, str]:
    """The name and features of the CPU that shipped code is for: the highest level that this meets.

    Code for a lower level would run too, but more slowly than what can be compiled here.
    """
    present = set(features.split(","))
    for level, needs in _LEVELS.items():
        if present.issuperset(needed := [f"+{feature}" for feature in needs.split()]):
            return level, ",".join(needed)
    return name, features


@functools.cache
def _imports(module: str) -> set[str]:
    found = set()
    for parent, names in _IMPORT.findall(_SOURCES.get(module, "")):
        found |= {parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))}
    return found & _SOURCES.keys()


@functools.cache
def _source_digest(module: str) -> str:
    """Of the module and all kernel modules that it imports, directly or not.

    Numba watches only a kernel's own file, but a kernel also holds the code of those that it calls.
    """
    needed, new = set(), {module} if module in _SOURCES else set(_SOURCES)
    while new:
        needed |= new
        new = set().union(*map(_imports, new)) - needed
    return hashlib.sha256("".join(_SOURCES[name] for name in sorted(needed)).encode()).hexdigest()


class _Files:
    """One file for each key, which holds the argument types and the CPU.

    Numba's own files are numbered in an index, so two processes that save at once can file one's
    code under the other's key. And it runs whatever they hold. Here a file starts with a digest
    of its contents and of what they were made for, which is tested before anything is unpickled.
    """

    def __init__(self, folder: str, kernel: str, module: str) -> None:
        self._folder, self._kernel, self._module = Path(folder), kernel, module

    def load(self, key: Any) -> Any:
        types, (system, *cpu), *rest = key
        portable = types, (system, *portable_cpu(*cpu)), *rest
        return self._read(self._folder, key) or self._read(SHIPPED, portable)

    def _read(self, folder: Path, key: Any) -> Any:
        try:
            content = (folder / self._name(key)).read_bytes()
        except OSError:
            return None
        if content[:_DIGEST] != self._digest(key, content[_DIGEST:]):
            return None
        saved, data = pickle.loads(content[_DIGEST:])
        return data if saved == key else None  # two types may print alike

    def save(self, key: Any, data: Any) -> None:
        content = dumps((key, data))
        with drafted(self._folder / self._name(key)) as draft:
            draft.write_bytes(self._digest(key, content) + content)

    def flush(self) -> None:
        for path in self._folder.glob(f"{self._kernel}.*.nbc"):
            path.unlink(missing_ok=True)

    def _name(self, key: Any) -> str:
        return f"{self._kernel}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def _digest(self, key: Any, content: bytes) -> bytes:
        versions = segloader.__version__, numba.__version__, llvmlite.__version__
        purpose = self._kernel, key, _source_digest(self._module), versions
        return hashlib.sha256(repr(purpose).encode() + content).digest()


class CodeCache(FunctionCache):
    """Whatever goes wrong with its files costs a compilation, and nothing else."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file: Any = _Files(
            self.cache_path, self._impl.filename_base, function.__module__
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba would first import all that it needs to compile, which takes half a second.
        with contextlib.suppress(Exception):
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        with contextlib.suppress(Exception):
            return super().load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)


class _AnnouncingCache(CodeCache):
    """For the routines that make patches, which together take long enough to be noticed."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        found = super().load_overload(sig, target_context)
        if found is None:
            _announce()
        return found


@functools.cache
def _announce() -> None:
    logging.getLogger("segloader").warning(
        "segloader is compiling its kernels for this machine. That takes some seconds, and later "
        "runs use the result."
    )


def keep_on_disk(dispatcher: Any) -> None:
    with contextlib.suppress(RuntimeError):  # no folder can be written to
        dispatcher._cache = CodeCache(dispatcher.py_func)


def kept_callback(
    function: Any, arguments: tuple[Any, ...], options: dict[str, Any], compiler: type
) -> Any:
    compiled: Any = CFunc(function, (arguments, numba.void), {}, options, compiler)
    with contextlib.suppress(RuntimeError):
        compiled._cache = _AnnouncingCache(function)
    compiled.compile()
    return compiled
