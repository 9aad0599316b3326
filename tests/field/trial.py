"""One run of one program, in a process of its own, bare or with layerscope's one line.

    python -m tests.field.trial trl_trainers.sft bare

It leaves `rank-<n>.json` in the working folder. The true losses and norms come from the bare run,
so layerscope has no part in them.
"""

import hashlib
import json
import math
import os
import random
import sys
import time
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


class Trial:
    """What a program gets, and where it leaves what its library has reported.

    Attributes:
        watched: Whether to add the one line.
        losses: Each step's loss.
        losses_by_optimizer: Where optimizers follow losses of their own, each one's steps.
        norms: In a bare run, the float64 norm of each update's gradients, before clipping.
    """

    def __init__(self, watched):
        self.watched = watched
        self.losses, self.losses_by_optimizer, self.norms = [], [], []
        self._started = self._seconds = 0.0

    @contextmanager
    def training(self, parameters, after_update=None):
        """Time the block. If the run is bare, also read the gradients of each update.

        They are read as the last `backward()` before the update left them. No program changes
        them after that, except by clipping.

        Args:
            parameters: A function that gives the parameters of the model that is watched, since
                some libraries build or copy it only once they train.
            after_update: Called with each optimizer that has updated those, in a bare run.
        """
        backward, norms = torch.Tensor.backward, {}

        def backward_and_read(*args, **kwargs):
            backward(*args, **kwargs)
            with self._off_the_clock():
                norms.clear()
                for parameter in parameters():
                    if parameter.grad is not None:
                        norms[parameter] = _whole(parameter.grad).double().norm().item()

        def updated(optimizer, args, kwargs):
            with self._off_the_clock():
                held = [p for group in optimizer.param_groups for p in group["params"]]
                if used := [norms[p] for p in held if p in norms]:
                    self.norms.append(math.hypot(*used))
                    if after_update:
                        after_update(optimizer)

        with ExitStack() as stack:
            if not self.watched:
                stack.enter_context(mock.patch("torch.Tensor.backward", backward_and_read))
                stack.enter_context(register_optimizer_step_post_hook(updated))
            self.restart_clock()
            yield
            self._seconds = time.process_time() - self._started
        self._bits = bits_of(parameters())

    def restart_clock(self):
        """A program that compiles calls this after its first step."""
        self._started = time.process_time()

    def save(self):
        found = {
            "bits": self._bits,
            "losses": self.losses,
            "losses_by_optimizer": self.losses_by_optimizer,
            "norms": self.norms,
            "cpu_seconds": self._seconds,
        }
        Path(f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(found))

    @contextmanager
    def _off_the_clock(self):
        before = time.process_time()
        try:
            yield
        finally:
            self._started += time.process_time() - before


def bits_of(parameters):
    """Digests of the weights, and of the state in which training left each random generator."""
    weights = (_whole(p).flatten().view(torch.uint8).numpy().tobytes() for p in parameters)
    parts = {
        "weights": b"".join(weights),
        "torch's generator": torch.get_rng_state().numpy().tobytes(),
        "NumPy's generator": repr([np.asarray(x).tolist() for x in np.random.get_state()]).encode(),
        "Python's generator": repr(random.getstate()).encode(),
    }
    assert parts["weights"]
    return {name: hashlib.sha256(data).hexdigest() for name, data in parts.items()}


def seed_everything():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def _whole(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


if __name__ == "__main__":
    name, mode = sys.argv[1:]
    module, function = name.split(".")
    program = getattr(import_module(f"tests.field.programs.{module}"), function)
    trial = Trial(watched={"bare": False, "watched": True}[mode])
    seed_everything()
    program(trial)
    trial.save()
