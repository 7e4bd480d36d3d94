"""Numbers that a program has printed: columns, CSV, JSON, a C array, or what NumPy and PyTorch show.

The result is flat, in the order of the text. Comments, captions and labels are left out:

    conv1 output (1, 2, 3)          a caption
    row 0: 0.5, -1.25, 3e-2         a label, and three numbers
"""

from __future__ import annotations

import json
import math
import re
import statistics
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from restride._cli.files.region import unreadable
from restride._cli.files.tensors import Contents, FileTensor, in_memory, name_after, quoted

SUFFIXES = (".txt", ".text", ".csv", ".tsv", ".json", ".log")

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_HEXADECIMAL = r"0x(?:[0-9a-f]{1,16}|[01](?:\.[0-9a-f]*)?p[-+]?\d{1,3})"
_NUMBER = re.compile(rf"[-+]?(?:{_DECIMAL}f?|nan|inf(?:inity)?|{_HEXADECIMAL})", re.ASCII | re.IGNORECASE)
_ASIDES = re.compile(
    r"(?:^\s*#(?![A-Z/]+[\d!?]*[,;\t])|\s#\s|//).*|/\*.*?\*/"  # comments
    r"|\b(?:array|tensor|Array|np\.\w+)\("  # the calls that a repr spells
    r"|,\s*(?:dtype|device|grad_fn|requires_grad|shape|size)=.*"  # and their last arguments
    r'|"[\w-]+"\s*:\s*(?:"[^"]*"|null|(?=[\[{]))'  # the keys of JSON, with values that are no numbers
    r"|(?<=nan)\(\w+\)"  # Windows' -nan(ind)
    r"|torch\.Size\(.*?\)|\[ \w+Type\{.*"  # shapes, as PyTorch and libtorch print them
)
_MISSING = re.compile(
    r'^""$|#NUM!|#DIV/0!|#VALUE!|#N/A|\b1\.#(?:[QS]NAN|IND)\d*|(?<![:=])(?<![:=] )\b(?:N/?A|null)\b'
)
"""How pandas, spreadsheets, old Windows programs, R and JSON write a NaN. After a label, the last two are settings."""
_LABEL = re.compile(r"^.*[:=]")
_MARKS = str.maketrans(dict.fromkeys("|[](){}\"'", " ") | {"\N{MINUS SIGN}": "-"})
_SEPARATOR = re.compile(r"[,;\t]")
_DECIMAL_COMMA = re.compile(r"\d,\d+(?:[eE][-+]?\d+)?(?:;|\"|[ \t]+-?\d)|(?<![\d,])-0,\d|\d,0\d")
_INTEGERS = (np.int8, np.uint8, np.int16, np.uint16, np.int32)
_FLOAT32_DIGITS = 6

_Rows = list[list[str]]


@dataclass(frozen=True, kw_only=True)
class PrintedTensor(FileTensor):
    rounding: float
    """How far the printing may have moved a value, if it kept fewer digits than a float32 has."""


def is_text(start: bytes) -> bool:
    """Whether a file that begins so is text with numbers in it."""
    text = _decoded(start)[:-1]
    return (
        "".join(text.split()).isprintable()
        and "\ufffd" not in text
        and len(re.findall(r"\df?[\s,;]", text)) > 2
    )


def read(file: IO[bytes]) -> Contents:
    text = _decoded(file.read())
    if not re.search(r"\d\.\d", "\n".join(text.splitlines()[-99:])) and _DECIMAL_COMMA.search(text):
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    try:
        lines = _lines_of_numbers(text)
        rows = _as_table(list(lines.values())) or [_dense_cells(*each) for each in lines.items()]
    except ValueError as error:
        raise unreadable(file, str(error)) from None
    cells = [cell for row in _without_numbering(rows) for cell in row]
    values = _narrowed(np.fromiter(map(_value, cells), np.float64))
    plain = in_memory(name_after(file), values)
    return Contents([PrintedTensor(**vars(plain), rounding=_rounding(cells, values))])


