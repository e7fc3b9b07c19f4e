"""The whole harness at once: what `segloader profile` and profiling/time_loaders.py run."""

import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from segloader._core.probe import STAGES
from segloader._core.tables import write_csv
from segloader.cases.case import is_an_input
from segloader.errors import DataError
from segloader.loaders.base import AUTOTUNE, Loader, reader_of
from segloader.loaders.test import TestLoader
from segloader.profiling import baseline
from segloader.profiling.case_timing import time_cases
from segloader.profiling.diagnosis import diagnose
from segloader.profiling.function_profile import profile
from segloader.profiling.machine import TOO_BUSY
from segloader.profiling.memory import stage_memory
from segloader.profiling.plots import plot_stages, plot_threads
from segloader.profiling.profile_tables import read_profile
from segloader.profiling.report_page import TOP, Results, snakeviz_command, write_report
from segloader.profiling.running import recipe_of
from segloader.profiling.sources.own import LoaderSource
from segloader.profiling.support import writable
from segloader.profiling.timeline import write_trace
from segloader.profiling.timing import Key, own_sources, stage_table, step_table, time_threads
from segloader.profiling.verdict import verdict

PAGE = "report.html"
_PER_CASE = "per-case"


@dataclass(frozen=True, kw_only=True)
class Request:
    """What to measure, as the command's flags say.

    `inputs` are further files, beside the loaders' scans, that must not be overwritten.
    """

    folder: Path
    batch_size: int
    read_threads: int = 1
    batches: int | None = None
    step_seconds: float = 0.0
    seconds: float = 1.0
    cold: bool = False
    baseline: Path | None = None
    model: Any = None
    verbose: bool = False
    title: str = "segloader profile"
    inputs: Sequence[Path] = ()


def report(loaders: Sequence[Loader], request: Request) -> bool:
    """Print a verdict on the first loader, and save all results. Returns whether none is slower."""
    folder, size, batches = request.folder, request.batch_size, request.batches
    try:
        sources = own_sources(loaders, size, request.read_threads, request.cold)
    except ValueError as error:
        raise DataError(f"{error}.") from None
    plain = {f"{name}-{dim}": one for (name, dim), one in zip(sources, loaders, strict=True)}
    before = _earlier(request.baseline, plain)
    _check_folder(folder, plain, request.inputs)
    name, first = next(iter(plain)), replace(next(iter(sources.values())), read_threads=AUTOTUNE)
    found = diagnose(first, request.step_seconds, seconds=request.seconds)
    _say(verdict(found))

    runs = {key: source.record(batches) for key, source in sources.items()}
    stages, steps = stage_table(sources, runs), step_table(runs)
    timed = {key: source.loader for key, source in sources.items()}
    threads = time_threads(timed, batch_size=size, batches=batches)
    _show_stages(stages, loaders, request, was_busy=found.busy > TOO_BUSY)
    for stem, run in zip(plain, runs.values(), strict=True):
        write_trace(run, folder / f"{stem}.trace.json")
    paths = [
        profile(source.on_one_thread(), folder / f"{stem}.prof", batches=batches)
        for stem, source in zip(plain, sources.values(), strict=True)
    ]
    per_case = _per_case(loaders, request)
    paths += [] if per_case is None else [folder / f"{_PER_CASE}.prof"]
    profiles = {path: read_profile(path) for path in paths}
    tables = {"stages": stages, "steps": steps, "threads": threads, "per-case-steps": per_case}
    for stem, table in (tables | {path.stem: calls for path, calls in profiles.items()}).items():
        if table is not None:
            write_csv(table, folder / f"{stem}.csv", index=isinstance(table.index, pd.MultiIndex))
    if request.verbose:
        _show_details(steps, threads, per_case, profiles)
    _write_with_extras(sources, stages, threads, request)
    comparison, is_slower = _compare(plain, request, before)

    results = Results(
        title=request.title,
        name=name,
        loader=loaders[0],
        batch_size=size,
        diagnosis=found,
        timeline=first.timed(min(batches or 12, 12)),
        stages=stages,
        steps=steps,
        threads=threads,
        per_case=per_case,
        profiles=profiles,
        comparison=comparison,
        is_slower=is_slower,
    )
    write_report(folder / PAGE, results)
    print(f"\nThe report is {folder / PAGE}, beside the tables. To browse the calls:")
    for path in paths[: None if request.verbose else 1]:
        print(f"  {snakeviz_command(path)}")
    if comparison:
        print()
        _say(comparison)
    return not is_slower


def _earlier(folder: Path | None, loaders: Mapping[str, Loader]) -> baseline.Baseline | None:
    if folder is None:
        return None
    before = baseline.load(folder)
    if not set(costs := before.costs) & set(loaders):
        raise DataError(
            f"{folder} has timed {', '.join(costs)}, and this run would time {', '.join(loaders)}. "
            "Give both runs the same --spec or --shape."
        )
    return before


