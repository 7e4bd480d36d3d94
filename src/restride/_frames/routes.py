"""The launches that read a batch of frames, or write one."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import FLOAT32
from restride._base.errors import ArgumentError
from restride._codegen.ir import LATE, LateValues
from restride._codegen.lower.frames.planes import ROWS_PER_FRAME, WORDS_PER_ROW, plane_name
from restride._codegen.lower.frames.sampler import ACROSS, DOWN
from restride._codegen.lower.surfaces import Surfaces
from restride._describe.chunks import Chunk, cut_multiple, shape_of, window
from restride._describe.nest import SRC
from restride._describe.placement import Placement, own_placement
from restride._describe.rule import FILL, Operand
from restride._describe.work import Work
from restride._format.formats import Format, storage_of
from restride._format.pixels import COPY, Drawing, Sampling, channel_slots
from restride._frames.batch import Batch, Member
from restride._plan.routes import End, OperandValues, Route
from restride._plan.routes.route import location, on_host
from restride._runtime import gpu
from restride._runtime.arrays import View
from restride._runtime.cpu import device as cpu
from restride._runtime.cpu import jit
from restride._runtime.gpu import Location, Queue

_MAX_FRAMES, _MAX_OPENCL_FRAMES = 64, 16
"""In one launch. Their places travel with its arguments, for which OpenCL may have only 1 KiB."""
_CPU_WIDTH, _GPU_WIDTH, _GPU_RESIZING_WIDTH = 64, 8, 4
_NOWHERE = Location(0)

Launch = cpu.CpuLaunch | gpu.GpuLaunch


class _Step(NamedTuple):
    """One launch, with all its arguments but where the frames and the tensor are."""

    launch: Launch
    chunk: Chunk
    members: slice
    numbers: LateValues


class _FrameRoute(Route):
    """Each launch takes some of the frames. Which, and how it reads them, may change from call to call."""

    def __init__(self, work: Work, operands: OperandValues, source: End, target: End) -> None:
        self._work, self._operands, self._gpu = work, operands, source.device
        self._max_frames = _MAX_OPENCL_FRAMES if self._gpu and self._gpu.kind == "opencl" else _MAX_FRAMES
        self._surfaces = Surfaces(source.image, target.image)
        self._chunks: dict[range, tuple[Chunk, Hashable]] = {}
        self._launches: dict[Hashable, Launch] = {}
        self._latest: tuple[object, list[_Step]] = None, []

    def _steps_for(self, batch: Batch) -> list[_Step]:
        """All are made before the first is run, so that a refusal leaves the destination untouched."""
        kinds = [_kind(member) for member in batch.members]
        known, steps = self._latest
        if kinds != known:
            self._latest = _, steps = kinds, list(self._steps(batch))
        return steps

    def _steps(self, batch: Batch) -> Iterator[_Step]:
        raise NotImplementedError

    def _launch(self, frames: range, key: Sampling | Drawing) -> tuple[Launch, Chunk]:
        """`frames` counts as the destination stores N."""
        if frames not in self._chunks:
            box = {
                name: frames if name == "N" else range(axis.stored)
                for name, axis in self._work.target.axes.items()
            }
            chunk = window(self._work, box)
            self._chunks[frames] = chunk, shape_of(chunk.work)
        chunk, shape = self._chunks[frames]
        if (shape, key) not in self._launches:
            work = _sampled(chunk.work, key) if isinstance(key, Sampling) else _drawn(chunk.work, key)
            self._launches[shape, key] = (
                gpu.prepare(self._gpu, work, self._surfaces, self._operands)
                if self._gpu
                else cpu.prepare(work, on_host(self._operands))
            )
        launch = self._launches[shape, key]
        has_offsets = any(offset for _, offset in chunk.operand_offsets)
        return launch.shifted(dict(chunk.operand_offsets)) if has_offsets else launch, chunk

    def _run(self, step: _Step, batch: Batch, queue: Queue | None, src: Location, dst: Location) -> None:
        first, *others = batch.members[step.members]
        memories = {plane_name(plane): first.location(plane) for plane in first.reading.pixels.planes}
        late: dict[str, float | bytes] = {}
        for plane, (name, start) in enumerate(memories.items()):
            late[f"{name}_address"] = start.address
            starts = (member.location(plane).address - start.address for member in others)
            late[f"{LATE}starts{plane}"] = struct.pack(f"{len(others) + 1}q", 0, *starts)
        if isinstance(step.launch, cpu.CpuLaunch):
            step.launch.call_with(src.address, dst.address, step.numbers, late)
        else:
            assert queue is not None
            step.launch.call_with(queue, src, dst, step.numbers, late, memories)


class FromFrames(_FrameRoute):
    summary = "one pass from the frames"

    def __call__(self, queue: Queue | None, source: View, target: View) -> None:
        batch: Batch = source.array
        for member in batch.members:
            member.check_apart_from(target, self._work.target.in_bytes)
        for step in self._steps_for(batch):
            self._run(step, batch, queue, _NOWHERE, location(target) + step.chunk.dst_offset)

    def _steps(self, batch: Batch) -> Iterator[_Step]:
        lead = _lead(self._work)
        for members, stored in self._groups(batch.members):
            reading = batch.members[members.start].reading
            numbers, copies = reading.numbers, reading.filter == COPY
            width = _CPU_WIDTH if not self._gpu else _GPU_WIDTH if copies else _GPU_RESIZING_WIDTH
            left = int(numbers["left"]) + lead
            key = Sampling(
                reading.pixels,
                batch.channels,
                reading.filter,
                starts_odd=copies and (numbers["start_width"] - left) % 2 == 1,
                has_short_rows=any(numbers[f"row_bytes{plane}"] < 4 for plane in reading.pixels.planes),
                frames=next(
                    room for room in (1, 8, self._max_frames) if room >= members.stop - members.start
                ),
                width=width,
            )
            arguments = _late({**numbers, "left": left, "columns": batch.size[0] + lead - left})
            arguments |= WORDS_PER_ROW.arguments(ceil_div(batch.size[0] + lead, width))
            arguments |= ROWS_PER_FRAME.arguments(batch.size[1])
            arguments |= ACROSS.arguments(2 * int(numbers["width"])) | DOWN.arguments(
                2 * int(numbers["height"])
            )
            yield _Step(*self._launch(stored, key), members, LateValues(arguments))

    def _groups(self, members: Sequence[Member]) -> Iterator[tuple[slice, range]]:
        """Neighbours that are read alike, from the same OpenCL objects, with the indices of N that they fill."""
        axis = self._work.target.axes.get("N")
        if axis is None:
            yield slice(0, 1), range(1)
            return
        image = self._surfaces.dst_image
        word = (image.channel.texel_bytes if image else 1) * self._work.target.per_byte
        step, first = cut_multiple(self._work, "N", word), 0
        for _, alike in itertools.groupby(members, _kind):
            stop = first + len(list(alike))
            while first < stop:
                last = min(stop, first + self._max_frames)
                if last < len(members):
                    last -= (last + axis.lead) % step
                if last <= first:
                    raise ArgumentError(
                        f"this layout interleaves frames {step} at a time, so those must be alike in format, size and "
                        f"strides, at most {self._max_frames}, and on OpenCL in one buffer; convert to NCHW first"
                    )
                yield (
                    slice(first, last),
                    range(
                        first and first + axis.lead, last + axis.lead if last < len(members) else axis.stored
                    ),
                )
                first = last


class ToFrames(_FrameRoute):
    summary = "one pass into the frames"

    def __init__(self, work: Work, operands: OperandValues, source: End, target: End) -> None:
        super().__init__(work, {**operands, FILL: FLOAT32.encode(255)}, source, target)

    def __call__(self, queue: Queue | None, source: View, target: View) -> None:
        batch: Batch = target.array
        for member in batch.members:
            member.check_apart_from(source, self._work.source.in_bytes)
        for step in self._steps_for(batch):
            self._run(step, batch, queue, location(source) + step.chunk.src_offset, _NOWHERE)

    def _steps(self, batch: Batch) -> Iterator[_Step]:
        blocks = 1 if self._gpu else cpu.target_of(jit.host_processor()).vector_bytes // FLOAT32.size
        width, height = batch.size
        words = WORDS_PER_ROW.arguments(ceil_div(width, 2 * blocks)) | ROWS_PER_FRAME.arguments(
            ceil_div(height, 2)
        )
        for index, (_, _, reading) in enumerate(batch.members):
            launch, chunk = self._launch(
                range(index, index + 1), Drawing(reading.pixels, batch.channels, blocks)
            )
            yield _Step(launch, chunk, slice(index, index + 1), LateValues(_late(reading.numbers) | words))


def _kind(member: Member) -> tuple[object, ...]:
    """Equal for frames that can share a launch. On OpenCL, they must also be in the same objects."""
    return member.reading, *[id(view.memory) for view in member.views]


def _late(numbers: Mapping[str, float]) -> dict[str, float]:
    return {LATE + name: value for name, value in numbers.items()}


def _lead(work: Work) -> int:
    return work.target.axes["W"].lead if "W" in work.target.axes else 0


def _sampled(work: Work, key: Sampling) -> Work:
    """Words start where the destination's padding does, so that the blocks of the two nest."""
    words = Format(f"NHWC{key.width}w", FLOAT32, pad={"W": (_lead(work), 0)}, strides={"W": key.word})
    source = own_placement(storage_of(words), work.sizes)
    return replace(work, rule=replace(work.rule, sampling=key), inputs={**work.inputs, SRC: source})


def _drawn(work: Work, key: Drawing) -> Work:
    words = Format(f"NHWC 2h 2w@1 {channel_slots(key.channels)}c {key.blocks}w@2", FLOAT32)
    target: Placement = own_placement(storage_of(words), work.sizes)
    operands = (*work.rule.operands, Operand(FILL, work.rule.dst, inline=1))
    return replace(work, rule=replace(work.rule, drawing=key, operands=operands), target=target)
