"""A tiny model with a loop, for tests that log by hand."""

import torch
from torch import nn

import layerscope
from tests.support.memory_sink import MemorySink


class Loop:
    """Four batches of 3, 3, 3 and 1 examples an epoch."""

    def __init__(self):
        self.model = nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.data = [(x, x.sum(1, keepdim=True)) for x in torch.randn(10, 2).split(3)]
        self.sink = MemorySink()

    def watch(self, *sinks, probes=(), **options):
        options.setdefault("optimizer", self.optimizer)
        return layerscope.watch(self.model, probes=probes, sinks=[self.sink, *sinks], **options)

    def train(self, batch, update=True):
        loss = nn.functional.mse_loss(self.model(batch[0]), batch[1])
        loss.backward()
        if update:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss

    def points(self, tag):
        """The tag's (axis, x, value) triples, in the order written."""
        return [
            (frame.axis.name if frame.axis else "step", frame.x, record.value)
            for frame in self.sink.frames
            for record in frame.records
            if record.tag == tag
        ]
