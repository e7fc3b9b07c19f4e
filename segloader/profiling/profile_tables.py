"""cProfile files as pandas tables."""

import os
import pstats
import re
from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from segloader.errors import DataError

_MEASURES = ["ncalls", "tottime", "cumtime"]
_Path = str | os.PathLike[str]


def read_profile(path: _Path) -> pd.DataFrame:
    """Read any cProfile file as a table, sorted by cumulative time.

    Returns:
        The columns `function`, `file`, `line`, `ncalls` (recursive calls included), `tottime`
        (seconds in the function itself) and `cumtime` (seconds with all that it calls).

    Raises:
        DataError: If the file is missing or is no profile.
    """
    name = os.path.expanduser(path)
    try:
        stats = vars(pstats.Stats(name))["stats"]
        rows = [
            (function, file, line, calls, own, cumulative)
            for (file, line, function), (_, calls, own, cumulative, _) in stats.items()
        ]
    except OSError as error:
        raise DataError(f"{name} cannot be read ({error.strerror}). Check the path.") from None
    except (AttributeError, EOFError, MemoryError, TypeError, ValueError):
        raise DataError(
            f"{name} is empty, cut short or no cProfile file. Write it again with "
            "segloader.profiling.profile or `python -m cProfile -o`."
        ) from None
    table = pd.DataFrame(rows, columns=["function", "file", "line", *_MEASURES])
    return table.sort_values("cumtime", ascending=False, kind="stable", ignore_index=True)


def compare_profiles(before: _Path | pd.DataFrame, after: _Path | pd.DataFrame) -> pd.DataFrame:
    """Show what got slower or faster between two profiles, given as paths or as their tables.

    Functions are matched by name and file name, so they may have moved to other lines or another
    checkout; those that share both are added up. Compare profiles of the same number of batches.

    Returns:
        The columns `function` and `file`; `ncalls`, `tottime` and `cumtime`, each with `_before`
        and `_after` (0 where a profile lacks the function); and `tottime_change` and
        `cumtime_change` in seconds. Whatever slowed most in its own time comes first, and
        whatever sped up most comes last.
    """
    tables = [
        one if isinstance(one, pd.DataFrame) else read_profile(one) for one in (before, after)
    ]
    short = _short_names([set(table["file"]) for table in tables])
    old, new = (
        table.assign(
            file=table["file"].map(short),
            function=table["function"].str.replace(r" at 0x[0-9a-fA-F]+", "", regex=True),
        )
        .groupby(["function", "file"])[_MEASURES]
        .sum()
        for table in tables
    )
    old, new = old.align(new, fill_value=0)
    columns = {}
    for measure in _MEASURES:
        kind = int if measure == "ncalls" else float
        columns[f"{measure}_before"] = old[measure].astype(kind)
        columns[f"{measure}_after"] = new[measure].astype(kind)
        if kind is float:
            columns[f"{measure}_change"] = new[measure] - old[measure]
    order = ["tottime_change", "cumtime_change"]
    return pd.DataFrame(columns).sort_values(order, ascending=False).reset_index()


def _short_names(profiles: list[set[str]]) -> dict[str, str]:
    """Each path's shortest ending that tells it from the others in its profile."""

    def endings(paths: Iterable[str], depth: int) -> list[str]:
        return ["/".join(re.split(r"[\\/]", path)[-depth:]) for path in paths]

    namesakes: defaultdict[str, list[str]] = defaultdict(list)
    for path in set.union(*profiles):
        namesakes[endings([path], 1)[0]].append(path)
    short: dict[str, str] = {}
    for paths in namesakes.values():
        groups = [files.intersection(paths) for files in profiles]
        for depth in range(1, max(map(len, paths)) + 2):
            if all(len(set(endings(group, depth))) == len(group) for group in groups):
                break
        short.update(zip(paths, endings(paths, depth), strict=True))
    return short
