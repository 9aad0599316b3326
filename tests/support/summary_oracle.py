"""What a summary should hold, worked out with NumPy in float64."""

import math

import numpy as np
import pytest
import torch

MOMENTS = ("min", "max", "mean", "std", "norm")
TALLIES = ("numel", "nan", "posinf", "neginf", "zeros")


def numbers(values, scale="linear"):
    """The values of a tensor, or of nested lists of tensors, as one flat float64 array."""
    if isinstance(values, list | tuple):
        return np.concatenate([np.empty(0), *(numbers(item, scale) for item in values)])
    dense = values.detach().cpu().to_dense()
    wide = dense.to(torch.complex128 if dense.is_complex() else torch.float64).numpy(force=True)
    with np.errstate(all="ignore"):
        found = np.abs(wide) if dense.is_complex() else wide
        return (np.log10(np.abs(found)) if scale == "log" else found).ravel()


def check(summary, values, bins, scale="linear"):
    """Assert every field of `summary`. With `bins=0` it must have no histogram."""
    x = numbers(values, scale)
    tallies = [x.size, *(m.sum() for m in (np.isnan(x), x == np.inf, x == -np.inf, x == 0))]
    assert [getattr(summary, name) for name in TALLIES] == tallies
    assert all(type(getattr(summary, name)) is int for name in TALLIES)
    assert all(type(getattr(summary, name)) is float for name in MOMENTS)
    assert (summary.counts.dtype, summary.edges.dtype) == (np.int64, np.float64)
    x = np.sort(x[np.isfinite(x)])
    if x.size:
        _check_moments(summary, x, computed=scale == "log" or _has_complex(values))
    else:
        assert all(math.isnan(getattr(summary, name)) for name in MOMENTS)
    if not x.size or not bins:
        assert summary.counts.size == summary.edges.size == 0
    elif summary.min == summary.max:
        assert summary.counts.tolist() == [x.size]
        assert summary.edges.tolist() == [summary.min, summary.max]
    else:
        _check_histogram(summary, x, bins)


def _has_complex(values):
    if isinstance(values, list | tuple):
        return any(map(_has_complex, values))
    return values.is_complex()


def _check_moments(summary, x, computed):
    peak = max(-x[0], x[-1])
    ulp = math.ulp(peak)
    # Two libraries may round a logarithm or a magnitude differently.
    assert [summary.min, summary.max] == pytest.approx(x[[0, -1]], rel=0, abs=4 * ulp * computed)
    exponent = math.frexp(peak)[1]
    unit = np.ldexp(x, -exponent)  # exact, and NumPy's squares then neither overflow nor vanish
    with np.errstate(all="ignore"):
        moments = [unit.mean(), (unit - unit[0]).std(), math.sqrt(np.square(unit).sum())]
        mean, std, norm = np.ldexp(moments, exponent)
    assert summary.min <= summary.mean <= summary.max
    assert summary.mean == pytest.approx(mean, rel=0, abs=1e-12 * std + 8 * ulp)
    assert summary.std == pytest.approx(std, rel=1e-10, abs=4 * ulp)
    # One rounding above the largest float64 is infinity.
    found, norm = np.minimum([summary.norm, norm], np.finfo(np.float64).max).tolist()
    assert found == pytest.approx(norm, rel=1e-12, abs=5e-324 * 4 * math.sqrt(x.size))


def _check_histogram(summary, x, bins):
    counts, edges = summary.counts, summary.edges
    assert (counts.size, edges.size, counts.sum()) == (bins, bins + 1, x.size)
    assert counts.min() >= 0
    assert counts[0] > 0
    assert counts[-1] > 0
    assert (edges[0], edges[-1]) == (summary.min, summary.max)
    assert (edges[1:] >= edges[:-1]).all()
    slack = 8 * math.ulp(max(-x[0], x[-1]))
    share = np.arange(1, bins) / bins
    with np.errstate(all="ignore"):
        even = np.clip(x[0] * (1 - share) + x[-1] * share, x[0], x[-1])
        assert (np.abs(edges[1:-1] - even) <= slack).all()
        below = counts.cumsum()[:-1]
        assert (below >= np.searchsorted(x, even - slack, "left")).all()
        assert (below <= np.searchsorted(x, even + slack, "right")).all()
