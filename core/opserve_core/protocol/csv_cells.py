"""Classifies a CSV cell as a missing value, a value or text, and parses formatted numbers."""

import math
import re
from collections.abc import Sequence

from opserve_core.dtypes import Number

DECIMAL_MARKS = ".", ","

_MISSING_VALUES = frozenset(["", ".", "?", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"])
_NAMED_VALUES: dict[str, Number] = {
    **dict.fromkeys(_MISSING_VALUES, math.nan),
    **dict.fromkeys(["inf", "+inf", "infinity"], math.inf),
    **dict.fromkeys(["-inf", "-infinity"], -math.inf),
    "true": True,
    "false": False,
}
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|##+")
_PLACEHOLDER = re.compile(r"[-.*\N{EN DASH}\N{EM DASH}]+")
_UNFORMATTED_NUMBERS = re.compile(r"[-+0-9.eE\n]*")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~"))}
_CURRENCIES = "$¢£¥" + "".join(map(chr, range(0x20A0, 0x20C1)))
_SYMBOL_TRANSLATION = {**_FULL_WIDTH, **str.maketrans("\N{MINUS SIGN}", "-", _CURRENCIES)}
# Longer than any float64 in positional notation. It bounds the cost of matching and of `int`.
MAX_NUMBER_LENGTH = 400


def _compile_number_pattern(point: str, group: str) -> re.Pattern[str]:
    integer_part = rf"[0-9]*|[1-9][0-9]{{0,2}}(?:[{group}'\s][0-9]{{3}})+"
    return re.compile(
        rf"([-+]?)\s*(?=[{point}]?[0-9])({integer_part})(?:[{point}]([0-9]*))?(e[-+]?[0-9]+|\s*%)?"
    )


# Keyed by decimal mark.
_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}


def parse_number(cell: str, decimal: str) -> Number | None:
    """Return the number in `cell`, whose decimal mark is `decimal`, or None if it has none."""
    cell = cell.translate(_SYMBOL_TRANSLATION).strip().lower()
    if cell in _NAMED_VALUES:
        return _NAMED_VALUES[cell]
    if cell.startswith("(") and cell.endswith(")"):  # accounting notation for a negative number
        cell = f"-{cell[1:-1]}"
    if len(cell) > MAX_NUMBER_LENGTH or not (match := _NUMBER_PATTERNS[decimal].fullmatch(cell)):
        return None
    sign, integer_part, fraction, scale = match.groups()
    digits = sign + re.sub("[^0-9]", "", integer_part)
    if fraction is None and scale is None:
        return int(digits)
    number = float(f"{digits}.{fraction or 0}{'e-2' if '%' in (scale or '') else scale or ''}")
    return number if math.isfinite(number) else None


def parse_unformatted(cells: Sequence[str]) -> list[Number] | None:
    """Fast path: return `cells` as numbers, or None unless all are unformatted and finite."""
    if not _UNFORMATTED_NUMBERS.fullmatch(text := "\n".join(cells)):
        return None
    try:
        numbers: list[Number] = [*map(float if "." in text else int, cells)]
    except ValueError:
        return None
    return None if math.inf in numbers or -math.inf in numbers else numbers


def find_decimal_marks(cell: str) -> list[str]:
    """Return the decimal marks with which `cell` is a number. A missing value has none."""
    numbers = {mark: parse_number(cell, mark) for mark in DECIMAL_MARKS}
    return [mark for mark, x in numbers.items() if x is not None and x == x]


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a marker of a missing value."""
    return cell.lower() in _MISSING_VALUES


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number, or a spreadsheet's error instead of one."""
    return bool(_SPREADSHEET_ERROR.fullmatch(cell) or find_decimal_marks(cell))


def is_text(cell: str) -> bool:
    """Return whether `cell` is not a value, missing, or a placeholder such as `--`."""
    return not (is_missing(cell) or _PLACEHOLDER.fullmatch(cell) or is_value(cell))


def is_text_column(cells: Sequence[str]) -> bool:
    """Return whether `cells` has text and no value."""
    return not any(map(is_value, cells)) and any(map(is_text, cells))


def has_digit(text: str) -> bool:
    """Return whether `text` has an ASCII digit."""
    return re.search("[0-9]", text) is not None
