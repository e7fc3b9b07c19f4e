import pytest

from tests.profiling.helpers import train_loader


@pytest.fixture(scope="session")
def train():
    return train_loader()
