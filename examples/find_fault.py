"""Plant a fault that the accuracy hides, and let Diagnostics name it."""

import textwrap
import warnings

import torch
from digits import DigitNet, loaders
from torch import nn

import layerscope
from layerscope.probes import Diagnostics


def main() -> None:
    warnings.simplefilter("ignore", layerscope.LayerscopeWarning)  # findings are printed below
    torch.manual_seed(0)
    train, valid = loaders()
    model = DigitNet()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model.head = nn.Linear(32, 10)  # the fault: the optimizer still holds the old head

    diagnostics = Diagnostics(every_n_steps=10)
    with layerscope.watch(model, optimizer, [diagnostics], sinks=[]) as monitor:
        for _ in range(6):
            for images, labels in train:
                loss = nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                monitor.step(loss)

    model.eval()
    with torch.no_grad():
        hits = torch.cat([model(images).argmax(1) == labels for images, labels in valid])
    print(f"Accuracy: {hits.float().mean():.1%}")
    for finding in diagnostics.findings:
        print(textwrap.fill(str(finding), 90))


if __name__ == "__main__":
    main()
