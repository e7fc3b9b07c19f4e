"""The `segloader` command."""

import argparse
import io
import json
import os
import re
import select
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TextIO

from segloader import __version__
from segloader._core.checks import quoted
from segloader.errors import DataError

_COMMANDS = ("train", "predict", "score", "export", "check", "preview", "profile", "cache", "demo")
_FLAGS = {
    "resample=True": "--resample",
    "raise max_voxels": "raise --max-voxels",
    "reader=SimpleITK.ReadImage": "--reader SimpleITK:ReadImage",
    "images= and label=": "--images and --label",
    'missing_channels="zero"': "--missing-channels zero",
    ", so that names decide": " (or --structures with all but the first), so that names decide",
}
_OPTION = re.compile(  # of `train` and `predict`
    r"\b(with|without|another|[Pp]ass|leave out) (folds|steps|minutes|seed|patient|size|batch_size"
    r"|shape|spec|structures|labelled|reader|preprocess|model|augment|init|loss|learning_rate"
    r'|images|format)=(?:"([\w.-]+)"|(\w*))'
)
_TEXT = r'"(?:[^"\\\n]|\\.)*"'
_CALL = re.compile(rf'read_cases\(\.\.\., ((?:{_TEXT}|[^")])*)\)')


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # names need not fit a log's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        try:
            return _run(argv)
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()  # or a closed pipe would be met as Python exits
    except BrokenPipeError:
        unread = [stream for stream in (sys.stdout, sys.stderr) if _has_no_reader(stream)]
        if not unread:  # some other pipe, which is a fault
            raise
        with open(os.devnull, "wb") as nowhere:
            for stream in unread:
                os.dup2(nowhere.fileno(), stream.fileno())
        return 141  # as a shell reports of a program whose reader, such as `head`, has left


def with_flags(message: object) -> str:
    """A message, with the command's flags in place of the arguments of Python that it advises."""

    def flag(found: re.Match[str]) -> str:
        return f"{found[1]} --{found[2].replace('_', '-')} {found[3] or found[4]}".rstrip()

    def flags(call: re.Match[str]) -> str:
        parts = re.findall(rf"(\w+)=|({_TEXT})", call[1])
        return " ".join(f"--{name}" if name else quoted(json.loads(text)) for name, text in parts)

    text = re.sub("|".join(_FLAGS), lambda one: _FLAGS.get(one[0], one[0]), str(message))
    return _CALL.sub(flags, _OPTION.sub(flag, text))


def _has_no_reader(stream: TextIO) -> bool:
    try:
        descriptor = stream.fileno()
    except (OSError, ValueError):
        return False
    if not hasattr(select, "poll"):  # Windows cannot tell
        return True
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


def _run(argv: Sequence[str] | None) -> int:
    # An abbreviated flag would stop working once another flag began like it.
    parser = argparse.ArgumentParser(
        prog="segloader", description="Medical images for Keras.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"segloader {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    argv = sys.argv[1:] if argv is None else argv
    for name in set(argv[:1]) & set(_COMMANDS) or _COMMANDS:  # each takes a while to import
        module = import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except BrokenPipeError:
        raise
    except DataError as error:
        if isinstance(error.__context__, BrokenPipeError):  # taken for a fault of some file
            raise error.__context__ from None
        message = with_flags(error)
    except OSError as error:
        place = error.filename or getattr(args, "output", "a file")
        message = f"{place}: {error.strerror or error}"
    except KeyboardInterrupt:
        return 130
    print(f"segloader: {message}", file=sys.stderr)
    return 1
