"""Checks of users' arguments, and errors and warnings about many cases at once."""

import math
import numbers
import operator
import os
import re
import shlex
import sys
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from segloader.errors import DataError, DataWarning

Finding = tuple[str, str]  # a case's id, and a sentence that starts with the file's path
_MOST_LINES = 50
_MOST_CAUSES = 50  # of those that the first lines do not show


def whole(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as an int, which must be at least `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{name} must be a whole number{bound}, not {value!r}")
    return number


def real(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, positive: bool = False
) -> float:
    """`value` as a finite float from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    number = float(value)
    if positive and number <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    if not low <= number <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {bounds}, not {value!r}")
    return number


def entries(name: str, value: Any) -> tuple[Any, ...]:
    """The entries of a list, tuple or array."""
    if not isinstance(value, str | bytes):
        try:
            return tuple(value)
        except TypeError:
            pass
    raise ValueError(f"{name} must be a list or tuple, not {value!r}")


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def refusal(
    findings: Sequence[Finding],
    total: int,
    name: str | None = None,
    folder: Path | None = None,
    *,
    verdict: str = "cannot be used",
) -> DataError:
    """One error for the bad ones among the `total` cases of the list `name`."""
    title = headline(len(findings), total, name, verdict)
    error = DataError(f"{title}\n{listing(findings, folder)}")
    error.findings = tuple(findings)
    return error


def warn_of_cases(
    findings: Sequence[Finding], total: int, name: str | None = None, folder: Path | None = None
) -> None:
    """One warning for the unusual ones among the `total` cases of the list `name`."""
    title = headline(len(findings), total, name, "may need a look")
    warn(f"{title}\n{listing(findings, folder)}", findings)


def listing(
    findings: Sequence[Finding], folder: Path | None, most: int | None = _MOST_LINES
) -> str:
    """One indented line for each finding, with paths relative to the list's folder.

    After `most` lines, only the first line of each further cause is shown.
    """
    lines = [(name, line) for name, text in findings for line in text.splitlines()]
    shown = lines[:most]
    if len(shown) < len(lines):
        firsts: dict[tuple[str, ...], int] = {}
        for index, (name, line) in enumerate(lines):
            firsts.setdefault(_cause(name, line), index)
        shown += [lines[index] for index in firsts.values() if index >= len(shown)][:_MOST_CAUSES]
    width = min(max(len(name) for name, _ in shown), 32)
    text = "\n".join(f"  {name:{width}}  {shortened(line, folder)}" for name, line in shown)
    if len(shown) < len(lines):
        text += f"\n  and {len(lines) - len(shown):,} more, which its `findings` hold"
    return text


def _cause(name: str, line: str) -> tuple[str, ...]:
    """The plain words of a line: what is left without its paths, names, numbers and details."""
    words = re.sub(r"\([^()]*\)|'[^']*'", "", line).replace(f"{name}{os.sep}", os.sep).split()
    return tuple(word for word in words if re.fullmatch(r"[a-z]+[.,:;]?", word))


def shortened(text: str, folder: Path | None) -> str:
    text = text.encode(errors="backslashreplace").decode()  # a name need not be valid UTF-8
    if folder is None or folder == folder.parent:
        return text
    return f" {text}".replace(f" {folder}{os.sep}", " ")[1:]


def some(things: Iterable[object], most: int = 3) -> str:
    """The first few as text, such as "a, b, c and 9 more"."""
    texts = list(map(str, things))
    if len(texts) > most:
        texts[most:] = [f"{len(texts) - most:,} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def quoted(text: str) -> str:
    """In double quotes, which Windows takes too, unless a shell would act on something in it."""
    return shlex.quote(text) if re.search(r'[$`"\\!%]', text) else f'"{text}"'


def counted(number: int, noun: str) -> str:
    """Such as "1 case" or "1,200 cases"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def headline(bad: int, total: int, name: str | None, verdict: str) -> str:
    where = f" in {name}" if name else ""
    return f"{bad:,} of {counted(total, 'case')}{where} {verdict}"


def warn(message: str, findings: Sequence[Finding] = ()) -> None:
    """A `DataWarning`. From Python 3.12, it names the user's line and not ours."""
    warning = DataWarning(message)
    warning.findings = tuple(findings)
    if sys.version_info >= (3, 12):
        warnings.warn(warning, skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",))
    else:
        warnings.warn(warning, stacklevel=2)
