"""Packages keep to each other's inner interfaces. import-linter checks their order."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "segloader"
DOCUMENTED = {"_make", "_replace", "_asdict", "_fields", "_getframe", "_repr_png_"}  # by (I)Python
# The modules that use other libraries' private names, each with a fallback or a clear error.
FOREIGN = {
    "_kernels/code_cache.py",
    "_kernels/pipeline.py",
    "ops/graph.py",
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def is_own(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def test_no_package_touches_anothers_private_names():
    defined, used = defaultdict(set), []
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        package = name.partition("/")[0]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[package].add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[package].add(node.id)
            elif isinstance(node, ast.Attribute) and is_own(node):
                defined[package].add(node.attr)
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                used.append((name, package, node.attr))
            elif isinstance(node, ast.ImportFrom):
                inside = (node.module or "").startswith(f"segloader.{package}")
                private = [alias.name for alias in node.names if is_private(alias.name)]
                used += [(name, None, each) for each in private if not inside]
    strays = {
        (name, attribute)
        for name, package, attribute in used
        if attribute not in defined[package] | DOCUMENTED and name not in FOREIGN
    }
    assert used and not strays
