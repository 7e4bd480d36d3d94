"""What CUDA and OpenCL devices have in common."""

from __future__ import annotations

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache
from typing import Any, Self

from restride._base.errors import DeviceError
from restride._base.recent import Recent
from restride._codegen.lower.schedule import KernelKey
from restride._codegen.lower.surfaces import Image
from restride._codegen.target import GpuTarget
from restride._describe.rule import Rule
from restride._runtime.bad_ids import IdWatch
from restride._runtime.launch import Binary, Launch, Location, Memories, Values

RING_SLOTS, RING_SLOT_BYTES = 4, 16 << 20
_MAX_KERNELS, _MAX_KEPT_BYTES = 1024, 128 << 10
_OTHER_PARAMETER_BYTES, _POINTER_BYTES = 768, 16

Wait = Callable[[], object]
"""Returns once a queued command is done."""


class TooManyArgumentsError(DeviceError):
    """A kernel's arguments take more bytes than its device passes."""


class Alarm(ABC):
    """A byte that starts as 0, and that kernels may set."""

    location: Location

    @abstractmethod
    def mark(self) -> None:
        """The kernels that may set it have been queued. Later ones are not waited for."""

    @abstractmethod
    def is_set(self) -> bool: ...


class PinnedMemory:
    """Pinned host memory, with the last copy that used it."""

    def __init__(self, address: int, owner: object) -> None:
        self.address, self._owner = address, owner
        self.wait: Wait = lambda: None


class Queue(ABC):
    """A stream or command queue, for the length of one call."""

    device: Gpu
    in_order: set[object]
    """The array libraries whose own work goes on this queue, so that nothing more needs ordering."""

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *exception: object) -> None: ...

    @abstractmethod
    def launch(self, launch: Launch, memories: Memories, values: Values) -> None: ...

    @abstractmethod
    def alarm(self) -> Alarm: ...

    @abstractmethod
    def watch_ids(self) -> Location:
        """Where this call's kernels may leave a bad id, for the device's `id_watch` to find."""

    def constant(self, data: bytes) -> Location:
        """Bytes from the host, for the work of this call. A few that come a second time stay on the device."""
        seen = self.device.constants
        if len(data) > _MAX_KEPT_BYTES:
            return self._copy_of(data)
        if data in seen:
            seen[data] = stored = seen.get(data) or self.device.store(data)
            return stored
        seen.keep(data, None)
        return self._copy_of(data)

    def _copy_of(self, data: bytes) -> Location:
        return self.device.store(data)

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
    max_parameter_bytes = 4096
    minds_values = False
    """Whether it can run a rule depends on the values of the operands."""
    id_watch: IdWatch | None = None
    """From the first call whose ids are on the device."""

    def __init__(self) -> None:
        self.ring_lock, self.watch_lock = threading.Lock(), threading.Lock()
        self.is_in_this_process = True
        _OPEN[id(self)] = self
        self.constants: Recent[bytes, Location | None] = Recent(64)
        self.compile = lru_cache(maxsize=_MAX_KERNELS)(self._compile)

    @property
    def max_pointers(self) -> int:
        """How long a list of arrays a kernel can be passed, beside its other arguments."""
        return (self.max_parameter_bytes - _OTHER_PARAMETER_BYTES) // _POINTER_BYTES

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
    def store(self, data: bytes) -> Location:
        """A copy on the device, ready for any queue, which lives as long as the location does."""

    @abstractmethod
    def pinned(self, nbytes: int) -> PinnedMemory: ...

    @abstractmethod
    def is_pinned(self, array: Any, span: range) -> bool:
        """Whether the device can copy straight to and from a host array's bytes."""

    def check_can_run(self, rule: Rule, operands: Mapping[str, object] | None = None) -> None:  # noqa: B027
        """Raise if the device would not give the same bits as the others: for any operands, or for these."""

    def keeps_bits_of(self, image: Image) -> bool:
        """If its functions for images would flush subnormals, a kernel works on a copy of the image in a buffer."""
        return True

    def threads_allowed(self, binary: Binary) -> int:
        return binary.kernel.threads

    @cached_property
    def ring(self) -> Sequence[PinnedMemory]:
        """The buffers through which all data crosses. Hold `ring_lock` while using them."""
        return [self.pinned(RING_SLOT_BYTES) for _ in range(RING_SLOTS)]

    def check_process(self) -> None:
        if not self.is_in_this_process:
            raise forked_error(self.kind)


_OPEN: weakref.WeakValueDictionary[int, Gpu] = weakref.WeakValueDictionary()


def _note_fork() -> None:
    """To ask for the process's id at each call would be a system call."""
    for device in _OPEN.values():
        device.is_in_this_process = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def forked_error(kind: str) -> DeviceError:
    return DeviceError(
        f"{kind} was started before this process was forked, and drivers do not survive a fork; "
        "convert on the CPU here, or start workers with the 'spawn' method"
    )
