"""Showing a page in a notebook's cell."""

import html
import tempfile
from pathlib import Path

from layerscope.runs.snapshot import Snapshot
from layerscope.texts import storable


def framed(page: str, title: str) -> str:
    """The page in a frame of its own, from which neither styles nor scripts reach the notebook."""
    # Without a base, a link to a place in the page would lead to the notebook's address.
    page = page.replace("<head>", '<head><base href="about:srcdoc">', 1)
    return storable(
        f'<iframe sandbox="allow-scripts" title="{html.escape(title)}" '
        f'style="width: 100%; height: 760px; border: 0" srcdoc="{html.escape(page)}"></iframe>'
    )


def framed_report(snapshot: Snapshot) -> str:
    from layerscope.report import write_report  # it is built on this package

    attempt = snapshot.attempt if snapshot.attempt < snapshot.attempts else None
    with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        path = write_report(snapshot.folder, Path(folder), attempt=attempt)
        return framed(path.read_text(encoding="utf-8"), f"Report of {snapshot.folder.name}")
