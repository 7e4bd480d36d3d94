"""The kernel that finds a weight's scales: a work item reduces one group of a row.

Floats are compared by their bits. As signed integers, the largest is the most positive value; as unsigned
ones, the most negative. So nothing is decoded until a group is down to two values, and neither an infinity
nor a NaN can be missed, since they have the largest bits of their sign.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from restride._base.arithmetic import ceil_div, round_up
from restride._base.dtypes import DTYPES, FLOAT32, UINT8, DType
from restride._codegen.ir import (
    F32,
    F64,
    I32,
    I64,
    U8,
    U32,
    Builder,
    Expr,
    Kernel,
    Op,
    Type,
    Variable,
    const,
    intrinsic,
    maximum,
    minimum,
    parameter,
    select,
    shuffle,
    uint,
    vector,
)
from restride._codegen.lower import indexing
from restride._codegen.lower.bits import join_bits, split_bits, word_type
from restride._codegen.lower.casts import decode, encode, swap_bytes, to_integer
from restride._codegen.lower.quantise import divide
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._codegen.target import Native
from restride._describe.nest import DST, SRC, Loop, Tracks
from restride._describe.placement import ArraySpec

MIDDLE_CODE = 8
"""The zero point of symmetric 4-bit codes."""

_GPU_RUN, _CPU_RUN_BITS = 16, 256
"""How many neighbouring weights are compared at once. Wider vectors take longer to reduce than they save."""
_PREFETCH_BYTES = 4 << 10
"""Each group ends in a long chain of steps, past which a CPU cannot look for loads by itself."""
_LEFT = "left"
"""The track that counts the weights from a group's first to the end of its row."""
_TRACKS = (SRC, DST, _LEFT)
_GROUPS = indexing.Unravel("groups", 2)


class Fit(Enum):
    """How a scale follows from a group's extremes."""

    SYMMETRIC = auto()
    ASYMMETRIC = auto()
    Q4_0 = auto()
    Q8_0 = auto()


class Reads(Enum):
    RUNS = "runs of weights"
    ELEMENTS = "a weight at a time"
    BYTES = "a byte at a time"


class Search(NamedTuple):
    """What to find, and where it goes.

    The result is one buffer, zero at the start: a byte that is set if any scale is not finite, then the scales,
    then their companions. A scale is NaN if one of its weights is not finite, and infinite if it overflows.
    """

    weight: ArraySpec
    group: int
    fit: Fit
    scale_dtype: DType
    is_transposed: bool
    """The results are [groups, rows] rather than [rows, groups]."""

    @property
    def groups(self) -> int:
        return ceil_div(self.weight.shape[1], self.group)

    @property
    def scales(self) -> ArraySpec:
        rows = self.weight.shape[0]
        return ArraySpec.dense(
            (self.groups, rows) if self.is_transposed else (rows, self.groups), self.scale_dtype
        )

    @property
    def companions(self) -> ArraySpec:
        """Zero points, or for GGUF the inverses of the unrounded scales. A symmetric fit writes neither."""
        return ArraySpec.dense(self.scales.shape, FLOAT32 if self.fit in (Fit.Q4_0, Fit.Q8_0) else UINT8)

    @property
    def scales_offset(self) -> int:
        return WORD_BYTES

    @property
    def companions_offset(self) -> int:
        return self.scales_offset + round_up(self.scales.nbytes, WORD_BYTES)

    @property
    def nbytes(self) -> int:
        return self.companions_offset + self.companions.nbytes


@dataclass(frozen=True)
class ScalesKernel:
    dtype: DType
    is_swapped: bool
    fit: Fit
    scale_dtype: DType
    native: Native
    index_type: Type
    reads: Reads
    threads: int
    """The size of a GPU's work-group; 0 on a CPU."""

    def build(self) -> Kernel:
        return _Writer(self).kernel()


class _Group(NamedTuple):
    start: Expr
    length: Expr


_Measure = Callable[[Expr, Expr], Sequence[Expr]]
"""From the bits of weights, and their indices in the group, to the integers whose maxima are wanted."""


