"""The values in a DICOM header, each of the type that is asked for.

pydicom parses a value when it is first used, and damage can give it any type. Going through
these functions keeps a file's faults apart from those of the code that reads it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from pydicom import Dataset, Sequence
from pydicom.multival import MultiValue

from segloader.errors import DataError


class DamageError(ValueError):
    """What is wrong with a file. Without a detail, it has been cut short."""

    @property
    def cause(self) -> str:
        if not self.args:
            return "ends before its pixels do. Copy the file again."
        return f"is damaged ({str(self)[:200].rstrip('. ')}). Copy it again."


@contextmanager
def parsing() -> Iterator[None]:
    """Put this around a library's work on a file's bytes, where any type of error may come."""
    try:
        yield
    except (DamageError, DataError, MemoryError):
        raise
    except EOFError:
        raise DamageError from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise DamageError(" ".join(str(error).split()) or type(error).__name__) from error


def value(header: Dataset, name: str) -> Any:
    """None for a value that is absent or empty."""
    if name not in header:
        return None
    with parsing():
        found = header[name].value
    return None if isinstance(found, str | bytes) and not found.strip() else found


def hint(header: Dataset, name: str) -> str:
    """A value as text, or "" if it is absent or damaged: for what the voxels do not depend on."""
    try:
        found = value(header, name)
    except DamageError:
        return ""
    if isinstance(found, MultiValue | list):
        return "\\".join(map(str, found))
    return "" if found is None else str(found).strip()


def numbers(header: Dataset, name: str, count: int) -> np.ndarray | None:
    if (found := value(header, name)) is None:
        return None
    try:
        values = np.array(found, np.float64).reshape(count)
    except (TypeError, ValueError):
        wanted = "a number" if count == 1 else f"{count} numbers"
        raise DamageError(f"its {name} is not {wanted}") from None
    if not np.isfinite(values).all():
        raise DamageError(f"its {name} is not finite")
    return values


def whole(header: Dataset, name: str, default: int | None = None) -> int:
    """A count or a size. It must be there, unless it has a default."""
    found = value(header, name)
    if found is None and default is not None:
        return default
    if not isinstance(found, int) or found < 0:
        raise DamageError(f"its {name} is {'missing' if found is None else 'impossible'}")
    return int(found)


def items(header: Dataset, name: str) -> list[Dataset]:
    found = value(header, name)
    if found is not None and not isinstance(found, Sequence):
        raise DamageError(f"its {name} is not a sequence")
    return list(found or ())
