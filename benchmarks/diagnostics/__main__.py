"""Run as `python -m benchmarks.diagnostics`; `--help` has the options."""

import argparse
import time
from collections import Counter

import torch

from benchmarks.diagnostics import overhead, pretrained
from benchmarks.diagnostics.split import HALVES, SEEDS, cases
from benchmarks.diagnostics.training import EVERY_N_STEPS, STEPS, diagnose
from benchmarks.timing import report


def evaluate(half: str, seeds: list[int], every_n_steps: int, steps: int) -> None:
    runs, named, extra, alarmed, latest = Counter(), Counter(), Counter(), 0, Counter()
    for case in cases(half):
        for seed in seeds:
            run, findings = diagnose(case.build, seed, every_n_steps, steps)
            right = [finding for finding in findings if case.is_named_by(finding, run)]
            wrong = [finding for finding in findings if finding not in right]
            runs[case.kind] += 1
            named[case.kind] += bool(right)
            extra[case.kind] += bool(wrong)
            latest[case.kind] = max([latest[case.kind], *(finding.step for finding in right)])
            alarmed += case.kind is None and bool(wrong)
            label = f"{case.name}, {case.architecture}, seed {seed}"
            if case.kind and not right:
                print(f"MISSED  {label}", flush=True)
            for finding in wrong:
                print(f"{'OTHER' if case.kind else 'ALARM'}   {label}: {finding}", flush=True)
            del run
    print(f"\nThe {half} half, {steps} steps, every_n_steps={every_n_steps}\n")
    print(
        "| Kind | Runs | Named | Latest step | Runs with another finding |\n|---|--:|--:|--:|--:|"
    )
    healthy = runs.pop(None)
    for kind in runs:
        print(f"| `{kind}` | {runs[kind]} | {named[kind]} | {latest[kind]} | {extra[kind]} |")
    print()
    share = 100 * named.total() / runs.total()
    report(f"faults named, {named.total()} of {runs.total()}", share, "%", at_least=95)
    report(f"healthy runs with a finding, of {healthy}", alarmed, "", at_most=0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diagnostics", description=__doc__)
    parts = [*HALVES, "pretrained", "overhead"]
    parser.add_argument("part", nargs="?", choices=parts, default="held-out")
    parser.add_argument("--seeds", type=int, nargs="+", help="instead of the half's own three")
    parser.add_argument("--every-n-steps", type=int, default=EVERY_N_STEPS)
    parser.add_argument("--steps", type=int, default=STEPS)
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.part == "overhead":
        overhead.measure()
    elif given.part == "pretrained":
        pretrained.evaluate(given.seeds or SEEDS["held-out"], given.every_n_steps, given.steps)
    else:
        evaluate(given.part, given.seeds or SEEDS[given.part], given.every_n_steps, given.steps)
    print(f"{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
