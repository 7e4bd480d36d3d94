"""The tile kernel's way out: from shared memory, through the rule, to the destination."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from restride._codegen.ir import I32, U8, U32, Builder, Expr, Op, const, maximum, minimum, select
from restride._codegen.lower import indexing
from restride._codegen.lower.bits import elements_from, elements_of, word_of, word_type
from restride._codegen.lower.body import Body
from restride._codegen.lower.frames.drawer import Drawer
from restride._codegen.lower.gpu.shared import STAGE, UNSWIZZLED, Place, RowRecords, Stage, Table
from restride._codegen.lower.indexing import Divisor, Position, Unravel
from restride._codegen.lower.surfaces import Surface
from restride._describe.nest import DST

SECTOR_BYTES = 32
"""Memory is read and written in these, so a shorter gap is not worth skipping, nor a part worth sharing."""
WORDS_SIDE_BY_SIDE = Divisor("store_side_by_side", is_small=True)
ROWS = Divisor("store_rows", is_small=True)
PERIOD = Divisor("run_period", is_small=True)
MAX_PERIOD = 448
"""A run repeats its pattern with each step of its last loop. A table holds one period and a word more."""
ALONG_RUN = "cut0"
"""Where tiles overlap, this counter says how far along the run a tile is."""


class WordPattern(NamedTuple):
    """What all words of the destination have in common."""

    are_whole: bool
    """No run starts or ends inside a word."""
    are_regular: bool
    """Each track moves in the same way within every word. If not, tables say how."""
    varying: tuple[str, ...]
    """The tracks that move within a word."""
    unit: int = 1
    """This many neighbours in a word are neighbours in shared memory too, and are read at once."""
    depth: int = 1
    """Or a thread makes this many words, in neighbouring rows, and reads an element for each at once."""
    slides: bool = False
    """Or its elements are misaligned neighbours there, and are shifted out of the words around them."""
    padding: tuple[bool, ...] = ()
    """If the same elements of every word are padding, which."""
    offsets: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Each element's offset in the operands for which that is the same in every word."""


