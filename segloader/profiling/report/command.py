"""What `segloader profile` measures, prints and writes."""

import shlex
import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import pandas as pd

from segloader import __version__
from segloader._core.probe import STAGES
from segloader._core.process import usable_cores
from segloader._core.tables import write_csv
from segloader.cases.case import is_an_input
from segloader.errors import DataError
from segloader.loaders.base import AUTOTUNE, Loader
from segloader.loaders.test import TestLoader
from segloader.profiling.diagnosis.diagnose import diagnose
from segloader.profiling.diagnosis.verdict import Cost, Diagnosis, duration, verdict
from segloader.profiling.memory import stage_memory
from segloader.profiling.meters.functions import read_profile
from segloader.profiling.meters.stopwatch import Recording
from segloader.profiling.meters.usage import TOO_BUSY, MachineLoad
from segloader.profiling.report import baseline
from segloader.profiling.report.charts import (
    Line,
    plot_lines,
    plot_stages,
    plot_threads,
    plot_timeline,
)
from segloader.profiling.report.html import (
    chart,
    figures,
    legend,
    note,
    picture,
    section,
    table,
    tag,
    write_page,
)
from segloader.profiling.report.patches import mosaic
from segloader.profiling.sources.loaders import LoaderSource
from segloader.profiling.support import writable
from segloader.profiling.timing import (
    Key,
    own_sources,
    profile,
    stage_table,
    step_table,
    time_cases,
    time_threads,
    write_trace,
)

PAGE = "report.html"
_PER_CASE = "per-case"
TOP = 15  # functions shown of each profile
PASSED, SLOWER, UNDECIDED = 0, 1, 3  # exit statuses


@dataclass(frozen=True, kw_only=True)
class ProfileOptions:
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


def report(loaders: Sequence[Loader], options: ProfileOptions) -> int:
    """Print a verdict on the first loader, and save all results. Returns the exit status."""
    folder, size, batches = options.folder, options.batch_size, options.batches
    try:
        sources = own_sources(loaders, size, options.read_threads, options.cold)
    except ValueError as error:
        raise DataError(f"{error}.") from None
    plain = {f"{name}-{dim}": one for (name, dim), one in zip(sources, loaders, strict=True)}
    before = options.baseline and baseline.comparable(options.baseline, plain, size)
    _check_folder(folder, plain, options.inputs)
    name, first = next(iter(plain)), replace(next(iter(sources.values())), read_threads=AUTOTUNE)
    found = diagnose(first, options.step_seconds, seconds=options.seconds)
    load = MachineLoad()
    runs = {key: source.record(batches) for key, source in sources.items()}
    if load.share() > TOO_BUSY and found.is_valid:  # the verdict stands or falls with the tables
        found = replace(found, busy=load.share())
    _say(verdict(found))

    stages, steps = stage_table(sources, runs), step_table(runs)
    timed = {key: source.loader for key, source in sources.items()}
    threads = time_threads(timed, batch_size=size, batches=batches)
    _show_stages(stages, loaders, options, found.is_valid)
    for stem, run in zip(plain, runs.values(), strict=True):
        write_trace(run, folder / f"{stem}.trace.json")
    paths = [
        profile(source.on_one_thread(), folder / f"{stem}.prof", batches=batches)
        for stem, source in zip(plain, sources.values(), strict=True)
    ]
    per_case = _time_cases(loaders, options)
    paths += [] if per_case is None else [folder / f"{_PER_CASE}.prof"]
    profiles = {path: read_profile(path) for path in paths}
    tables = {"stages": stages, "steps": steps, "threads": threads, "per-case-steps": per_case}
    for stem, frame in (tables | {path.stem: calls for path, calls in profiles.items()}).items():
        if frame is not None:
            write_csv(frame, folder / f"{stem}.csv", index=isinstance(frame.index, pd.MultiIndex))
    if options.verbose:
        _show_details(steps, threads, per_case, profiles)
    plot_stages(stages).savefig(folder / "stages.png")
    plot_threads(threads).savefig(folder / "threads.png")
    _write_memory(sources, options)
    comparison, status = _compare(plain, options, before)

    results = ProfileResults(
        title=options.title,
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
        status=status,
    )
    write_report(folder / PAGE, results)
    print(f"\nThe report is {folder / PAGE}, beside the tables. To browse the calls:")
    for path in paths[: None if options.verbose else 1]:
        print(f"  {snakeviz_command(path)}")
    if comparison:
        print()
        _say(comparison)
    return status


