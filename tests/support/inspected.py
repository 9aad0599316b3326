"""Models and loaders that the tests of `layerscope inspect` name on its command line."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SPEC = "tests.support.inspected"


def stack(depth=3, width=1):
    return nn.Sequential(*(nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(depth)))


def classifier(width=4):
    layers = [nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 2))


def mlp():
    return nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.Linear(4, 2))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 4)
        self.mix = nn.Conv1d(4, 4, 5, padding=2)
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids, mask=None):
        mixed = self.mix(self.embedding(ids).transpose(1, 2)).transpose(1, 2)
        return self.head(mixed if mask is None else mixed * mask[..., None])


def recurrent():
    return nn.GRU(4, 2)


def pair():
    return nn.ModuleDict({"generator": stack(2), "critic": classifier()})


def loader(count=12):
    return DataLoader(TensorDataset(torch.rand(count, 1, 9, 9), torch.zeros(count)), batch_size=2)


def broken_loader():
    yield torch.rand(1, 1, 9, 9)
    raise OSError("photo 7 is gone")
