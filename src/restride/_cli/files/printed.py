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
    r"([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?))f?|([-+]?0x[0-9a-f]{1,16})",
    re.ASCII | re.IGNORECASE,
)
_ASIDES = re.compile(
    r"(?:^\s*#(?![A-Z/]+[\d!?]*[,;\t])|\s#\s|//).*|/\*.*?\*/"  # comments
    r"|\b(?:array|tensor|Array|np\.\w+)\("  # the calls that a repr spells
    r"|,\s*(?:dtype|device|grad_fn|requires_grad|shape|size)=.*"  # and their last arguments
    r'|"\w+"\s*:\s*(?:"[^"]*"|(?=[\[{]))'  # the keys of JSON, with values that are text
    r"|(?<=nan)\(\w+\)"  # Windows' -nan(ind)
)
_EMPTY_CELL = re.compile(r"(?:^|(?<=\d[,;]))(?=[,;]+-?\d)")
_LABEL = re.compile(r".*[:=]")
_SEPARATORS = str.maketrans(dict.fromkeys(",;|[](){}\"'", " ") | {"\N{MINUS SIGN}": "-"})
_DECIMAL_COMMA = re.compile(r"\d,\d+(?:[eE][-+]?\d+)?(?:;|\"|[ \t]+-?\d)|(?<![\d,])-0,\d|\d,0\d")
_INTEGERS = (np.int8, np.uint8, np.int16, np.uint16, np.int32)


def is_text(start: bytes) -> bool:
    """Whether a file that begins so is text with numbers in it."""
    text = _decoded(start)[:-1]
    return (
        "".join(text.split()).isprintable()
        and "\ufffd" not in text
        and len(re.findall(r"\d[\s,;]", text)) > 2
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
    # pandas and spreadsheets number the rows, under an empty first heading.
    if re.match(r'\s*("")?[,;\t]', text.lstrip("\r\n")) and [row[0] for row in rows[-2:]] in _last_numbers(
        len(rows)
    ):
        rows = [row[1:] for row in rows[len(rows[0]) < len(rows[-1]) :]]
    values = np.fromiter((number for row in rows for number in row), np.float64)
    return Contents([in_memory(name_after(file), _narrowed(values))])


def _decoded(data: bytes) -> str:
    """PowerShell writes UTF-16."""
    return data.decode(json.detect_encoding(data), errors="replace")


def _last_numbers(rows: int) -> list[list[int]]:
    return [[last - 1, last] for last in range(rows - 2, rows + 1)]


def _rows(text: str) -> list[list[float]]:
    """A line with words is a caption, unless it looks like a row in which a number has gone wrong."""
    rows, worded = [], []
    for at, line in enumerate(text.splitlines(), 1):
        # The first line may head a column of row numbers with nothing.
        line = _EMPTY_CELL.sub(" nothing ", " " * (at == 1) + _ASIDES.sub(" ", line))
        label = _LABEL.match(line)
        cells = line[label.end() if label else 0 :].translate(_SEPARATORS).split()
        found = [_NUMBER.fullmatch(cell) for cell in cells]
        if not all(found):
            worded.append(
                (at, len(cells), [cell for cell, each in zip(cells, found, strict=True) if not each])
            )
        elif cells:
            rows.append([float(each[1] or int(each[2], 16)) for each in found if each])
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
