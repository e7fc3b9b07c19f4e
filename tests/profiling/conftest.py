import math

import pytest

from segloader.profiling.meters import usage
from tests.profiling.helpers import train_loader


@pytest.fixture(scope="session")
def train():
    return train_loader()


@pytest.fixture(autouse=True)
def quiet_machine(monkeypatch):
    """Other tests may be running, and a busy machine gives no verdict."""
    monkeypatch.setattr(usage, "_SHORTEST", math.inf)


@pytest.fixture
def busy_machine(monkeypatch):
    monkeypatch.setattr(usage.MachineLoad, "share", lambda _: 0.5)
