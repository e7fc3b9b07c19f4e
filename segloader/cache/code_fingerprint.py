"""A digest of what a function does, which is the same in every process.

It errs towards changing. It covers:

- the function's code, defaults and closure, the globals that it names, and in turn the user's own
  functions and classes among those, as they are in memory;
- the whole source of the user's modules that these come from, and of all that those import;
- every value in a module that is handed on, since there is no telling which are used;
- the environment variables that this code names.

The script or notebook that was started counts only by what the function names in it. Installed
libraries count by name and version.
"""

import copyreg
import dis
import functools
import io
import logging
import os
import re
import sys
import threading
import types
from collections.abc import Iterator
from importlib import import_module, util
from typing import Any

import numpy as np
import xxhash

from segloader.cache.own_modules import SCRIPTS, is_library, own_file, sources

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
_BY_NAME = {"globals", "eval", "exec"}  # with these, code can reach any of its globals
_BY_TEXT = {"import_module", "__import__", "modules"}


class Opaque(Exception):
    """The function uses an object whose state cannot be read."""


def fingerprint(function: object) -> str:
    """Raises Opaque, unless the function has a `version`, which then vouches for that object."""
    version = version_of(function)
    walk = _Walk(lenient=version is not None)
    try:
        digest = walk.digest((function, version))
        if walk.names & _BY_TEXT:  # any text in the code may then be a module's name
            names = sorted(text for text in walk.texts if re.fullmatch(r"\w+(\.\w+)*", text))
            walk.files |= {(n, file) for n in names if n not in SCRIPTS and (file := own_file(n))}
    except RecursionError:
        raise Opaque("a very deeply nested object") from None
    named = walk.texts & os.environ.keys() if walk.names & {"environ", "getenv"} else ()
    variables = [(name, os.environ[name]) for name in sorted(named)]
    return xxhash.xxh3_128_hexdigest(ascii((digest, variables, sources(walk.files))).encode())


def version_of(function: object) -> object:
    """The user's own `version` of a function, of a partial's function or of a method's object."""
    while (version := getattr(function, "version", None)) is None:
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, types.MethodType):
            function = function.__self__
        else:
            break
    return None if callable(version) else version


class _Walk:
    def __init__(self, *, lenient: bool) -> None:
        self._lenient = lenient
        self._open: list[int] = []
        self._code: dict[int, tuple[object, str]] = {}
        self.files: set[tuple[str, str]] = set()  # of the user's modules, with their names
        self.names: set[str] = set()  # that the user's code holds
        self.texts: set[str] = set()

    def digest(self, value: Any) -> str:
        if type(value) in _PLAIN:
            if type(value) is str:
                self.texts.add(value)
            return ascii(value)
        if id(value) in self._open:
            return f"cycle {self._open[::-1].index(id(value))}"
        if id(value) in self._code:
            return self._code[id(value)][1]
        self._open.append(id(value))
        try:
            parts = [self.digest(part) for part in self._parts(value)]
        except Opaque:
            if not self._lenient:
                raise
            parts = []
        self._open.pop()
        if isinstance(value, set | frozenset):
            parts.sort()
        digest = xxhash.xxh3_128_hexdigest(ascii([type(value).__qualname__, parts]).encode())
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            self._code[id(value)] = value, digest
        return digest

    def _parts(self, value: Any) -> Any:
        if value is os.environ or value is os.getenv:
            self.names.add("environ")  # only the variables that are named count
            return ()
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
            if is_library(value):
                return value.__name__, _version(value.__name__)
            self._count_source(vars(value))
            return self._whatever_shows(vars(value))
        if isinstance(value, type):
            module = sys.modules.get(value.__module__)
            if is_library(module):
                return value.__module__, value.__qualname__, _version(value.__module__)
            self._count_source(vars(module) if module else {})
            members = [item for item in vars(value).items() if item[0] not in _BOOKKEEPING]
            return value.__qualname__, value.__bases__, members
        return _state(value)

    def _function(self, function: types.FunctionType) -> Any:
        codes, space = list(_nested(function.__code__)), function.__globals__
        cells = []
        for cell in function.__closure__ or ():
            try:
                cells.append(cell.cell_contents)
            except ValueError:  # not yet assigned
                cells.append(None)
        module = str(space.get("__name__"))
        if is_library(sys.modules.get(module)):
            # A decorator's wrapper holds its arguments, and singledispatch's its other functions.
            inner = getattr(function, "__wrapped__", cells), getattr(function, "registry", None)
            settings = [cell for cell in cells if type(cell) in (bool, int, float, str)]
            name = module, function.__qualname__, _version(module)
            return name, function.__code__, inner, settings
        self._count_source(space)
        self.names.update(name for code in codes for name in code.co_names)
        used: dict[str, object] = {}
        by_name = False
        for code in codes:
            steps = list(dis.get_instructions(code))
            used.update(self._reached(steps, space))
            by_name |= any(s.opname == "LOAD_GLOBAL" and s.argval in _BY_NAME for s in steps)
        if by_name:
            self._count_source(space, even_a_script=True)
            plain = {k: v for k, v in space.items() if type(v) in (*_PLAIN, types.FunctionType)}
            used["globals()"] = self._whatever_shows(plain)
        defaults = function.__defaults__, function.__kwdefaults__
        return function.__code__, defaults, cells, used, vars(function)

    def _reached(
        self, steps: list[dis.Instruction], space: dict[str, Any]
    ) -> Iterator[tuple[str, object]]:
        """The globals and imports that the code names. For `config.RADIUS`, that value alone."""
        steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in space:
                name, value = step.argval, space[step.argval]
                for after in steps[at + 1 :]:
                    if not (
                        after.opname in ("LOAD_ATTR", "LOAD_METHOD")
                        and isinstance(value, types.ModuleType)
                        and not is_library(value)
                        and after.argval in vars(value)
                    ):
                        break
                    self._count_source(vars(value))
                    name, value = f"{name}.{after.argval}", vars(value)[after.argval]
                yield name, value
            elif step.opname == "IMPORT_NAME":
                level, members = steps[at - 2].argval, steps[at - 1].argval
                name = "." * level + step.argval
                if (module := _imported(name, space.get("__package__"))) is None:
                    continue
                self._count_source(vars(module))
                if not members:
                    yield f"import {name}", module
                for member in members or ():
                    if member not in vars(module):
                        _imported(f"{module.__name__}.{member}", None)
                    yield f"from {name} import {member}", vars(module).get(member)

    def _whatever_shows(self, space: dict[str, Any]) -> list[tuple[str, str]]:
        """All values of a namespace. Most are not used, so an opaque one is passed over."""
        lenient, self._lenient = self._lenient, True
        try:
            return [(k, self.digest(v)) for k, v in sorted(space.items()) if not k.startswith("__")]
        finally:
            self._lenient = lenient

    def _count_source(self, space: dict[str, Any], *, even_a_script: bool = False) -> None:
        name, file = str(space.get("__name__")), space.get("__file__")
        if isinstance(file, str) and (even_a_script or name not in SCRIPTS):
            self.files.add((name, file))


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
        if inner is not None and is_library(sys.modules.get(type(value).__module__)):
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


def _imported(name: str, package: str | None) -> types.ModuleType | None:
    """The module that an import inside a function names, if it is the user's own."""
    try:
        name = util.resolve_name(name, package)
        return None if own_file(name) is None else import_module(name)
    except Exception:  # the function will meet it too, if it comes that way
        return None


def _version(module: str) -> str:
    package = sys.modules.get(module.partition(".")[0])
    return str(getattr(package, "__dict__", {}).get("__version__"))
