"""Where a loader's time and memory go, whether training waits for it, and what it delivers."""

from typing import TYPE_CHECKING

from segloader._lazy import lazy_attributes

if TYPE_CHECKING:
    from segloader.profiling.calls import profile
    from segloader.profiling.diagnosis import Diagnosis, diagnose
    from segloader.profiling.memory import device_memory, release_memory, stage_memory
    from segloader.profiling.mosaic import preview_grid
    from segloader.profiling.plots import plot_stages, plot_threads, preview
    from segloader.profiling.tables import compare_profiles, read_profile
    from segloader.profiling.timeline import trace
    from segloader.profiling.timing import time_loaders, time_steps, time_threads
    from segloader.profiling.waiting import WaitLogger

__all__ = [
    "Diagnosis",
    "WaitLogger",
    "compare_profiles",
    "device_memory",
    "diagnose",
    "plot_stages",
    "plot_threads",
    "preview",
    "preview_grid",
    "profile",
    "read_profile",
    "release_memory",
    "stage_memory",
    "time_loaders",
    "time_steps",
    "time_threads",
    "trace",
]
__getattr__ = lazy_attributes(
    __name__,
    {
        "profile": "calls",
        **dict.fromkeys(["Diagnosis", "diagnose"], "diagnosis"),
        **dict.fromkeys(["device_memory", "release_memory", "stage_memory"], "memory"),
        "preview_grid": "mosaic",
        **dict.fromkeys(["plot_stages", "plot_threads", "preview"], "plots"),
        **dict.fromkeys(["compare_profiles", "read_profile"], "tables"),
        "trace": "timeline",
        **dict.fromkeys(["time_loaders", "time_steps", "time_threads"], "timing"),
        "WaitLogger": "waiting",
    },
)


def __dir__() -> list[str]:
    return __all__
