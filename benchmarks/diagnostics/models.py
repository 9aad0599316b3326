"""Four tiny classifiers of 8 x 8 digits. Each has a `slot` in its middle to plant a fault in."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 32


class Classifier(nn.Module):
    """`first` is its first layer, `before_slot` the last before the slot, `gated` one that feeds
    the activation function, and `hidden` a weight matrix in its middle."""

    first: str
    before_slot: str
    gated: str
    hidden: str

    def new_layer(self) -> nn.Module:
        """One that fits in the slot."""
        return nn.Linear(WIDTH, WIDTH)


class MLP(Classifier):
    first, before_slot, gated, hidden = "fc1", "fc1", "fc2", "fc2"

    def __init__(self, activation=functional.relu):
        super().__init__()
        self.activation = activation
        self.fc1, self.slot = nn.Linear(64, WIDTH), nn.Identity()
        self.fc2, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 10)

    def forward(self, x):
        x = self.slot(self.activation(self.fc1(x)))
        return self.head(self.activation(self.fc2(x)))


class CNN(Classifier):
    first, before_slot, gated, hidden = "conv1", "bn1", "bn2", "conv2"

    def __init__(self, activation=None):
        super().__init__()
        self.activation = activation or nn.ReLU(inplace=True)
        self.conv1, self.bn1 = nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8)
        self.slot = nn.Identity()
        self.conv2, self.bn2 = nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16)
        self.head = nn.Linear(64, 10)

    def new_layer(self):
        return nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        x = self.slot(self.activation(self.bn1(self.conv1(x.view(-1, 1, 8, 8)))))
        return self.head(self.activation(self.bn2(self.conv2(x))).flatten(1))


class Transformer(Classifier):
    first, before_slot, gated, hidden = "embed", "embed", "blocks.1.linear1", "blocks.0.linear2"

    def __init__(self, activation=functional.gelu, norm_first=False):
        super().__init__()
        self.embed, self.slot = nn.Linear(16, WIDTH), nn.Identity()
        self.position = nn.Embedding(4, WIDTH)
        options = {"batch_first": True, "norm_first": norm_first}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 48, 0.0, activation, **options) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x):
        x = self.slot(self.embed(x.view(-1, 4, 16))) + self.position(torch.arange(4))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


class LSTM(Classifier):
    first, before_slot, gated, hidden = "embed", "embed", "fc", "lstm"

    def __init__(self, activation=functional.relu):
        super().__init__()
        self.activation = activation
        self.embed, self.slot = nn.Linear(16, WIDTH), nn.Identity()
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.fc, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 10)

    def forward(self, x):
        x = self.slot(self.embed(x.view(-1, 4, 16)))
        with torch.autocast("cpu", enabled=False):  # not every CPU has a half-precision LSTM
            states, _ = self.lstm(x.float())
        return self.head(self.activation(self.fc(states[:, -1])))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


ARCHITECTURES = {"MLP": MLP, "CNN": CNN, "transformer": Transformer, "LSTM": LSTM}
