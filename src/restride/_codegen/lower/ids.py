"""Following ids in a kernel. Like those of `indexing`, each class writes code and gives that code's arguments."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from restride._codegen.ir import I32, I64, Builder, Expr, Type, all_of, const, minimum, select, uint
from restride._codegen.lower import indexing
from restride._codegen.lower.indexing import Arguments, Divisor, LookupDigits, Position, Unravel
from restride._describe.indexes import SKIPPED, BadId
from restride._describe.job import BAD_ID
from restride._describe.nest import DST, Index, Nest

_TILES_PER_SLICE = Divisor("slice_tiles")


class _Table(NamedTuple):
    track: str
    stored: Type
    number: Type
    """Holds any id that is in range. Short ones are quicker to divide."""
    may_skip: bool
    reports: bool
    lookups: tuple[LookupDigits, ...]

    @classmethod
    def of(cls, index: Index, nest: Nest) -> _Table:
        return cls(
            index.track,
            Type("int", index.dtype.bits),
            indexing.index_type_up_to(*(index.extent + nest.origin[each.counter] for each in index.lookups)),
            index.side == DST,
            not index.is_checked,
            tuple(map(LookupDigits.of, index.lookups)),
        )

    def read(self, code: Builder, place: Expr) -> tuple[Expr, Expr]:
        """An id, and whether it is in range. Padding lies outside the table, and takes the last."""
        unsigned = uint(place.type.bits)
        place = minimum(place.view(unsigned), code.field(f"last_{self.track}", unsigned)).to(I64)
        offset = place * code.field(f"stride_{self.track}", I64)
        id_ = code.let(code.memory(self.track, "input").load(offset, self.stored).to(I64))
        is_in_range = code.let(indexing.is_below(id_, code.field(f"extent_{self.track}", I64)))
        if self.reports:
            with code.when(~is_in_range & id_.differs(SKIPPED) if self.may_skip else ~is_in_range):
                for at, value in enumerate((id_, code.field(f"code_{self.track}", I64))):
                    code.store(code.memory(BAD_ID, "output"), 8 * at, value)
        return select(is_in_range, id_, 0).to(self.number), is_in_range


class Ids(NamedTuple):
    tables: tuple[_Table, ...] = ()

    @classmethod
    def of(cls, nest: Nest) -> Ids:
        return cls(tuple(_Table.of(index, nest) for index in nest.indexes))

    @property
    def tracks(self) -> tuple[str, ...]:
        return tuple(table.track for table in self.tables)

    def follow(self, code: Builder, start: Position) -> tuple[dict[str, Expr], Expr]:
        """The position that its ids lead to, and whether they are all in range. If not, it must be left alone."""
        position, conditions = dict(start), []
        for table in self.tables:
            id_, is_in_range = table.read(code, position[table.track])
            conditions.append(is_in_range)
            for lookup in table.lookups:
                counter = lookup.digits.name
                padded = id_ + code.field(f"lead_{counter}", table.number)
                position[lookup.array] = lookup.apply(code, {**position, counter: padded})
        return position, all_of(conditions)

    def arguments(self, nest: Nest) -> Arguments:
        arguments: Arguments = {}
        for table, index in zip(self.tables, nest.indexes, strict=True):
            arguments |= {
                f"last_{index.track}": index.length - 1,
                f"stride_{index.track}": index.stride,
                f"extent_{index.track}": index.extent,
                f"code_{index.track}": BadId.code_for(index),
            }
            for digits, lookup in zip(table.lookups, index.lookups, strict=True):
                arguments |= {
                    f"lead_{lookup.counter}": nest.origin[lookup.counter],
                    **digits.arguments(lookup),
                }
        return arguments


class Slices(NamedTuple):
    """Lets a tile kernel repeat its grid for each id. A *slice* is all that lies at one id of each indexed axis."""

    ids: Ids
    loops: Unravel

    def locate(
        self, code: Builder, number: Expr, tracks: Iterable[str], type_: Type
    ) -> tuple[Expr, Position, Expr]:
        """From a tile's number among all: that within its slice, the slice's offsets, and whether it is to be moved."""
        own, within = _TILES_PER_SLICE.divmod(code, number.to(I32))
        start = dict.fromkeys((*tracks, *self.ids.tracks), const(0, type_))
        offsets, is_in_range = self.ids.follow(code, self.loops.advance(code, start, own))
        return within, {track: offsets[track] for track in tracks}, is_in_range

    def arguments(self, across: Nest, tracks: Iterable[str], tiles: int) -> Arguments:
        loops = self.loops.arguments(across.loops, (*tracks, *self.ids.tracks))
        return loops | self.ids.arguments(across) | _TILES_PER_SLICE.arguments(tiles)
