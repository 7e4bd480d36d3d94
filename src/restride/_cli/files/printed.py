"""Numbers that a program has printed: columns, CSV, JSON, a C array, or what NumPy and PyTorch show.

The result is flat, in the order of the text. Comments, captions and labels are left out:

    conv1 output (1, 2, 3)          a caption
    row 0: 0.5, -1.25, 3e-2         a label, and three numbers
"""

from __future__ import annotations

import json
import re
import statistics
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from restride._cli.files.region import unreadable
from restride._cli.files.tensors import Contents, in_memory, name_after, quoted

SUFFIXES = (".txt", ".text", ".csv", ".tsv", ".json", ".log")

_NUMBER = re.compile(
    r"([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?))f?|([-+]?0x(?:[0-9a-f]{1,16}|[.0-9a-f]+p[-+]?\d{1,3}))",
    re.ASCII | re.IGNORECASE,
)
_ASIDES = re.compile(
    r"(?:^\s*#(?![A-Z/]+[\d!?]*(?:[,;\t]|$))|\s#\s|//).*|/\*.*?\*/"  # comments
    r"|\b(?:array|tensor|Array|np\.\w+)\("  # the calls that a repr spells
    r"|,\s*(?:dtype|device|grad_fn|requires_grad|shape|size)=.*"  # and their last arguments
    r'|"\w+"\s*:\s*(?:"[^"]*"|null|(?=[\[{]))'  # the keys of JSON, with values that are no numbers
    r"|(?<=nan)\(\w+\)"  # Windows' -nan(ind)
    r"|torch\.Size\(.*?\)|\[ \w+Type\{.*"  # shapes, as PyTorch and libtorch print them
)
_MISSING = re.compile(r'^""$|#NUM!|#DIV/0!|#VALUE!|#N/A|\bN/?A\b|\bnull\b|\b1\.#(?:[QS]NAN|IND)\d*')
"""How spreadsheets, pandas, R, JSON and old Windows programs write a NaN."""
_EMPTY_CELL = re.compile(r"(?:^|(?<=[,;]))(?=[,;])")
_LABEL = re.compile(r".*[:=]")
_SEPARATORS = str.maketrans(dict.fromkeys(",;|[](){}\"'", " ") | {"\N{MINUS SIGN}": "-"})
_DECIMAL_COMMA = re.compile(r"\d,\d+(?:[eE][-+]?\d+)?(?:;|\"|[ \t]+-?\d)|(?<![\d,])-0,\d|\d,0\d")
_INTEGERS = (np.int8, np.uint8, np.int16, np.uint16, np.int32)
_FEWEST_FOR_DIGITS = 16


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
        rows = _rows(text)
    except ValueError as error:
        raise unreadable(file, str(error)) from None
    if not rows:
        raise unreadable(file, "it has no line of numbers")
    rows = _without_numbering(rows, has_empty_heading=bool(re.match(r'\s*("")?[,;\t]', text.lstrip("\r\n"))))
    values = np.fromiter((number for row in rows for number in row), np.float64)
    return Contents([in_memory(name_after(file), _narrowed(values))])


def rounding_of(values: NDArray[Any]) -> tuple[float, float]:
    """How far printing few digits may have moved these floats; also as a share of their root mean square."""
    magnitudes = np.sort(abs(values[np.isfinite(values)])).astype(np.float64)
    # %g gives small values more decimals.
    largest = magnitudes[-max(magnitudes.size // 10, _FEWEST_FOR_DIGITS) :]
    for step in (10.0**-decimals for decimals in range(1, 12)):
        if largest.size < _FEWEST_FOR_DIGITS or not 0 < largest[-1] < step * 1e5:
            break
        if np.allclose(np.rint(largest / step) * step, largest, rtol=2e-7, atol=0):
            return 0.51 * step, 0.51 * step / float(np.sqrt(np.square(magnitudes).mean()))
    return 0.0, 0.0


def _decoded(data: bytes) -> str:
    """PowerShell writes UTF-16."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _without_numbering(rows: list[list[float]], *, has_empty_heading: bool) -> list[list[float]]:
    """pandas, spreadsheets and loops number their rows. In a table of whole numbers, that could be data too."""
    body = rows[len(rows[0]) < len(rows[-1]) :]
    numbers = [row[0] for row in body]
    if len(body) < 2 or numbers[0] not in (0, 1) or (np.diff(numbers) != 1).any():
        return rows
    is_numbered = has_empty_heading or any(each % 1 > 0 for row in body for each in row[1:])
    return [row[1:] for row in body] if is_numbered else rows


def _lines(text: str) -> list[str]:
    """Without their asides, and with one spelling for NaN."""
    lines = [_MISSING.sub("nan", _ASIDES.sub(" ", line)).strip() for line in text.splitlines()]
    if any(re.search(r"[][{}]", line) for line in lines):
        return lines
    # In CSV a NaN is an empty cell, unless it heads the rows' numbers, or every row ends in a separator.
    is_open = [line.endswith((",", ";")) for line in lines if line]
    end = "," * (2 * sum(is_open) < len(is_open))
    return [
        _EMPTY_CELL.sub("nan", " " * (at == 0) + line + end) if re.search(r"\d", line) else line
        for at, line in enumerate(lines)
    ]


def _rows(text: str) -> list[list[float]]:
    """A line with words is a caption, unless it looks like a row in which a number has gone wrong."""
    rows, worded = [], []
    for at, line in enumerate(_lines(text), 1):
        label = _LABEL.match(line)
        cells = line[label.end() if label else 0 :].translate(_SEPARATORS).split()
        found = [_NUMBER.fullmatch(cell) for cell in cells]
        if not all(found):
            worded.append(
                (at, len(cells), [cell for cell, each in zip(cells, found, strict=True) if not each])
            )
        elif cells:
            rows.append([float(each[1] or float.fromhex(each[2])) for each in found if each])
    width = statistics.mode(map(len, rows)) if rows else 0
    for at, count, words in worded:
        if set(words) <= {"...", "\N{HORIZONTAL ELLIPSIS}"}:
            raise ValueError(f'line {at} has "..." in place of some values; print them all')
        if count > 8 * len(words) or (count > 2 * len(words) and width in (0, count, count - len(words))):
            raise ValueError(
                f"line {at} has {quoted(words[0])} among its numbers; mend it, or start the line with #"
            )
    return rows


def _narrowed(values: NDArray[np.float64]) -> NDArray[Any]:
    """Text has no dtype, so they get the first that holds them."""
    with np.errstate(all="ignore"):
        for dtype in _INTEGERS:
            if (values.astype(dtype) == values).all():
                return values.astype(dtype)
        floats = values.astype(np.float32)
    return floats if np.allclose(floats, values, rtol=1e-6, atol=0, equal_nan=True) else values
