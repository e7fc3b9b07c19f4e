"""Signatures and commands as plain data, to be recorded and compared."""

import argparse
import inspect
import os
from importlib import import_module
from unittest import mock

from segloader.cli import main


def find(path):
    """The thing that "module:name" or "module:Class.member" names."""
    module, names = path.split(":")
    thing = import_module(module)
    for name in names.split("."):
        thing = getattr(thing, name)
    return thing


def parameters(thing):
    """`[name, kind, default]` for each public parameter; the default is its repr, or None."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(thing).parameters.values()
        if p.name != "self" and not p.name.startswith("_")
    ]


class _Built(BaseException):
    """Carries the parser out of `main`."""


def commands():
    """For each command, its arguments by flag, or by position for those that have none."""

    def hand_over(parser, *_):
        raise _Built(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", hand_over):
        try:
            main(["--version"])
        except _Built as built:
            top = built.args[0]
    below = next(action.choices for action in top._actions if isinstance(action.choices, dict))
    parsers = {"segloader": top} | {f"segloader {name}": below[name] for name in below}
    return {name: _arguments(parser) for name, parser in parsers.items()}


def _arguments(parser):
    found, position = {}, 0
    for action in parser._actions:
        position += not action.option_strings
        default = action.default
        for name in action.option_strings or [f"argument {position}"]:
            found[name] = {
                "action": type(action).__name__.strip("_"),
                "nargs": action.nargs,
                "default": default.as_posix() if isinstance(default, os.PathLike) else default,
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
    return found
