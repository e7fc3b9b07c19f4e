"""The name of a case's entry: a digest of everything that decides its contents."""

import functools
import pickle
import secrets
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from segloader.cache import entry
from segloader.cases.case import Case, details_of, files_of
from segloader.decoding.options import DecodeOptions, case_settings
from segloader.decoding.preprocess import steps_of
from segloader.images.large import is_container

DECODER = 5  # raise it whenever the same files and settings would give another entry
_MEMBERS = types.FunctionType, int, float, str, tuple  # those of a class that count


@dataclass(frozen=True)
class _Shared:
    """What the loaders that have the same functions share during a run."""

    digest: str
    run_file: entry.RunFile
    functions: list[Any]  # held, so that no other object gets their ids


_shared: weakref.WeakValueDictionary[object, _Shared] = weakref.WeakValueDictionary()
_latest: dict[object, _Shared] = {}  # by the functions' names; these outlive their loaders


class Keys:
    """Names the entries for one way of decoding.

    Attributes:
        lasting: Whether entries are kept beyond the run: each of the user's functions has a
            `version`, and arguments that can be pickled.
        unpicklable: Why functions with a `version` are not `lasting`, if so.
        run_file: Holds the entries that are not kept.
    """

    def __init__(self, folder: Path, options: DecodeOptions, levels: tuple[float, ...]) -> None:
        steps, readers = steps_of(options.preprocess), [options.reader] * bool(options.reader)
        self._folder, self._options, self._functions = folder, options, [*steps, *readers]
        self.lasting = all(version_of(function) is not None for function in self._functions)
        self.unpicklable: str | None = None
        state = self._state()
        new = _Shared(state[-1], entry.RunFile(folder), self._functions)
        shared = _shared.setdefault(state, new)
        names = [getattr(_layers(f)[-1], "__qualname__", type(f)) for f in self._functions]
        self._shared = _latest[tuple(names)] = shared
        self.run_file = shared.run_file
        settings = (options.orientation or "").upper(), bool(options.resample), levels
        self._salt = ascii((entry.VERSION, DECODER, *settings, len(steps), shared.digest))

    def name(self, case: Case, stamps: Mapping[str, str], level: int | None = None) -> str:
        """`stamps` are those of the `key_files`. A case that is read in place has a `level`."""
        files = [(path, stamps[path]) for path in map(str, key_files(case))]
        settings = case_settings(self._options, case)
        key = ascii((self._salt, len(case.images), files, settings, level))
        return f"segloader-{xxhash.xxh3_128_hexdigest(key.encode())}.safetensors"

    def list_name(self, cases: Sequence[Case]) -> str:
        """That of a list's index: a digest of all that `name` takes in, but for the stamps."""
        options = replace(self._options, preprocess=None, reader=None, shrinking=None)
        hasher = xxhash.xxh3_128(ascii((self._salt, self._folder, options)).encode())
        for case in cases:
            details = details_of(case)
            files = *map(str, case.images), case.label and str(case.label), details.masks
            own = case.id, files, case.columns, details.channels, details.absent
            hasher.update(ascii(own).encode())
        return f"{hasher.hexdigest()}.index"

    def after_decoding(self) -> None:
        """What a function changes as it runs, such as a counter, does not make it another one."""
        _shared.setdefault(self._state(), self._shared)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shared": None}

    def _state(self) -> tuple[Path, tuple[int, ...], str]:
        """Which objects the functions are, and a digest of what they hold now."""
        try:
            digest = " ".join(_digest(f, with_globals=not self.lasting) for f in self._functions)
        except Exception as error:  # pickling runs the user's code
            if self.lasting:
                self.lasting, self.unpicklable = False, str(error)
            digest = secrets.token_hex()
        return self._folder, tuple(id(_layers(f)[-1]) for f in self._functions), digest


def key_files(case: Case) -> list[Path]:
    """The files whose stamps name an entry. A Zarr's own folder may hold all of its chunks."""
    return [
        path / ".zarray" if ".zarr/" in "/".join((*path.parts, "")) and is_container(path) else path
        for path in files_of(case)
    ]


def _layers(function: Any) -> list[Any]:
    """The function, and in turn each partial's function and each method's object."""
    if isinstance(function, functools.partial):
        return [function, *_layers(function.func)]
    return [function, function.__self__] if isinstance(function, types.MethodType) else [function]


def version_of(function: Any) -> object:
    """The `version` of a user's function, without which its results are not kept."""
    versions = (getattr(layer, "version", None) for layer in _layers(function))
    return next((each for each in versions if each is not None and not callable(each)), None)


def _digest(function: Any, with_globals: bool) -> str:
    hasher = xxhash.xxh3_128()
    pickler = _Describer(types.SimpleNamespace(write=hasher.update), protocol=4)
    pickler.fast = True  # equal values give equal bytes, whether or not they are one object
    inner = _layers(function)[-1]
    pickler.home, pickler.seen = getattr(inner, "__module__", None), set()
    pickler.with_globals = with_globals
    hidden = getattr(inner, "__wrapped__", None), type(inner).__call__  # cached, or inherited
    pickler.dump((function, version_of(function), hidden))
    return hasher.hexdigest()


class _Describer(pickle.Pickler):
    """Pickles functions by their code and bound arguments, the same in every process.

    Classes of the module `home` count with their methods. With `with_globals`, its functions also
    count with the global variables that they name.
    """

    home: str | None
    with_globals: bool
    seen: set[int]

    def persistent_id(self, value: Any) -> object:
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if not isinstance(value, type | types.FunctionType):
            return None
        parts = [] if id(value) in self.seen else list(self._parts(value))
        self.seen.add(id(value))
        return value.__module__, value.__qualname__, parts

    def _parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, types.FunctionType):
            yield value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)
            yield [cell.cell_contents for cell in value.__closure__ or ()]
            if self.with_globals and value.__globals__.get("__name__") == self.home:
                yield [value.__globals__.get(name) for name in _names(value.__code__)]
        elif value.__module__ == self.home:
            yield value.__bases__
            for name, member in vars(value).items():
                member = getattr(member, "__func__", member)  # of a static or class method
                if isinstance(member, _MEMBERS) and name != "__firstlineno__":
                    yield name, member


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()
