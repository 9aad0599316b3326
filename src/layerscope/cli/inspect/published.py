"""Weights that were published for a Transformers model, under names that it has since changed."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor, nn


def translated(model: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """`stored` under the model's present names; None unless Transformers can say what those are.

    Only `from_pretrained` knows which keys were renamed, fused or dropped. Given a state dict and
    no name, it reads no file and makes no request.
    """
    kind: Any = type(model)
    if not any(base.__name__ == "PreTrainedModel" for base in kind.__mro__):
        return None
    from transformers.utils import logging

    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # what does not fit is reported by the caller
    logging.disable_progress_bar()
    try:
        twin, report = kind.from_pretrained(
            None, config=deepcopy(model.config), state_dict=dict(stored), output_loading_info=True
        )
    except Exception:  # such as a wrong shape, which the caller names
        return None
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()
    known = {k: v for k, v in twin.state_dict().items() if k not in report["missing_keys"]}
    extra = {key: stored.get(key, Tensor()) for key in report["unexpected_keys"]}
    return known | extra if known else None
