"""Train a small denoiser on photographs, and watch its receptive field grow.

At first the network looks at a few pixels. To average the noise away it learns to look further.

    python examples/denoiser.py
    tensorboard --logdir runs/denoiser
"""

import argparse
from pathlib import Path

import torch
from skimage import data
from torch import nn

import layerscope
from layerscope import probes, sinks

PHOTOGRAPHS = (data.astronaut, data.chelsea, data.coffee, data.rocket)
SIDE = 40
NOISE = 0.5


class Denoiser(nn.Module):
    """Dilated residual convolutions: the field could span 33 pixels, but starts at 5."""

    def __init__(self, width=16, dilations=(1, 2, 4, 4, 2, 1)):
        super().__init__()
        self.first = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=d, dilation=d) for d in dilations
        )
        self.last = nn.Conv2d(width, 3, 3, padding=1)
        for parameter in self.blocks.parameters():  # each block starts as the identity
            nn.init.zeros_(parameter)

    def forward(self, noisy):
        features = self.first(noisy - 0.5)
        for block in self.blocks:
            features = features + block(features.relu())
        return self.last(features) + 0.5


def crops(photographs, count):
    """A batch of random crops, with and without noise."""
    clean = []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        top, left = (int(torch.randint(size - SIDE, ())) for size in photograph.shape[1:])
        clean.append(photograph[:, top : top + SIDE, left : left + SIDE])
    clean = torch.stack(clean)
    return {"noisy": clean + NOISE * torch.randn_like(clean), "clean": clean}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=80, help="steps in each epoch")
    parser.add_argument("--out", type=Path, default=Path("runs/denoiser"))
    arguments = parser.parse_args()

    torch.manual_seed(0)
    photographs = [torch.from_numpy(load()[::2, ::2]).movedim(2, 0) / 255 for load in PHOTOGRAPHS]
    fixed = crops(photographs, 32)
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def save_field(name, moment):
        field = layerscope.effective_receptive_field(model, fixed)
        field.save(arguments.out / f"erf-{name}.png", log_scale=True, title=moment)
        print(f"{moment}: sigma {field.sigma[0]:.2f} x {field.sigma[1]:.2f} pixels")

    save_field("initial", "Before training")
    watched = [
        probes.EffectiveReceptiveField(data=fixed, max_examples=32, log_scale=True),
        probes.Samples(data=fixed, max_examples=4),
    ]
    with layerscope.watch(model, optimizer, watched, sinks.TensorBoard(arguments.out)) as monitor:
        for epoch in range(arguments.epochs):
            for _ in range(arguments.steps):
                batch = crops(photographs, 8)
                loss = nn.functional.mse_loss(model(batch["noisy"]), batch["clean"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                monitor.step(loss)
            monitor.epoch()
            print(f"Epoch {epoch + 1}: loss {loss.item():.4f}")
    save_field("trained", f"After {arguments.epochs * arguments.steps} steps")
    print(f"See the rest with: tensorboard --logdir {arguments.out}")


if __name__ == "__main__":
    main()