class _Writer:
    def __init__(self, key: ScalesKernel) -> None:
        self.key, self.code = key, Builder()
        self.src, self.dst = self.code.memory(SRC, "input"), self.code.memory(DST, "output")
        self.compared = FLOAT32 if key.dtype.bits > 32 else key.dtype
        self.run = _GPU_RUN if key.threads else _CPU_RUN_BITS // self.compared.bits
        self.sign = 1 << self.compared.bits - 1

    def kernel(self) -> Kernel:
        key, code = self.key, self.code
        if key.threads:
            group, thread = (intrinsic(op, I32).to(key.index_type) for op in (Op.GROUP, Op.THREAD))
            number = group * key.threads + thread
            with code.when(number < self._field("count")):
                self._work_item(number)
        else:
            first, last = (parameter(name).to(key.index_type) for name in ("first", "last"))
            with code.loop(first, last) as number:
                self._work_item(number)
        return code.finish("scales", key.threads)

    def _field(self, name: str) -> Expr:
        return self.code.field(name, self.key.index_type)

    def _work_item(self, number: Expr) -> None:
        key, code = self.key, self.code
        position = _GROUPS.advance(code, indexing.origin(code, _TRACKS, key.index_type), number)
        group = _Group(code.let(position[SRC]), code.let(minimum(position[_LEFT], self._field("group"))))
        above, below = self._extremes(group)
        peak = self._decoded(maximum(above, below))

        if key.fit is Fit.ASYMMETRIC:
            scale = divide(self._decoded(above) + self._decoded(below), const(15, F32), key.native)
        elif key.fit is Fit.Q8_0:
            scale = divide(peak, const(127, F32), key.native)
        else:
            scale = peak * select(self._is_peak_negative(group, above, below), const(1 / 8, F32), -1 / 8)
        scale = select(peak <= FLOAT32.largest_float, scale, _nan())
        stored = encode(scale, key.scale_dtype, key.native, toward_zero=False, saturate=False)
        rounded = decode(stored, key.scale_dtype, key.native)

        self._store("scales", position[DST], stored)
        if key.fit is Fit.ASYMMETRIC:
            steps = to_integer(
                divide(self._decoded(below), rounded, key.native), DTYPES["uint4"], toward_zero=False
            )
            self._store("companions", position[DST], select(rounded.equals(0.0), MIDDLE_CODE, steps))
        elif key.fit is not Fit.SYMMETRIC:
            self._store("companions", position[DST], _inverse(scale, key.native))
        with code.when(_is_not_finite(rounded)):
            code.store(self.dst, 0, const(1, U8))

    def _store(self, plane: str, place: Expr, value: Expr) -> None:
        self.code.store(self.dst, self._field(plane) + place * value.type.size, value)

    def _decoded(self, bits: Expr) -> Expr:
        return decode(bits, self.compared, self.key.native)

    def _extremes(self, group: _Group) -> tuple[Expr, Expr]:
        """The bits of how far the group reaches above 0, and below."""
        signed, unsigned = Type("int", self.compared.bits), uint(self.compared.bits)
        above, below = self._maxima(
            group, lambda bits, _: (bits.view(signed), bits), [const(0, signed), const(self.sign, unsigned)]
        )
        return self.code.let(above.view(unsigned)), self.code.let(below ^ self.sign)

    def _is_peak_negative(self, group: _Group, above: Expr, below: Expr) -> Expr:
        """Of two values that differ only in their sign, zeros too, the first counts. That takes a second look."""
        code, nowhere = self.code, const(0, self.key.index_type)

        def earliness(bits: Expr, index: Expr) -> list[Expr]:
            return [
                select(bits.equals(peak), group.length - index, nowhere)
                for peak in (above, above | self.sign)
            ]

        is_negative = code.variable(below > above)
        with code.when(below.equals(above)):
            positive, negative = self._maxima(group, earliness, [nowhere, nowhere])
            code.set(is_negative, negative > positive)
        return code.get(is_negative)

    def _maxima(self, group: _Group, measure: _Measure, floors: Sequence[Expr]) -> list[Expr]:
        code, in_runs = self.code, const(0, self.key.index_type)

        def take(maxima: Sequence[Variable], bits: Expr, index: Expr) -> None:
            for so_far, value in zip(maxima, measure(bits, index), strict=True):
                code.set(so_far, maximum(value, code.get(so_far)))

        if self.key.reads is Reads.RUNS:
            in_runs = code.let(group.length & -self.run)
            by_lane = [code.variable(floor.spread(1 if self.key.threads else self.run)) for floor in floors]
            with code.loop(0, in_runs, self.run) as first:
                for bits, index in self._run(group.start + first * self.key.dtype.size):
                    take(by_lane, bits, first + index)
            floors = [_largest_lane(code.get(each)) for each in by_lane]
        maxima = [code.variable(floor) for floor in floors]
        with code.loop(in_runs, group.length) as index:
            take(maxima, self._weight(group.start + index * self._field("stride")), index)
        return [code.get(each) for each in maxima]

    def _run(self, offset: Expr) -> list[tuple[Expr, Expr]]:
        """The bits and the indices of a run: as one vector on a CPU, and one by one from whole words on a GPU."""
        dtype, indices = self.key.dtype, [const(index, self.key.index_type) for index in range(self.run)]
        if not self.key.threads:
            self.code.effect(Op.PREFETCH, parameter(SRC) + offset.to(I64) + _PREFETCH_BYTES)
            return [
                (self._comparable(self.src.load(offset, uint(dtype.bits).times(self.run))), vector(indices))
            ]
        words = [
            self.code.let(self.src.load(offset + within, word_type(WORD_BYTES)))
            for within in range(0, self.run * dtype.size, WORD_BYTES)
        ]
        weights = [self._comparable(stored) for word in words for stored in split_bits(word, dtype.bits)]
        return list(zip(weights, indices, strict=True))

    def _weight(self, offset: Expr) -> Expr:
        dtype = self.key.dtype
        piece = U8 if self.key.reads is Reads.BYTES else uint(dtype.bits)
        pieces = [self.src.load(offset + within, piece) for within in range(0, dtype.size, piece.size)]
        return self._comparable(join_bits(pieces))

    def _comparable(self, stored: Expr) -> Expr:
        """A float64 is rounded to float32, as it will be when it is quantised."""
        stored = swap_bytes(stored) if self.key.is_swapped else stored
        return stored.view(F64).to(F32).view(U32) if stored.type.bits > 32 else stored


