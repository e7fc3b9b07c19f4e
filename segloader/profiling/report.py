"""The whole harness at once: what `segloader profile` and profiling/time_loaders.py run."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from segloader._core.probe import STAGES
from segloader.cases.case import is_an_input
from segloader.errors import DataError
from segloader.loaders.base import Loader
from segloader.profiling.function_profile import profile
from segloader.profiling.memory import stage_memory
from segloader.profiling.plots import plot_stages, plot_threads
from segloader.profiling.profile_tables import read_profile
from segloader.profiling.recording import record
from segloader.profiling.support import writable
from segloader.profiling.timeline import write_trace
from segloader.profiling.timing import Key, named, stage_table, step_table, time_threads

TOP = 15


def report(
    loaders: Sequence[Loader],
    folder: Path,
    batch_size: int,
    read_threads: int,
    batches: int | None,
    inputs: Sequence[Path] = (),
) -> None:
    """Print the tables, and save them in `folder` with plots, profiles and timelines.

    `inputs` are further files, beside the loaders' scans, that must not be overwritten.
    """
    found = named(loaders)
    _check_folder(folder, found, inputs)
    runs = {key: record(one, batch_size, read_threads, batches) for key, one in found.items()}
    stages, steps = stage_table(found, runs), step_table(runs)
    threads = time_threads(found, batch_size=batch_size, batches=batches)
    tables = {"stages": stages, "steps": steps, "threads": threads}

    shown = stages.copy()
    shown[[*STAGES, "setup", "step", "total", "decode", "compile"]] *= 1e3
    _show(f"Milliseconds, for batches of {batch_size}", shown, 2)
    dearest = steps.groupby(level=[0, 1], sort=False).head(5) * [1e3, 100, 1e3, 1e3, 1]
    dearest = dearest.astype({"batches": int}).rename(columns={"share": "%"})
    _show("The dearest steps, in milliseconds per batch", dearest, 2)
    _show("Patches per second", threads["patches/s"].unstack(sort=False), 0)

    paths = []
    for (name, dim), loader in found.items():
        stem = folder / f"{name}-{dim}"
        write_trace(runs[name, dim], stem.with_suffix(".trace.json"))
        paths.append(
            profile(loader, stem.with_suffix(".prof"), batch_size=batch_size, batches=batches)
        )
        calls = tables[stem.name] = read_profile(paths[-1])
        top = calls.head(TOP).assign(file=lambda table: table["file"].map(lambda f: Path(f).name))
        _show(f"{paths[-1].name}: the top {TOP} functions, in seconds", top, 4, index=False)

    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=isinstance(table.index, pd.MultiIndex))
    try:
        peaks = {
            key: stage_memory(one, batch_size=batch_size, batches=min(batches or 4, 4))
            for key, one in found.items()
        }
        pd.concat(peaks, names=["loader", "dim"]).to_csv(folder / "memory.csv")
    except ImportError as error:
        print(f"\nNo memory.csv: {error}")
    try:
        plot_stages(stages).savefig(folder / "stages.png")
        plot_threads(threads).savefig(folder / "threads.png")
    except ImportError as error:
        print(f"\nNo plots: {error}")
    print(f"\nThe results are in {folder}. To browse a profile:")
    for path in paths:
        print(f"  snakeviz {shlex.quote(str(path))}")


def _check_folder(folder: Path, loaders: Mapping[Key, Loader], inputs: Sequence[Path]) -> None:
    names = [f"{name}.csv" for name in ("stages", "steps", "threads", "memory")]
    names += ["stages.png", "threads.png"]
    names += [f"{a}-{b}{end}" for a, b in loaders for end in (".csv", ".prof", ".trace.json")]
    cases = [case for loader in loaders.values() for case in loader.cases]
    for path in (folder / name for name in names):
        if is_an_input(path, cases, inputs):
            raise DataError(f"{path} is one of the inputs. Write the results to another folder.")
        writable(path)


def _show(title: str, table: pd.DataFrame, decimals: int, index: bool = True) -> None:
    text = table.to_string(index=index, float_format=f"{{:.{decimals}f}}".format, max_colwidth=60)
    print(f"\n{title}\n{text}", flush=True)
