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
from segloader._core.files import drafted, writable
from segloader._core.probe import STAGES
from segloader._core.process import usable_cores
from segloader._core.tables import write_csv
from segloader.cases.case import is_an_input
from segloader.errors import DataError
from segloader.loaders.base import AUTOTUNE, Loader
from segloader.loaders.test import TestLoader
from segloader.profiling import timing
from segloader.profiling.diagnosis.diagnose import diagnose
from segloader.profiling.diagnosis.verdict import Cost, Diagnosis, duration, verdict
from segloader.profiling.memory import stage_memory
from segloader.profiling.meters.functions import read_profile
from segloader.profiling.meters.usage import MachineLoad
from segloader.profiling.report import baseline, charts, html
from segloader.profiling.report.html import note, section, tag
from segloader.profiling.report.patches import mosaic

PAGE = "report.html"
TOP = 15  # functions shown of each profile
_PER_CASE = "per-case"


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
        sources = timing.own_sources(loaders, size, options.read_threads, options.cold)
    except ValueError as error:
        raise DataError(f"{error}.") from None
    named = {f"{name}-{dim}": one for (name, dim), one in zip(sources, loaders, strict=True)}
    before = baseline.comparable(options.baseline, named, size) if options.baseline else None
    _check_folder(folder, named, options.inputs)

    timed = {key: source.loader for key, source in sources.items()}
    first = replace(next(iter(sources.values())), read_threads=AUTOTUNE)
    found = diagnose(first.loader, options.step_seconds, batch_size=size, seconds=options.seconds)
    load = MachineLoad()
    runs = {key: source.record(batches) for key, source in sources.items()}
    threads = timing.time_threads(timed, batch_size=size, batches=batches)
    busy = pd.Series([found.busy, load.share(), *(run.busy for run in runs.values())]).max()
    found = replace(found, busy=busy)  # no verdict stands beside a table that does not count
    _say(verdict(found))
    stages = timing.stage_table(sources, runs)
    _show_stages(stages, loaders, options, found.is_valid)

    tables = {"stages": stages, "steps": timing.step_table(runs), "threads": threads}
    for stem, loader, run in zip(named, timed.values(), runs.values(), strict=True):
        timing.write_trace(run, folder / f"{stem}.trace.json")
        timing.profile(loader, folder / f"{stem}.prof", batch_size=size, batches=batches)
    few = min(batches or 4, 4)
    peaks = {key: stage_memory(one, batch_size=size, batches=few) for key, one in timed.items()}
    tables |= {"memory": pd.concat(peaks, names=["loader", "dim"]), **_case_table(loaders, options)}
    stems = [*named, *[_PER_CASE] * ("per-case-steps" in tables)]
    profiles = {path: read_profile(path) for path in (folder / f"{stem}.prof" for stem in stems)}
    for stem, table in (tables | {path.stem: calls for path, calls in profiles.items()}).items():
        write_csv(table, folder / f"{stem}.csv", index=isinstance(table.index, pd.MultiIndex))
    with drafted(folder / "stages.png", "stages.png") as draft:
        charts.plot_stages(stages).savefig(draft)
    with drafted(folder / "threads.png", "threads.png") as draft:
        charts.plot_threads(threads).savefig(draft)
    if options.verbose:
        _show_details(tables, profiles)
    comparison, status = baseline.update(folder, named, size, options.seconds, before)

    tone = {baseline.PASSED: "good", baseline.SLOWER: "bad"}.get(status, "")
    lines = [tag("p", line) for line in comparison]
    timeline = charts.plot_timeline(first.record(min(batches or 12, 12), sample_gil=False))
    html.write_page(
        folder / PAGE,
        options.title,
        note(
            f"{stems[0]}: batches of {size} patches of {_shape(loaders[0])}, from "
            f"{len(loaders[0].cases)} cases. Cores: {usable_cores()}. segloader {__version__}."
        ),
        _verdict(found),
        section("Against the baseline", *lines, tone=tone) if lines else None,
        section(
            "Stages",
            html.chart(charts.plot_stages(stages), "Milliseconds per batch of each stage"),
            note(f"The costliest steps of {stems[0]}, in milliseconds per batch on one thread."),
            _table(_steps_shown(found.steps.head(8)).reset_index()),
        ),
        _cores(found, threads, size) if found.is_valid else None,
        section(
            "Timeline",
            html.chart(timeline, "What each thread did, and when"),
            note("The first batches, taken as fast as they come. Perfetto opens the .trace.json."),
        ),
        _patches(loaders[0]),
        _cases(tables["per-case-steps"]) if "per-case-steps" in tables else None,
        _functions(profiles),
    )
    print(f"\nThe report is {folder / PAGE}, beside the tables. To browse the calls:")
    for path in list(profiles)[: None if options.verbose else 1]:
        print(f"  {_snakeviz(path)}")
    if comparison:
        _say(["", *comparison])
    return status


