"""What DeepSpeed trains, and in which set-ups."""

import torch
from torch import nn

STEPS, WINDOW, BATCH, RATE = 50, 2, 8, 1e-2

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 10}}
OVERFLOWING = {"fp16": {"enabled": True, "initial_scale_power": 20}}


def zero(stage):
    """The usual buckets would take gigabytes."""
    sizes = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    return {"zero_optimization": {"stage": stage, **sizes}}


SET_UPS = {
    "zero0-fp32": zero(0),
    "zero0-bf16": zero(0) | BF16,
    "zero0-fp16": zero(0) | FP16,
    "zero1-bf16": zero(1) | BF16,
    "zero2-fp32": zero(2),
    "zero2-fp16": zero(2) | FP16,
    "zero2-overflowing": zero(2) | OVERFLOWING,
    "zero2-autocast": zero(2) | {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    "zero3-bf16": zero(3) | BF16,
    "zero3-fp16": zero(3) | FP16,
}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.squash, self.head = nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2)

    def forward(self, x, labels):
        guess = self.head(self.squash(self.hidden(x)))
        return {"loss": (guess.float() - labels.float()).square().mean()}


def samples():
    """Noisy enough that the ranks' gradients differ clearly from their mean."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(2 * STEPS * WINDOW * BATCH, 6, generator=generator)
    return x, x[:, :2] * x[:, 2:4].cos() + 0.3 * torch.randn(len(x), 2, generator=generator)
