"""What watching adds to a step, beside its peers: `python -m benchmarks.monitoring`.

Every contender has its own copy of the model, and they take turns in one process. A timed step
ends with a flush, and the clock is the process's CPU time, so writer threads count too.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch
import wandb
from ignite.engine import Engine, Events
from ignite.handlers.tensorboard_logger import (
    GradsHistHandler,
    TensorboardLogger,
    WeightsHistHandler,
)
from threadpoolctl import threadpool_limits
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import layerscope
from benchmarks.timing import interleaved, report
from layerscope import probes, sinks

Work = Callable[[], object]


def wide() -> nn.Module:
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))


def deep(pairs: int = 150) -> nn.Module:
    return nn.Sequential(*(m for _ in range(pairs) for m in (nn.Linear(32, 32), nn.LayerNorm(32))))


class Training:
    def __init__(self, make: Callable[[], nn.Module], device: str) -> None:
        torch.manual_seed(0)
        self.model = make().to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.inputs, self.targets = torch.randn(2, 8, self.model[0].in_features, device=device)

    def step(self, *_: object) -> None:
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(self.inputs), self.targets).backward()
        self.optimizer.step()


def ours(stack: ExitStack, training: Training, sink: object) -> Work:
    chosen = [probes.GradientHistograms(every_n_steps=1), probes.WeightStats(every_n_steps=1)]
    for probe in chosen:
        probe.strict = True
    monitor = layerscope.watch(training.model, training.optimizer, chosen, [sink])
    stack.enter_context(monitor)
    sent = sink._outbox.wait if isinstance(sink, sinks.WandB) else lambda: None  # by its thread
    return lambda: (training.step(), monitor.step(), monitor.flush(), sent())


def wandb_watch(run: "wandb.Run", training: Training) -> Work:
    run.watch(training.model, log="all", log_freq=1)
    return lambda: (training.step(), run.log({}))


def ignite_handlers(stack: ExitStack, training: Training, folder: Path) -> Work:
    logger = stack.enter_context(TensorboardLogger(folder.with_name("unused")))
    logger.writer.close()
    logger.writer = SummaryWriter(folder)  # Ignite would take tensorboardX's, where installed
    engine = Engine(training.step)
    for handler in (WeightsHistHandler, GradsHistHandler):
        logger.attach(engine, handler(training.model), Events.ITERATION_COMPLETED)
    return lambda: (engine.run([None]), logger.writer.flush())


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def sampled_step(folder: Path, device: str, rounds: int) -> None:
    cases = [("24 × Linear(1024, 1024)", wide, 15, None), ("600 small tensors", deep, 12, 5)]
    for label, make, target, wandb_target in cases:
        here = folder / make.__name__
        here.mkdir()
        with ExitStack() as stack:
            settings = wandb.Settings(silent=True, console="off")
            run = stack.enter_context(wandb.init(dir=here, settings=settings))
            # In a shared run, or with rows that wait, our logging would fall into another's turn.
            own = stack.enter_context(wandb.init(dir=here, settings=settings, reinit="create_new"))
            to_wandb = sinks.WandB(own, counter="free")
            work = {
                "plain": Training(make, device).step,
                "ours": ours(stack, Training(make, device), sinks.TensorBoard(here / "ours")),
                "ours into W&B": ours(stack, Training(make, device), to_wandb),
                "wandb.watch": wandb_watch(run, Training(make, device)),
                "Ignite": ignite_handlers(stack, Training(make, device), here / "ignite"),
            }
            clock = time.process_time if device == "cpu" else time.perf_counter
            times = interleaved(work, rounds, device, clock)
            assert own.step > rounds, "some of our rows were not logged in their turn"
        plain = times.pop("plain")
        added = {name: seconds - plain for name, seconds in times.items()}
        print(f"\n{label}: a plain step takes {plain * 1e3:.0f} ms")
        for name, seconds in added.items():
            report(f"  added by {name}", seconds * 1e3, "ms")
        on_cpu = device == "cpu"
        peer = min(added["wandb.watch"], added["Ignite"])
        ratio = peer / added["ours"]
        report("  the faster peer over ours", ratio, "×", at_least=target if on_cpu else None)
        ratio = added["wandb.watch"] / added["ours into W&B"]
        report("  both into W&B", ratio, "×", at_least=wandb_target if on_cpu else None)
        share = size_of(here / "ours") / size_of(here / "ignite")
        report("  event file over Ignite's", share, "×", at_most=0.25 if make is deep else None)


def idle_step(device: str) -> None:
    """The monitor's whole part in a step: its hook on the optimizer, and `monitor.step`."""
    print("\nA step that is not sampled, with defaults(exclude='steps')")
    for pairs in (2, 500):
        training = Training(lambda pairs=pairs: deep(pairs), device)
        optimizer = training.optimizer
        chosen = probes.defaults(10**9, exclude="steps")
        with layerscope.watch(training.model, optimizer, chosen, []) as monitor:
            training.step()
            monitor.step()
            (hook,) = optimizer._optimizer_step_pre_hooks.values()

            def steps(hook=hook, optimizer=optimizer, monitor=monitor) -> None:
                for _ in range(1000):
                    hook(optimizer, (optimizer,), {})
                    monitor.step(1.0)

            seconds = interleaved({"idle": steps})["idle"]
        report(f"  {4 * pairs} tensors", seconds * 1e3, "µs", at_most=50)


def long_run(folder: Path, device: str, steps: int) -> None:
    training, sizes = Training(lambda: deep(2), device), []
    outputs = [sinks.TensorBoard(folder / "long"), sinks.RunFolder(folder / "run", report=False)]
    with layerscope.watch(
        training.model, training.optimizer, probes.defaults(1), outputs
    ) as monitor:
        for _ in range(steps):
            training.step()
            monitor.step()
            sizes.append(psutil.Process().memory_info().rss / 2**20)
    print(f"\nProcess memory over {steps:,} sampled steps, with defaults()")
    report("  growth after the first tenth", sizes[-1] - sizes[steps // 10], "MiB", at_most=5)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--long-run", type=int, default=10_000, help="steps; 0 leaves it out")
    options = parser.parse_args(arguments)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    torch.set_num_threads(1)
    threadpool_limits(1)  # NumPy's idle threads spin, and would count in the next contender's turn
    with tempfile.TemporaryDirectory() as folder:
        if options.long_run:
            long_run(Path(folder), options.device, options.long_run)
        idle_step(options.device)
        sampled_step(Path(folder), options.device, options.rounds)


if __name__ == "__main__":
    main()
