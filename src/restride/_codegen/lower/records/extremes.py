"""The kernel that finds the lowest and the highest weight of large blocks, over ranges that include 0.

As signed integers, the largest bits are those of the most positive float; as unsigned ones, of the most negative.
The result is an array of floats itself, so a second pass over it finds the extremes of a whole tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from restride._base.arithmetic import ceil_div, power_of_two_from
from restride._base.dtypes import DType
from restride._codegen.ir import (
    I32,
    I64,
    U32,
    Builder,
    Expr,
    Kernel,
    Op,
    Type,
    address_of,
    const,
    intrinsic,
    maximum,
    minimum,
    parameter,
    select,
    uint,
)  # fmt: skip
from restride._codegen.lower.bits import split_bits, word_type
from restride._codegen.lower.groups.scales import largest_of_each, reduce_in_pairs
from restride._codegen.lower.records.maths import Maths
from restride._codegen.lower.records.sweep import Extents, Machine
from restride._codegen.lower.schedule import Schedule
from restride._codegen.lower.surfaces import WORD_BYTES
from restride._codegen.target import Target
from restride._describe.nest import DST, SRC

_TURNS = 4
"""The loads that a GPU's thread has under way at once."""
_PREFETCH_BYTES = 4 << 10
_SIGN = 1 << 31


class Extremes(NamedTuple):
    dtype: DType

    def schedule(self, extents: Extents, target: Target, dst_alignment: int) -> Schedule:
        experts, n, k, group, rows, *_ = extents
        nbytes, size = (group | k) * self.dtype.size, self.dtype.size
        load_bytes = min(nbytes & -nbytes, getattr(target, "vector_bytes", WORD_BYTES))
        across = power_of_two_from(ceil_div(min(group, k) * size, load_bytes))
        machine = Machine.of(target, min(max(across * power_of_two_from(rows) // _TURNS, 32), 256))
        kernel = _ExtremesKernel(self.dtype, machine, load_bytes, min(across, machine.threads))
        blocks = experts * ceil_div(n, rows) * ceil_div(k, group)
        return Schedule(kernel, extents.arguments, blocks, f"extremes of {rows} x {group} weights")


class _ExtremesKernel(NamedTuple):
    dtype: DType
    machine: Machine
    load_bytes: int
    across: int
    """How many of a GPU's threads work side by side in a row."""

    def build(self) -> Kernel:
        code = Builder()
        if self.machine.threads:
            self._block(code, intrinsic(Op.GROUP, I32).to(I64))
        else:
            with code.loop(parameter("first"), parameter("last")) as block:
                self._block(code, block)
        return code.finish("extremes", self.machine.threads or 1)

    def _block(self, code: Builder, block: Expr) -> None:
        names = "outputs", "inputs", "group", "block_rows", "blocks_down", "blocks_across"
        n, k, group, rows, down, across = (code.field(name, I64) for name in names)
        band = block // across
        expert, size = band // down, self.dtype.size
        top, left = (band - expert * down) * rows, (block - band * across) * group
        start = code.let(((expert * n + top) * k + left) * size)
        height, width = code.let(minimum(n - top, rows)), code.let(minimum(k - left, group) * size)
        if self.machine.threads:
            found = self._by_threads(code, start, k * size, height, width)
        else:
            # Memory is slow to give a tall block's short rows, so each fetches its share of the next band in order.
            next_band = ((expert * n + top + rows) * k + left * rows) * size
            ahead = code.let(select(rows > 1, next_band, start + _PREFETCH_BYTES))
            found = self._by_vectors(code, start, k * size, height, width, ahead)
        is_writer = intrinsic(Op.THREAD, I32).equals(0) if self.machine.threads else const(0, I32).equals(0)
        with code.when(is_writer):
            ends = maximum(found[1], _SIGN), maximum(found[0], 0).view(U32)
            for index, bits in enumerate(ends):
                stored = (bits >> 32 - self.dtype.bits).to(uint(self.dtype.bits))
                number = Maths(self.machine.native).number(stored, self.dtype)
                code.store(code.memory(DST, "output"), block * 8 + 4 * index, number.view(U32))

    def _by_vectors(
        self, code: Builder, start: Expr, pitch: Expr, height: Expr, width: Expr, ahead: Expr
    ) -> list[Expr]:
        bits = self.dtype.bits
        kinds = [Type(kind, bits, self.load_bytes // self.dtype.size) for kind in ("int", "uint")]
        maxima = [code.variable(const(0, kind)) for kind in kinds]
        with code.loop(0, height) as row, code.loop(0, width, self.load_bytes) as at:
            loaded = code.memory(SRC, "input").load(start + row * pitch + at, kinds[1])
            code.effect(Op.PREFETCH, address_of(code.memory(SRC, "input")) + ahead + row * width + at)
            for so_far in maxima:
                code.set(so_far, maximum(code.get(so_far), loaded.view(so_far.type.times(1))))
        above, below = (
            largest_of_each([code.get(each)]).view(uint(bits)).to(U32) << 32 - bits for each in maxima
        )
        return [above.view(I32), below]

    def _by_threads(self, code: Builder, start: Expr, pitch: Expr, height: Expr, width: Expr) -> list[Expr]:
        thread, threads, bits = intrinsic(Op.THREAD, I32), self.machine.threads, self.dtype.bits
        rows, step = threads // self.across, self.across * self.load_bytes
        maxima = [code.variable(const(0, kind)) for kind in (I32, U32)]

        def include(tops: Sequence[Expr]) -> None:
            for so_far in maxima:
                candidates = [code.get(so_far), *(each.view(so_far.type) for each in tops)]
                code.set(so_far, reduce_in_pairs(maximum, candidates))

        # A thread's turns go along a row that is wide, and else down the rows. Past the edge, they read the last again.
        turns_along, turns_down = (_TURNS, 1) if rows == 1 else (1, _TURNS)
        with (
            code.loop((thread // self.across).to(I64), height, rows * turns_down) as row,
            code.loop((thread & self.across - 1).to(I64) * self.load_bytes, width, step * turns_along) as at,
        ):
            offsets = (
                start
                + minimum(row + rows * down, height - 1) * pitch
                + minimum(at + step * along, width - self.load_bytes)
                for down in range(turns_down)
                for along in range(turns_along)
            )
            loads = [
                code.let(code.memory(SRC, "input").load(each, word_type(self.load_bytes))) for each in offsets
            ]
            words = [
                word.to(U32) for each in loads for word in split_bits(each, min(8 * self.load_bytes, 32))
            ]
            # The bits below a weight in its word do not change which is the largest.
            include([word << shift for word in words for shift in range(0, 32, bits)])

        stage = code.memory("stage", "shared")
        code.reserve_shared(ceil_div(8 * threads, 16) * 16)
        while threads > 1:
            for index, so_far in enumerate(maxima):
                code.store(stage, thread * 8 + 4 * index, code.get(so_far).view(U32))
            code.effect(Op.BARRIER)
            fewer = max(threads // 16, 1)
            with code.when(thread < fewer):
                others = range(fewer, threads, fewer)
                include([stage.load((thread + other) * 8 + half, U32) for other in others for half in (0, 4)])
            code.effect(Op.BARRIER)
            threads = fewer
        return [code.get(each) for each in maxima]
