"""What all routes have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restride._codegen.lower.surfaces import Image
from restride._runtime.arrays import Device, View
from restride._runtime.cpu.device import CpuLaunch
from restride._runtime.gpu import GpuLaunch, Location, Queue

OperandValues = Mapping[str, bytes | Location]
"""The values of each operand on the host, or where they lie on the device."""


class End(NamedTuple):
    """The kind of memory that a source or a destination is in."""

    device: Device
    image: Image | None = None
    is_open_to_host: bool = True
    """The host may copy to and from it, or map it."""
    misalignment: int | None = 0
    """Of the array that was planned for. Others get their kernel when they are first seen."""


class Route:
    """As it stands, the route of a conversion with no elements."""

    summary = "nothing to move"
    launches: Sequence[CpuLaunch | GpuLaunch] = ()

    def __call__(self, queue: Queue | None, source: View, target: View) -> None:
        pass


def location(view: View) -> Location:
    return Location(view.address, view.memory)


def on_host(operands: OperandValues) -> dict[str, bytes]:
    return {name: value for name, value in operands.items() if isinstance(value, bytes)}
