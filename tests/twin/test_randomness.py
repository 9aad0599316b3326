"""A twin and a read of the user's data leave the global generators to training and its threads."""

import random
import threading
from random import random as imported_by_name

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from layerscope import effective_receptive_field

DRAWS = {
    "python": lambda: random.random(),
    "numpy": lambda: np.random.random(),
    "torch": lambda: torch.rand(()).item(),
}
IMAGES = torch.ones(2, 1, 5, 5)


def seed():
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(5)


def draw_all():
    return [draw() for draw in DRAWS.values()]


class Loader:
    """A thread that draws whenever the model or the dataset lets it, so that no timing matters."""

    drawn = None

    @classmethod
    def takes_a_turn(cls):
        thread = threading.Thread(target=lambda: cls.drawn.append(draw_all()))
        thread.start()
        thread.join()


class Noisy(nn.Conv2d):
    def forward(self, x):
        Loader.takes_a_turn()
        x = F.dropout(x + torch.randn_like(x), training=True)[torch.randperm(len(x))]
        x = x + torch.poisson(x.detach().abs()) + torch.randint(3, ()) + sum(draw_all())
        Loader.takes_a_turn()
        return super().forward(x + imported_by_name())


class Augmented(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        Loader.takes_a_turn()
        return IMAGES[index] + sum(draw_all())


@pytest.mark.parametrize("data", [IMAGES, Augmented()], ids=["batch", "dataset"])
def test_a_loader_thread_gets_the_numbers_of_its_seed(data):
    model, Loader.drawn = Noisy(1, 1, 3), []
    seed()
    assert effective_receptive_field(model, data).support == (3, 3)
    found = [*Loader.drawn, draw_all()]
    seed()
    assert len(found) > 4
    assert found == [draw_all() for _ in found]
    assert type(random) is type(np.random) is type(threading)


class Reseeds(nn.Conv2d):
    def forward(self, x):
        for function in (random.seed, np.random.seed, torch.manual_seed):
            function(1)
        return super().forward(x + sum(draw_all()))


class ImportsByName(Augmented):
    def __getitem__(self, index):
        return IMAGES[index] + imported_by_name()


def test_seeding_in_forward_and_a_datasets_imported_function_leave_no_trace():
    model = Reseeds(1, 1, 3)
    seed()
    expected = [draw_all(), draw_all()]
    seed()
    first = draw_all()
    effective_receptive_field(model, ImportsByName())
    assert [first, draw_all()] == expected
