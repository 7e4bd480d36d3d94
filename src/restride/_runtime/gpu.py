"""What CUDA and OpenCL devices have in common."""

from __future__ import annotations

import copy
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Self

from restride._base.errors import DeviceError
from restride._codegen.ir import LATE, Kernel, LateValues
from restride._codegen.lower.gpu.schedule import GpuKnobs, gpu_schedule
from restride._codegen.lower.schedule import KernelKey, Schedule
from restride._codegen.lower.surfaces import WORD_BYTES, Surfaces
from restride._codegen.target import GpuTarget
from restride._describe.nest import DST, SRC
from restride._describe.rule import Rule
from restride._describe.work import Work
from restride._runtime import tuned

RING_SLOTS, RING_SLOT_BYTES = 4, 16 << 20
_MAX_KERNELS = 1024

Wait = Callable[[], object]
"""Returns once a queued command is done."""
Scheduler = Callable[[Surfaces, GpuTarget], Schedule]


class TooManyArgumentsError(DeviceError):
    """A kernel's arguments take more bytes than its device passes."""


class Location(NamedTuple):
    """A byte of device memory: a CUDA address, or an offset into an OpenCL object."""

    address: int
    memory: Any = None

    def __add__(self, offset: int) -> Location:  # type: ignore[override]
        return Location(self.address + offset, self.memory)


class Binary(NamedTuple):
    kernel: Kernel
    source: str
    function: Any


class Slot:
    """Pinned host memory, with the last copy that used it."""

    def __init__(self, address: int, owner: object) -> None:
        self.address, self._owner = address, owner
        self.wait: Wait = lambda: None


class Queue(ABC):
    """A stream or command queue, for the length of one call."""

    device: Gpu

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *exception: object) -> None: ...

    @abstractmethod
    def launch(self, bound: Any, src: Location, dst: Location) -> None:
        """Queue a kernel that `Gpu.bind` gave."""

    @abstractmethod
    def temporary(self, nbytes: int) -> Location:
        """Device memory that lasts for the work of this call."""

    @abstractmethod
    def upload(self, target: Location, host_address: int, nbytes: int) -> Wait: ...

    @abstractmethod
    def download(self, host_address: int, source: Location, nbytes: int) -> Wait: ...

    @abstractmethod
    def seconds(self, run: Callable[[], object]) -> float:
        """How long the device takes over what `run` queues, on a queue from `Gpu.timed_queue`."""

    def check_host_can_take_part(self) -> None:  # noqa: B027
        """Raise if work on the host cannot be ordered with this queue's."""


class Gpu(ABC):
    kind: str
    index: int
    target: GpuTarget
    shares_host_memory = False

    def __init__(self) -> None:
        self.ring_lock = threading.Lock()
        self._process = os.getpid()
        self.compile = lru_cache(maxsize=_MAX_KERNELS)(self._compile)

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    @abstractmethod
    def queue(self, stream: Any) -> Queue:
        """With None, the device's default stream."""

    @abstractmethod
    def timed_queue(self) -> AbstractContextManager[Queue]:
        """A queue of its own, for the tuner."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """The model and its driver."""

    @abstractmethod
    def _compile(self, key: KernelKey) -> Binary: ...

    @abstractmethod
    def bind(self, binary: Binary, groups: int, block: bytes, memories: Mapping[str, Location]) -> Any:
        """A kernel with all its arguments but the source and the destination."""

    @abstractmethod
    def store(self, data: bytes) -> Location:
        """A copy on the device, ready for any queue, which lives as long as the location does."""

    @abstractmethod
    def _pinned(self, nbytes: int) -> Slot: ...

    @abstractmethod
    def is_pinned(self, array: Any, span: range) -> bool:
        """Whether the device can copy straight to and from a host array's bytes."""

    def misalignment(self, location: Location) -> int | None:
        """How far a location lies into a word, or None if that cannot be known."""
        return location.address % WORD_BYTES

    def check_can_run(self, rule: Rule, operands: Mapping[str, bytes | Location]) -> None:  # noqa: B027
        """Raise if the device would not give the same bits as the others."""

    def schedule(self, scheduler: Scheduler, surfaces: Surfaces) -> tuple[Schedule, Binary]:
        """A kernel's own limit on its work-group, which may be below the device's, is known only once it is built."""
        target = self.target
        while True:
            schedule = scheduler(surfaces, target)
            try:
                binary = self.compile(schedule.key)
            except TooManyArgumentsError:
                if not target.shared_bytes:
                    raise
                # With no shared memory the schedule is a gather, which has far fewer.
                target = target._replace(shared_bytes=0)
                continue
            allowed = self.threads_allowed(binary)
            if binary.kernel.threads <= allowed:
                return schedule, binary
            target = target._replace(max_threads=allowed)

    def threads_allowed(self, binary: Binary) -> int:
        return binary.kernel.threads

    @cached_property
    def ring(self) -> Sequence[Slot]:
        """The buffers through which all data crosses. Hold `ring_lock` while using them."""
        return [self._pinned(RING_SLOT_BYTES) for _ in range(RING_SLOTS)]

    @property
    def is_in_this_process(self) -> bool:
        return self._process == os.getpid()

    def check_process(self) -> None:
        if not self.is_in_this_process:
            raise forked_error(self.kind)


