import os
import warnings
from pathlib import Path

import pytest
from hypothesis import settings

from segloader import DataWarning

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# The order in which parallel workers take the files; the rest follow. The first compiles most of
# numba's kernels. Meanwhile the other worker gets files that need few of them, or it would compile
# the same ones. Then come the other long files, so that none is left to run alone at the end.
FIRST = (
    "engines/test_geometry.py",
    "ops/test_triton.py",
    "images/",
    "ops/",
    "cases/",
    "test_demo.py",
    "augment/test_array_steps.py",
    "test_examples.py",
    "integrations/",
    "workflow/",
    "loaders/",
    "profiling/",
    "training/",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would begin with the files that have most tests


def pytest_collection_modifyitems(config, items):
    def place(item):
        name = item.nodeid.removeprefix("tests/")
        return next((n for n, start in enumerate(FIRST) if name.startswith(start)), len(FIRST))

    if hasattr(config, "workerinput"):
        items.sort(key=place)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEGLOADER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder with the real scans (data/) and the odd files (odd_files/)."""
    folder = Path(os.environ.get("SEGLOADER_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip(f"no real scans in {folder}: set SEGLOADER_SHARED")
    return folder.resolve()


@pytest.fixture
def no_unexpected_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        yield
