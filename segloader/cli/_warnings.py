"""Warnings as a command's user should see them."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from segloader.errors import DataWarning


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each warning once, without the file and line that gave it."""
    shown: set[str] = set()

    def show(message: Any, *_: Any, **__: Any) -> None:
        if (text := str(message)) not in shown:
            shown.add(text)
            print(f"warning: {text}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=DataWarning):
        warnings.showwarning = show
        yield
