"""What loading gives, and what it takes to run that. The same on every device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from restride._codegen.ir import Kernel
from restride._codegen.lower import Schedule, Surfaces
from restride._describe.work import Work

if TYPE_CHECKING:
    from restride._runtime.gpu import Gpu


class Located(Protocol):
    @property
    def address(self) -> int: ...

    @property
    def memory(self) -> Any: ...


class Location(NamedTuple):
    """A byte of memory: an address, or an offset into an OpenCL object."""

    address: int
    memory: Any = None
    """That object, or else whatever keeps the memory alive."""


NOWHERE = Location(0)

Memories = Mapping[str, Located]
Values = Mapping[str, Any]
"""The numbers and bytes that come with each call."""


class Binary(NamedTuple):
    kernel: Kernel
    source: str
    function: Any


@dataclass(frozen=True, eq=False)
class Loaded:
    """A pass with its kernel on a device. If the pass has symbols, so do the schedule's arguments."""

    device: Gpu | None
    work: Work
    surfaces: Surfaces
    schedule: Schedule
    binary: Binary
    has_stored_tuning: bool = False


class Launch(NamedTuple):
    loaded: Loaded
    width: int
    """The work-groups of a GPU, or the threads that are of use on a CPU."""
    block: bytes
    memories: tuple[tuple[str, int], ...]
    """For each pointer that the kernel is passed, a name among the call's memories and an offset from there."""
    values: int = 0
    """Which of the call's sets of values it reads."""
