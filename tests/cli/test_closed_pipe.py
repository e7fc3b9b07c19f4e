import os
import subprocess
import sys

import pytest

from segloader.cli import cache, main


@pytest.mark.parametrize("arguments", [["check", "gone.csv"], ["cache"], ["--help"]])
def test_a_reader_that_leaves_causes_no_traceback(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [sys.executable, "-m", "segloader", *arguments], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert done.stderr == b"" and done.returncode in (0, 141)


def test_another_broken_pipe_is_not_hidden(monkeypatch):
    def run(args):
        raise BrokenPipeError

    monkeypatch.setattr(cache, "run", run)
    with pytest.raises(BrokenPipeError):
        main(["cache"])
