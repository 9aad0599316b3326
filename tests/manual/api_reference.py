"""The API reference, made from the docstrings. `make docs` writes it to docs/api.md."""

import inspect
import re
import textwrap
from importlib import import_module

from layerscope import probes, records

MODULES = [
    *("layerscope", "layerscope.probes", "layerscope.sinks", "layerscope.records"),
    *("layerscope.runs", "layerscope.report", "layerscope.comparing", "layerscope.graph"),
    *("layerscope.callbacks.lightning", "layerscope.callbacks.ignite"),
    "layerscope.callbacks.transformers",
]
# Users are handed these and never make them. Their other members are the monitor's own.
MEMBERS = {
    "Step": ["gradients", "weights", "updates", "activations", "parameters"],
    "Target": [
        *("optimizers", "scaler", "step", "steps_done", "epoch", "batches", "examples"),
        *("rank", "world_size", "has_ended", "note", "warn", "stop"),
    ],
}
HANDED_OUT = {*MEMBERS, "Comparison", "Handle", "Run", "Twin"}
INTRODUCTION = """# API reference

`make docs` builds this page from the docstrings, which `help()` shows too. The probes in
`layerscope.callbacks.lightning` and `layerscope.callbacks.ignite` have the same options as those in
`layerscope.probes`. In the examples, names such as `model` and `loader` stand for your own.
"""


def public_names(module):
    if module is not records:
        return module.__all__
    classes = (each for each in vars(module).values() if inspect.isclass(each))
    return [each.__name__ for each in classes if each.__module__ == module.__name__]


def own_members(kind):
    """The names of a class's public methods and properties, without those that a probe inherits."""
    if kind.__name__ in MEMBERS:
        return MEMBERS[kind.__name__]
    if issubclass(kind, probes.Probe) and kind.__name__ not in ("Probe", "Attachable"):
        return []
    bases = [base for base in kind.__mro__ if base.__module__.startswith("layerscope")]
    bases = bases[:1] if issubclass(kind, probes.Probe) else bases
    found = {name: member for base in bases for name, member in vars(base).items()}
    return [
        name
        for name, member in found.items()
        if name[0] != "_" and (isinstance(member, property) or inspect.isfunction(member))
    ]


def signature(name, value):
    parts = []
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(part[0] == "*" for part in parts):
            parts.append("*")
        default = "" if each.default is each.empty else f"={each.default!r}"
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        parts += [stars + each.name + default.replace("Ellipsis", "...")] * (each.name != "self")
    call = textwrap.fill(f"{name}({', '.join(parts)})", 96, subsequent_indent="    ")
    return f"```py\n{call}\n```"


def as_markdown(docstring):
    for block in re.split(r"\n\n+(?=\S)", docstring or ""):
        title, _, body = block.partition(":\n")
        if title == "Example" or block.startswith(">>>"):
            yield f"```pycon\n{textwrap.dedent(block.removeprefix('Example:')).strip()}\n```"
        elif title in ("Args", "Attributes", "Raises"):
            entries = re.findall(r"(?ms)^    (\w+): (.*?)(?=^    \w|\Z)", body)
            rows = [f"- `{name}`: {' '.join(text.split())}" for name, text in entries]
            yield "\n".join([f"{title}:", "", *rows])
        elif block:
            yield block


def describe(title, value, level):
    yield f"{'#' * level} {title}"
    is_error = inspect.isclass(value) and issubclass(value, BaseException)
    is_made = not getattr(value, "_is_protocol", False) and title.split(".")[-1] not in HANDED_OUT
    if callable(value) and is_made and not is_error:
        yield signature(value.__name__, value)
    yield from as_markdown(inspect.getdoc(value))
    for name in own_members(value) if inspect.isclass(value) else ():
        yield from describe(f"{value.__name__}.{name}", getattr(value, name), level + 1)


def page():
    blocks, seen = [INTRODUCTION.strip()], set()
    for module in map(import_module, MODULES):
        blocks.append(f"## {module.__name__}")
        for name in public_names(module):
            value = getattr(module, name)
            is_repeat = ".callbacks." in module.__name__ and name in probes.__all__
            if not (inspect.ismodule(value) or is_repeat or (name, value.__doc__) in seen):
                seen.add((name, value.__doc__))
                blocks += describe(f"{module.__name__}.{name}", value, 3)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(page(), end="")
