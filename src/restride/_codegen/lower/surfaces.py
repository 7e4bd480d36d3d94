"""Buffers and images behind one interface: words at byte offsets.

An image counts as its rows end to end, and its only word is a whole texel.
"""

from __future__ import annotations

from typing import NamedTuple

from restride._base.dtypes import DTYPES, DType
from restride._codegen.ir import (
    F32,
    I32,
    U16,
    U32,
    Builder,
    Expr,
    Op,
    Type,
    intrinsic,
    parameter,
    uint,
    vector,
)
from restride._codegen.lower.bits import join_bits, split_bits
from restride._codegen.lower.casts import round_to_even
from restride._codegen.lower.indexing import Arguments, Divisor
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec
from restride._describe.rule import Rule
from restride._format.storage import RGBA

WORD_BYTES = 16
"""The widest access to a buffer."""

_READS = {"float": Op.READ_FLOAT, "unorm": Op.READ_FLOAT, "int": Op.READ_INT, "uint": Op.READ_UINT}
_WRITES = {"float": Op.WRITE_FLOAT, "unorm": Op.WRITE_FLOAT, "int": Op.WRITE_INT, "uint": Op.WRITE_UINT}


class Channel(NamedTuple):
    """How an RGBA image stores each of its four channels."""

    kind: str
    """float, int, uint, or unorm: an unsigned integer that kernels see as a fraction of its largest value."""
    bits: int

    @property
    def texel_bytes(self) -> int:
        return RGBA * self.bits // 8

    @property
    def dtype(self) -> DType:
        return DTYPES[f"{self.kind.replace('unorm', 'uint')}{self.bits}"]


class Image(NamedTuple):
    channel: Channel
    width: int
    height: int

    @property
    def spec(self) -> ArraySpec:
        return ArraySpec.dense((self.height, self.width, RGBA), self.channel.dtype)


class Surfaces(NamedTuple):
    """What a schedule needs to know about the memory of the source and the destination."""

    src_image: Image | None = None
    dst_image: Image | None = None
    misalignments: tuple[int, int] | None = (0, 0)
    """On a GPU, how far each lies into a word; the kernel is passed that word. None if nothing is known."""
    dst_alignment: int = 1
    dst_offset: int = 0
    """On a CPU, the destination is known to start so far past a multiple of that."""

    def dst_into(self, line_bytes: int) -> int | None:
        return self.dst_offset % line_bytes if self.dst_alignment >= line_bytes else None

    @property
    def channels(self) -> tuple[Channel | None, Channel | None]:
        return self.src_image and self.src_image.channel, self.dst_image and self.dst_image.channel

    @property
    def image_reaches(self) -> list[int]:
        """Bounds on offsets into the images, of which the work may be only a chunk."""
        return [4 * image.spec.nbytes for image in (self.src_image, self.dst_image) if image]

    def arguments(self) -> Arguments:
        images = {SRC: self.src_image, DST: self.dst_image}
        return {
            name: value
            for side, image in images.items()
            if image
            for name, value in _width(side).arguments(image.width).items()
        }


def words_of(rule: Rule, channels: tuple[Channel | None, Channel | None]) -> tuple[int, int]:
    """The length of the source's and the destination's words, as the nest's offsets count."""
    src, dst = (channel.texel_bytes if channel else WORD_BYTES for channel in channels)
    return rule.src_unit * (1 if rule.loader else src), rule.dst_unit * (1 if rule.drawing else dst)


class Surface:
    def __init__(self, code: Builder, name: str, channel: Channel | None, word: int) -> None:
        self._code, self._name, self.channel, self.word = code, name, channel, word
        if name == SRC:
            self._memory = code.memory(name, "input_image" if channel else "input")
        else:
            self._memory = code.memory(name, "output_image" if channel else "output")

    @classmethod
    def pair(
        cls, code: Builder, rule: Rule, channels: tuple[Channel | None, Channel | None]
    ) -> tuple[Surface, Surface]:
        src, dst = zip((SRC, DST), channels, words_of(rule, channels), strict=True)
        return cls(code, *src), cls(code, *dst)

    def load(self, offset: Expr, word: Type) -> Expr:
        if not self.channel:
            return self._memory.load(offset, word)
        texel = intrinsic(
            _READS[self.channel.kind], U32.times(RGBA), *self._coordinates(offset, self.channel)
        )
        return join_bits([_stored(texel.lane(lane), self.channel) for lane in range(RGBA)])

    def store(self, offset: Expr, word: Expr) -> None:
        if not self.channel:
            self._code.store(self._memory, offset, word)
            return
        texel = vector([_presented(bits, self.channel) for bits in split_bits(word, self.channel.bits)])
        self._code.effect(_WRITES[self.channel.kind], *self._coordinates(offset, self.channel), texel)

    def _coordinates(self, offset: Expr, channel: Channel) -> tuple[Expr, Expr]:
        offset = offset + parameter(f"{self._name}_offset").to(offset.type)
        y, x = _width(self._name).divmod(self._code, offset >> channel.texel_bytes.bit_length() - 1)
        return x.to(I32), y.to(I32)


def _width(side: str) -> Divisor:
    return Divisor(f"{side}_width")


def _presented(stored: Expr, channel: Channel) -> Expr:
    """The 32 bits that a kernel hands over for a channel. They are exact, so the driver has nothing to round."""
    if channel.kind == "unorm":
        return (stored.to(F32) * (1 / ((1 << channel.bits) - 1))).view(U32)
    if channel == ("float", 16):
        return intrinsic(Op.HALF_TO_FLOAT, F32, stored).view(U32)
    return (stored.view(Type("int", channel.bits)).to(I32) if channel.kind == "int" else stored).to(U32)


def _stored(presented: Expr, channel: Channel) -> Expr:
    if channel.kind == "unorm":
        return round_to_even(presented.view(F32) * ((1 << channel.bits) - 1)).to(uint(channel.bits))
    if channel == ("float", 16):
        return intrinsic(Op.FLOAT_TO_HALF, U16, presented.view(F32))
    return presented.to(uint(channel.bits))
