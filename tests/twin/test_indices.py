"""No index out of range reaches a kernel, since on CUDA that would end the process."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from layerscope import effective_receptive_field
from layerscope.twin.twins import Twins
from tests.support.graphs import Function
from tests.support.twins import outside

IMAGES = torch.randn(8, 1, 6, 6)
USES = {
    "getitem": lambda x, i: x[i],
    "behind a mask": lambda x, i: x.expand(2, 2, 3, 3)[torch.ones(2, 2).bool(), :, i[:1]],
    "setitem": lambda x, i: x.clone().__setitem__((slice(None), i), 0.0),
    "index_select": lambda x, i: x.index_select(-1, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter_reduce(1, i[None], x, "sum"),
    "take": lambda x, i: x[0].take(i),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "cross_entropy": lambda x, i: F.cross_entropy(x, F.pad(i, (0, 1), value=-100)),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_twin_stops_an_index_out_of_range_and_no_other(use):
    with Twins(nn.Identity()).make():
        use(torch.ones(3, 3), torch.tensor([2, 0]))
        with pytest.raises(IndexError, match="an index is out of range for the size 3 in"):
            use(torch.ones(3, 3), torch.tensor([3, 0]))


@pytest.mark.parametrize(
    ("other", "is_cut"),
    [
        (torch.arange(8).flip(0), False),  # mixup's partners
        (torch.arange(16).view(2, 8) % 8, False),  # a graph's edges
        (torch.tensor([[7.0, 0, 0, 4, 4]] * 3), False),  # boxes, each with its image's number
        (list(range(8)), False),
        (object(), False),
        (torch.rand(8), True),  # a diffusion model's times
        (torch.ones(8, 1, 6, 6).long(), True),  # a mask
        (0.5, True),
    ],
)
def test_a_batch_is_cut_only_if_no_argument_can_point_into_it(other, is_cut):
    sizes = outside()
    model = Function(
        lambda m, x, _: sizes.seen.append(len(x)) or m.conv(x), conv=nn.Conv2d(1, 1, 3)
    )
    field = effective_receptive_field(model, IMAGES, input_fn=lambda x: (x, other), max_examples=4)
    assert (sizes.seen, field.examples) == (([2, 4], 4) if is_cut else ([8, 8], 8))


def test_a_model_that_holds_the_indices_itself_gets_the_whole_batch():
    model = Function(lambda m, x: m.conv(x[m.order]), conv=nn.Conv2d(1, 1, 3))
    model.order = torch.arange(8).flip(0)
    assert effective_receptive_field(model, IMAGES, max_examples=4).examples == 8
