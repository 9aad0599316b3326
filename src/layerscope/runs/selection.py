"""Choosing a run's tags by globs."""

import difflib
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from layerscope import options
from layerscope.runs.changes import STEP_AXIS
from layerscope.runs.packs import HISTOGRAM
from layerscope.runs.snapshot import Column, Series, Snapshot
from layerscope.texts import storable


def matches(tag: str, globs: Sequence[str]) -> bool:
    """A tag also matches itself, since it may hold brackets."""
    return any(tag == glob or fnmatchcase(tag, glob) for glob in map(storable, globs))


def matching(known: Collection[str], globs: Sequence[str], what: str) -> set[str]:
    """The known tags that match. A glob that matches none is a `ValueError`, led by `what`."""
    if not globs:
        raise ValueError("tags is empty: give a tag, or a glob such as '*'")
    found: set[str] = set()
    for glob in globs:
        own = {tag for tag in known if matches(tag, [glob])}
        if not own:
            close = difflib.get_close_matches(glob, set(known), n=3)
            hint = f"; close ones: {', '.join(close)}" if close else ""
            raise ValueError(f"{what} that matches {glob!r}{hint}")
        found |= own
    return found


def scalar_columns(snapshot: Snapshot, tags: str | Sequence[str], axis: str) -> list[Column]:
    """One column for each matching tag, in model order. Any tag can be shown by step."""
    globs, axis = options.strings("tags", tags), storable(options.text("axis", axis))
    scalars = [series for series in snapshot.series if series.kind != HISTOGRAM]
    options.choice("axis", axis, list(dict.fromkeys([STEP_AXIS, *(s.axis for s in scalars)])))
    by_tag: dict[str, Series] = {}
    for series in scalars:
        if series.axis == axis or (axis == STEP_AXIS and series.tag not in by_tag):
            by_tag[series.tag] = series
    if not by_tag and globs == ("*",):
        return []
    by_axis = "" if axis == STEP_AXIS else f" by {axis}"
    found = matching(by_tag, globs, f"The run {snapshot.folder} has no scalar{by_axis}")
    wanted = [series for tag, series in by_tag.items() if tag in found]
    columns = {column.series: column for column in snapshot.columns(wanted)}
    return [columns[series] for series in wanted if series in columns]
