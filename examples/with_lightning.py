"""Train a CNN on handwritten digits with Lightning. This is `make demo`."""

import argparse
import shlex
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from digits import DigitNet, loaders
from lightning.pytorch.loggers import TensorBoardLogger

from layerscope.callbacks.lightning import Report, RunInfo, Samples, defaults


class Classifier(pl.LightningModule):
    def __init__(self, lr: float = 0.003) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = DigitNet()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss/train", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        logits = self(batch[0])
        self.log("loss/valid", torch.nn.functional.cross_entropy(logits, batch[1]))
        self.log("accuracy/valid", (logits.argmax(1) == batch[1]).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["lr"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    epochs = parser.parse_args().epochs

    pl.seed_everything(0)
    logger = TensorBoardLogger("runs", name="lightning", default_hp_metric=False)
    trainer = pl.Trainer(
        callbacks=[*defaults(every_n_steps=10, erf=True), Samples(), RunInfo(), Report()],
        logger=logger,
        max_epochs=epochs,
        log_every_n_steps=10,
        devices=1,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(), *loaders())

    folder = Path(logger.log_dir).resolve()
    tensorboard = Path(sys.executable).with_name("tensorboard")
    print(f"\nOpen TensorBoard with:\n  {shlex.join([str(tensorboard), '--logdir', str(folder)])}")
    print(f"Or open the report in a browser:\n  {folder / 'layerscope' / 'report.html'}")


if __name__ == "__main__":
    main()
