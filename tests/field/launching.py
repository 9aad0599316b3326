"""Starting a program as its user would: in a new process, on one rank or two."""

import os
from unittest import mock

from tests.support.two_ranks import launch

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TWO_RANKS = (
    *("-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)


def run_module(folder, module, *arguments, on_two_ranks=False):
    """Returns what it wrote to stderr, which also stays in the folder."""
    folder.mkdir(exist_ok=True)
    with mock.patch.dict(os.environ, OFFLINE, HF_HOME=str(folder / "hugging-face")):
        done = launch(folder, *(TWO_RANKS if on_two_ranks else ()), "-m", module, *arguments)
    (folder / "stderr.txt").write_text(done.stderr)
    return done.stderr
