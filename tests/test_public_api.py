"""What users' programs rely on. A line of `data/public-api.txt` may be added, and never changed.

`python -m tests.test_public_api` prints today's lines.
"""

import argparse
import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

from layerscope import cli, records

MODULES = [
    "layerscope",
    "layerscope.probes",
    "layerscope.sinks",
    "layerscope.runs",
    "layerscope.report",
    "layerscope.comparing",
    "layerscope.graph",
    "layerscope.callbacks.lightning",
    "layerscope.callbacks.ignite",
    "layerscope.callbacks.transformers",
]
# Users get these from the package and never make them. The manual names only these members.
HANDED_OUT = {
    "Step": "activations gradients parameters updates weights",
    "Target": "note stop warn",
    "Monitor": None,
    "Handle": None,
    "Run": None,
    "Comparison": None,
    "Twin": None,
}
ATTRIBUTES = {
    "Step": "loss loss_scale skipped target",
    "Target": "batches config epoch examples metrics model optimizers rank scaler sharded step "
    "steps_done world_size",
    "Twin": "model",
}


def parameters(name, function):
    """One line each, so that a new parameter adds a line."""
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else index
        default = "" if each.default is each.empty else f" = {each.default!r}"
        if each.name != "self":
            yield f"{name}({place}: {each.name}{default})"


def members(name, kind):
    only = HANDED_OUT.get(kind.__name__)
    for key in only.split() if only else dir(kind):
        owner = next(base for base in kind.__mro__ if key in vars(base) or base is object)
        if not key.startswith("_") and owner.__module__.startswith("layerscope"):
            member = inspect.getattr_static(kind, key)
            if isinstance(member, property) or inspect.isfunction(member):
                yield f"{name}.{key}"
            if inspect.isfunction(member):
                yield from parameters(f"{name}.{key}", member)


def describe(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif inspect.isclass(value) and not issubclass(value, BaseException):
        for key in ATTRIBUTES.get(value.__name__, "").split():
            is_assigned = re.search(rf"^ +(self\.)?{key}(:| =) ", inspect.getsource(value), re.M)
            if is_assigned or isinstance(getattr(value, key, None), property):
                yield f"{name}.{key}"
        is_probe = hasattr(value, "plan")
        # The front ends' classes inherit their options, which the tests of the configs check.
        if value.__name__ not in HANDED_OUT and not (is_probe and ".callbacks." in name):
            yield from parameters(name, value)
        if not is_probe or value.__name__ in ("Probe", "Attachable"):
            yield from members(name, value)


def flags():
    actions = cli.make_parser()._actions
    commands = next(each for each in actions if isinstance(each, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            yield from (f"$ layerscope {command} {flag}" for flag in action.option_strings)


def public_api():
    lines = list(flags())
    for module in map(import_module, MODULES):
        for name in module.__all__:
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    for kind in filter(dataclasses.is_dataclass, vars(records).values()):
        if kind.__module__ == records.__name__:
            lines += describe(f"layerscope.records.{kind.__name__}", kind)
    return sorted(lines)


def test_the_public_api_is_the_pinned_one():
    pinned = (Path(__file__).parent / "data" / "public-api.txt").read_text().splitlines()
    today = public_api()
    assert sorted(set(pinned) - set(today)) == [], "these would break users' programs"
    assert sorted(set(today) - set(pinned)) == [], "pin these, if they are meant to be public"


if __name__ == "__main__":
    print("\n".join(public_api()))