def _case_table(loaders: Sequence[Loader], options: ProfileOptions) -> dict[str, pd.DataFrame]:
    loader = next((one for one in loaders if isinstance(one, TestLoader)), loaders[0])
    size = {} if options.model is None else {"batch_size": options.batch_size}
    path = options.folder / f"{_PER_CASE}.prof"
    try:
        table = timing.time_cases(loader, options.model, cases=1, profile=path, **size)
    except (DataError, OSError) as error:  # the cache may have outlived the files
        print(f"\nNo {path.name}: {error}")
        return {}
    return {"per-case-steps": table}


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
    shown.insert(0, "patch", list(map(_shape, loaders)))
    setting = f"read_threads={options.read_threads}" + ", on a busy machine" * (not is_valid)
    _show(f"Milliseconds per batch of {options.batch_size}, with {setting}", shown, 2)
    if (read := (stages["read MiB"] * stages["batches"]).sum()) >= 1:
        print(f"These batches read {read:,.0f} MiB from disk, which counts as load file.")


def _show_details(tables: dict[str, pd.DataFrame], profiles: dict[Path, pd.DataFrame]) -> None:
    costliest = tables["steps"].groupby(level=[0, 1], sort=False).head(5)
    _show("The costliest steps, in milliseconds per batch", _steps_shown(costliest), 2)
    _show("Patches per second", tables["threads"]["patches/s"].unstack(sort=False), 0)
    if (per_case := tables.get("per-case-steps")) is not None:
        _show("Once for each case, in milliseconds", _steps_shown(per_case), 2)
    for path, calls in profiles.items():
        title = f"{path.name}: the top {TOP} functions, in milliseconds"
        _show(title, _calls_shown(calls).set_index("function"), 2)


def _steps_shown(steps: pd.DataFrame) -> pd.DataFrame:
    times = steps[["mean", "median", "p95", "cpu", "gil", "waiting", "disk"]] * 1e3
    return times.assign(**{"%": steps["share"] * 100})


def _calls_shown(calls: pd.DataFrame) -> pd.DataFrame:
    """The functions with the most time of their own."""
    top = calls.nlargest(TOP, "tottime")
    place = top["file"].map(lambda file: Path(file).name) + ":" + top["line"].astype(str)
    times = {"own": top["tottime"] * 1e3, "with callees": top["cumtime"] * 1e3}
    return top[["function"]].assign(file=place.replace("~:0", ""), calls=top["ncalls"], **times)


def _show(title: str, table: pd.DataFrame, decimals: int) -> None:
    text = table.to_string(float_format=f"{{:.{decimals}f}}".format, max_colwidth=60)
    print(f"\n{title}\n{text}", flush=True)


def _shape(loader: Loader) -> str:
    return "×".join(map(str, loader.spec.shape))


def _snakeviz(path: Path) -> str:
    return f"snakeviz {shlex.quote(str(path))}"


