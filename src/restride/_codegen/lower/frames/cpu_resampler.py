"""The CPU's resampler. A tile stays in a thread's scratch memory from the frame to the canvas.

In both passes all lanes take the same taps with the same weights, as they lie across the direction of the pass:

    frame  --transposed-->  stage  --first pass-->  sums  --transposed-->  middle  --second pass-->  totals
    a lane for each line                                  a lane for each output of the first pass

Where the machine multiplies pairs of int16, a word holds the levels of two neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from restride._codegen.ir import (
    I32,
    I64,
    U32,
    Builder,
    Expr,
    Kernel,
    Memory,
    Op,
    Variable,
    address_of,
    const,
    intrinsic,
    iota,
    maximum,
    minimum,
    parameter,
    select,
    vector,
)
from restride._codegen.lower.cpu.transposes import CELL_BYTES, interleave, part
from restride._codegen.lower.frames.canvas import Canvas, Painter
from restride._codegen.lower.frames.reader import byte_of
from restride._codegen.lower.frames.resampling import TAP_BYTES, AxisPass, ResampledTile, taps_per_word
from restride._codegen.lower.frames.weights import LOW_BITS
from restride._codegen.lower.indexing import is_below
from restride._format.sampling import Resampling

MAX_TILE = 128
_CHUNK_WORDS, _CHUNK_LINES = 128, 128
"""Of the first pass, which fits the first-level cache, and of the second."""
_GROUP, _CELL, _LINE_BYTES = 16, CELL_BYTES // 4, 64


@dataclass(frozen=True)
class CpuResampler:
    canvas: Canvas
    lanes: int

    def build(self) -> Kernel:
        code = Builder()
        with code.loop(parameter("first").to(I32), parameter("last").to(I32)) as number:
            _Writer(code, self.canvas, self.lanes, number).write()
        return code.finish("resample")


class _Array:
    """In scratch memory: rows, each with some words for each channel."""

    def __init__(self, start: int, rows: int, channels: int, words: int) -> None:
        self.start, self._channel_bytes = start, 4 * words
        # Rows that lay a power of two apart would share a few sets of the cache.
        self.stride = channels * self._channel_bytes + _LINE_BYTES * (words == MAX_TILE)
        self.stop = start + rows * self.stride

    def row(self, row: Expr, word: Expr | int = 0) -> Expr:
        return parameter("scratch") + (row * self.stride + word * 4).to(I64) + self.start

    def offset(self, channel: int, row: int = 0) -> int:
        return channel * self._channel_bytes + row * self.stride


class _Writer:
    def __init__(self, code: Builder, canvas: Canvas, lanes: int, number: Expr) -> None:
        key = canvas.rule.loader
        assert isinstance(key, Resampling)
        self.code, self.key, self.lanes, self.channels = code, key, lanes, range(len(key.channels))
        self.per_word, self.side = taps_per_word(key, canvas.native), code.field("tile_side", I32)
        self.tile, self.painter = (
            ResampledTile(code, key, number, self.side, lanes),
            Painter(code, canvas, lanes),
        )
        self.vector = self.tile.type.times(lanes)
        self.together = 2 if self.per_word == 1 or self.vector.size == _LINE_BYTES else 1
        """The vectors that share each weight of the second pass. Pairs need more registers than AVX2 has for two."""
        row_bytes = [(_GROUP >> each.x_shift) * each.step for each in key.pixels.components]
        self.group = _GROUP * (2 if any(each % CELL_BYTES for each in row_bytes) else 1)
        """The fewest pixels that are whole cells in every plane."""
        count = len(key.channels)
        # A group that is moved to fit the frame may reach beyond either end of the stage.
        self.stage = _Array(self.group * count * 4 * lanes, _CHUNK_WORDS + 2 * self.group, count, lanes)
        self.sums = _Array(self.stage.stop, MAX_TILE, count, lanes)
        self.middle = _Array(self.sums.stop, _CHUNK_LINES, count, MAX_TILE)
        self.totals = _Array(self.middle.stop, MAX_TILE, count, MAX_TILE)
        self.turned = _Array(self.totals.stop, MAX_TILE, count, MAX_TILE)

    def write(self) -> None:
        code, tile, second = self.code, self.tile, self.tile.second
        with code.when(~tile.is_empty):
            pending, begin = code.variable(second.first_output), code.let(second.begin & -2)
            with code.loop(begin, second.end, _CHUNK_LINES) as start:
                stop = code.let(minimum(start + _CHUNK_LINES, second.end))
                with code.loop(start, stop, self.lanes) as line:
                    self._first_pass(line)
                    self._to_middle(line - start)
                with (
                    self._outputs(second, pending, start, stop, self.together) as (place, add),
                    self._places(tile.first, self.together * self.lanes) as word,
                ):
                    add(self.middle, self.totals.row(place, word), self.totals, word)
            with code.when(tile.is_vertical_first):
                self._turn()
        self._paint()

    def _places(self, axis: AxisPass, step: int) -> AbstractContextManager[Expr]:
        """Those in the tile that the picture has, in steps from a multiple of the step."""
        ends = axis.place(axis.first_output), axis.place(axis.stop_output - 1)
        return self.code.loop(minimum(*ends) & -step, maximum(*ends) + 1, step)

    def _first_pass(self, line: Expr) -> None:
        code, first, length = self.code, self.tile.first, _CHUNK_WORDS * self.per_word
        pending = code.variable(first.first_output)
        with code.loop(first.begin & -2, first.end, length) as start:
            stop = code.let(minimum(start + length, first.end))
            with code.when(self.tile.is_first_along_rows):
                self._stage_rows(line, start, stop)
            with code.otherwise():
                self._stage_columns(line, start, stop)
            with self._outputs(first, pending, start, stop) as (place, add):
                add(self.stage, self.sums.row(place), self.sums, 0)

    @contextmanager
    def _outputs(
        self, axis: AxisPass, pending: Variable, start: Expr, stop: Expr, vectors: int = 1
    ) -> Iterator[tuple[Expr, Callable[[_Array, Expr, _Array, Expr | int], None]]]:
        """Each output that has taps in a chunk: its place, and a function that adds those taps to its sums."""
        code, shift = self.code, self.per_word - 1

        def is_due(output: Expr) -> Expr:
            return (output < axis.stop_output) & (axis.start(output) < stop)

        following = code.variable(code.get(pending))
        more = code.variable(is_due(code.get(following)))
        with code.when(code.get(more)), code.repeat_while(more):
            output = code.get(following)
            first = code.let(axis.start(output))
            low, high = code.let(maximum(start - first, 0)), code.let(minimum(stop - first, axis.taps))
            weights = code.let(axis.weights(output).to(I64))
            taps = [code.let(weights + each.to(I64) * TAP_BYTES) for each in (low, high)]
            row = code.let(first + low - start >> shift)

            def add(levels: _Array, address: Expr, sums: _Array, word: Expr | int) -> None:
                memory = Memory.at(code.let(address))
                offsets = self._offsets(sums, vectors)
                held = [code.variable(const(0, self.vector)) for _ in offsets]
                # An earlier chunk had the output's first taps.
                with code.when(low > 0):
                    for each, offset in zip(held, offsets, strict=True):
                        code.set(each, memory.load(offset, self.vector))
                after = self._weighted(axis, list(map(code.get, held)), levels, levels.row(row, word), *taps)
                for offset, total in zip(offsets, after, strict=True):
                    code.store(memory, offset, total)

            yield code.let(axis.place(output)), add
            code.set(pending, select(first + axis.taps <= stop, output + 1, code.get(pending)))
            code.set(following, output + 1)
            code.set(more, is_due(output + 1))

    def _offsets(self, array: _Array, vectors: int) -> list[int]:
        return [
            array.offset(channel) + index * self.vector.size
            for channel in self.channels
            for index in range(vectors)
        ]

    def _weighted(
        self, axis: AxisPass, before: Sequence[Expr], levels: _Array, row: Expr, first: Expr, stop: Expr
    ) -> list[Expr]:
        """The sums, with the weights between two offsets times the rows from an address on."""
        code, tile = self.code, self.tile
        parts = [before, [const(0, self.vector)] * len(before)][: self.per_word]
        sums, address = [list(map(code.variable, each)) for each in parts], code.variable(row)
        with code.loop(first, stop, self.per_word * TAP_BYTES) as offset:
            memory = Memory.at(at := code.get(address))
            words = [
                memory.load(each, self.vector)
                for each in self._offsets(levels, len(before) // len(self.channels))
            ]
            for index, totals in enumerate(sums):
                weight = axis.weight(offset + index * TAP_BYTES, tile.type).spread(self.lanes)
                for total, word in zip(totals, words, strict=True):
                    is_pair = self.per_word == 2
                    product = (
                        intrinsic(Op.MULTIPLY_PAIRS, self.vector, word, weight)
                        if is_pair
                        else tile.product(word, weight)
                    )
                    code.set(total, code.get(total) + product)
            code.set(address, at + levels.stride)
        lows, *highs = ([code.get(total) for total in totals] for totals in sums)
        return [low + (high << LOW_BITS) for low, high in zip(lows, *highs, strict=True)] if highs else lows

    def _words(self, neighbours: Sequence[Expr]) -> list[Expr]:
        if self.per_word == 1:
            return list(neighbours)
        return [first | second << 16 for first, second in zip(neighbours[::2], neighbours[1::2], strict=True)]

    def _put_in_stage(self, place: Expr, pixels: Sequence[Sequence[Expr]]) -> None:
        memory = Memory.at(self.code.let(self.stage.row(place >> self.per_word - 1)))
        by_channel = (self._words(levels) for levels in zip(*pixels, strict=True))
        for row, words in enumerate(zip(*by_channel, strict=True)):
            for channel, word in enumerate(words):
                self.code.store(memory, self.stage.offset(channel, row), word)

    def _stage_anywhere(self, line: Expr, start: Expr, along: Expr) -> None:
        """One word, by a load for each lane."""
        lines = iota(self.lanes) + line
        pixels = [
            self.tile.levels_at((along + index).spread(self.lanes), lines) for index in range(self.per_word)
        ]
        self._put_in_stage(along - start, pixels)

    def _stage_rows(self, line: Expr, start: Expr, stop: Expr) -> None:
        """A group of pixels at a time. One that would cross an edge is moved, and what it then misses is gathered."""
        code, tile, group = self.code, self.tile, self.group
        low = code.let(maximum(tile.first.edges.low, 0) + 1 & -2)
        # A row ends with its last sample, which may be before the end of its last cell.
        spare = 0 if self.key.pixels.has_no_gaps else 2
        latest = code.let(minimum(tile.first.edges.high + 1, tile.first.edges.size - spare) - group & -2)
        rows, is_inside = tile.second.edges.within(iota(self.lanes) + line)
        starts = {
            plane: code.let(offsets + address_of(tile.planes.memory(plane)))
            for plane, offsets in tile.reader.row(rows).items()
        }
        addresses = {
            plane: [code.let(each.lane(lane)) for lane in range(self.lanes)] for plane, each in starts.items()
        }
        with code.loop(start, stop, group) as wanted:
            x = code.let(minimum(maximum(wanted, low), latest))
            fits = code.let((low <= latest) & (x - wanted < group) & (wanted - x < group))
            with code.when(fits):
                self._put_in_stage(
                    x - start, [tile.levels(each, is_inside) for each in self._transposed(addresses, x)]
                )
            with (
                code.when(~fits | x.differs(wanted)),
                code.loop(wanted, minimum(wanted + group, stop), self.per_word) as along,
                code.when(~fits | (along < x) | (along >= x + group)),
            ):
                self._stage_anywhere(line, start, along)

    def _transposed(self, addresses: dict[int, list[Expr]], x: Expr) -> list[dict[str, Expr]]:
        """The samples of a group of pixels from an even column, with a lane for each row."""
        code, pixels = self.code, self.key.pixels
        found: list[dict[str, Expr]] = [{} for _ in range(self.group)]
        for plane, rows in addresses.items():
            components = pixels.in_plane(plane)
            pair_bytes = components[0].step * (2 >> components[0].x_shift)
            start, words = code.let(((x >> 1) * pair_bytes).to(I64)), []
            stride = self.tile.planes.number(f"stride{plane}", I64)
            ahead = code.let(start + stride * (self.lanes >> components[0].y_shift))
            for offset in range(0, self.group // 2 * pair_bytes, CELL_BYTES):
                cells = [Memory.at(row).load(start + offset, U32.times(_CELL)) for row in rows]
                words += interleave([vector(cells[index::_CELL]) for index in range(_CELL)])
                for row in rows if offset % _LINE_BYTES == 0 else ():
                    code.effect(Op.PREFETCH, row + ahead + offset)
            for component in components:
                for column, samples in enumerate(found):
                    word, byte = divmod((column >> component.x_shift) * component.step + component.offset, 4)
                    samples[component.name] = self.tile.reader.sample_in(words[word] >> 8 * byte)
        return found

    def _stage_columns(self, line: Expr, start: Expr, stop: Expr) -> None:
        """The lanes lie side by side in a stored row already."""
        code, tile, reader = self.code, self.tile, self.tile.reader
        fits = (line >= maximum(tile.second.edges.low, 0)) & (
            line + self.lanes <= minimum(tile.second.edges.high + 1, tile.second.edges.size)
        )
        with code.when(fits), code.loop(start, stop, self.per_word) as along:
            pixels = []
            for index in range(self.per_word):
                y, is_inside = tile.first.edges.within(along + index)
                row = reader.row(y)
                pixels.append(
                    tile.levels(
                        reader.neighbours(row, line, range(self.lanes), starts_odd=False)[0], is_inside
                    )
                )
                for plane, offset in row.items():
                    first = byte_of(self.key.pixels.in_plane(plane)[0], line).to(I64)
                    code.effect(
                        Op.PREFETCH, address_of(tile.planes.memory(plane)) + offset + first + 2 * _LINE_BYTES
                    )
            self._put_in_stage(along - start, pixels)
        with code.otherwise(), code.loop(start, stop, self.per_word) as along:
            self._stage_anywhere(line, start, along)

    def _to_middle(self, line: Expr) -> None:
        code, per_word = self.code, self.per_word
        with self._places(self.tile.first, _CELL) as place:
            sums, middle = (
                Memory.at(code.let(self.sums.row(place))),
                self.middle.row(line >> per_word - 1, place),
            )
            for channel in self.channels:
                totals = (sums.load(self.sums.offset(channel, row), self.vector) for row in range(_CELL))
                words = self._words(interleave(list(map(self.tile.level_of, totals))))
                self._store_cells(Memory.at(code.let(middle)), self.middle, channel, words)

    def _turn(self) -> None:
        """The lanes of the totals run down the result, and those of a canvas run across."""
        code = self.code
        with self._places(self.tile.first, self.lanes) as y, self._places(self.tile.second, _CELL) as x:
            totals, turned = (
                Memory.at(code.let(each)) for each in (self.totals.row(x, y), self.turned.row(y, x))
            )
            for channel in self.channels:
                rows = [totals.load(self.totals.offset(channel, row), self.vector) for row in range(_CELL)]
                self._store_cells(turned, self.turned, channel, interleave(rows))

    def _store_cells(self, memory: Memory, array: _Array, channel: int, vectors: Sequence[Expr]) -> None:
        """The first cell of each vector goes to a row, then the second of each, and so on."""
        for cell, lane in enumerate(range(0, self.lanes, _CELL)):
            for index, whole in enumerate(vectors):
                self.code.store(
                    memory, array.offset(channel, cell * len(vectors) + index), part(whole, lane, _CELL)
                )

    def _paint(self) -> None:
        code, tile, painter = self.code, self.tile, self.painter
        shift = code.let(select(tile.is_vertical_first, const(self.turned.start - self.totals.start, I64), 0))
        left, width = self._shown(tile.second, tile.first)
        top, height = self._shown(tile.first, tile.second)
        with code.loop(0, minimum(painter.height - tile.y, self.side)) as y:
            row = painter.row(tile.frame, tile.y + y)
            length = code.let(select(is_below(y - top, height), width, 0))
            with code.loop(0, minimum(painter.width - tile.x, self.side), self.lanes) as x:
                totals = Memory.at(self.totals.row(y, x) + shift)
                levels = [
                    tile.level_of(totals.load(self.totals.offset(each), self.vector))
                    for each in self.channels
                ]
                is_inside = is_below(iota(self.lanes) + (x - left), length)
                painter.put(row, tile.x + x, tile.pixel(levels, is_inside))

    def _shown(self, if_vertical_first: AxisPass, otherwise: AxisPass) -> list[Expr]:
        """Where the picture starts in the tile along one of the result's axes, and its length."""
        spans = ((each.first_place, each.count) for each in (if_vertical_first, otherwise))
        return [
            self.code.let(select(self.tile.is_vertical_first, *pair)) for pair in zip(*spans, strict=True)
        ]
