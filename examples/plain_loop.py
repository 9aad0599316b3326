"""Train a CNN on handwritten digits in a loop of your own."""

import argparse

import torch
from digits import DigitNet, loaders

import layerscope
from layerscope import probes, sinks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    train, valid = loaders()
    model = DigitNet()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

    chosen = probes.defaults(every_n_steps=10, erf=True)
    with layerscope.watch(model, optimizer, chosen, [sinks.TensorBoard("runs/plain")]) as monitor:
        for epoch in range(epochs):
            model.train()
            for images, labels in train:
                loss = torch.nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                monitor.step(loss)

            model.eval()
            with torch.no_grad():
                hits = torch.cat([model(images).argmax(1) == labels for images, labels in valid])
            accuracy = hits.float().mean()
            monitor.log("accuracy", accuracy, scope="epoch", split="valid")
            monitor.epoch()
            print(f"epoch {epoch + 1}: accuracy {accuracy:.3f}")
    print("Open the result with: tensorboard --logdir runs/plain")


if __name__ == "__main__":
    main()
