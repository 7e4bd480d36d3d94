"""The schedules that paint pictures straight onto a canvas. Each has one kernel for all extents."""

from __future__ import annotations

import math
from dataclasses import dataclass

from restride._base.arithmetic import ceil_div
from restride._codegen.ir import I32, Builder, Expr, Kernel, Op, const, intrinsic, parameter
from restride._codegen.lower.frames.canvas import Canvas, Painter, canvas_of, is_canvas, takes_vectors
from restride._codegen.lower.frames.cpu_resampler import MAX_TILE, CpuResampler
from restride._codegen.lower.frames.gpu_resampler import OUTPUTS_PER_THREAD, GpuResampler, shared_bytes
from restride._codegen.lower.frames.resampling import TILES_ACROSS, TILES_DOWN
from restride._codegen.lower.frames.strip_sampler import sampler_for
from restride._codegen.lower.frames.warper import Warper
from restride._codegen.lower.indexing import Arguments, Divisor
from restride._codegen.lower.schedule import KernelKey, Schedule
from restride._codegen.lower.surfaces import Surfaces
from restride._codegen.target import CpuTarget, Target
from restride._describe.work import Work
from restride._format.sampling import BOX, COPY, CROP, Resampling, Sampling

_COLUMNS, _ROWS = Divisor("result_columns"), Divisor("result_rows")
_THREADS, _STRIP = 256, 256
_FEW_PIXELS = 32 * MAX_TILE**2
"""Below this, tiles are made smaller so that all threads get some."""


@dataclass(frozen=True)
class RowKernel:
    """A CPU's unit of work is a row of the result, and a GPU thread's a pixel."""

    canvas: Canvas
    lanes: int
    threads: int

    def build(self) -> Kernel:
        code, key = Builder(), self.canvas.rule.loader
        assert isinstance(key, Sampling)
        painter = Painter(code, self.canvas, self.lanes)
        source = (
            sampler_for(
                code, key._replace(width=1 if self.lanes == 1 else _STRIP), self.canvas.native, self.lanes
            )
            if key.mapping in (CROP, BOX)
            else Warper(code, key, self.canvas.native, self.lanes)
        )

        def paint(row: Expr, x: Expr, count: Expr | None) -> None:
            frame, y = map(code.let, _ROWS.divmod(code, row))
            start = painter.row(frame, y)
            source.row(frame, y, x, count, lambda step, pixels: painter.put(start, x + step, *pixels))

        if self.threads:
            number = intrinsic(Op.GROUP, I32) * self.threads + intrinsic(Op.THREAD, I32)
            with code.when(number < code.field("pixels", I32)):
                paint(*_COLUMNS.divmod(code, number), None)
        else:
            with code.loop(parameter("first").to(I32), parameter("last").to(I32)) as row:
                paint(row, const(0, I32), painter.width)
        return code.finish("rows", self.threads)


def suits_rows(work: Work) -> bool:
    """On a CPU. Tiles need exact extents, and pay only for a copy or where they spare scattered stores."""
    resizes = isinstance(work.rule.loader, Sampling) and work.rule.loader.filter != COPY
    return is_canvas(work) and (work.nest.is_open or (resizes and takes_vectors(work)))


def canvas_schedule(work: Work, surfaces: Surfaces, target: Target) -> Schedule:
    canvas, arguments = canvas_of(work, surfaces, target)
    count, height, width = (work.sizes.get(letter, 1) for letter in "NHW")
    loader = work.rule.loader
    if isinstance(loader, Resampling):
        return _resampling_schedule(loader, canvas, arguments, (count, height, width), target)
    arguments |= _ROWS.arguments(height)
    if isinstance(target, CpuTarget):
        key, units = RowKernel(canvas, target.vector_bytes // 4, 0), count * height
    else:
        key, pixels = RowKernel(canvas, 1, min(_THREADS, target.max_threads)), count * height * width
        arguments, units = (
            {**arguments, **_COLUMNS.arguments(width), "pixels": pixels},
            ceil_div(pixels, key.threads),
        )
    return Schedule(key, arguments, units, "rows of pixels, stored as they are made")


def _resampling_schedule(
    loader: Resampling, canvas: Canvas, arguments: Arguments, sizes: tuple[int, int, int], target: Target
) -> Schedule:
    count, height, width = sizes
    key: KernelKey
    if isinstance(target, CpuTarget):
        key, side = CpuResampler(canvas, target.vector_bytes // 4), MAX_TILE
        side //= 2 if count * height * width < _FEW_PIXELS else 1
    else:
        side = math.isqrt(_THREADS * OUTPUTS_PER_THREAD)
        while side > OUTPUTS_PER_THREAD and (
            side * side // OUTPUTS_PER_THREAD > target.max_threads
            or shared_bytes(loader, side) > target.shared_bytes
        ):
            side //= 2
        key = GpuResampler(canvas, side)
    across, down = ceil_div(width, side), ceil_div(height, side)
    arguments |= {"tile_side": side, **TILES_ACROSS.arguments(across), **TILES_DOWN.arguments(down)}
    return Schedule(
        key, arguments, count * across * down, f"tiles of {side} x {side} pixels, resized in two passes"
    )
