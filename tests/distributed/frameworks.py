"""Trains on two ranks with the launcher named on the command line, into `logs`."""

import socket
import sys
import warnings

import ignite.distributed as idist
import lightning.pytorch as pl
import torch
from ignite.engine import Engine
from ignite.handlers import TensorboardLogger
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader

from layerscope import LayerscopeWarning
from layerscope.callbacks import ignite, lightning
from tests.support.loops import QUIET
from tests.support.two_ranks import WINDOW, batches, loss_of, network, sgd

warnings.simplefilter("error", LayerscopeWarning)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, index):
        loss = loss_of(self.net, batch)
        self.log("train_loss", loss)
        return loss

    def train_dataloader(self):
        return DataLoader(batches(self.global_rank), None)

    def configure_optimizers(self):
        return sgd(self)


class CpuFSDP(FSDPStrategy):
    """Lightning's own strategy insists on a GPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


def with_lightning(strategy):
    pl.Trainer(
        strategy=CpuFSDP() if strategy == "fsdp" else strategy,
        devices=2,
        use_distributed_sampler=False,
        accumulate_grad_batches=WINDOW,
        max_epochs=1,
        logger=TensorBoardLogger("logs"),
        callbacks=[*lightning.defaults(2), lightning.Report()],
        **QUIET,
    ).fit(Module())


def with_ignite(rank):
    model = idist.auto_model(network())
    optimizer = sgd(model)

    def step(engine, batch):
        (loss_of(model, batch) / WINDOW).backward()
        if engine.state.iteration % WINDOW == 0:
            optimizer.step()
            optimizer.zero_grad()

    engine = Engine(step)
    logger = TensorboardLogger("logs") if rank == 0 else None
    with ignite.attach(engine, model, optimizer, [*ignite.defaults(2), ignite.Report()], logger):
        engine.run(batches(rank))


if __name__ == "__main__":
    if sys.argv[1] == "idist":
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        with idist.Parallel("gloo", nproc_per_node=2, master_port=port) as parallel:
            parallel.run(with_ignite)
    else:
        with_lightning(sys.argv[1])
