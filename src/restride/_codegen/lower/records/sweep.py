"""Sharing out the spans of a weight among a CPU's threads or a GPU's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from restride._base.arithmetic import ceil_div
from restride._codegen.ir import I32, Builder, Expr, Kernel, Op, Type, intrinsic, minimum, parameter
from restride._codegen.lower.indexing import Divisor, index_type_up_to
from restride._codegen.lower.schedule import Schedule
from restride._codegen.target import CpuTarget, Native, Target

UNITS_PER_ROW, OUTPUTS = Divisor("row_units"), Divisor("outputs")
NEW = "new_"
"""Starts the names of the arguments that tell of `new_blocks`."""
USUAL_GROUPS = (16, 32, 64, 128)
"""These sizes have kernels of their own."""
PREFETCH_BYTES = 4 << 10
SEGMENT = 8192
"""The most weights in a CPU's unit of work. A row may be a whole tensor."""
_THREADS = 256


class Extents(NamedTuple):
    experts: int
    n: int
    k: int
    group: int
    block_rows: int
    """A scale is for so many rows of so many inputs."""
    pitches: Mapping[str, int] = {}
    """The bytes in a row of each memory."""
    new_blocks: Extents | None = None
    """Those of a second scheme, which is written."""

    @property
    def arguments(self) -> dict[str, int]:
        return {
            "inputs": self.k,
            **(
                {NEW + name: value for name, value in self.new_blocks.arguments.items()}
                if self.new_blocks
                else {}
            ),
            "blocks_down": ceil_div(self.n, self.block_rows),
            "blocks_across": ceil_div(self.k, self.group),
            **OUTPUTS.arguments(self.n),
            **Divisor("group").arguments(self.group),
            **Divisor("block_rows").arguments(self.block_rows),
            **{f"{memory}_pitch": pitch for memory, pitch in self.pitches.items()},
        }


class Machine(NamedTuple):
    native: Native
    vector_bytes: int
    """0 on a GPU."""
    threads: int
    """0 on a CPU."""
    streams: bool = False
    """Stores to the destination should go past the cache."""

    @classmethod
    def of(cls, target: Target, threads: int = _THREADS, *, streams: bool = False) -> Machine:
        if isinstance(target, CpuTarget):
            return cls(target.native, target.vector_bytes, 0, streams and target.streams_quickly)
        return cls(target.native, 0, min(threads, 1 << target.max_threads.bit_length() - 1))


class Sweep(Protocol):
    """What a pass does, on any device."""

    def schedule(self, extents: Extents, target: Target, *, starts_on_line: bool) -> Schedule: ...


class SpanWriter(Protocol):
    def __hash__(self) -> int: ...

    def write(self, code: Builder, key: SpanKernel, row: Expr, first: Expr, stop: Expr) -> None:
        """Some spans of a row, by their numbers in it. `key.each` goes through them."""


class SpanKernel(NamedTuple):
    writer: SpanWriter
    machine: Machine
    span: int
    index_type: Type
    turns: int = 1
    """A GPU's thread has a span in each of so many parts of its row."""
    in_columns: bool = False

    def build(self) -> Kernel:
        code = Builder()
        with self._units(code) as unit:
            row, first = self._place(code, unit)
            if self.machine.threads:
                self.writer.write(code, self, row, first, first + 1)
            else:
                count = SEGMENT // self.span
                stop = minimum(first * count + count, code.field("row_spans", I32))
                self.writer.write(code, self, code.let(row), code.let(first * count), code.let(stop))
        if self.machine.streams:
            code.effect(Op.STORE_FENCE)
        return code.finish(type(self.writer).__name__.lower(), self.machine.threads or 1)

    def _place(self, code: Builder, unit: Expr) -> tuple[Expr, Expr]:
        """A unit's row, and its number in that row."""
        if self.in_columns:
            # A warp is 8 rows of 4 spans, so that both its loads and its stores fill whole sectors.
            band, number = UNITS_PER_ROW.divmod(code, (unit >> 5) * 4 + (unit & 3))
            row = band * 8 + (unit >> 2 & 7)
        else:
            row, number = UNITS_PER_ROW.divmod(code, unit)
        return row.to(I32), number.to(I32)

    @contextmanager
    def _units(self, code: Builder) -> Iterator[Expr]:
        if not self.machine.threads:
            with code.loop(*(parameter(name).to(self.index_type) for name in ("first", "last"))) as unit:
                yield unit
            return
        group, thread = (intrinsic(op, I32).to(self.index_type) for op in (Op.GROUP, Op.THREAD))
        unit = group * self.machine.threads + thread
        with code.when(unit < code.field("units", self.index_type)):
            yield unit

    def each(self, code: Builder, first: Expr, stop: Expr) -> Iterator[Expr]:
        """What a `for` over these writes is the code for each."""
        if self.machine.threads:
            step = code.field(UNITS_PER_ROW.name, self.index_type).to(I32)
            yield from (first + step * turn for turn in range(self.turns))
        else:
            with code.loop(first, stop) as number:
                yield number


def span_schedule(
    writer: SpanWriter,
    extents: Extents,
    machine: Machine,
    span: int,
    turns: int = 1,
    *,
    in_columns: bool = False,
) -> Schedule:
    """`in_columns` is for a GPU, and for a multiple of 8 rows that have a multiple of 4 spans."""
    spans = extents.k // span
    turns = math.gcd(spans // 4 if in_columns else spans, turns) if machine.threads else 1
    per_row = spans // turns if machine.threads else ceil_div(extents.k, SEGMENT)
    units = extents.experts * extents.n * per_row
    arguments = {**extents.arguments, **UNITS_PER_ROW.arguments(per_row), "units": units, "row_spans": spans}
    return Schedule(
        SpanKernel(writer, machine, span, index_type_up_to(units), turns, in_columns),
        arguments,
        ceil_div(units, machine.threads or 1),
        f"spans of {span} weights",
    )
