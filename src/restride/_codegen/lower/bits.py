"""Words as lists of narrower integers, lowest bits first. A word of more than 64 bits is a vector of uint32."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from restride._base.dtypes import Packing
from restride._codegen.ir import U8, U32, Expr, Type, uint, vector


def word_type(size: int) -> Type:
    return uint(8 * size) if size <= 8 else U32.times(size // 4)


def split_bits(word: Expr, bits: int) -> list[Expr]:
    """Pieces of less than a byte come as bytes."""
    if word.type.lanes == 1:
        shifted = [word >> shift for shift in range(0, word.type.bits, bits)]
        return [(piece & (1 << bits) - 1).to(U8) if bits < 8 else piece.to(uint(bits)) for piece in shifted]
    lanes = [word.lane(lane) for lane in range(word.type.lanes)]
    if bits == 64:
        return [join_bits(lanes[first : first + 2]) for first in range(0, len(lanes), 2)]
    return [piece for lane in lanes for piece in split_bits(lane, bits)]


def join_bits(pieces: Sequence[Expr], bits: int = 0) -> Expr:
    """`bits` is the width of a piece, if that is less than its type's."""
    bits = bits or pieces[0].type.bits
    if bits * len(pieces) <= 32 or (bits * len(pieces) == 64 and bits >= 32):
        word = uint(bits * len(pieces))
        return _any_bits(piece.to(word) << index * bits for index, piece in enumerate(pieces))
    if bits == 64:
        return vector([half for piece in pieces for half in split_bits(piece, 32)])
    per_lane = 32 // bits
    lanes = [join_bits(pieces[first : first + per_lane], bits) for first in range(0, len(pieces), per_lane)]
    return join_bits(lanes) if len(lanes) == 2 else vector(lanes)


def elements_of(word: Expr, element: Type, packing: Packing) -> list[Expr]:
    pieces = split_bits(word, element.bits // packing.per_byte)
    return [pieces[packing.place(index)] for index in range(len(pieces))]


def word_of(elements: Sequence[Expr], packing: Packing) -> Expr:
    pieces = [elements[packing.place(index)] for index in range(len(elements))]
    return join_bits(pieces, elements[0].type.bits // packing.per_byte)


def elements_from(byte: Expr, offset: Expr, count: int, packing: Packing) -> list[Expr]:
    """Some of a byte's elements, from an offset that is known only at run time and is a multiple of `count`."""
    bits, last = 8 // packing.per_byte, packing.per_byte - 1
    first = ((offset & last) ^ (packing.place(0) & -count)).to(U32)
    pieces = split_bits(byte.to(U32) >> first * bits, bits)[:count]
    return pieces[::-1] if packing.is_big else pieces


def unpack_lanes(packed: Expr, packing: Packing) -> Expr:
    """A vector of bytes as a longer one, with a byte for each element."""
    bits, wide = 8 // packing.per_byte, packed.to(uint(8 * packing.per_byte))
    moved = (_moved(wide, packing.place(index) * bits, 8 * index, bits) for index in range(packing.per_byte))
    return _any_bits(moved).view(U8)


def pack_lanes(elements: Expr, packing: Packing) -> Expr:
    """The reverse of `unpack_lanes`."""
    if packing.per_byte == 1:
        return elements
    bits, wide = 8 // packing.per_byte, elements.view(uint(8 * packing.per_byte))
    moved = (_moved(wide, 8 * index, packing.place(index) * bits, bits) for index in range(packing.per_byte))
    return _any_bits(moved).to(U8)


def _moved(word: Expr, start: int, target: int, bits: int) -> Expr:
    shifted = word << target - start if target > start else word >> start - target
    return shifted & (1 << bits) - 1 << target


def _any_bits(parts: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.or_, parts)
