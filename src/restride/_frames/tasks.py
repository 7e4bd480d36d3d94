"""Reading and writing frames as tasks of the engine.

Each is the conversion of a float32 NCHW tensor that exists nowhere: its loader samples frames, or its storer draws
them. Neighbours in a list that are alike make a *series*, and a series is one pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from restride._base.arithmetic import round_up
from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError
from restride._base.lazy import lazy
from restride._codegen.lower.frames.drawer import in_blocks
from restride._codegen.lower.frames.planes import frames_memory
from restride._describe.chunks import Chunk, cut_multiple, window
from restride._describe.job import Job, Pass, Within
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec, AxisPlacement, Digit, Placement, own_placement
from restride._describe.rule import FILL, Operand
from restride._describe.work import Work
from restride._format.formats import Format, storage_of
from restride._format.pixels import Orientation, Pixels
from restride._format.sampling import COPY, Drawing, FrameList, Sampling
from restride._plan import ConvertTask, Task, Types
from restride._runtime.arrays import ArrayType, Device
from restride._runtime.cpu.device import host_target

PICTURES = Format("NCHW", FLOAT32)
FIRST_FRAME = "frame"
"""Stands for all frames among a task's arrays, to say which device they are on."""
ROOMS = (1, 8, 16, 32, 64)
"""How many frames one launch may have room for. Each is a kernel of its own."""

_CPU_WIDTH, _GPU_WIDTH, _GPU_RESIZING_WIDTH = 64, 8, 4


class Series(NamedTuple):
    """What shapes the code for some alike frames."""

    pixels: Pixels
    orientation: Orientation
    arrays: int
    """Of each frame."""
    length: int
    """If the list is one series, the room that it takes, which serves lists of many lengths."""
    filter: str = COPY
    starts_odd: bool = False
    has_short_rows: bool = False
    has_aligned_rows: bool = False


def patch_width(device: Device, filter_: str | None) -> int:
    """The pixels side by side in a patch. Drawing has no filter."""
    if filter_ is None:
        return 2 if device else 2 * host_target().vector_bytes // FLOAT32.size
    return _CPU_WIDTH if not device else _GPU_WIDTH if filter_ == COPY else _GPU_RESIZING_WIDTH


