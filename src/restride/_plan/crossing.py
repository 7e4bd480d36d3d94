"""Routes across the bus, between host memory and a GPU's.

The tensor goes chunk by chunk, and each chunk travels in whichever of the two formats has fewer bytes:

    host array <-- CPU pass --> pinned slot <-- copy --> device scratch <-- GPU pass --> device array

One of the passes converts, and the other only packs or unpacks the chunk. That one is left out where the
chunk is one piece of its array and the bus can reach it there. A large tensor comes to the host in the
host array's order, which leaves the transposing to the GPU. While a chunk travels, the CPU works on the
next in another slot of the ring.

With ids the GPU always converts, and the CPU pass gathers or scatters the host's side, so only what they reach travels.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from restride._base.dtypes import Packing, unsigned
from restride._base.errors import DeviceError
from restride._base.symbols import hint, larger, smaller
from restride._codegen.lower import NeedsExactSizesError
from restride._describe.chunks import Chunk, compacted, cut_into_chunks
from restride._describe.indexes import IndexKind, check_words_are_apart, moved_by, name_on_host
from restride._describe.job import Pass, Within
from restride._describe.nest import DST, SRC, Index
from restride._describe.placement import AxisPlacement, Placement, Span
from restride._describe.rule import Rule
from restride._describe.work import Work
from restride._plan.linker import Linker
from restride._runtime.cpu import device as cpu
from restride._runtime.gpu import RING_SLOT_BYTES, Gpu, PinnedMemory, Queue, Wait
from restride._runtime.launch import Launch, Located, Location, Values

_SLOT, _SCRATCH = "slot", "scratch"
_FEWEST_CHUNKS, _SMALLEST_CHUNK_BYTES = 4, 1 << 20
"""A tensor that would fit one slot is still cut, so that converting and copying overlap."""
_REORDER_FROM_BYTES = 16 << 20
"""For less, a second kernel costs more than it saves."""


class _ChunkWork(NamedTuple):
    """The work for each chunk of one shape."""

    convert: Work
    move: Work
    nbytes: int
    is_one_piece: bool


class _Leg(NamedTuple):
    """One chunk's way across."""

    nbytes: int
    on_cpu: Launch | None
    on_gpu: Launch | None
    host_is_one_piece: bool
    """The CPU pass only moves the chunk, and can be left out if the host array is pinned."""
    host_offset: int
    device_offset: int


class Crossing(NamedTuple):
    uploads: bool
    legs: tuple[_Leg, ...]
    scratch_bytes: int
    host_span: Span
    """Empty if it makes no difference whether the host array is pinned."""

    def __call__(self, queue: Queue | None, memories: dict[str, Located], values: Sequence[Values]) -> bool:
        assert queue is not None
        queue.check_host_can_take_part()
        host: Any = memories[SRC if self.uploads else DST]
        span = range(host.address + self.host_span.start, host.address + self.host_span.stop)
        trip = _Trip(
            queue, memories, values[0], is_pinned=bool(span) and queue.device.is_pinned(host.array, span)
        )
        memories[_SCRATCH] = queue.temporary(self.scratch_bytes)
        try:
            with queue.device.ring_lock:
                (trip.upload if self.uploads else trip.download)(self.legs)
        finally:
            trip.wait_for_host_array()
        return False


