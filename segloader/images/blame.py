"""Whether an error in a format's reader is the file's fault or segloader's."""

import struct
import traceback
import zlib
from typing import Any

from isal import isal_zlib

from segloader.errors import DataError
from segloader.images.scan import Source

# Libraries that parse a file's bytes. On damaged input they raise errors of every kind.
_PARSERS = (
    *("PIL", "SimpleITK", "highdicom", "nibabel", "nrrd", "pydicom", "tifffile"),
    *(
        "bz2",
        "gzip",
        "isal",
        "json",
        "xml",
        "zipfile",
        "numpy.lib.format",
        "numpy.lib._format_impl",
    ),
)
_NEVER_THE_FILE = (NameError, ImportError)
_BAD_BYTES: tuple[Any, ...] = (EOFError, struct.error, zlib.error, isal_zlib.error)
_BAD_VALUES = (ValueError, LookupError, ArithmeticError)


def refusal_for(error: Exception, source: Source) -> DataError | None:
    """The error to give in place of one that escaped a reader; None if the fault is ours.

    A file is called damaged only if a parser or decompressor gave up on it. Where our own code
    stumbled over a value, either may be to blame, and the message says so.
    """
    if isinstance(error, _NEVER_THE_FILE):
        return None
    steps = [
        (f.f_globals.get("__name__", ""), n) for f, n in traceback.walk_tb(error.__traceback__)
    ]
    last = max(i for i, (module, _) in enumerate(steps) if _within(module, ("segloader",)))
    if isinstance(error, _BAD_BYTES) or any(_within(name, _PARSERS) for name, _ in steps[last:]):
        return source.damaged(error)
    if not isinstance(error, _BAD_VALUES):
        return None
    module, line = steps[last]
    detail = " ".join(str(error).split())[:200].rstrip(".")
    return source.error(
        f"holds something that segloader did not foresee ({type(error).__name__} in {module}, "
        f"line {line}: {detail}). If other programs open it, the fault is segloader's: please "
        "report it, and meanwhile convert the file to another format."
    )


def _within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == one or module.startswith(one + ".") for one in packages)