def _decoded(data: bytes) -> str:
    """PowerShell writes UTF-16."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _cells(line: str) -> list[str]:
    return _SEPARATOR.sub(" ", line).split()


def _lines_of_numbers(text: str) -> dict[int, str]:
    """By their numbers. A line with words is a caption, unless it looks like a row in which a number has gone wrong."""
    lines, widths, worded = {}, [], []
    for at, given in enumerate(text.splitlines(), 1):
        line = _LABEL.sub("", _ASIDES.sub(" ", _MISSING.sub("nan", given))).translate(_MARKS)
        cells = _cells(line)
        if words := [cell for cell in cells if not _NUMBER.fullmatch(cell)]:
            worded.append((at, len(cells), words))
        elif cells:
            lines[at] = line
            widths.append(len(cells))
    width = statistics.mode(widths) if widths else 0
    for at, count, words in worded:
        if set(words) <= {"...", "\N{HORIZONTAL ELLIPSIS}"}:
            raise ValueError(f'line {at} has "..." in place of some values; print them all')
        if count > 8 * len(words) or (count > 2 * len(words) and width in (0, count, count - len(words))):
            raise ValueError(
                f"line {at} has {quoted(words[0])} among its numbers; mend it, or start the line with #"
            )
    if not lines:
        raise ValueError("it has no line of numbers")
    return lines


def _as_table(lines: list[str]) -> _Rows | None:
    """If all lines have as many separators, with one number at most between two. An empty cell is then a NaN."""
    rows = [[cell.strip() for cell in _SEPARATOR.split(line)] for line in lines]
    if len(set(map(len, rows))) > 1 or any(" " in cell for row in rows for cell in row):
        return None
    # Some programs end each row with a separator.
    used = [index for index, column in enumerate(zip(*rows, strict=True)) if any(column)]
    return [[cell or "nan" for cell in row[used[0] : used[-1] + 1]] for row in rows]


def _dense_cells(at: int, line: str) -> list[str]:
    if re.search(r"\d *[,;] *[,;][,; ]*-?\d", line):
        raise ValueError(f"line {at} has an empty cell, and the rows differ in length; write nan into it")
    return _cells(line)


def _without_numbering(rows: _Rows) -> _Rows:
    """pandas, spreadsheets and loops number their rows, and pandas its columns too. But data may count as well."""
    columns = [str(index) for index in range(len(rows[-1]) - 1)]
    has_heading = len(rows) > 1 and rows[0] in (columns, ["nan", *columns])
    body = rows[1:] if has_heading else rows
    firsts = [row[0] for row in body]
    if not any(firsts == [str(start + index) for index in range(len(body))] for start in (0, 1)):
        return rows
    values = np.array([_value(cell) for row in body for cell in row])
    is_data = len(body) < 2 or not any("." in cell for cell in body[-1]) or (np.diff(values) >= 0).all()
    return rows if is_data and not has_heading else [row[1:] for row in body]


def _value(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return float.fromhex(cell) if "x" in cell.lower() else float(cell[:-1])


def _rounding(cells: list[str], values: NDArray[Any]) -> float:
    """Half of the largest value's last digit."""
    if values.dtype.kind != "f" or not (peak := abs(values[np.isfinite(values)]).max(initial=0)):
        return 0.0
    digits = max(len(re.sub(r"[eE].*|\D", "", cell).lstrip("0")) for cell in set(cells))
    return 0.0 if digits >= _FLOAT32_DIGITS else 0.51 * 10.0 ** (math.floor(math.log10(peak)) + 1 - digits)


def _narrowed(values: NDArray[np.float64]) -> NDArray[Any]:
    """Text has no dtype, so they get the first that holds them."""
    with np.errstate(all="ignore"):
        for dtype in _INTEGERS:
            if (values.astype(dtype) == values).all():
                return values.astype(dtype)
        floats = values.astype(np.float32)
    return floats if np.allclose(floats, values, rtol=1e-6, atol=0, equal_nan=True) else values