def forked_error(kind: str) -> DeviceError:
    return DeviceError(
        f"{kind} was started before this process was forked, and drivers do not survive a fork; "
        "convert on the CPU here, or start workers with the 'spawn' method"
    )


@lru_cache(maxsize=512)
def default_schedule(work: Work, surfaces: Surfaces, target: GpuTarget) -> Schedule:
    return gpu_schedule(work, surfaces, target)


@lru_cache(maxsize=128)
def _tuned_schedule(work: Work, options: GpuKnobs, surfaces: Surfaces, target: GpuTarget) -> Schedule:
    schedule = gpu_schedule(work, surfaces, target, options)
    return replace(schedule, summary=f"{schedule.summary}; tuned")


def prepare(
    device: Gpu, work: Work, surfaces: Surfaces, operands: Mapping[str, bytes | Location]
) -> GpuLaunch:
    known = tuned.nearest(device.identity, *tuned.identity(work, surfaces[:2]))
    scheduler: Scheduler = partial(default_schedule, work)
    if known and known.options:
        scheduler = partial(_tuned_schedule, work, GpuKnobs.from_changes(known.options))
    launch = GpuLaunch(device, scheduler, work.rule, surfaces, operands)
    launch.work = work
    return launch


class _Prepared(NamedTuple):
    binary: Binary
    groups: int
    block: bytes
    bound: Any


class GpuLaunch:
    """One piece of work on one device, at any alignment of its source and destination."""

    work: Work | None = None
    """If it is a conversion, which can be tuned."""

    def __init__(
        self,
        device: Gpu,
        scheduler: Scheduler,
        rule: Rule,
        surfaces: Surfaces,
        operands: Mapping[str, bytes | Location],
    ) -> None:
        device.check_can_run(rule, operands)
        self.device, self._scheduler, self.surfaces = device, scheduler, surfaces
        self._inline: dict[str, bytes] = {}
        self._memories: dict[str, Location] = {}
        for operand in rule.operands:
            value = operands[operand.name]
            if isinstance(value, Location):
                self._memories[operand.name] = value
            elif operand.inline:
                self._inline[operand.name] = value
            else:
                self._memories[operand.name] = device.store(value)
        self._prepared: dict[tuple[int | None, int | None], _Prepared] = {}

    def shifted(self, offsets: Mapping[str, int]) -> GpuLaunch:
        """The same, reading its operands from further on."""
        other = copy.copy(self)
        other._memories = {name: memory + offsets.get(name, 0) for name, memory in self._memories.items()}
        other._prepared = {}
        return other

    def with_schedule(self, schedule: Schedule) -> GpuLaunch:
        other = self.shifted({})
        other._scheduler = lambda surfaces, target: schedule
        return other

    def prepare(self, src: int | None, dst: int | None) -> _Prepared:
        """Compile for a source and a destination that lie this far into their words."""
        surfaces = self.surfaces._replace(misalignments=None if src is None or dst is None else (src, dst))
        schedule, binary = self.device.schedule(self._scheduler, surfaces)
        self.schedule, self.source, self.misalignments = schedule, binary.source, (src, dst)
        block = binary.kernel.pack({**schedule.arguments, **self._inline})
        is_complete = not any(memory.name.startswith(LATE) for memory in binary.kernel.memories)
        bound = self.device.bind(binary, schedule.units, block, self._memories) if is_complete else None
        return self._prepared.setdefault((src, dst), _Prepared(binary, schedule.units, block, bound))

    def bound_for_aligned_arrays(self) -> Any:
        """None if it has not been prepared for those."""
        prepared = self._prepared.get((0, 0))
        return prepared and prepared.bound

    def __call__(self, queue: Queue, src: Location, dst: Location) -> None:
        prepared, src, dst = self._at_words(src, dst)
        queue.launch(prepared.bound, src, dst)

    def call_with(
        self,
        queue: Queue,
        src: Location,
        dst: Location,
        numbers: LateValues,
        late: Mapping[str, float | bytes],
        memories: Mapping[str, Location],
    ) -> None:
        (binary, groups, block, _), src, dst = self._at_words(src, dst)
        block = numbers.complete(binary.kernel, block, late)
        queue.launch(self.device.bind(binary, groups, block, {**self._memories, **memories}), src, dst)

    def _at_words(self, src: Location, dst: Location) -> tuple[_Prepared, Location, Location]:
        into_src, into_dst = self.device.misalignment(src), self.device.misalignment(dst)
        prepared = self._prepared.get((into_src, into_dst)) or self.prepare(into_src, into_dst)
        if into_src is None or into_dst is None:
            return prepared, src, dst
        return prepared, src + -into_src if into_src else src, dst + -into_dst if into_dst else dst


def parameters(kernel: Kernel) -> list[str]:
    """The names of the memories that a kernel is passed, in order. It has both a source and a destination."""
    names = [memory.name for memory in kernel.memories if memory.space != "shared"]
    assert names[:2] == [SRC, DST]
    return names
