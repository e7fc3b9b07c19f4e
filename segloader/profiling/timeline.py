"""What each thread did and when, in Chrome's trace event format."""

import json
from pathlib import Path
from typing import Any

from segloader._core.files import StrPath
from segloader.loaders.base import AUTOTUNE, Loader
from segloader.profiling.recording import Recording
from segloader.profiling.sources.own import LoaderSource
from segloader.profiling.support import writable


def trace(
    loader: Loader,
    path: StrPath,
    *,
    batch_size: int,
    read_threads: int = AUTOTUNE,
    batches: int | None = None,
) -> Path:
    """Write a timeline of the loader's threads as JSON, for Perfetto or chrome://tracing.

    Each worker's track shows its batches and their steps; the first track shows the waits for
    them. The arguments are those of `time_loaders`. Returns the path.
    """
    path = writable(path)
    write_trace(LoaderSource.of(loader, batch_size, read_threads, False).timed(batches), path)
    return path


def write_trace(run: Recording, path: Path) -> None:
    origin = run.waits[0][0]

    def span(name: str, category: str, track: int, start: float, seconds: float) -> dict[str, Any]:
        # Both ends are rounded to microseconds, so that neighbours touch and never overlap.
        begin, end = (round((time - origin) * 1e6) for time in (start, start + seconds))
        where = {"pid": 1, "tid": track, "ts": begin, "dur": end - begin}
        return {"name": name, "cat": category, "ph": "X", **where}

    tracks = {thread: n for n, thread in enumerate(dict.fromkeys(run.laps["thread"]), 1)}
    titles = ["waiting for a batch", *(f"worker {n}" for n in tracks.values())]
    events: list[dict[str, Any]] = [
        {"name": "thread_name", "ph": "M", "pid": 1, "tid": track, "args": {"name": title}}
        for track, title in enumerate(titles)
    ]
    events += [span("wait", "wait", 0, asked, came - asked) for asked, came in run.waits]
    for number, laps in run.laps.groupby("batch"):
        track, start = tracks[laps["thread"].iloc[0]], laps["start"].iloc[0]
        end = (laps["start"] + laps["seconds"]).max()
        events.append(span(f"batch {number}", "batch", track, start, end - start))
        events += [
            span(lap.step, lap.stage, track, lap.start, lap.seconds) for lap in laps.itertuples()
        ]
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")
