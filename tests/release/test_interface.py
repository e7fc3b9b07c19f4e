"""Every released name, parameter, command and flag is still there. New ones are optional."""

import inspect
import json
from pathlib import Path

import pytest

import segloader as sl
from tests.release import interface

RECORDED = Path(__file__).parent / "recorded"
SIGNATURES = json.loads((RECORDED / "signatures.json").read_text("utf-8"))
COMMANDS = json.loads((RECORDED / "commands.json").read_text("utf-8"))


def has_default(thing, name, released):
    default = inspect.signature(thing).parameters[name].default
    if released == "ZScore(nonzero=False)":  # its repr may gain options
        return default == sl.normalize.ZScore(nonzero=False)
    return repr(default) == released


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_name_imports_and_takes_what_it_took(path):
    if path.startswith(("segloader.ops:", "segloader:ops")):
        pytest.importorskip("torch")
    thing, released = interface.find(path), SIGNATURES[path]
    if released is None:  # a module, type, exception or property
        return
    today, names = interface.parameters(thing), [name for name, _, _ in released]
    kinds = {name: kind for name, kind, _ in today}
    assert {name: kinds.get(name) for name in names} == {name: kind for name, kind, _ in released}
    positional = [
        [name for name, kind, _ in listed if "POSITIONAL" in kind] for listed in (today, released)
    ]
    assert positional[0] == positional[1]
    for name, _, default in released:
        assert default is None or has_default(thing, name, default), f"{name} was {default}"
    for name, kind, default in today:
        optional = kind == "VAR_KEYWORD" or (kind == "KEYWORD_ONLY" and default is not None)
        assert name in names or optional, f"{name} is new, so it must be an optional keyword"


def test_a_name_with_several_paths_is_one_thing():
    for path in SIGNATURES:
        module, name = path.split(":")
        if module != "segloader" and f"segloader:{name}" in SIGNATURES and "." not in name:
            assert interface.find(path) is getattr(sl, name), path


def test_errors_are_caught_as_before():
    assert issubclass(sl.DataError, ValueError)
    assert issubclass(sl.DataWarning, UserWarning)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_what_it_took(command):
    today = interface.commands()[command]
    for name, released in COMMANDS[command].items():
        argument = today.pop(name)
        for key in ("action", "nargs", "default"):
            assert argument[key] == released[key], f"the {key} of {name}"
        assert argument["required"] <= released["required"], name
        if argument["choices"] is not None:
            assert released["choices"] and set(released["choices"]) <= set(argument["choices"])
    assert [name for name, argument in today.items() if argument["required"]] == []
