"""Which modules are the user's own, and the source of all that can be reached from one."""

import ast
import functools
import os
import site
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterable, Iterator
from importlib import util
from importlib.machinery import PathFinder
from pathlib import Path

import xxhash

_LIBRARIES = tuple(
    os.path.join(os.path.normcase(folder), "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
    if folder != sys.prefix  # Windows lists it, and a project may lie in it
)
SCRIPTS = ("__main__", "__mp_main__")


def is_library(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ in SCRIPTS:
        return False
    top, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    if file is None:  # built in, or a folder without __init__.py
        file = next(iter(getattr(module, "__path__", ())), None)
    if file is None:
        return top in sys.stdlib_module_names or (
            top != module.__name__ and is_library(sys.modules.get(top))
        )
    return is_installed(file) or top == "segloader"


def is_installed(file: str) -> bool:
    return os.path.normcase(file).startswith(_LIBRARIES)


def own_file(name: str) -> str | None:
    """The file of one of the user's modules, found without importing; "" for a bare folder."""
    top, *rest = name.split(".")
    if top == "segloader":
        return None
    if (module := sys.modules.get(name)) is not None:
        return None if is_library(module) else getattr(module, "__file__", None) or ""
    try:
        spec = util.find_spec(top)
        for part in rest:
            folders = spec and spec.submodule_search_locations
            spec = PathFinder.find_spec(part, list(folders)) if folders else None
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin in ("built-in", "frozen"):
        return None
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return None if is_installed(place) else spec.origin or ""


def sources(files: Iterable[tuple[str, str]]) -> list[str]:
    """Digests of these (module, file) pairs, and of the user's modules that they import in turn.

    The script that was started is left out, unless it is among `files`.
    """
    pending = list(files)
    seen, found = {name for name, _ in pending} | set(SCRIPTS), set()
    while pending:
        name, file = pending.pop()
        try:
            digest, imports = _parsed(Path(file).read_bytes())
        except OSError:
            continue
        found.add(f"{name} {digest}")
        package = name if Path(file).stem == "__init__" else name.rpartition(".")[0]
        for other in _absolute(imports, package):
            if other not in seen:
                seen.add(other)
                if other_file := own_file(other):
                    pending.append((other, other_file))
    return sorted(found)


@functools.lru_cache(maxsize=1024)
def _parsed(source: bytes) -> tuple[str, tuple[str, ...]]:
    """A digest that ignores comments and layout, and the names that any line imports."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # compiled, or in the middle of an edit
        return xxhash.xxh3_128_hexdigest(source), ()
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            imports += [start + alias.name for alias in node.names]
    return xxhash.xxh3_128_hexdigest(ascii(ast.dump(tree)).encode()), tuple(imports)


def _absolute(imports: Iterable[str], package: str) -> Iterator[str]:
    """Each name in full, and the packages that it lies in."""
    for name in imports:
        try:
            parts = util.resolve_name(name, package).split(".")
        except ImportError:
            continue
        yield from (".".join(parts[: n + 1]) for n in range(len(parts)))
