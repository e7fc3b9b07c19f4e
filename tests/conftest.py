import os
import warnings
from pathlib import Path

import pytest
from hypothesis import settings

from segloader import DataWarning

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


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
def no_unexpected_doubts():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        yield
