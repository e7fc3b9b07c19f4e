import warnings

import pytest

from segloader import DataWarning


@pytest.fixture(autouse=True)
def no_unexpected_doubts():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        yield
