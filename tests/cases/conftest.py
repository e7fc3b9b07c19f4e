import pytest


@pytest.fixture(autouse=True)
def strict(no_unexpected_warnings):
    """Here a DataWarning that no test expects is an error."""
