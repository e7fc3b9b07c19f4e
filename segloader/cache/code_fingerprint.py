"""A digest of what a function does, which is the same in every process.

It covers the function's code, defaults and closure, the globals that it names, and in turn the
user's own functions, classes and modules among those. Installed libraries count by name and
version.
"""

import copyreg
import dis
import functools
import io
import logging
import os
import re
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from importlib import import_module, util
from typing import Any

import numpy as np
import xxhash

_LIBRARIES = tuple(
    os.path.normcase(folder)
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
    if folder != sys.prefix  # Windows lists it, and a project may lie in it
)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...), range)
_INERT = (
    logging.Logger,
    io.IOBase,
    type(threading.Lock()),
    type(threading.RLock()),
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
_BOOKKEEPING = {
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__module__",
    "__slotnames__",
    "__annotations__",
    "__dataclass_fields__",
    "__dataclass_params__",
    "_abc_impl",
}


class Opaque(Exception):
    """The function uses an object whose state cannot be read."""


def fingerprint(value: object) -> str:
    try:
        return _Walk().digest(value)
    except RecursionError:
        raise Opaque("a very deeply nested object") from None


class _Walk:
    def __init__(self) -> None:
        self._open: list[int] = []
        self._code: dict[int, tuple[object, str]] = {}

    def digest(self, value: Any, names: frozenset[str] = frozenset()) -> str:
        """`names` are those used by the code at hand: all that it can take from a module."""
        if type(value) in _PLAIN:
            return ascii(value)
        if id(value) in self._open:
            return f"cycle {self._open[::-1].index(id(value))}"
        if id(value) in self._code:
            return self._code[id(value)][1]
        self._open.append(id(value))
        parts = [self.digest(part, names) for part in self._parts(value, names)]
        self._open.pop()
        if isinstance(value, set | frozenset):
            parts.sort()
        digest = xxhash.xxh3_128_hexdigest(ascii([type(value).__qualname__, parts]).encode())
        if isinstance(value, types.FunctionType | type):
            self._code[id(value)] = value, digest
        return digest

    def _parts(self, value: Any, names: frozenset[str]) -> Any:
        if type(value) in (tuple, list, set, frozenset):
            return value
        if type(value) in (dict, types.MappingProxyType):
            return list(value.items())
        if isinstance(value, types.CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            code = value.co_code, value.co_exceptiontable, value.co_consts
            return *counts, *code, value.co_names, value.co_varnames
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.ModuleType):
            if _is_library(value):
                return value.__name__, _version(value.__name__)
            return [(name, vars(value)[name]) for name in sorted(names & vars(value).keys())]
        if isinstance(value, type):
            if _is_library(sys.modules.get(value.__module__)):
                return value.__module__, value.__qualname__, _version(value.__module__)
            members = [item for item in vars(value).items() if item[0] not in _BOOKKEEPING]
            return value.__qualname__, value.__bases__, members
        return _state(value)

    def _function(self, function: types.FunctionType) -> Any:
        codes = list(_nested(function.__code__))
        cells = []
        for cell in function.__closure__ or ():
            try:
                cells.append(cell.cell_contents)
            except ValueError:  # not yet assigned
                cells.append(None)
        module = str(function.__globals__.get("__name__"))
        if _is_library(sys.modules.get(module)):
            inner = getattr(function, "__wrapped__", cells)
            return module, function.__qualname__, _version(module), function.__code__, inner
        used: dict[str, object] = {}
        for step in (step for code in codes for step in dis.get_instructions(code)):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
                used[step.argval] = function.__globals__[step.argval]
            elif step.opname == "IMPORT_NAME":
                used[f"import {step.argval}"] = _imported(step.argval, function)
        names = frozenset(name for code in codes for name in code.co_names)
        defaults = function.__defaults__, function.__kwdefaults__
        return function.__code__, self.digest((defaults, cells, used, vars(function)), names)


def _state(value: Any) -> Any:
    """What determines the behaviour of an object that is not code."""
    if isinstance(value, _INERT):
        return ()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())
    if isinstance(value, functools.partial):
        return value.func, value.args, sorted(value.keywords.items())
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if callable(value) or isinstance(value, classmethod):
        inner = getattr(value, "__wrapped__", None)  # lru_cache, numba.njit and the like
        if inner is not None and _is_library(sys.modules.get(type(value).__module__)):
            return (inner,)
    if type(value).__module__.startswith("SimpleITK"):
        import SimpleITK as sitk

        if isinstance(value, sitk.Image):
            place = value.GetSpacing(), value.GetOrigin(), value.GetDirection()
            return *place, sitk.GetArrayFromImage(value)
        if isinstance(value, sitk.ProcessObject):
            return _filter_settings(value)
    try:
        reduce: Any = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        raise Opaque(f"a {type(value).__name__}") from None
    if isinstance(reduced, str):
        return reduced, getattr(value, "__module__", None)
    return type(value), [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _filter_settings(tool: Any) -> Any:
    """What a SimpleITK filter has both a setter and a getter for; not what it measured."""
    setters = [name for name in dir(tool) if name.startswith("Set")]
    names = [n for n in setters if not re.search("Global|Debug|Threads|WorkUnits", n)]
    if type(tool).__name__ == "ImageRegistrationMethod":  # most of its settings have no getter
        raise Opaque("an ImageRegistrationMethod")
    getters = [(name, getattr(tool, "G" + name[1:], None)) for name in names]
    try:
        return type(tool), [(name, getter()) for name, getter in getters if getter]
    except TypeError:
        raise Opaque(f"a {type(tool).__name__}") from None


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _imported(name: str, function: types.FunctionType) -> object:
    """The module that an import inside a function names, if it is the user's own."""
    package = function.__globals__.get("__package__")
    for candidate in filter(None, (name, package and f"{package}.{name}".rstrip("."))):
        try:
            spec = util.find_spec(candidate.partition(".")[0])
            if spec is not None and not _is_installed(spec.origin or ""):
                return import_module(candidate)
        except (ImportError, ValueError):
            continue
    return None


def _is_library(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    if file is None:
        return module.__name__.partition(".")[0] in sys.stdlib_module_names
    return _is_installed(file) or module.__name__.partition(".")[0] == "segloader"


def _is_installed(file: str) -> bool:
    return os.path.normcase(file).startswith(_LIBRARIES)


def _version(module: str) -> str:
    package = sys.modules.get(module.partition(".")[0])
    return str(getattr(package, "__dict__", {}).get("__version__"))
