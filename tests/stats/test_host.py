"""What the CPU path costs in memory and in calls."""

import math
import tracemalloc

import pytest
import torch

from layerscope import summarize, summarize_many
from layerscope.stats import host, start_summaries
from tests.support.summary_oracle import check

pytestmark = pytest.mark.parametrize("path", ["numba", "plain"], indirect=True)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.bfloat16, "linear"), (torch.float32, "log"), (torch.complex64, "linear")],
)
def test_memory_is_bounded_on_several_threads(path, threads, dtype, scale):
    values = torch.arange(1024.0).to(dtype).expand(12_000, -1)  # 94 MiB in float64
    start_summaries({0: values[:1]}, 64, scale)
    tracemalloc.start()
    try:
        counts = start_summaries({0: values}, 64, scale).counts
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert counts.sum() == 12_000 * (1024 - (scale == "log"))
    assert 2**20 <= peak < 40 * 2**20


def test_small_tensors_share_their_calls(path, monkeypatch):
    calls, run = [], host.KERNELS.run
    monkeypatch.setattr(host.KERNELS, "run", lambda *args: calls.append(args[0]) or run(*args))
    summarize_many({index: torch.randn(32) for index in range(600)})
    assert calls == ["measure", "count"]


@pytest.mark.parametrize("bins", [1, 7, 64, 65, 255, 256])
@pytest.mark.parametrize("size", [2**16, 2**16 + 511, 2**20 + 2**16 + 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_long_tensors_are_counted_exactly(path, dtype, size, bins):
    levels = torch.randint(bins, (size,))
    values = levels.to(dtype) + 0.5
    values[0], values[-1], levels[0], levels[-1] = 0, bins, 0, bins - 1
    found = summarize_many({"clean": values, "nan": torch.cat([values, values[:1] / 0])}, bins)
    expected = torch.bincount(levels, minlength=bins).tolist()
    assert found["clean"].counts.tolist() == found["nan"].counts.tolist() == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, 0.0, -1000.0, 1000.0])
def test_a_view_counts_its_last_value_and_none_beyond(path, dtype, odd):
    for size in [*range(1, 35), 255, 257, 4097, 2**16 + 1, 2**17 + 255]:
        around = torch.full((size + 40,), 7000.0, dtype=dtype)
        view = around[3 : 3 + size].normal_()
        view[-1] = odd
        check(summarize(view), view, 64)


@pytest.mark.parametrize("fill", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("at", [0, 1, 2])
def test_a_long_stretch_with_no_finite_value(path, fill, at):
    values = 1e6 + torch.randn(3, 2**20, dtype=torch.float64)
    values[at] = fill
    check(summarize(values), values, 64)


def test_every_bfloat16(path):
    codes = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    for values in codes, codes[codes.isfinite()].repeat(3), codes[codes.abs() < 1e-37]:
        check(summarize(values), values, 64)
    trained = codes.view(256, 256).T.requires_grad_()
    with torch.no_grad():
        check(summarize(trained), codes, 64)


def test_millions_of_values_in_one_bin(path):
    values = torch.full((2**22 + 2**20,), 0.3)
    values[0], values[-1] = 0, 1
    counts = summarize(values, 4).counts
    assert counts.tolist() == [1, values.numel() - 2, 0, 1]
