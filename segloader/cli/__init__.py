"""The `segloader` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from segloader import __version__
from segloader.errors import DataError

_COMMANDS = ("demo", "check", "preview", "profile", "cache")


def main(argv: Sequence[str] | None = None) -> int:
    # An abbreviated flag would stop working once another flag began like it.
    parser = argparse.ArgumentParser(
        prog="segloader", description="Medical images for Keras.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"segloader {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except DataError as error:
        print(f"segloader: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
