"""Words as lists of narrower integers, lowest bits first. A word of more than 64 bits is a vector of uint32."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from restride._ir import U32, Expr, Type, uint, vector


def word_type(size: int) -> Type:
    return uint(8 * size) if size <= 8 else U32.times(size // 4)


def split_bits(word: Expr, bits: int) -> list[Expr]:
    if word.type.lanes == 1:
        return [(word >> shift).to(uint(bits)) for shift in range(0, word.type.bits, bits)]
    lanes = [word.lane(lane) for lane in range(word.type.lanes)]
    if bits == 64:
        return [join_bits(lanes[first : first + 2]) for first in range(0, len(lanes), 2)]
    return [piece for lane in lanes for piece in split_bits(lane, bits)]


def join_bits(pieces: Sequence[Expr]) -> Expr:
    bits = pieces[0].type.bits
    if bits * len(pieces) <= 32 or (bits * len(pieces) == 64 and bits >= 32):
        word = uint(bits * len(pieces))
        return functools.reduce(
            operator.or_, (piece.to(word) << index * bits for index, piece in enumerate(pieces))
        )
    if bits == 64:
        return vector([half for piece in pieces for half in split_bits(piece, 32)])
    per_lane = 32 // bits
    lanes = [join_bits(pieces[first : first + per_lane]) for first in range(0, len(pieces), per_lane)]
    return join_bits(lanes) if len(lanes) == 2 else vector(lanes)