def _compare(
    loaders: Mapping[str, Loader], options: ProfileOptions, before: baseline.Baseline | None
) -> tuple[list[str], int]:
    """Save this run as a baseline. Returns sentences on the earlier one, and the exit status."""
    costs, changes = baseline.checked(loaders, options.batch_size, options.seconds, before)
    changes.sort(key=lambda one: -one.change)
    lines, status, earlier = [], PASSED, options.baseline
    if slower := [one for one in changes if one.is_slower]:
        lines, status = [f"Slower than {earlier}: {one}." for one in slower], SLOWER
    elif undecided := [one for one in changes if one.is_undecided]:
        advice = "Measure both again with more --seconds."
        lines, status = [f"No verdict against {earlier}: {undecided[0]}. {advice}"], UNDECIDED
    elif changes:
        lines = [f"No slower than {earlier}. At the worst, {changes[0]}."]
    # A run that has not passed must not become the measure of the next.
    if status == PASSED or not (earlier and earlier.samefile(options.folder)):
        settings = baseline.settings_of(next(iter(loaders.values())), options.batch_size)
        baseline.save(options.folder, costs, settings)
    if lines:
        lines.append("This compares CPU time with a fixed workload, which holds on a busy machine.")
    return lines, status


def _time_cases(loaders: Sequence[Loader], options: ProfileOptions) -> pd.DataFrame | None:
    loader = next((one for one in loaders if isinstance(one, TestLoader)), loaders[0])
    size = {} if options.model is None else {"batch_size": options.batch_size}
    path = options.folder / f"{_PER_CASE}.prof"
    try:
        return time_cases(loader, options.model, cases=1, profile=path, **size)
    except (DataError, OSError) as error:  # the cache may have outlived the files
        print(f"\nNo {path.name}: {error}")
        return None


def _write_memory(sources: Mapping[Key, LoaderSource], options: ProfileOptions) -> None:
    size, batches = options.batch_size, min(options.batches or 4, 4)
    try:
        peaks = {
            key: stage_memory(source.loader, batch_size=size, batches=batches)
            for key, source in sources.items()
        }
    except ImportError as error:
        print(f"No memory.csv: {error}")
    else:
        write_csv(pd.concat(peaks, names=["loader", "dim"]), options.folder / "memory.csv")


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
    stages: pd.DataFrame, loaders: Sequence[Loader], options: ProfileOptions, is_valid: bool
) -> None:
    shown = stages.copy()
    shown[[*STAGES, "setup", "step", "total", "decode", "compile", "cpu", "waiting"]] *= 1e3
    if not options.verbose:
        shown = shown[[*STAGES, "step"]].assign(spread=shown["spread"].map("±{:.0%}".format))
        shown.index = pd.Index([f"{name}-{dim}" for name, dim in shown.index])
    shown.insert(0, "patch", ["×".join(map(str, one.spec.shape)) for one in loaders])
    title = (
        f"Milliseconds per batch of {options.batch_size}, with read_threads={options.read_threads}"
    )
    _show(title + ", on a busy machine" * (not is_valid), shown, 2)
    if (read := (stages["read MiB"] * stages["batches"]).sum()) >= 1:
        print(f"These batches read {read:,.0f} MiB from disk, which counts as load file.")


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

    costliest = steps.groupby(level=[0, 1], sort=False).head(5)
    _show("The costliest steps, in milliseconds per batch", in_milliseconds(costliest), 2)
    _show("Patches per second", threads["patches/s"].unstack(sort=False), 0)
    if per_case is not None:
        _show("Once for each case, in milliseconds", in_milliseconds(per_case), 2)
    for path, calls in profiles.items():
        top = calls.head(TOP).assign(file=lambda table: table["file"].map(lambda f: Path(f).name))
        _show(f"{path.name}: the top {TOP} functions, in seconds", top, 4, index=False)


def _show(title: str, table: pd.DataFrame, decimals: int, index: bool = True) -> None:
    text = table.to_string(index=index, float_format=f"{{:.{decimals}f}}".format, max_colwidth=60)
    print(f"\n{title}\n{text}", flush=True)


@dataclass(frozen=True)
class ProfileResults:
    """`diagnosis` and `timeline` are of `loader`, the first in the tables, which is `name`."""

    title: str
    name: str
    loader: Loader
    batch_size: int
    diagnosis: Diagnosis
    timeline: Recording
    stages: pd.DataFrame
    steps: pd.DataFrame
    threads: pd.DataFrame
    per_case: pd.DataFrame | None
    profiles: Mapping[Path, pd.DataFrame]
    comparison: Sequence[str]
    status: int


def snakeviz_command(path: Path) -> str:
    return f"snakeviz {shlex.quote(str(path))}"


def write_report(path: Path, results: ProfileResults) -> None:
    shape = "×".join(map(str, results.loader.spec.shape))
    about = (
        f"{results.name}: batches of {results.batch_size} patches of {shape}, from "
        f"{len(results.loader.cases)} cases. Cores: {usable_cores()}. segloader {__version__}."
    )
    parts = [_verdict, _baseline, _stages, _cores, _timeline, _patches, _per_case, _functions]
    write_page(path, results.title, note(about), *(part(results) for part in parts))


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f}"


