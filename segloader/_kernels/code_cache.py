"""Numba's disk cache of machine code, made safe against upgrades and damage.

Numba has no public way to do this. Without these classes, kernels are compiled in every run.
"""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache

# Numba watches only a kernel's own file, but a kernel also holds the code of those that it calls.
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
).hexdigest()


class CodeCache(FunctionCache):
    """Whatever goes wrong with its files costs a compilation, and nothing else."""

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return *super()._index_key(sig, codegen), _SOURCES

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with contextlib.suppress(Exception):
            found = super().load_overload(sig, target_context)
            # Two processes that save at once can file one's code under the other's types.
            if found is None or tuple(found.signature.args) == tuple(getattr(sig, "args", sig)):
                return found
        with contextlib.suppress(OSError):
            self.flush()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()  # the index may now name a file that holds older code


def keep_on_disk(dispatcher: Any) -> None:
    with contextlib.suppress(RuntimeError):  # no folder can be written to
        dispatcher._cache = CodeCache(dispatcher.py_func)
