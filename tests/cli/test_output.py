import io
import os
import subprocess
import sys

import pytest

from segloader import DataError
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


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_no_command_fails_on_text_that_its_log_cannot_hold(monkeypatch, encoding):
    def run(args):
        print("wątroba")
        raise DataError("肝 \udcfc")

    logs = [io.TextIOWrapper(io.BytesIO(), encoding, write_through=True) for _ in range(2)]
    monkeypatch.setattr(cache, "run", run)
    monkeypatch.setattr(sys, "stdout", logs[0])
    monkeypatch.setattr(sys, "stderr", logs[1])
    assert main(["cache"]) == 1
    texts = [log.buffer.getvalue().strip() for log in logs]
    assert texts == [rb"w\u0105troba", rb"segloader: \u809d \udcfc"]


def test_a_file_that_cannot_be_written_is_named_without_a_traceback(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["demo", "-o", str(tmp_path / "file/demo")]) == 1
    assert capsys.readouterr().err.startswith(f"segloader: {tmp_path / 'file'}")
