import json
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def recorded():
    """The folder that record.py wrote from the release."""
    return Path(__file__).parent / "recorded"


@pytest.fixture(scope="session")
def read(recorded):
    return lambda name: json.loads((recorded / name).read_text("utf-8"))
