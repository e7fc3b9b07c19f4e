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
from segloader.cases.case import is_an_input
from segloader.errors import DataError
from segloader.loaders.base import AUTOTUNE, Loader, reader_of
from segloader.loaders.test import TestLoader
from segloader.profiling.diagnosis.diagnose import diagnose
from segloader.profiling.diagnosis.verdict import Cost, Diagnosis, duration, verdict
from segloader.profiling.html_charts import Bar, Line, bar_chart, line_chart
from segloader.profiling.memory import stage_memory
from segloader.profiling.meters.functions import read_profile
from segloader.profiling.meters.stopwatch import Recording
from segloader.profiling.meters.usage import TOO_BUSY
from segloader.profiling.report import baseline
from segloader.profiling.report.charts import STAGE_COLOURS, plot_stages, plot_threads
from segloader.profiling.report.html import (
    css_colour,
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
from segloader.profiling.running import recipe_of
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
    per_case = _time_cases(loaders, request)
    paths += [] if per_case is None else [folder / f"{_PER_CASE}.prof"]
    profiles = {path: read_profile(path) for path in paths}
    tables = {"stages": stages, "steps": steps, "threads": threads, "per-case-steps": per_case}
    for stem, frame in (tables | {path.stem: calls for path, calls in profiles.items()}).items():
        if frame is not None:
            frame.to_csv(folder / f"{stem}.csv", index=isinstance(frame.index, pd.MultiIndex))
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


def _time_cases(loaders: Sequence[Loader], request: Request) -> pd.DataFrame | None:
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
        pd.concat(peaks, names=["loader", "dim"]).to_csv(request.folder / "memory.csv")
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


TOP = 15
_COLOURS = dict(zip(STAGES, STAGE_COLOURS, strict=True))
_PREDICTED, _MEASURED, _NEEDED = "#0072b2", "#1c2430", "#d55e00"


@dataclass(frozen=True)
class Results:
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
    is_slower: bool


def snakeviz_command(path: Path) -> str:
    return f"snakeviz {shlex.quote(str(path))}"


def write_report(path: Path, results: Results) -> None:
    shape = "×".join(map(str, results.loader.spec.shape))
    about = (
        f"{results.name}: batches of {results.batch_size} patches of {shape}, from "
        f"{len(results.loader.cases)} cases. Cores: {usable_cores()}. segloader {__version__}."
    )
    parts = [_verdict, _baseline, _stages, _cores, _timeline, _patches, _per_case, _functions]
    write_page(path, results.title, note(about), *(part(results) for part in parts))


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f}"


def _verdict(results: Results) -> Element:
    found = results.diagnosis
    first, *rest = verdict(found)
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


def _baseline(results: Results) -> Element | None:
    if not results.comparison:
        return None
    lines = (tag("p", line) for line in results.comparison)
    return section("Against the baseline", *lines, tone="bad" if results.is_slower else "good")


def _stages(results: Results) -> Element:
    rows = {}
    for key, row in results.stages[list(STAGES)].mul(1e3).iterrows():
        starts = row.cumsum() - row
        rows[" ".join(map(str, key))] = [
            Bar(starts[stage], row[stage], colour, f"{stage}: {row[stage]:.3g} ms")
            for stage, colour in _COLOURS.items()
        ]
    return section(
        "Stages",
        legend(_COLOURS.items()),
        bar_chart(rows, "milliseconds per batch"),
        note(f"The dearest steps of {results.name}, in milliseconds per batch on one thread."),
        _step_table(results.diagnosis.steps.head(8)),
    )


def _step_table(steps: pd.DataFrame) -> Element:
    times = {"mean": "time", "cpu": "CPU", "gil": "GIL held", "waiting": "waiting", "disk": "disk"}
    shown = steps.reset_index()[["step", "stage", "share", *times]].rename(columns=times)
    return table(shown, {"share": "{:.0%}".format, **dict.fromkeys(times.values(), _milliseconds)})


def _cores(results: Results) -> Element:
    found, size = results.diagnosis, results.batch_size
    cost = Cost.of(found.steps)
    rates = size / results.threads["step"]  # without the wait for the first batch
    measured = rates[rates.index.droplevel(-1) == rates.index[0][:2]].droplevel([0, 1])
    most = min(max(8, 2 * usable_cores(), (found.cores_needed or 0) + 2), 128)
    counts = range(1, most + 1)
    lines = [
        Line(counts, [size / cost.pace(n) for n in counts], _PREDICTED),
        Line(measured.index.tolist(), measured.tolist(), _MEASURED, "dots"),
    ]
    keys = [("predicted", _PREDICTED), ("measured", _MEASURED)]
    if found.model_seconds:
        lines.append(Line([0, most], [size / found.model_seconds] * 2, _NEEDED, "dashed"))
        keys.append(("what the GPU takes", _NEEDED))
    ticks = [*range(0, most, -(-most // 16)), most]
    return section(
        "Cores against throughput",
        legend(keys),
        line_chart(lines, "cores, with a thread on each", "patches per second", ticks),
        note(
            f"The prediction follows from one thread's run, in which the GIL was held for "
            f"{min(cost.gil / cost.seconds, 1):.0%} of the time. It assumes that memory and the "
            "disk keep up."
        ),
    )


def _timeline(results: Results) -> Element:
    laps, waits = results.timeline.laps, results.timeline.waits
    origin = laps["start"].min()
    rows = {}
    for number, (_, own) in enumerate(laps.groupby("thread", sort=False), 1):
        # Neighbouring laps of one stage make one bar, which is named for the longest.
        runs = ((own["stage"] != own["stage"].shift()) | (own["batch"].diff() != 0)).cumsum()
        bars = own.sort_values("seconds").groupby(runs)
        spans = bars.agg({"start": "min", "seconds": "sum", "stage": "last", "step": "last"})
        rows[f"thread {number}"] = [
            Bar(1e3 * (start - origin), 1e3 * took, _COLOURS[stage], f"{step}: {duration(took)}")
            for start, took, stage, step in spans.itertuples(index=False)
        ]
    rows["batches arrive"] = [
        Bar(1e3 * (came - origin), 2 * (waits[-1][1] - origin), _MEASURED, f"batch {number}")
        for number, (_, came) in enumerate(waits)
    ]
    return section(
        "Timeline",
        legend(_COLOURS.items()),
        bar_chart(rows, "milliseconds"),
        note(
            f"The first batches of {results.name}, taken as fast as they come. tf.data passes "
            "the work among its threads. The .trace.json files open in Perfetto."
        ),
    )


def _patches(results: Results) -> Element:
    found = mosaic(results.loader, 12, 0, 0, "z", columns=6)
    keys = [
        (f"{found.names[number]} ({100 * share:.3g}%)", css_colour(found.colours[number]))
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


def _per_case(results: Results) -> Element | None:
    if results.per_case is None:
        return None
    about = "Milliseconds per case. Decoding is paid once, when a case enters the cache."
    return section("Once for each case", note(about), _step_table(results.per_case))


def _functions(results: Results) -> Element:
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
