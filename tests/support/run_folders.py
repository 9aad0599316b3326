"""Small run folders, made without torch."""

import math
from pathlib import Path

import numpy as np

from layerscope import records as r
from layerscope.sinks import RunFolder
from layerscope.summary import Summary


def summary_of(values, bins=8):
    values = np.asarray(values, np.float64).ravel()
    finite = values[np.isfinite(values)]
    if finite.min() == finite.max():
        counts, edges = np.array([finite.size]), np.array([finite[0], finite[0]])
    else:
        counts, edges = np.histogram(finite, bins)
    return Summary(
        numel=values.size,
        nan=int(np.isnan(values).sum()),
        posinf=int((values == math.inf).sum()),
        neginf=int((values == -math.inf).sum()),
        zeros=int((values == 0).sum()),
        min=float(finite.min()),
        max=float(finite.max()),
        mean=float(finite.mean()),
        std=float(finite.std()),
        norm=float(np.linalg.norm(finite)),
        counts=counts,
        edges=edges,
    )


def write_run(frames, path="run", **options):
    """Write the frames to a folder, with no report unless asked, and return its path."""
    sink = RunFolder(path, **{"report": False, **options})
    for frame in frames:
        sink.write(frame)
    sink.close()
    return sink.path


def scalars(step, values, **more):
    return r.Frame(step, tuple(r.Scalar(tag, value) for tag, value in values.items()), **more)


def one_of_each(text="plain"):
    """A record of each kind other than scalars and histograms, with `text` wherever text goes."""
    Path("notes.txt").write_text("kept")
    pixels = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)
    corners = np.array([[0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 3]], np.float32)
    return (
        r.Image(f"image/{text}", pixels, text),
        r.Audio(f"audio/{text}", np.array([[0.0], [0.5], [-1.0], [1.0]], np.float32), 8000),
        r.Text(f"text/{text}", text),
        r.Table(f"table/{text}", (text, "b"), ((text, "2"),)),
        r.Matrix(f"matrix/{text}", np.array([[1, 2], [3, np.nan]]), (text, "b"), ("c", text), True),
        r.Points(f"points/{text}", corners, pixels[:, 0]),
        r.HParams({text: text, "lr": 0.1, "wide": True}, {"accuracy": 0.5}),
        r.Artifact(f"artifact/{text}", Path("notes.txt")),
        r.Graph(
            (r.Node("x", "input", "", ((1, 2),), ("float32",)), r.Node("y", text, "fc")),
            (("x", "y"),),
            (r.Layer("fc", text, "", (("weight", (3, 2)),), 6, ((1, 3),)),),
        ),
        r.Finding("dead_units", text, 3, text),
    )


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
