"""Limits are read from copies of /proc and /sys as Docker, Kubernetes and Slurm lay them out."""

import ctypes
import os
from types import SimpleNamespace

import pytest

from segloader._core import process
from segloader._core.process import usable_cores, usable_memory

GIB = 2**30
CORES, MEMORY = 64, 512 * GIB
UNLIMITED_V1 = 9223372036854771712


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """A large machine with no limits, and a function that puts the process in cgroups."""
    sizes = {"SC_PHYS_PAGES": MEMORY // 4096, "SC_PAGE_SIZE": 4096}
    system = SimpleNamespace(
        environ={},
        sysconf=sizes.get,
        sched_getaffinity=lambda pid: set(range(CORES)),
        cpu_count=lambda: 2 * CORES,
    )
    monkeypatch.setattr(process, "os", system)
    monkeypatch.setattr(process, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(process, "ROOT", tmp_path)

    def confine(groups, files):
        texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        texts["proc/self/cgroup"] = "\n".join(groups)
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return confine


def usable():
    return usable_cores(), usable_memory()


def test_without_limits_the_affinity_and_the_installed_memory_count():
    assert usable() == (CORES, MEMORY)


@pytest.mark.parametrize(
    ("quota", "cores"),
    [
        ("400000 100000", 4),
        ("75000 50000", 2),
        ("1000 100000", 1),
        ("max 100000", CORES),
        ("9900000 100000", CORES),
    ],
)
def test_a_container_on_version_2(node, quota, cores):
    node(["0::/"], {"cpu.max": quota, "memory.max": 3 * GIB, "memory.high": "max"})
    assert usable() == (cores, 3 * GIB)
    assert type(usable_cores()) is int


@pytest.mark.parametrize("name", ["memory.max", "memory.high"])
@pytest.mark.parametrize("tightest", range(4))
def test_the_tightest_ancestor_binds_and_a_neighbour_does_not(node, tightest, name):
    chain = [".", "slurm", "slurm/job_7", "slurm/job_7/step:0"]
    files = {"slurm/job_8/cpu.max": "100000 100000", f"slurm/job_8/{name}": GIB}
    for level, group in enumerate(chain):
        share = 2 if level == tightest else 8
        files |= {f"{group}/cpu.max": f"{share}00000 100000", f"{group}/{name}": share * GIB}
    node([f"0::/{chain[-1]}"], files)
    assert usable() == (2, 2 * GIB)


def test_version_1_beside_an_empty_version_2(node):
    node(
        ["5:cpuset:/other", "4:memory:/job/step", "3:cpu,cpuacct:/pod/box", "2:cpuset:/", "0::/"],
        {
            "memory/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/job/memory.limit_in_bytes": 16 * GIB,
            "memory/job/step/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/pod/memory.limit_in_bytes": GIB,
            "cpu/pod/cpu.cfs_quota_us": 300000,
            "cpu/pod/cpu.cfs_period_us": 100000,
            "cpu/pod/box/cpu.cfs_quota_us": -1,
            "cpu/pod/box/cpu.cfs_period_us": 100000,
        },
    )
    assert usable() == (3, 16 * GIB)


def test_a_container_that_mounts_only_its_own_branch(node):
    node(
        ["4:memory:/docker/box"],
        {"memory/memory.limit_in_bytes": 2 * GIB},
    )
    assert usable_memory() == 2 * GIB


def test_a_mount_of_another_branch_does_not_bind(node):
    node(["0::/../mine"], {"memory.max": GIB, "cpu.max": "100000 100000"})
    assert usable() == (CORES, MEMORY)


@pytest.mark.parametrize("text", ["", "0", "0 0", "100000", "many words here", "-1 -1"])
def test_what_cannot_be_read_is_no_limit(node, text):
    node([text, "0::/gone"], {"cpu.max": text, "memory.max": f"{text} kB"})
    assert usable() == (CORES, MEMORY)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CPUS_ON_NODE": "8", "MEM_PER_NODE": "32768"}, (8, 32 * GIB)),
        ({"CPUS_ON_NODE": "8", "CPUS_PER_TASK": "4", "MEM_PER_CPU": "2048"}, (4, 16 * GIB)),
        ({"CPUS_ON_NODE": "256", "MEM_PER_NODE": "0"}, (CORES, MEMORY)),  # --mem=0 is all of it
        ({"CPUS_PER_TASK": "", "MEM_PER_CPU": "2048"}, (CORES, MEMORY)),
    ],
)
def test_slurm_without_cgroups(variables, expected):
    process.os.environ.update({f"SLURM_{name}": value for name, value in variables.items()})
    assert usable() == expected


def test_macos_has_no_affinity_and_no_proc():
    del process.os.sched_getaffinity
    assert usable() == (2 * CORES, MEMORY)


@pytest.mark.parametrize(("kibibytes", "memory"), [(2**24, 16 * GIB), (0, process.ASSUMED_MEMORY)])
def test_windows_is_asked_for_its_memory(monkeypatch, kibibytes, memory):
    def installed(pointer):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_ulonglong))[0] = kibibytes

    kernel32 = SimpleNamespace(GetPhysicallyInstalledSystemMemory=installed)
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    process.sys.platform = "win32"
    del process.os.sched_getaffinity, process.os.sysconf
    assert usable() == (2 * CORES, memory)


def test_a_system_that_tells_nothing():
    del process.os.sched_getaffinity
    process.os.cpu_count, process.os.sysconf = lambda: None, lambda name: -1
    assert usable() == (1, process.ASSUMED_MEMORY)


def test_this_machine(monkeypatch):
    psutil = pytest.importorskip("psutil")
    monkeypatch.undo()
    assert 1 <= usable_cores() <= os.cpu_count()
    assert 1e8 < usable_memory() < 2 * psutil.virtual_memory().total
