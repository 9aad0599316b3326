import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from layerscope import records as r
from layerscope.report import write_report
from tests.support.run_folders import one_of_each, summary_of, write_run


def test_figures_are_saved_inside_their_folder_whatever_the_names():
    names = ("fc.weight", r"../../$\bad$", "left.out")
    frames = [r.Frame(0, one_of_each())]
    for step, value in enumerate([0.0, 1e-300, math.nan, 1.7e308]):
        records = [r.Scalar(f"gradient_norm/{name}", value) for name in names]
        records += [r.Histogram(f"gradients/{name}", summary_of([0, step])) for name in names]
        if math.isnan(value):  # no value is finite, so there is no histogram
            records[3] = r.Scalar("gradient_non_finite/fc.weight", 2)
        frames.append(r.Frame(step, (*records, r.Scalar("memory/rss", 1e9)), loss=value))
    write_report(write_run(frames), figures="a/b/figures", tensors=["fc.*", "*bad*"])

    folder = Path("a/b/figures")
    files = list(Path("a").rglob("*.png"))
    groups = [file.parent.relative_to(folder).as_posix() for file in files]
    assert sorted(groups) == ["."] * 2 + ["media"] * 3 + ["scalars"] * 2 + ["tensors"] * 2
    assert (folder / "tensors/fc.weight.png").exists()
    heat = np.array(Image.open(folder / "gradient_norm.png"))
    assert (heat == (255, 31, 61)).all(axis=2).mean() > 0.1  # the NaN step


def test_tensors_without_figures_is_a_mistake():
    with pytest.raises(ValueError, match="give a folder for the figures"):
        write_report("run", tensors="fc.*")