def table_length(per_word: int) -> int:
    return (MAX_PERIOD // per_word + 1) * (2 * per_word - 1)


def table_place(phase: Any, per_word: int) -> Any:
    """Where the entries start for a word that is so far into the period.

    Neighbouring threads are a word apart. So that they meet in no bank, each word's entries have a copy of the next
    one's after them, less one.
    """
    return phase + (phase >> per_word.bit_length() - 1) * (per_word - 1)


class Storing(NamedTuple):
    rows: Unravel
    run: Unravel
    words: WordPattern
    is_swizzled: bool = True
    prefetches: bool = False
    """Whether the sectors in which runs start and end are fetched ahead."""


class Storer:
    def __init__(
        self,
        code: Builder,
        key: Storing,
        stage: Stage,
        dst: Surface,
        body: Body,
        valid: Sequence[str],
        exists: Sequence[str],
    ) -> None:
        self._code, self._key, self._stage, self._dst, self._body = code, key, stage, dst, body
        self._valid, self._exists = valid, exists
        self._tracks = (STAGE, *valid, *body.rule.tracks)
        self._size, self._packing = body.rule.dst.size, body.rule.dst_packing
        self._per_word = dst.word // self._size
        self._rows, self._slots = RowRecords(code, stage.threads), RowRecords(code, 1)
        self._safe_offsets: dict[tuple[Expr, ...], Expr] = {}
        self._tables: dict[str, Table] = {}
        self._place: Place = stage.swizzled if key.is_swizzled else lambda byte: byte
        self.row_count = self._small(ROWS.name)

    def _small(self, name: str) -> Expr:
        return self._code.field(name, I32)

    def locate(self, tile: Position, number: Expr) -> None:
        """Record which elements of one row's run are this tile's to store."""
        code, index_type = self._code, self._stage.index_type
        taken = number
        if not self._key.words.are_whole:
            _, taken = ROWS.divmod(code, number * self._small("row_stride"))
        row = self._key.rows.advance(
            code, {track: tile[track] for track in (DST, *self._tracks, *self._exists)}, taken
        )
        end = self._small("run_length")
        for track in self._exists:
            room = indexing.limit(code, track, index_type) - row[track]
            room = maximum(minimum(room, code.field(f"run_span_{track}", index_type)), 0)
            end = minimum(room.to(I32) * self._small(f"run_spacing_{track}"), end)
        records = {track: row[track] for track in (DST, *self._tracks)}
        if self._key.prefetches:
            self._prefetch_ends(row[DST], end)
        if self._key.words.are_whole:
            self._rows.write(number, records | {"end": end})
            return

        def aligned(element: Expr, mask: Expr | int) -> Expr:
            return element + (
                (0 - row[DST].to(I32) - element * self._size & mask) >> self._size.bit_length() - 1
            )

        # Tiles that overlap meet at a sector's boundary, and so leave parts of words only at the run's two ends.
        overlap, is_first = self._small("overlap_mask"), tile[ALONG_RUN].equals(0)
        first_word = aligned(const(0, I32), select(is_first, 0, overlap) | self._dst.word - 1)
        end = minimum(end, aligned(self._small("run_share"), overlap))
        self._rows.write(number, records | {"first_word": first_word, "end": end})
        with code.when(number.equals(0)):
            has_heads = is_first | overlap.equals(0)
            has_tails = tile[ALONG_RUN] >= code.field("edges_from", index_type)
            skipped = select(has_heads, 0, self.row_count)
            slots = {
                "words": select(is_first, self._small("first_store_slots"), self._small("store_slots")),
                "edges": (select(has_tails, self.row_count * 2, self.row_count) - skipped) * self._edge_slots,
                "skipped_edges": skipped,
            }
            self._slots.write(number, slots)

    def _prefetch_ends(self, start: Expr, length: Expr) -> None:
        """A store to part of a sector stalls until the cache has the rest, so that is fetched beside the source."""
        stop = start + (length * self._size).to(start.type)
        for boundary, inside in ((start, start), (stop, stop - 1)):
            with self._code.when(
                (length > 0) & (boundary >> self._packing.shift & SECTOR_BYTES - 1).differs(0)
            ):
                self._code.effect(Op.PREFETCH, inside >> self._packing.shift)

    def tabulate(self) -> None:
        if self._key.words.are_regular:
            return
        code, stage = self._code, self._stage
        start = {
            track: const(0, I32 if track == STAGE else stage.index_type) for track in self._key.words.varying
        }
        self._tables = {
            track: Table(code, table_length(self._per_word), zero.type) for track, zero in start.items()
        }
        per_word = self._per_word
        length = table_place(self._small(PERIOD.name) - 1, per_word) + per_word
        with code.loop(stage.thread, length, stage.threads) as place:
            element = place - (place.view(U32) // (2 * per_word - 1)).view(I32) * (per_word - 1)
            for track, value in self._key.run.advance(code, start, element).items():
                self._tables[track].write(place, value)

    @property
    def _edge_slots(self) -> int:
        """A partial word, in the smallest pieces that can be stored. All rows' heads come before their tails."""
        return self._per_word // self._packing.per_byte

    def store(self) -> None:
        """Narrow reads are many, so they have a second loop, without swizzling, for tiles that need none."""
        code, stage, words = self._code, self._stage, self._key.words
        slots = {"words": self._small("store_slots")} if words.are_whole else self._slots.read(const(0, I32))
        if words.slides or self._per_word // words.unit // words.depth <= 2:
            self._store_words(slots["words"], self._place)
        else:
            with code.when(self._small("swizzle").equals(UNSWIZZLED)):
                self._store_words(slots["words"], lambda byte: byte)
            with code.otherwise():
                self._store_words(slots["words"], stage.swizzled)
        if not words.are_whole:
            with code.loop(stage.thread, slots["edges"], stage.threads) as slot:
                self._store_edge(slot, slots["skipped_edges"])

    def _store_words(self, slots: Expr, place: Place) -> None:
        code, stage = self._code, self._stage
        with code.loop(stage.thread, slots, stage.threads) as slot:
            rest, word = WORDS_SIDE_BY_SIDE.divmod(code, slot)
            column, number = ROWS.divmod(code, rest)
            row = self._rows.read(number)
            first = (word + column * self._small(WORDS_SIDE_BY_SIDE.name)) * self._per_word + row.get(
                "first_word", 0
            )
            with code.when(first + self._per_word <= row["end"]):
                self._store_word(row, first, place)

    def _store_word(self, row: Position, first: Expr, place: Place) -> None:
        words = self._key.words
        positions = self._positions(row, first, self._per_word)
        for track, offsets in words.offsets:
            constants = {each: const(each, self._stage.index_type) for each in offsets}
            positions = [{**at, track: constants[each]} for at, each in zip(positions, offsets, strict=True)]
        padding = words.padding or [None] * self._per_word
        if words.slides:
            byte = self._staged_byte(positions[0], 1)
            elements = self._stage.load_sliding(byte, self._body.src_type, self._per_word, place)
        else:
            count, elements = words.unit * words.depth, []
            for at in range(0, self._per_word, words.unit):
                known = padding[at : at + words.unit]
                if all(known):
                    elements += [const(0, self._body.src_type)] * count
                else:
                    elements += self._read(positions[at], count, place, is_data=set(known) == {False})
        for layer in range(words.depth):
            moved = {
                position[track]: self._deeper(position[track], track, layer)
                for position in positions
                for track in position
            }
            values = [
                self._value(element, {track: moved[value] for track, value in position.items()}, is_padding)
                for element, position, is_padding in zip(
                    elements[layer :: words.depth], positions, padding, strict=True
                )
            ]
            self._write(self._deeper(row[DST], DST, layer), first, values)

    def _store_edge(self, slot: Expr, skipped: Expr) -> None:
        """Neighbouring threads take the neighbouring elements of a partial word, so that it is one request."""
        per_word, per_byte = self._per_word, self._packing.per_byte
        number = skipped + (slot >> self._edge_slots.bit_length() - 1)
        is_head = number < self.row_count
        row = self._rows.read(select(is_head, number, number - self.row_count))
        index, end = (slot & self._edge_slots - 1) * per_byte, row["end"]
        past_words = row["first_word"] + (maximum(end - row["first_word"], 0) & -per_word)
        first = index + select(is_head, 0, past_words)
        with self._code.when(first < select(is_head, minimum(row["first_word"], end), end)):
            values = []
            for offset in range(per_byte):
                position = self._positions(row, minimum(first + offset, end - 1) if offset else first, 1)[0]
                value = self._value(self._read(position, 1, self._place)[0], position)
                values.append(select(first + offset < end, value, 0) if offset else value)
            self._write(row[DST], first, values)

    def _write(self, run: Expr, first: Expr, values: Sequence[Expr]) -> None:
        offset = run + (first * self._size).to(run.type)
        if drawing := self._body.rule.drawing:
            Drawer(self._code, drawing).block(offset, values)
        else:
            self._dst.store(offset >> self._packing.shift, word_of(values, self._packing))

    def _positions(self, row: Position, first: Expr, count: int) -> list[Position]:
        """The positions of some elements of a run, from `first` on."""
        words, start = self._key.words, {track: row[track] for track in self._tracks}
        if not words.are_regular:
            periods, phase = PERIOD.divmod(self._code, first)
            place = table_place(phase, self._per_word)
            for track in self._tables:
                type_ = start[track].type
                start[track] += periods.to(type_) * self._code.field(f"period_{track}", type_)
            return [
                start
                | {track: start[track] + table.read(place + index) for track, table in self._tables.items()}
                for index in range(count)
            ]
        start = self._key.run.advance(self._code, start, first)
        positions: list[Position] = [start]
        for index in range(1, count):
            # Each bit of the index has a step of its own, so only that many are arguments.
            bit = index & -index
            before = positions[index - bit]
            steps = {
                track: self._code.field(f"word{bit}_{track}", start[track].type) for track in words.varying
            }
            positions.append(start | {track: before[track] + step for track, step in steps.items()})
        return positions

    def _deeper(self, value: Expr, track: str, layer: int) -> Expr:
        if not layer or track in dict(self._key.words.offsets):
            return value
        return value + self._code.field(f"layer_{track}", value.type) * layer

    def _read(self, position: Position, count: int, place: Place, *, is_data: bool = False) -> list[Expr]:
        stage, element = self._stage, self._body.src_type
        size = count * element.size >> stage.packing.shift
        byte = (
            position[STAGE] >> stage.packing.shift if is_data else self._staged_byte(position, max(size, 1))
        )
        if not size:
            return elements_from(stage.load(place(byte), U8), position[STAGE], count, stage.packing)
        return elements_of(stage.load(place(byte), word_type(size)), element, stage.packing)

    def _staged_byte(self, position: Position, size: int) -> Expr:
        """Padding may point anywhere."""
        byte = position[STAGE] >> self._stage.packing.shift
        return minimum(byte.view(U32), self._stage.size - size).view(I32) if self._valid else byte

    def _value(self, element: Expr, position: Position, is_padding: bool | None = None) -> Expr:
        if is_padding:
            return self._body.fill(position)
        if not self._valid or is_padding is not None:
            return self._body(element, position, None)
        valid = indexing.within_bounds(self._code, position, self._valid)
        safe = {}
        for name in (operand.name for operand in self._body.rule.operands if not operand.inline):
            inputs = (position[name], *(position[track] for track in self._valid))
            safe[name] = self._safe_offsets.setdefault(inputs, select(valid, position[name], 0))
        return self._body(element, {**position, **safe}, valid)
