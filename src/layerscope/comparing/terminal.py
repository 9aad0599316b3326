"""A comparison as a short text."""

import textwrap
from collections.abc import Iterator

from layerscope.comparing import wording
from layerscope.comparing.pairs import RunPair
from layerscope.comparing.settings import SettingChanges
from layerscope.comparing.sources import ComparedRun
from layerscope.texts import printable

_MOST_LAYERS, _MOST_SETTINGS = 5, 10
_WIDTH = 100


def as_text(runs: list[ComparedRun], pairs: list[RunPair], settings: SettingChanges) -> str:
    blocks = [*map(_pair, pairs), _settings(runs, settings)]
    return "\n\n".join("\n".join(block) for block in blocks)


def _pair(pair: RunPair) -> Iterator[str]:
    yield printable(f"{wording.headline(pair)}.")
    if pair.first is not None:
        yield printable(f"  {wording.place(pair.first)} {wording.subject(pair.first)}")
    yield from map(_paragraph, wording.evidence(pair))
    if layers := pair.layers[:_MOST_LAYERS]:
        yield f"  Layers that differ most at step {layers[0].step:,}:"
        yield from _table(
            [[d.tag, " -> ".join(wording.spelled(d)), wording.change(d)] for d in layers], 4
        )
    if left_out := wording.left_out(pair):
        yield "  Left out:"
        yield from (_paragraph(sentence, 4) for sentence in left_out)


def _settings(runs: list[ComparedRun], settings: SettingChanges) -> Iterator[str]:
    if rows := settings.rows:
        yield "Settings that differ:"
        shown = sorted(rows, key=lambda row: (row.kind, row.name) != ("git", "commit"))
        cells = [
            [
                f"{row.kind} {row.name}",
                *("?" if v is None else printable(v, 41) for v in row.values),
            ]
            for row in shown[:_MOST_SETTINGS]
        ]
        yield from _table([["", *(run.name for run in runs)], *cells], 2)
        if len(rows) > _MOST_SETTINGS:
            yield f"  and {len(rows) - _MOST_SETTINGS:,} more, on the page"
    elif settings.are_comparable:
        yield "No recorded setting differs."
    yield from (_paragraph(sentence, 0) for sentence in settings.unrecorded)


def _paragraph(sentence: str, indent: int = 2) -> str:
    return textwrap.fill(
        printable(sentence, 1000),
        _WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 2),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _table(rows: list[list[str]], indent: int) -> Iterator[str]:
    rows = [[printable(cell, 120) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield " " * indent + "  ".join(map(str.ljust, row, widths)).rstrip()
