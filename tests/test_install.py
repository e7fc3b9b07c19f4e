"""What pyproject.toml asks for is what the code imports, and what the tests are run with."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def requirements(*extras):
    lines = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    return [Requirement(line) for line in PROJECT["dependencies"] + lines]


def pins(file):
    lines = (ROOT / file).read_text("utf-8").splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    return {canonicalize_name(name): Version(version) for name, version in pairs}


def imports():
    for file in (ROOT / "segloader").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_lowest_set_holds_each_lower_bound():
    lowest = pins("constraints-lowest.txt")
    for needed in requirements("gpu", "profiling"):
        bounds = [Version(part.version) for part in needed.specifier if part.operator == ">="]
        assert bounds == [lowest.get(canonicalize_name(needed.name))], needed


@pytest.mark.parametrize(
    ("file", "extras"),
    [
        ("constraints.txt", list(PROJECT["optional-dependencies"])),
        ("constraints-lowest.txt", ["gpu", "profiling"]),
    ],
)
def test_every_requirement_is_pinned_to_a_version_that_it_allows(file, extras):
    pinned = pins(file)
    for needed in requirements(*extras):
        assert pinned[canonicalize_name(needed.name)] in needed.specifier, needed


def test_every_library_that_the_code_imports_is_declared():
    extras = "torch", "large", "s3", "onnx", "nnunet", "profiling"
    declared = {canonicalize_name(each.name) for each in requirements(*extras)}
    declared.add("triton")  # torch brings the one that fits it
    declared.add("aiohttp")  # by fsspec[http]
    declared.add("monai")  # only to profile a MONAI pipeline
    owners = packages_distributions()
    undeclared = {
        module
        for module in set(imports()) - sys.stdlib_module_names - {"segloader"}
        if not declared & set(map(canonicalize_name, owners.get(module, [module])))
    }
    assert undeclared == set()
