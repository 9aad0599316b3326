"""scikit-learn's handwritten digits and a small CNN, shared by the examples."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loaders(batch_size: int = 32) -> tuple[DataLoader, DataLoader]:
    """Training and validation data. The 8×8 scans are enlarged, to give the ERF some room."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    images = nn.functional.interpolate(images, size=24, mode="bilinear")
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    train, valid = (TensorDataset(images[part], labels[part]) for part in order.split(1440))
    return DataLoader(train, batch_size, shuffle=True), DataLoader(valid, 128)


class DigitNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = block(1, 16)
        self.body = nn.Sequential(block(16, 32, stride=2), block(32, 32), block(32, 32))
        self.head = nn.Linear(32, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.stem(images)).mean(dim=(2, 3)))


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layers = nn.Sequential()
    layers.add_module("conv", nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False))
    layers.add_module("norm", nn.BatchNorm2d(outputs))
    layers.add_module("relu", nn.ReLU())
    return layers
