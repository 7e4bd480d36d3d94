"""What the resamplers of the CPU and of the GPU share: the two passes, and their arithmetic.

Both make a square tile of the result. The first pass filters some *lines* of the frame along one axis, and the
second filters across those lines. Which axis comes first changes the bytes, and Pillow decides it by the sizes. So
it is data, and a line may be a stored row or a stored column. Each pass takes its input a chunk at a time and adds
to its sums, so a fixed amount of memory serves filters of any width.
"""

from __future__ import annotations

from typing import NamedTuple

from restride._codegen.ir import F32, I32, Builder, Expr, Op, Type, const, maximum, minimum, select
from restride._codegen.lower.frames.planes import Planes, clamped
from restride._codegen.lower.frames.reader import ROUNDER, Pixel, PixelReader, Samples
from restride._codegen.lower.frames.records import FIRST, SECOND, WEIGHTS
from restride._codegen.lower.frames.weights import BLOCK, PRECISION
from restride._codegen.lower.indexing import Divisor, is_below
from restride._codegen.target import Native
from restride._format.pixels import GRAY
from restride._format.sampling import Resampling

TILES_ACROSS, TILES_DOWN = Divisor("tiles_across"), Divisor("tiles_down")
TAP_BYTES = 4 * BLOCK
_GRAY_WEIGHTS = (19595, 38470, 7471)
"""Pillow's, in 16 bits."""


def taps_per_word(key: Resampling, native: Native) -> int:
    return 2 if key.is_exact and Op.MULTIPLY_PAIRS in native else 1


class Edges(NamedTuple):
    """Stored pixels outside `low` to `high` repeat the nearest within. Then those outside `size` are the border."""

    low: Expr
    high: Expr
    size: Expr

    def within(self, pixel: Expr) -> tuple[Expr, Expr]:
        """The pixel of the frame that a tap reads, and whether it is not the border."""
        repeated = minimum(maximum(pixel, self.low), self.high)
        return clamped(repeated, self.size - 1), is_below(repeated, self.size)


class AxisPass:
    """One axis of a tile. Output k of the table is pixel `zero + k * direction` of the result.

    Its taps begin at the stored pixel `origin` plus its start.
    """

    def __init__(self, code: Builder, planes: Planes, name: str, corner: Expr, side: Expr) -> None:
        def number(field: str) -> Expr:
            return code.let(planes.number(f"{name}_{field}"))

        self._memory, self._table = code.memory(WEIGHTS, "input"), number("table")
        self.taps, self.count, self._origin = number("taps"), number("count"), number("origin")
        self.edges = Edges._make(map(number, Edges._fields))
        self._direction, self._zero = number("direction"), code.let(number("zero") - corner)
        self._weights = code.let(self._table + (self.count + (BLOCK - 1) & -BLOCK) * 4)
        ends = self.output(const(0, I32)), self.output(side - 1)
        self.first_output = code.let(clamped(minimum(*ends), self.count))
        self.stop_output = code.let(clamped(maximum(*ends) + 1, self.count))
        self.is_empty = code.let(self.first_output >= self.stop_output)
        """Whether the tile has only border along this axis."""
        last = clamped(self.stop_output - 1, self.count - 1)
        self.begin = code.let(self.start(minimum(self.first_output, last)))
        self.end = code.let(self.start(last) + self.taps)
        """The stored pixels that the tile needs."""

    def output(self, place: Expr) -> Expr:
        """The one at a place in the tile. It may not exist."""
        return (place - self._zero) * self._direction

    def place(self, output: Expr) -> Expr:
        return self._zero + output * self._direction

    @property
    def first_place(self) -> Expr:
        return minimum(self._zero, self.place(self.count - 1))

    def has(self, place: Expr) -> Expr:
        return is_below(self.output(place), self.count)

    def start(self, output: Expr) -> Expr:
        return self._origin + self._memory.load(self._table + output * 4, I32)

    def weights(self, output: Expr) -> Expr:
        """The offset of an output's first."""
        return self._weights + ((output & -BLOCK) * self.taps + (output & BLOCK - 1)) * 4

    def weight(self, offset: Expr, type_: Type) -> Expr:
        return self._memory.load(offset, type_)


