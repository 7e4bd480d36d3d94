"""The layout notation: text to pieces and back.

"NCHW4c" has five pieces, slowest first: N, C, H, W and a block of 4 along C. Channel c lies at position
c // 4 of the piece C and at position c % 4 of the block.

In general an index i lies at position i // step % size of each piece of its axis. The axis's one outer
piece has no size, and its step is the product of the blocks. So the pieces of an axis are the digits of
a mixed-radix number, and a layout is an order for all the digits.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from restride._base.errors import FormatError
from restride._base.lazy import lazy

MAX_PIECES = 64
MAX_TEXT = 2048

_TOKEN = re.compile(r"\s*(?:(?P<bar>\|)|(?P<size>[0-9]+)?\s*(?P<axis>[A-Za-z])(?:\s*@\s*(?P<step>[0-9]+))?)")


class Piece(NamedTuple):
    """One physical dimension: a block of an axis, or with no size the axis's outer piece."""

    axis: str
    size: int | None
    step: int


@dataclass(frozen=True)
class Layout:
    pieces: tuple[Piece, ...]
    row_pieces: int | None = None
    """For a texture, how many pieces stand before the bar."""

    @lazy
    def axes(self) -> tuple[str, ...]:
        return tuple(piece.axis for piece in self.pieces if piece.size is None)

    @lazy
    def blocked_axes(self) -> frozenset[str]:
        return frozenset(piece.axis for piece in self.pieces if piece.size is not None)

    def __str__(self) -> str:
        stepped = {
            piece.axis
            for position, piece in enumerate(self.pieces)
            if piece.size and piece.step != _block_product(piece.axis, self.pieces[position + 1 :])
        }
        words = [_spell(piece, with_step=piece.axis in stepped) for piece in self.pieces]
        if self.row_pieces is not None:
            words.insert(self.row_pieces, "|")
        return " ".join("".join(words).split())


def _spell(piece: Piece, *, with_step: bool) -> str:
    if piece.size is None:
        return piece.axis
    block = f"{piece.size}{piece.axis.lower()}"
    return f" {block}@{piece.step} " if with_step else block


class _Token(NamedTuple):
    """A piece as written, or with the axis "|" the bar."""

    axis: str
    size: int | None
    step: int | None
    column: int


def _block_product(axis: str, pieces: tuple[Piece, ...] | list[_Token]) -> int:
    return math.prod(piece.size for piece in pieces if piece.axis == axis and piece.size)


@lru_cache(maxsize=1024)
def parse_layout(text: str) -> Layout:
    if len(text) > MAX_TEXT:
        raise FormatError(f"the layout has {len(text)} characters; the limit is {MAX_TEXT}")
    tokens = list(_tokenise(text))
    bars = [position for position, token in enumerate(tokens) if token.axis == "|"]
    if len(bars) > 1:
        raise _fault(text, tokens[bars[1]].column, "a texture has only one bar")
    if bars and bars[0] == len(tokens) - 1:
        raise _fault(text, tokens[-1].column, "a texture needs columns after its bar")
    tokens = [token for token in tokens if token.axis != "|"]
    if len(tokens) > MAX_PIECES:
        raise _fault(text, tokens[MAX_PIECES].column, f"a layout has at most {MAX_PIECES} pieces")

    pieces = tuple(
        Piece(axis, size, step or _block_product(axis, tokens[position + 1 :] if size else tokens))
        for position, (axis, size, step, _) in enumerate(tokens)
    )
    for axis in dict.fromkeys(piece.axis for piece in pieces):
        own = [
            (piece, token.column) for piece, token in zip(pieces, tokens, strict=True) if piece.axis == axis
        ]
        _check_axis(text, axis, own)
    return Layout(pieces, bars[0] if bars else None)


def _tokenise(text: str) -> Iterator[_Token]:
    position, end = 0, len(text.rstrip())
    while position < end:
        column = len(text) - len(text[position:].lstrip())
        match = _TOKEN.match(text, position)
        if match is None:
            if text[column] in "0123456789":
                raise _fault(text, column, "a block size needs an axis letter after it, as in 4c")
            raise _fault(text, column, "expected an axis letter, a block such as 4c, or |")
        size, step = (match[name] and int(match[name]) for name in ("size", "step"))
        if size == 0 or step == 0:
            raise _fault(text, column, "block sizes and steps start at 1")
        if step and not size:
            raise _fault(text, column, "only a block takes a step, as in 4c@2")
        yield _Token(match["bar"] or match["axis"].upper(), size or None, step or None, column)
        position = match.end()


def _check_axis(text: str, axis: str, pieces: list[tuple[Piece, int]]) -> None:
    outer_columns = [column for piece, column in pieces if piece.size is None]
    if not outer_columns:
        raise _fault(text, pieces[0][1], f"there is a block of {axis}, but no axis {axis}")
    if len(outer_columns) > 1:
        raise _fault(text, outer_columns[1], f"axis {axis} appears twice (letter case carries no meaning)")
    covered = 1
    for step, size, column in sorted((piece.step, piece.size, at) for piece, at in pieces if piece.size):
        if step != covered:
            raise _fault(
                text, column, f"the steps of {axis} do not tile it: expected @{covered}, not @{step}"
            )
        covered *= size


def _fault(text: str, column: int, problem: str) -> FormatError:
    return fault_in("layout", text, column, problem)


def fault_in(what: str, text: str, column: int, problem: str) -> FormatError:
    shown = "".join(character if character.isprintable() else " " for character in text)
    return FormatError(
        f"bad {what} {text!r} at character {column + 1}: {problem}\n  {shown}\n  {' ' * column}^"
    )
