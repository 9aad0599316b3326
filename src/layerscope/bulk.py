"""Making thousands of small immutable objects, a column at a time and not one by one."""

from collections import deque
from collections.abc import Collection, Iterable
from itertools import repeat
from typing import Any, TypeVar

T = TypeVar("T")


def instances(kind: type[T], first: Collection[Any], *others: Iterable[Any]) -> list[T]:
    """`list(map(kind, first, *others))` for a dataclass with slots and no `__post_init__`.

    A frozen class's `__init__` takes three times as long, because it looks each field up by name.
    """
    made = list(map(object.__new__, repeat(kind, len(first))))
    slots: Any = vars(kind)
    for name, column in zip(slots["__slots__"], (first, *others), strict=True):
        deque(map(slots[name].__set__, made, column), maxlen=0)
    return made


def tuples(kind: type[T], rows: Iterable[tuple[Any, ...]]) -> list[T]:
    """`[kind(*row) for row in rows]` for a `NamedTuple` and rows that give every field."""
    new: Any = tuple.__new__
    return list(map(new, repeat(kind), rows))
