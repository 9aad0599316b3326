"""The change to a large table of which a step moves only a few rows. A fixed sample misses them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerscope.compat.autograd import sparse_parts
from layerscope.hooks.names import named_modules
from layerscope.stats import OnDevice
from layerscope.stats.samples import positions

_MOST_VALUES = 2**18  # that are compared whole
_LARGE, _TALL = 2**20, 32  # values; rows for each column


def tables_among(weights: Mapping[str, Tensor], model: nn.Module) -> list[str]:
    """Embeddings, and large tall matrices, which a model may index by itself."""
    matrices = {n: w for n, w in weights.items() if w.ndim == 2 and w.is_contiguous()}
    owners = named_modules(model) if matrices else {}
    return [
        name
        for name, weight in matrices.items()
        if isinstance(owners.get(name.rpartition(".")[0]), nn.Embedding | nn.EmbeddingBag)
        or (weight.numel() >= _LARGE and len(weight) >= _TALL * weight.shape[1])
    ]


class MovedRows:
    """Compares the rows with the largest gradients whole, and leaves the others to the sample."""

    @torch.no_grad()
    def __init__(self, table: Tensor, gradient: Tensor) -> None:
        most = min(len(table), max(_MOST_VALUES // table.shape[1], 1))
        if gradient.is_sparse:
            self._rows = sparse_parts(gradient)[0][0, :most].clone()
        else:
            self._rows = torch.linalg.vector_norm(gradient, dim=1).topk(most, sorted=False).indices
        self._table, self._before = table, table.index_select(0, self._rows)
        self._shape = table.shape
        self._numbers = OnDevice(self._rows)
        self._changes: OnDevice | None = None

    @torch.no_grad()
    def compare(self) -> None:
        wide = torch.promote_types(self._table.dtype, torch.float32)
        change = self._table.index_select(0, self._rows).to(wide) - self._before
        self._changes = OnDevice(torch.linalg.vector_norm(change, dim=1))

    def squared_change(self, before: Any, after: Any) -> float:
        """Of the whole table, given its fixed sample."""
        assert self._changes is not None
        rows, firsts = np.unique(self._numbers.numpy(), return_index=True)
        exact = np.square(self._changes.numpy()[firsts], dtype=np.float64).sum()
        height, width = self._shape
        is_other = ~np.isin(positions(height * width, len(before)) // width, rows)
        others = np.square(np.abs(after - before.astype(np.result_type(before, float)))[is_other])
        return float(exact + (others.mean() * (height - len(rows)) * width if others.size else 0.0))
