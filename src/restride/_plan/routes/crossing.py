"""Routes across the bus, between host memory and a GPU's.

The tensor goes chunk by chunk, and each chunk travels in whichever of the two formats has fewer bytes:

    host array <-- CPU pass --> pinned slot <-- copy --> device scratch <-- GPU pass --> device array

One of the passes converts, and the other only packs or unpacks the chunk. That one is left out where the
chunk is one piece of its array and the bus can reach it there. A large tensor comes to the host in the
host array's order, which leaves the transposing to the GPU. While a chunk travels, the CPU works on the
next in another slot of the ring.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from restride._base.dtypes import Packing, unsigned
from restride._base.errors import DeviceError
from restride._codegen.lower.surfaces import Surfaces
from restride._describe.chunks import Chunk, compacted, cut_into_chunks
from restride._describe.nest import SRC
from restride._describe.placement import AxisPlacement, Placement
from restride._describe.rule import Rule
from restride._describe.work import Work
from restride._plan.routes.route import End, OperandValues, Route, location, on_host
from restride._runtime.arrays import View
from restride._runtime.cpu import device as cpu
from restride._runtime.gpu import RING_SLOT_BYTES, Gpu, GpuLaunch, Location, Queue, Slot, Wait
from restride._runtime.gpu import prepare as prepare_on_gpu

_FEWEST_CHUNKS, _SMALLEST_CHUNK_BYTES = 4, 1 << 20
"""A tensor that would fit one slot is still cut, so that converting and copying overlap."""
_REORDER_FROM_BYTES = 16 << 20
"""For less, a second kernel costs more than it saves."""


class _Shape(NamedTuple):
    """The work for each chunk of one shape."""

    convert: Work
    move: Work
    nbytes: int
    is_one_piece: bool


class _Passes(NamedTuple):
    """That work, compiled."""

    nbytes: int
    on_cpu: cpu.CpuLaunch | None
    on_gpu: GpuLaunch | None
    host_is_one_piece: bool
    """The CPU pass only moves the chunk, and can be left out if the host array is pinned."""


class _Step(NamedTuple):
    passes: _Passes
    host_offset: int
    device_offset: int


class _Crossing(Route):
    uploads: bool

    def __init__(self, gpu: Gpu, work: Work, operands: OperandValues, on_device: End) -> None:
        self._gpu, self._operands, self._on_device = gpu, operands, on_device
        host, device = (work.source, work.target) if self.uploads else (work.target, work.source)
        self._host_span = host.in_bytes.span
        host_bytes, device_bytes = (_wire_bytes(placement) for placement in (host, device))
        self._converts_on_gpu = len(on_host(operands)) < len(operands) or (
            host_bytes <= device_bytes and self._gpu_can(work)
        )

        carried = host_bytes if self._converts_on_gpu else device_bytes
        texel = on_device.image.channel.texel_bytes if on_device.image and self.uploads else 1
        chunks = _cut(work, texel, uploads=self.uploads, carries_source=self.uploads == self._converts_on_gpu)
        alike = {shape: self._passes(shape) for shape in dict.fromkeys(shape for shape, _ in chunks)}
        self._steps = [self._step(alike[shape], chunk) for shape, chunk in chunks]
        distinct = alike.values()
        self._scratch_bytes = max((passes.nbytes for passes in distinct if passes.on_gpu), default=0)
        self.launches = [launch for passes in distinct for launch in (passes.on_cpu, passes.on_gpu) if launch]
        self.summary = (
            f"{carried:,} bytes {'to' if self.uploads else 'from'} {gpu} in {len(self._steps)} chunks, "
            f"converted on the {'GPU' if self._converts_on_gpu else 'CPU'}"
        )

    def _gpu_can(self, work: Work) -> bool:
        try:
            self._gpu.check_can_run(work.rule, self._operands)
        except DeviceError:
            return False
        return True

    def _step(self, passes: _Passes, chunk: Chunk) -> _Step:
        if any(offset for _, offset in chunk.operand_offsets):
            offsets = dict(chunk.operand_offsets)
            on_cpu, on_gpu = passes.on_cpu, passes.on_gpu
            passes = passes._replace(
                on_cpu=on_cpu and on_cpu.shifted(offsets), on_gpu=on_gpu and on_gpu.shifted(offsets)
            )
        src, dst = chunk.src_offset, chunk.dst_offset
        return _Step(passes, src, dst) if self.uploads else _Step(passes, dst, src)

    def _passes(self, shape: _Shape) -> _Passes:
        convert, move, nbytes, is_one_piece = shape
        cpu_work, gpu_work = (move, convert) if self._converts_on_gpu else (convert, move)
        on_cpu = cpu.prepare(cpu_work, on_host(self._operands)) if cpu_work.target.span else None
        on_gpu = None
        if gpu_work.target.span and (
            self._converts_on_gpu or not (is_one_piece and self._on_device.is_open_to_host)
        ):
            image = self._on_device.image
            on_gpu = prepare_on_gpu(
                self._gpu,
                gpu_work,
                Surfaces(*((None, image) if self.uploads else (image, None))),
                self._operands,
            )
            on_gpu.prepare(0, 0)
        return _Passes(nbytes, on_cpu, on_gpu, host_is_one_piece=self._converts_on_gpu and is_one_piece)

    def __call__(self, queue: Queue | None, source: View, target: View) -> None:
        assert queue is not None
        queue.check_host_can_take_part()
        host, device = (source, target) if self.uploads else (target, source)
        span = range(host.address + self._host_span.start, host.address + self._host_span.stop)
        is_pinned = self._converts_on_gpu and bool(span) and self._gpu.is_pinned(host.array, span)
        scratch = queue.temporary(self._scratch_bytes)
        direct: list[Wait] = []
        try:
            with self._gpu.ring_lock:
                self._run(queue, host.address, location(device), scratch, direct if is_pinned else None)
        finally:
            for wait in direct[-1:]:
                wait()

    def _run(
        self, queue: Queue, host: int, device: Location, scratch: Location, direct: list[Wait] | None
    ) -> None:
        """`direct` is None for a pageable array. For a pinned one it collects the copies that touch the array."""
        raise NotImplementedError

    def _free_slots(self) -> Iterator[Slot]:
        for slot in itertools.cycle(self._gpu.ring):
            slot.wait()
            yield slot


class Upload(_Crossing):
    uploads = True

    def _run(
        self, queue: Queue, host: int, device: Location, scratch: Location, direct: list[Wait] | None
    ) -> None:
        slots = self._free_slots()
        for passes, host_offset, device_offset in self._steps:
            landing = scratch if passes.on_gpu else device + device_offset
            if direct is not None and passes.host_is_one_piece and passes.nbytes:
                direct.append(queue.upload(landing, host + host_offset, passes.nbytes))
            elif passes.on_cpu:
                slot = next(slots)
                passes.on_cpu(host + host_offset, slot.address)
                slot.wait = queue.upload(landing, slot.address, passes.nbytes)
            if passes.on_gpu:
                passes.on_gpu(queue, scratch, device + device_offset)


class Download(_Crossing):
    uploads = False

    def _run(
        self, queue: Queue, host: int, device: Location, scratch: Location, direct: list[Wait] | None
    ) -> None:
        slots = self._free_slots()
        travelling: list[tuple[Slot, cpu.CpuLaunch, int]] = []

        def receive() -> None:
            slot, on_cpu, address = travelling.pop(0)
            slot.wait()
            on_cpu(slot.address, address)

        for passes, host_offset, device_offset in self._steps:
            if passes.on_gpu:
                passes.on_gpu(queue, device + device_offset, scratch)
            leaving = scratch if passes.on_gpu else device + device_offset
            if direct is not None and passes.host_is_one_piece:
                direct.append(queue.download(host + host_offset, leaving, passes.nbytes))
            elif passes.on_cpu:
                if len(travelling) == len(self._gpu.ring):
                    receive()
                slot = next(slots)
                if passes.nbytes:
                    slot.wait = queue.download(slot.address, leaving, passes.nbytes)
                travelling.append((slot, passes.on_cpu, host + host_offset))
        while travelling:
            receive()


@lru_cache(maxsize=64)
def _cut(work: Work, texel_bytes: int, *, uploads: bool, carries_source: bool) -> list[tuple[_Shape, Chunk]]:
    def carried(work: Work) -> int:
        return _wire_bytes(work.source if carries_source else work.target)

    wanted = min(RING_SLOT_BYTES, max(carried(work) // _FEWEST_CHUNKS, _SMALLEST_CHUNK_BYTES))
    elements = math.prod(axis.stored for axis in work.target.axes.values()) * wanted // max(carried(work), 1)
    host, word = work.source if uploads else work.target, texel_bytes * work.target.per_byte
    is_reordered = (
        carries_source
        and not uploads
        and carried(work) >= _REORDER_FROM_BYTES
        and work.source.per_byte == work.target.per_byte == 1
    )
    # Padding and blocks make chunks larger than their share; halve until they fit.
    for halvings in range(12):
        chunks = list(cut_into_chunks(work, host, elements >> halvings, word))
        parts = dict.fromkeys(chunk.work for chunk in chunks)
        if all(carried(part) <= RING_SLOT_BYTES for part in parts):
            shapes = {
                part: _shape(part, carries_source=carries_source, is_reordered=is_reordered) for part in parts
            }
            return [(shapes[chunk.work], chunk) for chunk in chunks]
    raise DeviceError(
        f"one block of this layout is more than the {RING_SLOT_BYTES >> 20} MiB that can cross to a device at once"
    )


def _wire_bytes(placement: Placement) -> int:
    return len(compacted(placement).in_bytes.span)


def _shape(work: Work, *, carries_source: bool, is_reordered: bool) -> _Shape:
    whole = work.source if carries_source else work.target
    wire = compacted(whole, work.target if is_reordered else None)
    if carries_source:
        convert, move = (
            replace(work, inputs={**work.inputs, SRC: wire}),
            _move(whole, wire, work.rule.src_packing),
        )
    else:
        convert, move = replace(work, target=wire), _move(wire, whole, work.rule.dst_packing)
    is_one_piece = all(
        here == there or here.extent == 1
        for name, axis in whole.axes.items()
        for here, there in zip(axis.digits, wire.axes[name].digits, strict=True)
    )
    return _Shape(convert, move, len(wire.in_bytes.span), is_one_piece)


def _move(source: Placement, target: Placement, packing: Packing) -> Work:
    """Copy every stored element, padding too, between two placements that have the same digits."""

    def digits_as_axes(placement: Placement) -> Placement:
        digits = [digit for axis in placement.axes.values() for digit in axis.digits]
        once = (
            digit._replace(step=1, extent=digit.extent if digit.stride else min(digit.extent, 1))
            for digit in digits
        )
        return replace(
            placement, axes={str(index): AxisPlacement((digit,)) for index, digit in enumerate(once)}
        )

    source, target = digits_as_axes(source), digits_as_axes(target)
    bits = unsigned(8 * source.element_size // packing.per_byte)
    rule = Rule(bits, bits, src_packing=packing, dst_packing=packing)
    return Work({name: axis.stored for name, axis in target.axes.items()}, rule, target, {SRC: source})