def _compare(
    loaders: Mapping[str, Loader], request: Request, before: baseline.Baseline | None
) -> tuple[list[str], bool]:
    """Save this run as a baseline. Returns sentences on the earlier one, and if this is slower."""
    first = next(iter(loaders.values()))
    settings = {
        "batch size": str(request.batch_size),
        "number of cases": str(len(first.cases)),
        "spec": repr(first.spec),
        "augmentation": repr(recipe_of(first)),
        "engine": type(reader_of(first).engine).__name__,
    }
    size, seconds = request.batch_size, request.seconds
    costs, changes = baseline.checked(loaders, size, seconds, before)
    slower = sorted((one for one in changes if one.is_slower), key=lambda one: -one.change)
    # A slower run must not become the measure of the next.
    if not (slower and request.baseline and request.baseline.samefile(request.folder)):
        baseline.save(request.folder, costs, settings)
    if before is None:
        return [], False
    lines = [f"Slower than {request.baseline}: {change}." for change in slower]
    if not lines:
        worst = max(changes, key=lambda one: one.change)
        lines = [f"No slower than {request.baseline}. At the worst, {worst}."]
    if other := [name for name, value in settings.items() if before.settings.get(name) != value]:
        lines.append(f"The baseline had another {' and '.join(other)}.")
    if before.version < baseline.VERSION:
        lines.append("The baseline is of an older kind, which is less exact. Write a new one.")
    return lines, bool(slower)


def _per_case(loaders: Sequence[Loader], request: Request) -> pd.DataFrame | None:
    loader = next((one for one in loaders if isinstance(one, TestLoader)), loaders[0])
    options = {} if request.model is None else {"batch_size": request.batch_size}
    path = request.folder / f"{_PER_CASE}.prof"
    try:
        return time_cases(loader, request.model, cases=1, profile=path, **options)
    except (DataError, OSError) as error:  # the cache may have outlived the files
        print(f"\nNo {path.name}: {error}")
        return None


def _write_with_extras(
    sources: Mapping[Key, LoaderSource],
    stages: pd.DataFrame,
    threads: pd.DataFrame,
    request: Request,
) -> None:
    size, batches = request.batch_size, min(request.batches or 4, 4)
    try:
        peaks = {
            key: stage_memory(source.loader, batch_size=size, batches=batches)
            for key, source in sources.items()
        }
        write_csv(pd.concat(peaks, names=["loader", "dim"]), request.folder / "memory.csv")
    except ImportError as error:
        print(f"No memory.csv: {error}")
    try:
        plot_stages(stages).savefig(request.folder / "stages.png")
        plot_threads(threads).savefig(request.folder / "threads.png")
    except ImportError as error:
        print(f"No plots: {error}")


def _check_folder(folder: Path, loaders: Mapping[str, Loader], inputs: Sequence[Path]) -> None:
    names = [f"{name}.csv" for name in ("stages", "steps", "threads", "memory", "per-case-steps")]
    names += ["stages.png", "threads.png", PAGE, baseline.FILE]
    names += [stem + end for stem in (*loaders, _PER_CASE) for end in (".csv", ".prof")]
    names += [f"{stem}.trace.json" for stem in loaders]
    cases = [case for loader in loaders.values() for case in loader.cases]
    for path in (folder / name for name in names):
        if is_an_input(path, cases, inputs):
            raise DataError(f"{path} is one of the inputs. Write the results to another folder.")
        writable(path)


def _say(sentences: Iterable[str]) -> None:
    width = min(shutil.get_terminal_size((100, 24)).columns, 120)
    for sentence in sentences:
        lines = textwrap.wrap(sentence, width, break_long_words=False, break_on_hyphens=False)
        print("\n".join(lines), flush=True)


def _show_stages(
    stages: pd.DataFrame, loaders: Sequence[Loader], request: Request, was_busy: bool
) -> None:
    shown = stages.copy()
    shown[[*STAGES, "setup", "step", "total", "decode", "compile", "cpu", "waiting"]] *= 1e3
    if not request.verbose:
        shown = shown[[*STAGES, "step"]].assign(spread=shown["spread"].map("±{:.0%}".format))
        shown.index = pd.Index([f"{name}-{dim}" for name, dim in shown.index])
    shown.insert(0, "patch", ["×".join(map(str, one.spec.shape)) for one in loaders])
    title = (
        f"Milliseconds per batch of {request.batch_size}, with read_threads={request.read_threads}"
    )
    _show(title, shown, 2)
    if (read := (stages["read MiB"] * stages["batches"]).sum()) >= 1:
        print(f"These batches read {read:,.0f} MiB from disk, which counts as load file.")
    if stages["busy"].mean() > TOO_BUSY and not was_busy:
        print("Other programs kept the machine too busy for this table to count.")


def _show_details(
    steps: pd.DataFrame,
    threads: pd.DataFrame,
    per_case: pd.DataFrame | None,
    profiles: Mapping[Path, pd.DataFrame],
) -> None:
    def in_milliseconds(table: pd.DataFrame) -> pd.DataFrame:
        times = ["mean", "median", "p95", "cpu", "gil", "waiting", "disk"]
        table = table.assign(share=table["share"] * 100, **dict((table[times] * 1e3).items()))
        return table.rename(columns={"share": "%"})

    dearest = steps.groupby(level=[0, 1], sort=False).head(5)
    _show("The dearest steps, in milliseconds per batch", in_milliseconds(dearest), 2)
    _show("Patches per second", threads["patches/s"].unstack(sort=False), 0)
    if per_case is not None:
        _show("Once for each case, in milliseconds", in_milliseconds(per_case), 2)
    for path, calls in profiles.items():
        top = calls.head(TOP).assign(file=lambda table: table["file"].map(lambda f: Path(f).name))
        _show(f"{path.name}: the top {TOP} functions, in seconds", top, 4, index=False)


def _show(title: str, table: pd.DataFrame, decimals: int, index: bool = True) -> None:
    text = table.to_string(index=index, float_format=f"{{:.{decimals}f}}".format, max_colwidth=60)
    print(f"\n{title}\n{text}", flush=True)