def _largest_lane(values: Expr) -> Expr:
    while (half := values.type.lanes // 2) > 0:
        values = maximum(shuffle(values, values, range(half)), shuffle(values, values, range(half, 2 * half)))
    return values


def _inverse(scale: Expr, native: Native) -> Expr:
    """GGUF's. Where it overflows, gguf writes codes of 0 beside a scale that is stored as 0, and so does a NaN."""
    inverse = divide(const(1, F32), scale, native)
    return select(scale.equals(0.0), 0.0, select(_is_not_finite(inverse), _nan(), inverse))


def _is_not_finite(number: Expr) -> Expr:
    return (number.view(U32) & 0x7FFFFFFF) >= 0x7F800000


def _nan() -> Expr:
    return const(0x7FC00000, U32).view(F32)


def scales_schedule(
    search: Search, native: Native, threads: int = 0, misalignment: int | None = 0
) -> Schedule:
    """`threads` and `misalignment`, that of the weight's first element, are for a GPU."""
    (rows, columns), (row_stride, stride), dtype, is_swapped = search.weight
    row_place, group_place = (1, rows) if search.is_transposed else (search.groups, 1)
    loops = [
        Loop(search.groups, Tracks({SRC: search.group * stride, DST: group_place, _LEFT: -search.group})),
        Loop(rows, Tracks({SRC: row_stride, DST: row_place})),
    ]
    if abs(row_stride) < abs(stride):
        # Neighbouring work items then share the lines that they read.
        loops.reverse()

    reach = rows * abs(row_stride) + (columns + search.group) * max(abs(stride), 1)
    index_type = indexing.index_type_up_to(reach, search.nbytes)
    reads = (
        _reads(search, misalignment) if threads else Reads.RUNS if stride == dtype.size else Reads.ELEMENTS
    )
    kernel = ScalesKernel(
        dtype, is_swapped, search.fit, search.scale_dtype, native, index_type, reads, threads
    )
    count = rows * search.groups
    arguments = {
        "count": count,
        "group": search.group,
        "stride": stride,
        "scales": search.scales_offset,
        "companions": search.companions_offset,
        **_GROUPS.arguments(loops, _TRACKS),
        **indexing.origin_arguments(Tracks({SRC: misalignment or 0, _LEFT: columns}), _TRACKS),
    }
    return Schedule(kernel, arguments, ceil_div(count, threads or 1), f"scales, from {reads.value}")


def _reads(search: Search, misalignment: int | None) -> Reads:
    """On a GPU, where every load must be aligned."""
    (row_stride, stride), size = search.weight.strides, search.weight.dtype.size
    if misalignment is None or any(offset % size for offset in (misalignment, row_stride, stride)):
        return Reads.BYTES
    starts_on_words = not any(each % WORD_BYTES for each in (misalignment, row_stride, search.group * size))
    return Reads.RUNS if stride == size and starts_on_words else Reads.ELEMENTS