class ResampledTile:
    def __init__(self, code: Builder, key: Resampling, number: Expr, side: Expr, lanes: int) -> None:
        self.key, self.planes = key, Planes(code, key)
        rows, column = TILES_ACROSS.divmod(code, number)
        frame, row = TILES_DOWN.divmod(code, rows)
        self.frame, self.x, self.y = code.let(frame), code.let(column * side), code.let(row * side)
        self.planes.choose(self.frame)
        self.planes.hold()
        self.is_vertical_first, self.is_first_along_rows = (
            code.let(self.planes.number(name).differs(0))
            for name in ("is_vertical_first", "is_first_along_rows")
        )
        self.first = AxisPass(code, self.planes, FIRST, select(self.is_vertical_first, self.y, self.x), side)
        self.second = AxisPass(
            code, self.planes, SECOND, select(self.is_vertical_first, self.x, self.y), side
        )
        self.is_empty = code.let(self.first.is_empty | self.second.is_empty)
        self._weighs_gray = key.is_exact and key.channels == GRAY and key.pixels.names.strip("A") != "Y"
        self.reader, self._result = (
            PixelReader(self.planes, key.pixels, channels, lanes, has_short_rows=key.has_short_rows)
            for channels in ("RGB" if self._weighs_gray else key.channels, key.channels)
        )
        self.type = I32 if key.is_exact else F32
        """Of weights, levels and sums. A level is a channel's value on its way into a pass."""

    def levels(self, samples: Samples, is_inside: Expr | None) -> list[Expr]:
        key, lanes = self.key, next(iter(samples.values())).type.lanes
        levels = self.reader.colour(samples)
        if key.is_exact:
            names = "RGB" if self._weighs_gray else key.channels
            are_levels = key.pixels.bits == 8 and "Y" not in samples and not key.pixels.is_on_white
            levels = [
                samples[name].to(I32) if are_levels and name in samples else _rounded(value)
                for name, value in zip(names, levels, strict=True)
            ]
        if self._weighs_gray:
            red, green, blue = map(Expr.__mul__, levels, _GRAY_WEIGHTS)
            levels = [red + green + blue + (1 << 15) >> 16]
        if key.crosses and is_inside is not None:
            borders = map(_rounded, self._result.border()) if key.is_exact else self._result.border()
            levels = [select(is_inside, *pair) for pair in zip(levels, borders, strict=True)]
        if self._has_alpha:
            products = [level * self._premultiplier(levels[3]) + 128 for level in levels[:3]]
            levels = [*((product >> 8) + product >> 8 for product in products), levels[3]]
        return [level.spread(lanes) for level in levels]

    def levels_at(self, along: Expr, line: Expr) -> list[Expr]:
        """Of any pixel of any line."""
        (along, is_along), (line, is_line) = self.first.edges.within(along), self.second.edges.within(line)
        x, y = select(self.is_first_along_rows, along, line), select(self.is_first_along_rows, line, along)
        return self.levels(self.reader.samples(self.reader.row(y), [x])[0], is_along & is_line)

    def product(self, level: Expr, weight: Expr) -> Expr:
        # An infinity or a NaN must not spread to where it has no weight.
        return select(weight.equals(0), 0, level * weight) if self.key.pixels.is_float else level * weight

    def level_of(self, total: Expr) -> Expr:
        return clamped(total + (1 << PRECISION - 1) >> PRECISION, 255) if self.key.is_exact else total

    def pixel(self, levels: list[Expr], is_inside: Expr) -> Pixel:
        """From the levels that the second pass gives, or else the border."""
        if self._has_alpha:
            alpha = self._premultiplier(levels[3])
            alpha = select(alpha.equals(0), 255, alpha)
            levels = [*(minimum(level * 255 // alpha, 255) for level in levels[:3]), levels[3]]
        if self.key.is_exact:
            levels = [level.to(F32) for level in levels]
        elif not self.key.pixels.is_float:
            levels = [clamped(level, self.key.pixels.highest) for level in levels]
        return self._result.or_border(is_inside, self._result.settled(levels))

    @property
    def _has_alpha(self) -> bool:
        """Pillow weighs colours by their alpha, so that those of transparent pixels do not show."""
        return self.key.is_exact and len(self.key.channels) == 4

    def _premultiplier(self, alpha: Expr) -> Expr:
        return select(self.planes.number("premultiplies").differs(0), alpha, 255)


def _rounded(value: Expr) -> Expr:
    """To the nearest byte, and from a tie to the even one."""
    return (value + ROUNDER).view(I32) & 0xFF
