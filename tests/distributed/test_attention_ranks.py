"""Attention, routers and blocks are measured over the batches of all ranks."""

from pathlib import Path

import pytest
import torch

from tests.support.two_ranks import launch


def test_two_ranks_give_the_numbers_of_the_whole_batch(tmp_path):
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("attention_ranks.py")
    launch(tmp_path, "-m", "torch.distributed.run", "--nproc-per-node=2", *local, script)
    for found, truth in torch.load(tmp_path / "found.pt"):
        assert found == pytest.approx(truth, 1e-5)
