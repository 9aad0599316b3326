"""`compare`, and the `Comparison` that it returns."""

import os
from collections.abc import Sequence
from pathlib import Path

from layerscope import options
from layerscope.comparing.differences import Difference
from layerscope.comparing.document import comparison_page, title_of
from layerscope.comparing.pairs import RunPair
from layerscope.comparing.settings import compare_settings
from layerscope.comparing.sources import ComparedRun, open_runs
from layerscope.comparing.terminal import as_text
from layerscope.report.document import framed, page_path, write_page
from layerscope.runs.run import Run
from layerscope.runs.selection import matching


class Comparison:
    """Runs, each against the first. `print` gives a short text, and a notebook shows the page."""

    def __init__(self, runs: list[ComparedRun], pairs: list[RunPair]) -> None:
        self._runs, self._pairs, self._settings = runs, pairs, compare_settings(runs)

    def __repr__(self) -> str:
        first = self.first_difference
        found = f"first at step {first.step} in {first.tag!r}" if first else "no difference"
        return f"<Comparison {title_of(self._runs)!r}: {found}>"

    def __str__(self) -> str:
        return as_text(self._runs, self._pairs, self._settings)

    def _repr_html_(self) -> str:
        return framed(self._page(), title_of(self._runs))

    @property
    def first_difference(self) -> Difference | None:
        """The earliest value in which any run differs from the first, or None.

        Within a step, causes come before effects: weights, activations in forward order, the loss,
        and gradients in backward order.
        """
        found = filter(None, self.first_differences.values())
        return min(found, key=lambda difference: difference.step, default=None)

    @property
    def first_differences(self) -> dict[str, Difference | None]:
        """The same for each run but the first, by its name."""
        return {pair.other.name: pair.first for pair in self._pairs}

    @property
    def layers(self) -> dict[str, list[Difference]]:
        """For each run but the first, the tensors that differ, with the farthest first.

        They are ranked in the statistic, and at the step, in which a single tensor first differs.
        """
        return {pair.other.name: list(pair.layers) for pair in self._pairs}

    def save(self, path: str | os.PathLike[str] = "compare.html") -> Path:
        """Write the page as one HTML file, and return its path."""
        file = page_path(path, "compare.html")
        write_page(self._page(), file)
        return file

    def _page(self) -> str:
        return comparison_page(self._runs, self._pairs, self._settings)


def compare(
    *runs: str | os.PathLike[str] | Run,
    out: str | os.PathLike[str] | None = None,
    tolerance: float = 0.0,
    ignore: str | Sequence[str] = (),
) -> Comparison:
    """Compare each run with the first, in the tags and at the steps that both have recorded.

    >>> found = layerscope.compare("runs/default/run-1", "runs/default/run-1")
    >>> found.first_difference is None
    True

    Args:
        runs: Two to eight run folders, or what `load_run` returned for them.
        out: Where to write the page. By default none is written.
        tolerance: The relative difference that counts as none, for runs that are not deterministic.
        ignore: Globs for tags that are drawn but not compared, as times and memory always are.

    Raises:
        ValueError: A run has no tag or no step in common with the first.
    """
    tolerance = options.number("tolerance", tolerance, 0.0, 1.0)
    globs = options.strings("ignore", ignore)
    opened = open_runs(runs)
    if globs:
        matching({key.tag for run in opened for key in run.series}, globs, "No run has a tag")
    found = Comparison(opened, [RunPair(opened[0], run, tolerance, globs) for run in opened[1:]])
    if out is not None:
        found.save(out)
    return found
