"""Running a model on one rank, and taking back what it installs in itself as it runs."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from layerscope.hooks.sandbox import undisturbed


@contextmanager
def contained(model: nn.Module, *, grad: bool = False) -> Iterator[None]:
    """`undisturbed`, which also restores each module's dicts and goes round DDP in submodules.

    Transformers installs hooks on its first pass and sets a flag. With the flag put back and the
    hooks left, it would install them twice. DDP's forward would wait for the other ranks.
    """
    tables = [
        (value, list(value.items()))
        for module in model.modules()
        for value in vars(module).values()
        if type(value) in (dict, OrderedDict)
    ]
    try:
        with undisturbed(model, grad=grad):
            for module in model.modules():
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    vars(module)["forward"] = module.module
            yield
    finally:
        for table, items in tables:
            if _identities(table.items()) != _identities(items):
                table.clear()
                table.update(items)


def _identities(items: Iterable[tuple[object, object]]) -> list[tuple[int, int]]:
    return [(id(key), id(value)) for key, value in items]
