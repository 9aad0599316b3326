"""`ModelGraph`: the model's graph and its layer table."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from layerscope.context.target import Target
from layerscope.graph import Tracer, layer_table, reason_of
from layerscope.graph.tracing import MAX_OPERATIONS
from layerscope.graph.tree import module_tree
from layerscope.hooks.example import Example
from layerscope.probes.base import Probe
from layerscope.records import Record


@dataclass(kw_only=True, eq=False)
class ModelGraph(Probe):
    """Writes the model's graph, traced on the first batch, and a table of its layers."""

    depth: int | None = None
    backward: bool = False
    max_operations: int = MAX_OPERATIONS

    kind: ClassVar[str] = "graph"
    needs_example: ClassVar[bool] = True
    every_rank: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tracer()

    def see_example(self, target: Target, example: Example) -> Iterable[Record]:
        if target.sharded:
            graph = module_tree(target.model, "the model is sharded over ranks", self.depth)
        elif example.forward is None:
            graph = module_tree(target.model, "no call of the model was seen", self.depth)
        else:
            graph = self._tracer().trace(
                target.model, example.args, example.kwargs, forward=example.forward
            )
        if (reason := reason_of(graph)) is not None:
            self.tell(target, f"the graph shows only the module tree: {reason}")
        return [
            replace(graph, prefix=self.prefix),
            layer_table(graph, self.tag("model", "summary")),
        ]

    def _tracer(self) -> Tracer:
        return Tracer(
            depth=self.depth,
            backward=self.backward,
            max_operations=self.max_operations,
            strict=self.strict,
        )
