"""Package attributes that are imported on first use, so that `import segloader` stays quick."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_attributes(package: str, homes: Mapping[str, str | None]) -> Callable[[str], Any]:
    """Make a module `__getattr__`. `homes` gives each name's submodule; None if it is one."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] is None:
            return import_module(f"{package}.{name}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return find
