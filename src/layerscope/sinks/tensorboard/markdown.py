"""Plain text as the Markdown that TensorBoard shows unchanged."""

import html
import re
from collections.abc import Iterable

from layerscope.records import Table
from layerscope.sinks.texts import Passage, encodable, plain

# An underscore inside a word is no markup, and leaving it keeps names searchable in the raw file.
_MARKUP = re.compile(r"[\\`*\[\]|]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")


def markdown(passages: Iterable[Passage]) -> str:
    """Texts and findings as code blocks, which keep their spacing, and tables as tables."""
    return "\n\n".join(_table(p) if isinstance(p, Table) else _block(plain(p)) for p in passages)


def _block(text: str) -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text}\n{fence}"


def _table(table: Table) -> str:
    rows = [map(inline, table.columns), ["---"] * len(table.columns)]
    rows += [map(inline, row) for row in table.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def inline(text: str) -> str:
    """Text for a table's cell or a caption."""
    text = _MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", html.escape(encodable(text), quote=False))
    text = re.sub(r"^ +", lambda indent: "&nbsp;" * len(indent[0]), text)
    return re.sub(r"\r\n?|\n", "<br>", text)
