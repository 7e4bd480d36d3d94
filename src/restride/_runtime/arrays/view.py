"""What restride needs from an array library."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from restride._codegen.lower.surfaces import Image
from restride._describe.placement import ArraySpec
from restride._format.storage import Storage
from restride._runtime.gpu import Gpu, Queue

Device = Gpu | None
"""None is the host."""


class View(NamedTuple):
    """An array as one call sees it. It is made on every call, so it holds only what is cheap to get."""

    array: Any
    """Keeps the memory alive."""
    library: Library
    signature: Hashable
    """Equal for arrays that one plan can take."""
    address: int
    """Of the first element; for OpenCL, its offset in `memory`."""
    memory: Any = None


class Library:
    """Reads one library's arrays and makes new ones. The defaults suit a library that has only host arrays."""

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

    def image(self, view: View) -> Image | None:
        return None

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

    def for_texture(self, fmt: Storage, spec: ArraySpec, device: Device) -> tuple[Library, Image | None]:
        """What makes a result of a texture format, and the kind of image if it makes one."""
        return self, None

    def empty(self, spec: ArraySpec, queue: Queue | None, *, zeroed: bool) -> View:
        """Memory for a result: on the queue's device, or with no queue on the host."""
        raise NotImplementedError

    def window(self, array: Any, spec: ArraySpec, offset: int) -> Any:
        """Another array over some of a dense array's bytes."""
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
        """Order the queue's work with the array's other work, and keep the array alive for it."""
