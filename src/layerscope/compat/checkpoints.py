"""Keeping layerscope's operations out of a selective activation checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.utils import checkpoint


@contextmanager
def outside_selective_checkpoint() -> Iterator[None]:
    """Such a checkpoint numbers the operations that it sees, and finds saved results by number.

    One more in the first run than in the rerun would hand the model a wrong tensor.
    """
    modes, saving = torch.utils._python_dispatch, checkpoint._CachingTorchDispatchMode
    with ExitStack() as stack:
        while any(isinstance(mode, saving) for mode in modes._get_current_dispatch_mode_stack()):
            stack.enter_context(modes._pop_mode_temporarily())
        yield