def _verdict(results: ProfileResults) -> Element:
    found = results.diagnosis
    first, *rest = verdict(found)
    if not found.is_valid:
        return section(None, tag("p", first, class_="lead"), note("The times below are too high."))
    limit = found.limit or Cost.of(found.steps).limit(found.loader_seconds)
    values = {"fastest step that can be fed": duration(found.loader_seconds), "limit": limit}
    if found.model_seconds:
        needed = str(found.cores_needed or "processes")
        values = {
            "the GPU waits": f"{found.wait_fraction:.0%}",
            "cores needed" if found.cores_needed else "needed in place of threads": needed,
            **values,
        }
    changes = found.what_if.reset_index().set_axis(["change", "ms a step", "gain", "waits"], axis=1)
    formats = {"ms a step": _milliseconds, "gain": "{:.2f}×".format, "waits": "{:.0%}".format}
    if not found.model_seconds:
        changes = changes.drop(columns="waits")
    tried = tag("details", tag("summary", "The changes that were tried"), table(changes, formats))
    return section(
        None,
        tag("p", first, class_="lead"),
        figures(values),
        *(tag("p", sentence) for sentence in rest),
        tried if len(changes) else None,
        tone=("bad" if found.input_bound else "good") if found.model_seconds else "",
    )


def _baseline(results: ProfileResults) -> Element | None:
    if not results.comparison:
        return None
    lines = (tag("p", line) for line in results.comparison)
    return section(
        "Against the baseline", *lines, tone={PASSED: "good", SLOWER: "bad"}.get(results.status, "")
    )


def _stages(results: ProfileResults) -> Element:
    return section(
        "Stages",
        chart(plot_stages(results.stages), "Milliseconds per batch of each stage and loader"),
        note(f"The costliest steps of {results.name}, in milliseconds per batch on one thread."),
        _step_table(results.diagnosis.steps.head(8)),
    )


def _step_table(steps: pd.DataFrame) -> Element:
    times = {"mean": "time", "cpu": "CPU", "gil": "GIL held", "waiting": "waiting", "disk": "disk"}
    shown = steps.reset_index()[["step", "stage", "share", *times]].rename(columns=times)
    return table(shown, {"share": "{:.0%}".format, **dict.fromkeys(times.values(), _milliseconds)})


def _cores(results: ProfileResults) -> Element | None:
    found, size = results.diagnosis, results.batch_size
    if not found.is_valid:
        return None
    cost = Cost.of(found.steps)
    rates = size / results.threads["step"]  # without the wait for the first batch
    measured = rates[rates.index.droplevel(-1) == rates.index[0][:2]].droplevel([0, 1])
    most = min(max(8, 2 * usable_cores(), (found.cores_needed or 0) + 2), 128)
    counts = range(1, most + 1)
    lines = [
        Line(counts, [size / cost.pace(n) for n in counts], "predicted", 0),
        Line(measured.index, measured, "measured", 1, "o"),
    ]
    if found.model_seconds:
        lines.append(Line([0, most], [size / found.model_seconds] * 2, "the GPU takes", 3, "--"))
    titles: Any = {"xlabel": "cores, with a thread on each", "ylabel": "patches per second"}
    return section(
        "Cores against throughput",
        chart(plot_lines(lines, xlim=(0, most), **titles), "Patches per second by cores"),
        note(
            f"The prediction follows from one thread's run, in which the GIL was held for "
            f"{min(cost.gil / cost.seconds, 1):.0%} of the time. It assumes that memory and the "
            "disk keep up."
        ),
    )


def _timeline(results: ProfileResults) -> Element:
    return section(
        "Timeline",
        chart(plot_timeline(results.timeline), "What each thread did, and when"),
        note(
            f"The first batches of {results.name}, taken as fast as they come. The .trace.json "
            "files open in Perfetto."
        ),
    )


def _patches(results: ProfileResults) -> Element:
    found = mosaic(results.loader, 12, 0, 0, "z", columns=6)
    keys = [
        (f"{found.names[number]} ({100 * share:.3g}%)", found.colours[number])
        for number, share in found.shares.items()
        if number
    ]
    channels = results.loader.spec.channel_names
    shown = f"The channel is {channels[0]}. " if channels and not found.in_colour else ""
    room = found.pixels.shape[1] // min(len(found.captions), 6)
    return section(
        "Patches",
        legend(keys),
        picture(found.pixels, found.captions, room),
        note(f"{shown}The outlines should follow the anatomy. Shares are of all these voxels."),
    )


def _per_case(results: ProfileResults) -> Element | None:
    if results.per_case is None:
        return None
    about = "Milliseconds per case. Decoding is paid once, when a case enters the cache."
    return section("Once for each case", note(about), _step_table(results.per_case))


def _functions(results: ProfileResults) -> Element:
    formats = {"calls": "{:,}".format, "own ms": _milliseconds, "with callees": _milliseconds}
    parts = []
    for number, (path, calls) in enumerate(results.profiles.items()):
        top = calls.nlargest(TOP, "tottime")
        place = top["file"].map(lambda file: Path(file).name) + ":" + top["line"].astype(str)
        shown = top.assign(file=place.replace("~:0", "")).drop(columns="line")
        listing = table(shown.set_axis(["function", "file", *formats], axis=1), formats)
        command = tag("pre", snakeviz_command(path))
        opened = {} if number else {"open": ""}
        parts.append(tag("details", tag("summary", path.name), listing, command, **opened))
    return section("Top functions", note("By their own time, over the whole profile."), *parts)
