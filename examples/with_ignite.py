"""Train a CNN on handwritten digits with Ignite."""

import argparse

import torch
from digits import DigitNet, loaders
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import TensorboardLogger
from ignite.metrics import Accuracy

from layerscope.callbacks.ignite import attach, defaults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    train, valid = loaders()
    model = DigitNet()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    trainer = create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate() -> None:
        accuracy = evaluator.run(valid).metrics["accuracy"]
        print(f"epoch {trainer.state.epoch}: accuracy {accuracy:.3f}")

    with (
        TensorboardLogger("runs/ignite") as logger,
        attach(trainer, model, optimizer, defaults(every_n_steps=10, erf=True), logger=logger),
    ):
        trainer.run(train, max_epochs=epochs)
    print("Open the result with: tensorboard --logdir runs/ignite")


if __name__ == "__main__":
    main()
