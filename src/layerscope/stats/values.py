"""What can be summarized, and how to walk it in pieces of bounded size."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import torch

Values: TypeAlias = "torch.Tensor | Sequence[Values]"
Scale: TypeAlias = Literal["linear", "log"]


def leaves(key: object, values: object) -> list[torch.Tensor]:
    if isinstance(values, torch.Tensor):
        if values.is_meta:
            raise ValueError(f"cannot summarize {key!r}: a tensor on the meta device has no values")
        return [values.detach()]
    if isinstance(values, list | tuple):
        return [leaf for item in values for leaf in leaves(key, item)]
    raise TypeError(f"{key!r} must be a tensor or a list of tensors, got {type(values).__name__}")
