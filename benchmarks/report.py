"""The run folder and the report at scale: `python -m benchmarks.report`.

Writes a run of 500 tensors × 2,000 sampled steps, each with gradient and weight histograms and
three scalars, builds its report in a fresh process, and opens it in Chromium. Exits with 1 if a
target is missed.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from layerscope.records import Frame, Histogram, Scalar
from layerscope.sinks import RunFolder
from layerscope.summary import Summary

BELL = 4000 * np.exp(-0.5 * np.linspace(-4, 4, 64) ** 2)


def make_frame(rng: np.random.Generator, step: int, tensors: int, bells: np.ndarray) -> Frame:
    sizes = np.geomspace(1e-3, 1, tensors) * rng.lognormal(0, 0.2, tensors) / (1 + step / 2e4)
    sizes[rng.random(tensors) < 2e-5] *= 1e4
    records = []
    for index, size in enumerate(sizes.tolist()):
        name = f"model.layers.{index // 10}.self_attention.projection_{index % 10}.weight"
        for kind, std in (("gradient", size), ("parameter", 0.02 + size / 100)):
            counts = bells[(step + index) % len(bells)]
            moments = (-4 * std, 4 * std, 0.0, std, 280 * std)
            summary = Summary(78_000, 0, 0, 0, 0, *moments, counts, BELL)
            records += [Histogram(f"{kind}s/{name}", summary)]
            records += [Scalar(f"{kind}_norm/{name}", summary.norm)]
        records.append(Scalar(f"update_ratio/{name}", size / 100))
    return Frame(step, tuple(records), loss=5 / (1 + step / 5000) + rng.normal(0, 0.03))


def write_run(path: Path, tensors: int, steps: int) -> float:
    """Returns the CPU seconds a frame, the commits included."""
    rng = np.random.default_rng(0)
    bells = rng.poisson(BELL, (997, len(BELL)))
    sink = RunFolder(path, report=False)
    making, start = 0.0, time.process_time()
    for index in range(steps):
        before = time.thread_time()
        frame = make_frame(rng, 50 * index, tensors, bells)
        making += time.thread_time() - before
        sink.write(frame)
    sink.close()
    return (time.process_time() - start - making) / steps


def late_over_early(path: Path) -> float:
    """The cost of a flushed step after 100,000 steps, over its cost in a new folder."""
    records = tuple(Scalar(f"metric/{index}", 1.0) for index in range(10))
    old, new = RunFolder(path / "old", report=False), RunFolder(path / "new", report=False)
    for step in range(100_000):
        old.write(Frame(step, records))
    old.close()
    costs = {old: [], new: []}
    for step in range(100_000, 100_300):
        for sink, times in costs.items():
            start = time.process_time()
            sink.write(Frame(step, records))
            sink.flush()
            times.append(time.process_time() - start)
    old.close()
    new.close()
    return float(np.median(costs[old]) / np.median(costs[new]))


def build(path: Path) -> tuple[float, int]:
    """The seconds and the peak resident bytes of `layerscope report`."""
    start, peak = time.perf_counter(), 0
    child = psutil.Popen(
        [sys.executable, "-m", "layerscope", "report", path], stdout=subprocess.DEVNULL
    )
    while child.poll() is None:
        peak = max(peak, child.memory_info().rss)
        time.sleep(0.005)
    if child.returncode:
        raise SystemExit("layerscope report failed")
    return time.perf_counter() - start, peak


def open_page(page_path: Path) -> float:
    """The seconds until the first screen's heat maps are drawn."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        start = time.perf_counter()
        page.goto(page_path.as_uri())
        page.locator(".heat-map canvas").nth(1).wait_for()
        page.evaluate("new Promise(requestAnimationFrame)")
        return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=500)
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        frame_seconds = write_run(run, arguments.tensors, arguments.steps)
        print(f"write a frame: {1000 * frame_seconds:.1f} ms of CPU")
        print(f"records.sqlite: {(run / 'records.sqlite').stat().st_size / 1e6:.0f} MB")
        seconds, peak = build(run)
        results = [
            ("build the report, s", seconds, 30),
            ("its peak memory, MB", peak / 1e6, 1000),
            ("report.html, MB", (run / "report.html").stat().st_size / 1e6, 20),
            ("step 100,000 over step 1", late_over_early(Path(scratch)), 1.25),
        ]
        if shutil.which("chromium"):
            results.append(("open the report, s", open_page(run / "report.html"), 3))
        else:
            print("open the report: not measured, since chromium is not on PATH")
    for name, value, target in results:
        print(f"{name}: {value:.2f} (under {target}: {'yes' if value < target else 'NO'})")
    return int(any(value >= target for _, value, target in results))


if __name__ == "__main__":
    sys.exit(main())
