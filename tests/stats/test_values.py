"""Bad input."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from layerscope import summarize, summarize_many
from layerscope.stats import start_summaries


@pytest.mark.parametrize("bins", [0, 513, -1, 2.0, True, "64", None])
def test_wrong_bins(bins):
    with pytest.raises((TypeError, ValueError), match="bins must be an integer from 1 to 512"):
        summarize(torch.ones(2), bins)


@pytest.mark.parametrize("value", [None, "text", 1.5, np.ones(2), [torch.ones(2), None], {}])
def test_what_is_not_a_tensor_is_named_by_its_key(value):
    with pytest.raises(TypeError, match="'bias' must be a tensor"):
        summarize_many({"weight": torch.ones(2), "bias": value})


def test_what_is_not_a_mapping():
    with pytest.raises(TypeError, match=r"dict\(model.named_parameters\(\)\).*generator"):
        summarize_many(torch.nn.Linear(2, 2).named_parameters())


def test_an_unknown_scale():
    with pytest.raises(ValueError, match="scale must be one of linear, log"):
        start_summaries({}, 4, "ln")


def test_a_meta_tensor():
    with pytest.raises(ValueError, match="'w' is on the meta device"):
        summarize_many({"w": torch.ones(2, device="meta")})


def test_a_lazy_parameter():
    with pytest.raises(ValueError, match="uninitialized parameter"):
        summarize(torch.nn.LazyLinear(2).weight)


def test_a_dtensor_is_refused_and_both_remedies_work():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        sharded = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
        with pytest.raises(TypeError, match=r"DTensor.*full_tensor\(\).*to_local\(\)"):
            summarize(sharded)
        assert summarize(sharded.to_local()).mean == summarize(sharded.full_tensor()).mean == 1.5
    finally:
        dist.destroy_process_group()
