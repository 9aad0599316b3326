"""Setting apart the two kinds of record that a sampled step has thousands of."""

from collections.abc import Iterable

from layerscope.records import (
    Artifact,
    Audio,
    Finding,
    Graph,
    Histogram,
    HParams,
    Image,
    Matrix,
    Points,
    Record,
    Scalar,
    Table,
    Text,
)

Rare = Image | Audio | Text | Table | Matrix | Points | HParams | Artifact | Graph | Finding


def by_kind(records: Iterable[Record]) -> tuple[list[Scalar], list[Histogram], list[Rare]]:
    """The scalars, the histograms and all others. A `match` on each record is far slower."""
    scalars, histograms, others = [], [], []
    for record in records:
        if isinstance(record, Scalar):
            scalars.append(record)
        elif isinstance(record, Histogram):
            histograms.append(record)
        else:
            others.append(record)
    return scalars, histograms, others
