"""The speed, memory and scaling of `summarize`: `python -m benchmarks.summarize [--device cuda]`.

The speed targets are for one CPU thread; on a GPU those figures are printed without them.
"""

import argparse
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from unittest import mock

import psutil
import torch
import wandb
from wandb.integration.torch.wandb_torch import TorchHistory

from benchmarks.timing import interleaved, report
from layerscope import summarize, summarize_many
from layerscope.stats import collect, start_summaries

MIB = 2**20
GIGABYTE_CASES = {
    "fp32": (torch.float32, "linear", False),
    "fp32, not contiguous": (torch.float32, "linear", True),
    "bf16": (torch.bfloat16, "linear", False),
    "fp32, log scale": (torch.float32, "log", False),
}


def without_extra(run: Callable[[], object]) -> Callable[[], object]:
    return mock.patch.dict(os.environ, LAYERSCOPE_FAST="0")(lambda: run())


def timed(work: dict[str, Callable[[], object]], rounds: int, device: str) -> dict[str, float]:
    alone = device == "cpu" and torch.get_num_threads() == 1
    return interleaved(work, rounds, device, time.process_time if alone else time.perf_counter)


def speed(device: str, rounds: int) -> None:
    values = torch.randn(2**24, device=device)
    few_nan = values.clone()
    few_nan[:: 2**20] = math.nan
    cases = {
        "fp32": (values, 20),
        "bf16": (values.bfloat16(), 15),
        "fp32, 90% zeros": (values * (torch.rand_like(values) < 0.1), 15),
        "fp32, a few NaN": (few_nan, 15),
    }
    on_cpu = values.is_cpu
    # The method that `wandb.watch` calls for each parameter and gradient.
    theirs = TorchHistory().log_tensor_stats
    work = {"sum": values.sum, "plain": without_extra(partial(summarize, values))}
    for name, (tensor, _) in cases.items():
        work[name] = partial(summarize, tensor)
        work[f"W&B {name}"] = partial(theirs, tensor, name)
    with tempfile.TemporaryDirectory() as folder:
        settings = wandb.Settings(silent=True, console="off")
        with wandb.init(mode="offline", dir=folder, settings=settings):
            took = timed(work, rounds, device)
    for name, (_, target) in cases.items():
        report(f"16M {name}: time for a value", took[name] / 2**24 * 1e9, "ns")
        ratio = took[f"W&B {name}"] / took[name]
        report(f"16M {name}: faster than W&B", ratio, "x", at_least=target if on_cpu else None)
    ratio = took["fp32"] / took["sum"]
    report("16M fp32: slower than tensor.sum()", ratio, "x", at_most=6 if on_cpu else None)
    if on_cpu:
        ratio = took["W&B fp32"] / took["plain"]
        report("16M fp32 without the extra: faster than W&B", ratio, "x", at_least=6)


def scaling(device: str, rounds: int) -> None:
    small = [torch.randn(32 * (1 + index % 32), device=device) for index in range(6000)]
    large = torch.randn(10 * 2**24, device=device)
    work = {
        "600": partial(summarize_many, dict(enumerate(small[:600]))),
        "6000": partial(summarize_many, dict(enumerate(small))),
        "16M": partial(summarize, large[: 2**24]),
        "160M": partial(summarize, large),
    }
    took = timed(work | {"600 plain": without_extra(work["600"])}, rounds, device)
    label = "600 tensors of 32 to 1,024 values"
    report(f"{label}: each", took["600"] / 600 * 1e6, "us", at_most=20)
    if large.is_cpu:
        report(f"{label}: each, without the extra", took["600 plain"] / 600 * 1e6, "us")
    # Linear work gives 10, so "about ten times" allows a tenth more for noise and caches.
    report("ten times the tensors: time", took["6000"] / took["600"], "x", at_most=11)
    report("ten times the elements: time", took["160M"] / took["16M"], "x", at_most=11)


def extra_bytes(case: str, device: str, fast: bool, threads: int) -> int:
    """The peak memory that summarizing 1 GiB adds, once Numba is loaded."""
    os.environ["LAYERSCOPE_FAST"] = str(int(fast))
    torch.set_num_threads(threads)
    dtype, scale, strided = GIGABYTE_CASES[case]
    values = torch.empty(2**30 // dtype.itemsize // 4096, 4096, dtype=dtype, device=device)
    values.uniform_()
    values = values[:, 1:] if strided else values

    def run(tensor: torch.Tensor) -> None:
        collect([start_summaries({case: tensor}, 64, scale)])

    run(values[:2])
    if values.is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run(values)
        return torch.cuda.max_memory_allocated(device) - before
    process, worker = psutil.Process(), threading.Thread(target=run, args=[values])
    before = peak = process.memory_info().rss
    worker.start()
    while worker.is_alive():
        peak = max(peak, process.memory_info().rss)
        worker.join(0.001)
    return peak - before


def memory(device: str, threads: int) -> None:
    on_cpu = torch.device(device).type == "cpu"
    for fast in (True, False) if on_cpu else (True,):
        for case in GIGABYTE_CASES:
            # In a new process, because memory that an earlier case freed would hide this one's.
            with get_context("spawn").Pool(1) as pool:
                extra = pool.apply(extra_bytes, (case, device, fast, threads))
            label = f"1 GiB {case}{'' if fast else ', without the extra'}: extra memory"
            report(label, extra / MIB, "MiB", at_most=64 if on_cpu else 256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--threads", type=int, default=1, help="torch's CPU threads (default 1)")
    parser.add_argument("--rounds", type=int, default=9, help="timed calls of each (default 9)")
    parser.add_argument("--only", choices=["speed", "scaling", "memory"], help="run one part")
    args = parser.parse_args()
    if torch.device(args.device).type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    if args.device == "cpu" and (not find_spec("numba") or os.getenv("LAYERSCOPE_FAST") == "0"):
        parser.error("this needs the fast extra installed, and LAYERSCOPE_FAST not set to 0")
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(f"torch {torch.__version__} on {args.device}, CPU threads: {args.threads}")
    if args.only in (None, "speed"):
        speed(args.device, args.rounds)
    if args.only in (None, "scaling"):
        scaling(args.device, args.rounds)
    if args.only in (None, "memory"):
        memory(args.device, args.threads)


if __name__ == "__main__":
    main()