def _table(table: pd.DataFrame) -> Element:
    formats: dict[str, Any] = dict.fromkeys(table.select_dtypes("number"), str)
    return html.table(table, formats | dict.fromkeys(table.select_dtypes(float), "{:,.2f}".format))


def _verdict(found: Diagnosis) -> Element:
    first, *rest = verdict(found)
    lead = tag("p", first, class_="lead")
    if not found.is_valid:
        return section(None, lead, note("The times below include waiting for those programs."))
    limit = found.limit or Cost.of(found.steps).limit(found.loader_seconds)
    values = {"fastest step that can be fed": duration(found.loader_seconds), "limit": limit}
    changes = found.what_if.reset_index().set_axis(["change", "a step", "gain", "waits"], axis=1)
    formats = {"a step": duration, "gain": "{:.2f}×".format, "waits": "{:.0%}".format}
    tone = "bad" if found.input_bound else "good"
    if found.model_seconds:
        need = "cores needed" if found.cores_needed else "needed in place of threads"
        waits = {"the GPU waits": f"{found.wait_fraction:.0%}"}
        values = waits | {need: str(found.cores_needed or "processes")} | values
    else:
        changes, tone = changes.drop(columns="waits"), ""
    tried = html.details("The changes that were tried", html.table(changes, formats))
    parts = [*(tag("p", sentence) for sentence in rest), tried if len(changes) else None]
    return section(None, lead, html.figures(values), *parts, tone=tone)


def _cores(found: Diagnosis, threads: pd.DataFrame, size: int) -> Element:
    assert found.scaling is not None
    cost, rates = Cost.of(found.steps), size / threads["step"]  # without the first batch's wait
    measured = rates[rates.index.droplevel(-1) == rates.index[0][:2]].droplevel([0, 1])
    most = max(8, 2 * usable_cores(), 2 * (found.cores_needed or 0))
    predicted = size / found.scaling["seconds"].loc[:most]
    lines = [
        charts.Line(predicted.index, predicted, "predicted", 0),
        charts.Line(measured.index, measured, "measured", 1, "o"),
    ]
    if found.model_seconds:
        lines.append(charts.Line([0, most], [size / found.model_seconds] * 2, "needed", 3, "--"))
    figure = charts.plot_lines(lines, xlim=(0, most), xlabel="cores", ylabel="patches per second")
    about = (
        f"The prediction is for a thread on each core. It follows from one thread's run, in which "
        f"the GIL was held for {min(cost.gil / cost.seconds, 1):.0%} of the time, and assumes that "
        "memory and the disk keep up."
    )
    return section("Cores against throughput", html.chart(figure, "Throughput"), note(about))


def _patches(loader: Loader) -> Element:
    found, channels = mosaic(loader, 12, 0, 0, "z", columns=6), loader.spec.channel_names
    shares = {number: share for number, share in found.shares.items() if number}
    keys = [(f"{found.names[n]} ({100 * shares[n]:.3g}%)", found.colours[n]) for n in shares]
    shown = f"The channel is {channels[0]}. " if channels and not found.in_colour else ""
    room = found.pixels.shape[1] // min(len(found.captions), 6)
    about = note(f"{shown}The outlines should follow the anatomy. Shares are of all these voxels.")
    picture = html.picture(found.pixels, found.captions, room)
    return section("Patches", html.legend(keys), picture, about)


def _cases(steps: pd.DataFrame) -> Element:
    about = "Milliseconds per case. Decoding is paid once, when a case enters the cache."
    return section("Once for each case", note(about), _table(_steps_shown(steps).reset_index()))


def _functions(profiles: dict[Path, pd.DataFrame]) -> Element:
    parts = [
        html.details(path.name, _table(_calls_shown(calls)), tag("pre", _snakeviz(path)))
        for path, calls in profiles.items()
    ]
    parts[0].set("open", "")
    return section("Top functions", note("By their own milliseconds in the whole profile."), *parts)
