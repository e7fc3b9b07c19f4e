import pytest

from segloader.profiling.meters import usage
from tests.profiling.helpers import train_loader


@pytest.fixture(scope="session")
def train():
    return train_loader()


@pytest.fixture(autouse=True)
def quiet_machine(monkeypatch):
    """Other tests may be running, and a busy machine gives no verdict."""
    monkeypatch.setattr(usage.MachineLoad, "share", lambda *_, **__: 0.0)


@pytest.fixture
def busy_machine(quiet_machine, monkeypatch):
    monkeypatch.setattr(usage.MachineLoad, "share", lambda *_, **__: 0.5)
