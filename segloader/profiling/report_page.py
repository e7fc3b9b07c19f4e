"""report.html: all that `segloader profile` found, on one page."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

import pandas as pd

from segloader import __version__
from segloader._core.probe import STAGES
from segloader._core.process import usable_cores
from segloader.loaders.base import Loader
from segloader.profiling.html_charts import Bar, Line, bar_chart, line_chart
from segloader.profiling.html_page import (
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
from segloader.profiling.mosaic import mosaic
from segloader.profiling.plots import STAGE_COLOURS
from segloader.profiling.recording import Recording
from segloader.profiling.scaling import Cost
from segloader.profiling.verdict import Diagnosis, duration, verdict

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
