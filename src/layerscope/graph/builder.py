"""Collecting nodes under unique names, and edges without repeats."""

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor

from layerscope.masking import masked
from layerscope.records import Graph, Layer, Node

Shape = tuple[int, ...]
_LONGEST_TEXT = 300


class Builder:
    """A graph in the making."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.edges: dict[tuple[str, str], None] = {}
        self._uses: Counter[str] = Counter()

    def add(
        self,
        op: str,
        sources: Iterable[str] = (),
        *,
        name: str = "",
        scope: str = "",
        shapes: Iterable[Shape] = (),
        dtypes: Iterable[str] = (),
        attributes: Mapping[str, str] | None = None,
    ) -> str:
        """Add a node fed by `sources`. Returns its name: `name` or `op`, numbered if taken."""
        name = stem = name or op
        while name in self.nodes:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self.nodes[name] = Node(name, op, scope, (*shapes,), (*dtypes,), dict(attributes or {}))
        for source in sources:
            self.connect(source, name)
        return name

    def connect(self, source: str, consumer: str) -> None:
        if source != consumer:
            self.edges[source, consumer] = None

    def graph(self, layers: Iterable[Layer] = ()) -> Graph:
        return Graph(tuple(self.nodes.values()), tuple(self.edges), tuple(layers))


def shape_of(tensor: Tensor) -> Shape:
    """A tensor's sizes, with -1 for a ragged one."""
    if tensor.is_nested:
        return (tensor.size(0), *[-1] * (tensor.dim() - 1))
    return tuple(tensor.shape)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def shortened(text: str) -> str:
    """Text from the user's program, on one line of bounded length, with its secrets masked."""
    line = " ".join(masked(text).split())
    return line if len(line) <= _LONGEST_TEXT else f"{line[: _LONGEST_TEXT - 3]}..."
