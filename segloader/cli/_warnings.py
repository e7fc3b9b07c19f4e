"""Warnings and file errors as a command's user should see them."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from segloader.errors import DataError, DataWarning


@contextlib.contextmanager
def file_errors(output: Path) -> Iterator[None]:
    """Turn an OSError into a DataError that names its file, or else the command's output."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DataError(f"{error.filename or output}: {error.strerror or error}") from None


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
