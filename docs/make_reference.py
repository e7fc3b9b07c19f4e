"""Write reference.md from the docstrings of the public names."""

import inspect
import re
from importlib import import_module
from pathlib import Path

MODULES = [
    "",
    ".augment",
    ".normalize",
    ".targets",
    ".io",
    ".inference",
    ".training",
    ".profiling",
    ".ops",
]
KERAS_HOOKS = re.compile(
    r"on_|get_config|from_config|call$|build$|compute_|update_state|reset_state|result$"
)


def signature(name, thing):
    """The call as users write it: no annotations, no `self` and nothing private."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception class
        return name
    if any(p.name.startswith("_") and p.default is p.empty for p in parameters):
        return name  # only segloader makes these
    shown = [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return f"{name}{inspect.Signature(shown)}".replace("read_threads=-1", "read_threads=AUTOTUNE")


def prose(thing):
    """A docstring as Markdown, with its Args and similar sections as lists."""
    lines, in_section = [], False
    for line in (inspect.getdoc(thing) or "").splitlines():
        if re.fullmatch(r"(Args|Attributes|Returns|Raises):", line):
            lines += [f"**{line[:-1]}**", ""]
            in_section = True
        elif in_section and (entry := re.match(r"    ([\w*, ]+): (.*)", line)):
            lines.append(f"- `{entry[1]}`: {entry[2]}")
        elif in_section and line.startswith(" "):
            lines.append(f"  {line.strip()}")
        else:
            lines.append(line)
            in_section = in_section and not line
    return "\n".join(lines)


def members(kind):
    """A class's documented methods and properties, with those from segloader's own bases."""
    for name in sorted(dir(kind)):
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        if (
            name.startswith("_")
            or not owner.__module__.startswith("segloader")
            or KERAS_HOOKS.match(name)
        ):
            continue
        if name in ("draw", "apply") and kind.__name__ not in ("ImageStep", "ArrayStep"):
            continue
        member = getattr(kind, name)
        if isinstance(member, property):
            yield name, name, member
        elif inspect.isroutine(member):
            yield name, signature(name, member), member


def reference():
    parts, seen = (
        [
            "# API reference",
            "Built from the docstrings by `make docs`. Names that are not here are internal.",
        ],
        [],
    )
    for suffix in MODULES:
        module = import_module(f"segloader{suffix}")
        parts += [f"## {module.__name__}", prose(module)]
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.ismodule(thing) or any(thing is other for other in seen):
                continue
            seen.append(thing)
            if not callable(thing):
                parts += [f"### {name}", f"The type `{thing}`."]
                continue
            parts += [f"### {name}", f"```text\n{signature(name, thing)}\n```", prose(thing)]
            for title, call, member in members(thing) if inspect.isclass(thing) else ():
                parts += [f"#### {name}.{title}", f"```text\n{call}\n```", prose(member)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), "utf-8")
