"""A healthy fine-tuning of a real pretrained encoder. It downloads the model, about 90 MB."""

import inspect
import math
from collections import deque
from importlib import import_module
from statistics import mean

import torch

from benchmarks.diagnostics.training import Run, cross_entropy, diagnose
from benchmarks.timing import report

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TOPICS = ("os", "math", "statistics", "logging")
_BATCH, _TOKENS, _WARM_UP = 8, 16, 20


def _sentences():
    """The first line of each docstring in four modules of the standard library, and its module."""
    return [
        (text.splitlines()[0], label)
        for label, topic in enumerate(_TOPICS)
        for _, function in inspect.getmembers(import_module(topic), inspect.isroutine)
        if (text := inspect.getdoc(function))
    ]


def fine_tuning(steps, losses):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(_TOPICS))
    texts, labels = zip(*_sentences(), strict=True)
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        list(texts), truncation=True, padding="max_length", max_length=_TOKENS, return_tensors="pt"
    )["input_ids"]

    def batch(step):
        chosen = torch.randint(len(labels), (_BATCH,))
        return tokens[chosen], torch.tensor(labels)[chosen]

    def loss(output, labels, step):
        value = cross_entropy(output.logits, labels, step)
        losses.append(value.item())
        return value

    def schedule(step):
        return min(step / _WARM_UP, 1 - step / steps)

    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    return Run(model.train(), [optimizer], schedule, batch, loss, clip=1.0)


def evaluate(seeds, every_n_steps, steps):
    alarmed = 0
    for seed in seeds:
        losses = deque(maxlen=20)
        _, findings = diagnose(
            lambda kept=losses: fine_tuning(steps, kept), seed, every_n_steps, steps
        )
        alarmed += bool(findings)
        print(f"seed {seed}: loss {mean(losses):.2f}; guessing gives {math.log(len(_TOPICS)):.2f}")
        for finding in findings:
            print(f"ALARM   {finding}", flush=True)
    report(f"fine-tuning runs with a finding, of {len(seeds)}", alarmed, "", at_most=0)
