import argparse

import pytest


@pytest.fixture(autouse=True)
def strict(no_unexpected_warnings):
    """Here a DataWarning that no test expects is an error."""


@pytest.fixture
def run(capsys):
    def run(command, *arguments):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        return command.run(parser.parse_args(list(map(str, arguments)))), capsys.readouterr().out

    return run