class _Trip:
    def __init__(
        self, queue: Queue, memories: dict[str, Located], values: Values, *, is_pinned: bool
    ) -> None:
        self._queue, self._memories, self._values, self._is_pinned = queue, memories, values, is_pinned
        self.wait_for_host_array: Wait = lambda: None
        """For the last copy that goes straight to or from it."""

    def upload(self, legs: Sequence[_Leg]) -> None:
        queue, slots, host = self._queue, self._free_slots(), self._memories[SRC].address
        for leg in legs:
            landing = self._on_device(leg, DST)
            if self._is_pinned and leg.host_is_one_piece and leg.nbytes:
                self.wait_for_host_array = queue.upload(landing, host + leg.host_offset, leg.nbytes)
            elif leg.on_cpu:
                self._run_on_cpu(leg.on_cpu, slot := next(slots))
                slot.wait = queue.upload(landing, slot.address, leg.nbytes)
            if leg.on_gpu:
                queue.launch(leg.on_gpu, self._memories, self._values)

    def download(self, legs: Sequence[_Leg]) -> None:
        queue, slots, host = self._queue, self._free_slots(), self._memories[DST].address
        travelling: list[tuple[Launch, PinnedMemory]] = []

        def receive() -> None:
            on_cpu, slot = travelling.pop(0)
            slot.wait()
            self._run_on_cpu(on_cpu, slot)

        for leg in legs:
            if leg.on_gpu:
                queue.launch(leg.on_gpu, self._memories, self._values)
            leaving = self._on_device(leg, SRC)
            if self._is_pinned and leg.host_is_one_piece:
                self.wait_for_host_array = queue.download(host + leg.host_offset, leaving, leg.nbytes)
            elif leg.on_cpu:
                if len(travelling) == len(queue.device.ring):
                    receive()
                slot = next(slots)
                if leg.nbytes:
                    slot.wait = queue.download(slot.address, leaving, leg.nbytes)
                travelling.append((leg.on_cpu, slot))
        while travelling:
            receive()

    def _on_device(self, leg: _Leg, array: str) -> Location:
        start = self._memories[_SCRATCH if leg.on_gpu else array]
        return Location(start.address + (0 if leg.on_gpu else leg.device_offset), start.memory)

    def _run_on_cpu(self, launch: Launch, slot: PinnedMemory) -> None:
        self._memories[_SLOT] = Location(slot.address)
        cpu.run(launch, self._memories, self._values)

    def _free_slots(self) -> Iterator[PinnedMemory]:
        for slot in itertools.cycle(self._queue.device.ring):
            slot.wait()
            yield slot


def crossing_for(whole: Pass, linker: Linker, gpu: Gpu, *, has_operands_there: bool) -> tuple[Crossing, str]:
    work, uploads = whole.work, linker.types[DST].device is not None
    host_name, device_name = (SRC, DST) if uploads else (DST, SRC)
    host, device = work.reached(host_name), work.reached(device_name)
    on_device = linker.types[device_name]
    for index in work.indexes:
        if index.side == host_name and not index.is_checked:
            raise DeviceError(
                f"{IndexKind(index.side, index.axis)} is on {gpu}, but the array that it reaches is on the host; "
                "pass those ids from the host"
            )
    converts_on_gpu = bool(has_operands_there or work.indexes) or (
        _wire_bytes(host) <= _wire_bytes(device) and _can_run(gpu, work.rule)
    )

    def leg(shape: _ChunkWork, chunk: Chunk) -> _Leg:
        convert, move, nbytes, is_one_piece = shape
        starts = {**{name: [Within(name, offset)] for name, offset in chunk.offsets.items()}, **whole.arrays}
        cpu_work, gpu_work = (move, convert) if converts_on_gpu else (convert, move)
        on_cpu = on_gpu = None
        if cpu_work.written.span:
            ids = {
                each.track: [Within(name_on_host(each.track), chunk.offsets.get(each.track, 0))]
                for each in cpu_work.indexes
            }
            on_cpu = linker.launch(None, Pass(cpu_work, starts | ids | {device_name: [Within(_SLOT)]}))
        if gpu_work.written.span and (converts_on_gpu or not (is_one_piece and on_device.is_open_to_host)):
            on_gpu = linker.launch(gpu, Pass(gpu_work, starts | {host_name: [Within(_SCRATCH)]}))
        offsets = (chunk.offsets.get(name, 0) for name in (host_name, device_name))
        return _Leg(nbytes, on_cpu, on_gpu, converts_on_gpu and is_one_piece, *offsets)

    texel = on_device.channel.texel_bytes if on_device.channel and uploads else 1
    chunks = _cut(work, texel, uploads=uploads, carries_source=uploads == converts_on_gpu)
    legs = tuple(itertools.starmap(leg, chunks))
    scratch_bytes = functools.reduce(larger, (each.nbytes for each in legs if each.on_gpu), 0)
    summary = (
        f"{hint(_wire_bytes(host if converts_on_gpu else device)):,} bytes {'to' if uploads else 'from'} {gpu} "
        f"in {len(legs)} chunks, converted on the {'GPU' if converts_on_gpu else 'CPU'}"
    )
    return Crossing(
        uploads, legs, scratch_bytes, host.in_bytes.span if converts_on_gpu else Span(0, 0)
    ), summary


