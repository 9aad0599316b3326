"""Comparing what was recorded with NumPy in float64."""

import numpy as np
import pytest

from tests.support.loops import x_of


def assert_histogram(counts, edges, values, rel=1e-5):
    """A value within rounding of an edge may fall on either side of it."""
    values = np.sort(values[np.isfinite(values)], axis=None)
    slack = rel * float(np.abs(values).max())
    assert counts.sum() == values.size
    assert edges[[0, -1]] == pytest.approx(values[[0, -1]], abs=slack)
    below = np.cumsum(counts)[:-1]
    assert (np.searchsorted(values, edges[1:-1] - slack, "left") <= below).all()
    assert (below <= np.searchsorted(values, edges[1:-1] + slack, "right")).all()


def assert_summary(summary, values, rel=1e-5):
    finite = values[np.isfinite(values)]
    assert (summary.numel, summary.finite) == (values.size, finite.size)
    assert summary.norm == pytest.approx(np.linalg.norm(finite), rel=rel, abs=0)
    assert_histogram(summary.counts, summary.edges, values, rel)


def sampled(front, truths, every):
    """The truths that a period samples, by x-value."""
    return {
        x_of(front, index, truth): truth
        for index, truth in enumerate(truths)
        if index == 0 or (index + 1) % every == 0
    }


def assert_gradients(sink, expected, which="gradients", rel=1e-5):
    assert sink.steps("gradient_norm/total") == list(expected)
    for x, truth in expected.items():
        gradients = getattr(truth, which)
        written = {tag for tag in sink.tags() if tag.startswith("gradient_norm/")}
        assert {tag for tag in written if x in sink.scalars(tag)} == {
            f"gradient_norm/{name}" for name in [*gradients, "total"]
        }
        total = np.sqrt(sum(np.sum(values**2) for values in gradients.values()))
        assert sink.scalars("gradient_norm/total")[x] == pytest.approx(total, rel, nan_ok=True)
        for name, values in gradients.items():
            bad = np.count_nonzero(~np.isfinite(values))
            assert sink.scalars(f"gradient_non_finite/{name}").get(x, 0) == bad
            norm = pytest.approx(np.sqrt(np.sum(values**2)), rel, nan_ok=True)
            assert sink.scalars(f"gradient_norm/{name}")[x] == norm
            if bad < values.size:
                assert_summary(sink.histograms(f"gradients/{name}")[x], values, rel)


def assert_weights(sink, expected, rel=1e-5):
    for x, truth in expected.items():
        for name, values in truth.weights.items():
            assert_summary(sink.histograms(f"parameters/{name}")[x], values, rel)
            ratio = sink.scalars(f"update_ratio/{name}").get(x)
            if truth.skipped:
                assert ratio is None
            elif name in truth.gradients and values.any():
                change = np.linalg.norm(truth.after[name] - values)
                assert ratio == pytest.approx(change / np.linalg.norm(values), rel)
