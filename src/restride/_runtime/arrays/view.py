"""What restride needs from an array library."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from restride._codegen.lower import WORD_BYTES, Channel
from restride._codegen.lower.surfaces import Image
from restride._describe.placement import ArraySpec
from restride._format.storage import Storage
from restride._runtime.gpu import Gpu, Queue
from restride._runtime.host import LINE_BYTES

Device = Gpu | None
"""None is the host."""
_ALLOCATORS_ALIGNMENT, _STREAMED_ELEMENTS = 16, 1 << 18


class View(NamedTuple):
    """An array as one call sees it. It is made on every call, so it holds only what is cheap to get."""

    array: Any
    """Keeps the memory alive."""
    library: Library
    signature: tuple[Any, ...]
    """Its shape, its strides, and then all else that a program may depend on, in its library's own terms."""
    address: int
    """Of the first element; for OpenCL, its offset in `memory`."""
    memory: Any = None


class Library:
    """Reads one library's arrays and makes new ones. The defaults suit a library that has only host arrays."""

    has_one_stream = False
    """All its arrays on a CUDA device are in order on the stream that `stream` gives, as are those of `empty_on`."""

    def __reduce__(self) -> str:
        """Each module has one of these, and it is told from others by its identity."""
        return "LIBRARY"

    def view(self, array: Any, stream: object) -> View:
        raise NotImplementedError

    def spec(self, view: View) -> ArraySpec:
        raise NotImplementedError

    def device(self, view: View, near: Device) -> Device:
        """Where an array lives. `near` is the device of the rest of the call, for memory that does not say."""
        return None

    def is_current(self, view: View) -> bool:
        """Whether an earlier view of an array of integers still holds, if that is quicker to tell than to view it."""
        return False

    def stride_unit(self, view: View) -> int:
        """The bytes in which the signature counts strides."""
        return 1

    def channel(self, view: View) -> Channel | None:
        """If the array is an image."""
        return None

    def misalignment(self, view: View) -> int | None:
        """How far an array on a device lies into a word, if that can be known."""
        return view.address % WORD_BYTES

    def is_open_to_host(self, view: View) -> bool:
        """Whether the host may copy to and from the array, or map it."""
        return True

    def place_in_memory(self, view: View) -> tuple[Hashable, int]:
        """An address space and the array's address in it, for telling whether two arrays overlap."""
        return None, view.address

    def check_readable(self, array: Any) -> None:
        """Raise unless a kernel may read the array."""

    def check_writable(self, array: Any) -> None:
        """Raise unless results may be written into the array."""

    def has_arrays_on(self, device: Device) -> bool:
        return device is None

    def check_holds(self, spec: ArraySpec) -> None:
        """Raise if the library could not hold such a result as it is."""

    def for_texture(self, fmt: Storage, spec: ArraySpec, device: Device) -> tuple[Library, Channel | None]:
        """What makes a result of a texture format, and the channels if it makes an image."""
        return self, None

    def empty(self, spec: ArraySpec, queue: Queue | None, *, zeroed: bool) -> View:
        """Memory for a result: on the queue's device, or with no queue on the host."""
        raise NotImplementedError

    def empty_on(self, gpu: Gpu, spec: ArraySpec) -> View:
        """The same without a queue, if it has one stream."""
        raise NotImplementedError

    def finished(self, view: View) -> Any:
        """What to hand back for memory from `empty`, once the work on it is queued."""
        return view.array

    def written(self, array: Any) -> None:
        """Called after a result has been written into the caller's array."""

    def stream(self, view: View | None, device: Gpu) -> object:
        """The stream or queue on which the library would work with an array, or make a new one."""
        return None

    def join(self, view: View, queue: Queue, *, is_callers_stream: bool, is_written: bool) -> None:
        """Order the queue's work with the array's other work, and keep the array alive for it.

        A library that has nothing to do for any array on this queue adds itself to `queue.in_order`.
        """


class ArrayType(NamedTuple):
    """All that a program depends on about an array."""

    spec: ArraySpec
    device: Device = None
    channel: Channel | None = None
    """If it is an image."""
    is_open_to_host: bool = True
    misalignment: int | None = 0
    """How far it lies into a word; on the host, into a line. None if that is not known."""

    @classmethod
    def of(cls, view: View, device: Device) -> ArrayType:
        library = view.library
        misalignment = library.misalignment(view) if device else line_offset(view)
        return cls(
            library.spec(view), device, library.channel(view), library.is_open_to_host(view), misalignment
        )

    @property
    def image(self) -> Image | None:
        return self.channel and Image(self.channel, self.spec.shape[1], self.spec.shape[0])

    def __str__(self) -> str:
        shape, strides, dtype, _ = self.spec
        kind = "an image" if self.channel else "an array" if self.is_open_to_host else "a device-only array"
        return f"{kind} of {dtype} with shape {shape} and strides {strides} on {self.device or 'cpu'}"


def line_offset(view: View) -> int | None:
    """Each offset gets a program, so it is told only where it may matter. Some CPUs have lines twice as long."""
    matters = not view.address % _ALLOCATORS_ALIGNMENT and math.prod(view.signature[0]) >= _STREAMED_ELEMENTS
    return view.address % (2 * LINE_BYTES) if matters else None