def _can_run(gpu: Gpu, rule: Rule) -> bool:
    """With any values of its operands."""
    try:
        gpu.check_can_run(rule, {})
    except DeviceError:
        return False
    return True


def _cut(
    work: Work, texel_bytes: int, *, uploads: bool, carries_source: bool
) -> list[tuple[_ChunkWork, Chunk]]:
    def carried(work: Work) -> int:
        return _wire_bytes(work.reached(SRC if carries_source else DST))

    if work.nest.is_open:
        # A few more milliseconds for a search are little beside the time that a larger tensor takes to cross.
        if carried(work) > RING_SLOT_BYTES:
            raise NeedsExactSizesError
        return [(_shape(work, carries_source=carries_source, is_reordered=False), Chunk(work))]
    wanted = min(RING_SLOT_BYTES, max(carried(work) // _FEWEST_CHUNKS, _SMALLEST_CHUNK_BYTES))
    elements = math.prod(axis.stored for axis in work.written.axes.values()) * wanted // max(carried(work), 1)
    host, word = work.source if uploads else work.target, texel_bytes * work.target.per_byte
    is_reordered = (
        carries_source
        and not (uploads or work.indexes)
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
    return compacted(placement).in_bytes.span.length


def _shape(work: Work, *, carries_source: bool, is_reordered: bool) -> _ChunkWork:
    side = SRC if carries_source else DST
    whole, wire = work.arrays[side], compacted(work.reached(side), work.target if is_reordered else None)
    own = tuple(index for index in work.indexes if index.side == side)
    kept = (each._replace(moves_array=each.side != side) for each in work.indexes)
    convert = replace(work, indexes=tuple(each for each in kept if moved_by(each, work.arrays)))
    if carries_source:
        convert = replace(convert, inputs={**work.inputs, SRC: wire})
        move = _move(whole, wire, work.rule.src_packing, own)
    else:
        convert, move = replace(convert, target=wire), _move(wire, whole, work.rule.dst_packing, own)
        for index in own:
            check_words_are_apart(index, wire, wire.per_byte, "a byte")
    is_one_piece = not own and all(
        here == there or here.extent == 1
        for name, axis in whole.axes.items()
        for here, there in zip(axis.digits, wire.axes[name].digits, strict=True)
    )
    return _ChunkWork(convert, move, wire.in_bytes.span.length, is_one_piece)


def _move(source: Placement, target: Placement, packing: Packing, indexes: tuple[Index, ...]) -> Work:
    """Copy every stored element, padding too, between two placements that have the same digits but for indexed axes."""
    lengths = {index.axis: index.length for index in indexes}

    def digits_as_axes(placement: Placement) -> Placement:
        digits = [digit for axis in placement.without(lengths).axes.values() for digit in axis.digits]
        once = (
            digit._replace(step=1, extent=digit.extent if digit.stride else smaller(digit.extent, 1))
            for digit in digits
        )
        axes = {str(number): AxisPlacement((digit,)) for number, digit in enumerate(once)}
        return replace(placement, axes=axes | {axis: placement.axes[axis] for axis in lengths})

    source, target = digits_as_axes(source), digits_as_axes(target)
    bits = unsigned(8 * source.element_size // packing.per_byte)
    rule = Rule(bits, bits, src_packing=packing, dst_packing=packing)
    sizes = {name: axis.stored for name, axis in target.axes.items()} | lengths
    return Work(sizes, rule, target, {SRC: source}, indexes=indexes)
