"""What `Diagnostics` adds to a training step of a ResNet-18."""

import copy
import time
from statistics import median

import torch
from torch import nn

import layerscope
from benchmarks.timing import report
from layerscope.probes import Diagnostics

_NEVER = 10**9


class _Block(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1, self.bn1 = (
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        self.relu, self.downsample = nn.ReLU(inplace=True), None
        if stride > 1:
            shortcut = nn.Conv2d(before, after, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(after))

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


def resnet18():
    layers = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]
    layers.append(nn.MaxPool2d(3, 2, 1))
    for before, after in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [_Block(before, after, after // before), _Block(after, after, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


def measure(rounds=15, size=8):
    """The variants take turns, and each round's CPU times are compared within the round."""
    first, inputs, labels = resnet18(), torch.randn(size, 3, 224, 224), torch.arange(size)
    variants = {
        "bare": None,
        "a step that is not sampled": Diagnostics(every_n_steps=_NEVER, ignore="memory_leak"),
        "a step traced with trace_non_finite": Diagnostics(
            every_n_steps=_NEVER, trace_non_finite=True
        ),
        "a sampled step": Diagnostics(every_n_steps=1, ignore="memory_leak"),
    }
    runs, times = {}, {label: [] for label in variants}
    for label, probe in variants.items():
        model = copy.deepcopy(first)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
        runs[label] = model, optimizer, probe and layerscope.watch(model, optimizer, [probe], [])
    for _ in range(rounds + 2):
        for label, (model, optimizer, monitor) in runs.items():
            start = time.process_time()
            loss = nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if monitor:
                monitor.step(loss)
            times[label].append(time.process_time() - start)
    bare = times.pop("bare")[2:]
    report(f"ResNet-18, {size} images of 224 x 224: a bare step", 1000 * median(bare), "ms")
    for label, seconds in times.items():
        runs[label][2].close()
        added = 100 * (
            median(ours / base for ours, base in zip(seconds[2:], bare, strict=True)) - 1
        )
        report(f"added to {label}", added, "%", at_most=5 if "trace" in label else None)
