"""Reporting ids that a kernel found to be out of range, without making any call wait for a device.

A kernel leaves such an id in memory that the host can look at for nothing. The next call on that device looks, and
so does the end of the process.
"""

from __future__ import annotations

import atexit
import struct
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from restride._base.errors import ArgumentError
from restride._describe.indexes import BadId

if TYPE_CHECKING:
    from restride._runtime.gpu import Gpu

REPORT = struct.Struct("2q")
"""A `BadId`. Its code is 0 while all is well."""


class IdWatch(ABC):
    def __init__(self, device: Gpu) -> None:
        self.device = device
        _WATCHES.append(self)

    @abstractmethod
    def take(self, *, waits: bool) -> bytes | None:
        """A report, which is then forgotten. Unless it `waits`, only if a kernel has left one by now."""

    def check(self, *, waits: bool = False) -> None:
        if report := self.take(waits=waits):
            bad = BadId(*REPORT.unpack(report))
            raise ArgumentError(f"an earlier call on {self.device} left out part of its work: {bad}")


_WATCHES: list[IdWatch] = []


@atexit.register
def check_ids() -> None:
    """Wait for the devices that were given ids in their own memory, and raise if any was out of range."""
    for watch in _WATCHES:
        if watch.device.is_in_this_process:
            watch.check(waits=True)
