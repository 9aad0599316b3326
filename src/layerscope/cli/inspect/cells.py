"""The numbers in a CSV file's cells, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable

_BLANK = {"", "-", "–", "—", "na", "n/a", "#n/a", "null", "none"}
_NUMBER = re.compile(r"(?i)[-+−]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)(\s?%)?")
_MAY_BE_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_REFUSED = {
    "accounting brackets": re.compile(r"\([\d.,\s]+\)"),
    "digit groups": re.compile(r"[-+−]?\d{1,3}([.,'\u2019\s]\d{2,3})*[.,'\u2019\s]\d{3}([.,]\d+)?"),
    "a spreadsheet's error code": re.compile(r"#[A-Z/0]+[!?]"),
}


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANK


def is_numeric(cell: str) -> bool:
    """Whether the cell is meant as a number, even if `number` refuses it."""
    return any(form.fullmatch(cell) for form in (_NUMBER, *_REFUSED.values()))


def number(cell: str, mark: str) -> float:
    """The cell's value with a decimal "point" or "comma". The error says what the cell is."""
    if _NUMBER.fullmatch(cell) and ("," if mark == "point" else ".") not in cell:
        value = float(cell.replace(",", ".").replace("−", "-").removesuffix("%"))
        return value / 100 if cell.endswith("%") else value
    for name, form in _REFUSED.items():
        if form.fullmatch(cell):
            raise ValueError(f"has {name}. Save plain numbers, or use the original file")
    raise ValueError(f"is no number with a decimal {mark}")


def decimal_mark(cells: Iterable[tuple[int, str]], trust_points: bool) -> str:
    """The mark of the first cell that leaves no doubt. Each cell comes with its line.

    1,234 may have digit groups. So may 1.234, unless `trust_points`.
    """
    doubt = None
    for line, cell in cells:
        if ("." in cell or "," in cell) and _NUMBER.fullmatch(cell):
            if not _MAY_BE_GROUPED.fullmatch(cell) or (trust_points and "." in cell):
                return "point" if "." in cell else "comma"
            doubt = doubt or f"{cell!r} in line {line}"
    if doubt:
        raise ValueError(
            f"{doubt} may have a decimal mark or digit groups. For a mark, pass --decimal point or "
            "--decimal comma. Otherwise save plain numbers."
        )
    return "point"