@dataclass(frozen=True, eq=False)
class FramesTask(Task):
    tensor: ConvertTask
    """Between the tensor and the pictures."""
    channels: str
    series: tuple[Series, ...]
    draws: bool

    @lazy
    def frame_arrays(self) -> tuple[str, ...]:
        return array_names(sum(each.length * each.arrays for each in self.series))

    @lazy
    def arrays(self) -> tuple[str, ...]:  # type: ignore[override]
        return (
            (SRC, FIRST_FRAME, *self.tensor.arrays[2:])
            if self.draws
            else (FIRST_FRAME, *self.tensor.arrays[1:])
        )

    @lazy
    def written(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.frame_arrays if self.draws else self.tensor.written

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        """The sizes are the tensor task's, and then N, H and W."""
        *given, count, height, width = sizes
        pictures = ArrayType(ArraySpec.dense((count, len(self.channels), height, width), FLOAT32))
        job = self.tensor.describe({**types, DST if self.draws else SRC: pictures}, given)
        whole, device = job.passes[0], types[FIRST_FRAME].device
        texel = job.about.dst.texel * job.about.dst.element.size if job.about.dst.is_texture else 1
        passes = []
        for index, names, chunk in self._parts(whole.work, device, count, height * width, texel):
            series = self.series[index]
            frames = FrameList(
                next(room for room in ROOMS if room * series.arrays >= len(names)), series.arrays == 1
            )
            work = (_drawn if self.draws else _sampled)(chunk.work, series, frames, self.channels, device)
            starts = {name: [Within(name, offset)] for name, offset in chunk.offsets.items()}
            lists = {
                frames_memory(array): list(map(Within, names[array :: series.arrays]))
                for array in range(series.arrays)
            }
            passes.append(
                Pass(work, {**starts, **whole.arrays, **lists, DST if self.draws else SRC: []}, index)
            )
        apart = job.apart[:1] if self.draws else job.apart[1:]
        return job._replace(passes=passes, apart=apart)

    def _parts(
        self, work: Work, device: Device, count: int, pixels: int, texel: int
    ) -> Iterator[tuple[int, Sequence[str], Chunk]]:
        """For each launch: its series, its frames' arrays, and its part of the work."""
        most, axis = (
            most_frames(device, max(each.arrays for each in self.series), pixels),
            work.target.axes.get("N"),
        )
        if axis is None or (len(self.series) == 1 and self.series[0].length <= most):
            yield 0, self.frame_arrays, Chunk(work)
            return
        multiple = cut_multiple(work, "N", math.lcm(texel, work.target.per_byte))
        is_plain = multiple == 1 and _has_plain_n(work)
        first, names, count = 0, self.frame_arrays, count if is_plain else int(count)
        ends = list(itertools.accumulate(series.length for series in self.series))
        for index, series in enumerate(self.series):
            stop = min(ends[index], count)
            while first < stop:
                last = min(stop, first + most)
                last -= (last + axis.lead) % multiple if last < count else 0
                if last <= first:
                    raise ArgumentError(
                        f"this layout interleaves frames {multiple} at a time, so those must be alike in format, "
                        f"size and strides, and at most {most}; convert to NCHW first"
                    )
                if is_plain:
                    # The room that the launch has is filled, so that the last one's length can stay open.
                    chunk, taken = plain_part(work, first, last), min(most, ends[index] - first)
                else:
                    chunk, taken = _any_part(work, first, last), last - first
                taken *= series.arrays
                yield index, names[:taken], chunk
                first, names = last, names[taken:]


frames_task = lru_cache(maxsize=256)(FramesTask)


def array_names(count: int) -> tuple[str, ...]:
    return tuple(f"frame array {index}" for index in range(count))


@lru_cache(maxsize=256)
def room_for(count: int) -> int:
    """Lists that take the same room share their kernels and programs."""
    return next((room for room in ROOMS if room >= count), round_up(count, ROOMS[-1]))


def _has_plain_n(work: Work) -> bool:
    """Whether only the source and the destination have N, and as a dimension with no blocks and no padding."""
    return work.target.axes["N"].stored == work.sizes["N"] and all(
        name in (SRC, DST) and each.per_byte == len(axis.digits) == 1 and axis.lead == 0
        for name, each in {DST: work.target, **work.inputs}.items()
        if (axis := each.axes.get("N"))
    )


def plain_part(work: Work, first: int, last: int) -> Chunk:
    """Unlike a `window`, it leaves extents open, so a long list needs no program for each length."""
    ends = {SRC: work.source, DST: work.target}
    strides = {name: each.axes["N"].digits[0].stride for name, each in ends.items()}

    def shortened(name: str) -> Placement:
        axis = AxisPlacement((Digit(1, last - first, strides[name]),))
        return replace(ends[name], axes={**ends[name].axes, "N": axis})

    sizes, inputs = {**work.sizes, "N": last - first}, {**work.inputs, SRC: shortened(SRC)}
    part = replace(work, sizes=sizes, target=shortened(DST), inputs=inputs)
    return Chunk(part, {name: first * stride for name, stride in strides.items()})


def _any_part(work: Work, first: int, last: int) -> Chunk:
    """The first part has the padding before the frames, and the last that after them."""
    box, axis = {name: range(each.stored) for name, each in work.target.axes.items()}, work.target.axes["N"]
    box["N"] = range(first and first + axis.lead, last + axis.lead if last < work.sizes["N"] else axis.stored)
    return window(work, box)


def most_frames(device: Device, arrays: int, pixels: int) -> int:
    """In one launch, whose parameters are limited, and which counts its patches in 31 bits."""
    pointers = device.max_pointers if device else math.inf
    return next((room for room in ROOMS[:0:-1] if room * arrays <= pointers and room * pixels < 1 << 31), 1)


def _sampled(work: Work, series: Series, frames: FrameList, channels: str, device: Device) -> Work:
    """Patches start where the destination's padding does, so that the blocks of the two nest."""
    pixels, orientation, _, _, filter_, starts_odd, has_short_rows, _ = series
    width = patch_width(device, filter_)
    key = Sampling(
        pixels,
        channels,
        filter_,
        starts_odd,
        has_short_rows,
        frames,
        width,
        orientation,
        has_scratch=not device,
    )
    lead = work.target.axes["W"].lead if "W" in work.target.axes else 0
    patches = Format(f"NHWC{key.width}w", FLOAT32, pad={"W": (lead, 0)}, strides={"W": key.patch_bytes})
    source = own_placement(storage_of(patches), work.sizes)
    return replace(work, rule=replace(work.rule, loader=key), inputs={**work.inputs, SRC: source})


def _drawn(work: Work, series: Series, frames: FrameList, channels: str, device: Device) -> Work:
    blocks = patch_width(device, None) // 2
    key = Drawing(series.pixels, channels, frames, blocks, series.has_aligned_rows, series.orientation)
    operands = (*work.rule.operands, Operand(FILL, work.rule.dst, inline=1))
    return in_blocks(replace(work, rule=replace(work.rule, drawing=key, operands=operands)), key)
