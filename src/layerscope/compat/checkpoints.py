"""Keeping layerscope's operations out of a selective activation checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.utils import _python_dispatch, checkpoint


@contextmanager
def outside_selective_checkpoint() -> Iterator[None]:
    """Such a checkpoint numbers the operations that it sees, and finds saved results by number.

    One more in the first run than in the rerun would hand the model a wrong tensor.
    """
    saving = checkpoint._CachingTorchDispatchMode
    active = _python_dispatch._get_current_dispatch_mode_stack
    with ExitStack() as stack:
        while any(isinstance(mode, saving) for mode in active()):
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        yield
