"""The main job, in an environment that has one framework and neither W&B nor Numba."""

import sys
import warnings
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerscope

FRAMEWORK = sys.argv[1]
model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
optimizer, criterion = torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss()
loader = DataLoader(TensorDataset(torch.randn(64, 1, 8, 8), torch.randint(10, (64,))), 16)


def callbacks(front):
    """Through the Hydra group, where Hydra is installed."""
    if not find_spec("hydra"):
        return [*front.defaults(erf=True), front.Report(path="run")]
    import hydra

    with hydra.initialize(config_path=None, version_base="1.3"):
        toggles = ["+layerscope=[default,erf,report]", "callbacks.report.path=run"]
        config = hydra.compose(overrides=toggles)
    return [hydra.utils.instantiate(entry) for entry in config.callbacks.values()]


def with_ignite():
    from ignite.engine import create_supervised_trainer
    from ignite.handlers import TensorboardLogger

    from layerscope.callbacks import ignite

    trainer = create_supervised_trainer(model, optimizer, criterion)
    with TensorboardLogger("logs") as logger:
        ignite.attach(trainer, model, optimizer, callbacks(ignite), logger)
        trainer.run(loader)


def with_lightning():
    from layerscope.callbacks import lightning

    pl = import_module(FRAMEWORK)

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return criterion(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    logger = pl.loggers.TensorBoardLogger("logs", name="", version="")
    trainer = pl.Trainer(callbacks=callbacks(lightning), logger=logger, max_epochs=1)
    trainer.fit(Classifier(), loader)


def assert_names_its_extra(extra, use):
    try:
        use()
    except ModuleNotFoundError as error:
        message = str(error)
    else:
        message = "no error"
    assert f"layerscope[{extra}]" in message, message


warnings.simplefilter("error", layerscope.LayerscopeWarning)
assert "site-packages" in layerscope.__file__
assert (files("layerscope") / "py.typed").is_file()
assert not find_spec("wandb")
assert not find_spec("numba")
assert_names_its_extra("wandb", lambda: layerscope.sinks.WandB())
if FRAMEWORK == "ignite":
    with_ignite()
    assert_names_its_extra("lightning", lambda: import_module("layerscope.callbacks.lightning"))
else:
    assert bool(find_spec("lightning")) == (FRAMEWORK == "lightning.pytorch")
    with_lightning()
    assert_names_its_extra("ignite", lambda: import_module("layerscope.callbacks.ignite"))

tags = EventAccumulator("logs").Reload().Tags()
assert any(tag.startswith("gradients/") for tag in tags["histograms"])
assert {"erf/initial", "erf/trained"} <= set(tags["images"])
assert "memory/rss" in tags["scalars"]
assert tags["graph"]
assert layerscope.load_run("run").scalars("gradient_norm/total")[0][1] > 0
assert Path("run/report.html").is_file()
