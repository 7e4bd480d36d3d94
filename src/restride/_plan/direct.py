"""Routes that are kernels and no copy. A route says whether a kernel has set the alarm."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from restride._describe.job import ALARM
from restride._describe.nest import DST
from restride._describe.placement import Span
from restride._runtime.cpu import device as cpu
from restride._runtime.gpu import Alarm, Queue
from restride._runtime.host import address_of
from restride._runtime.launch import Launch, Located, Location, Values
from restride._runtime.opencl.queue import OpenClQueue


class _HostAlarm(Alarm):
    def __init__(self) -> None:
        self._byte = np.zeros(1, np.uint8)
        self.location = Location(address_of(self._byte))

    def mark(self) -> None:
        """The CPU's kernels are done when they return."""

    def is_set(self) -> bool:
        return bool(self._byte[0])


class Direct(NamedTuple):
    launches: tuple[Launch, ...]
    alarmed: int = 0
    """How many launches it takes until the alarm can be read."""

    def __call__(self, queue: Queue | None, memories: dict[str, Located], values: Sequence[Values]) -> bool:
        run = queue.launch if queue else cpu.run
        if not self.alarmed:
            for launch in self.launches:
                run(launch, memories, values[launch.values])
            return False
        alarm = queue.alarm() if queue else _HostAlarm()
        memories[ALARM] = alarm.location
        for number, launch in enumerate(self.launches, 1):
            run(launch, memories, values[launch.values])
            if number == self.alarmed:
                alarm.mark()
                if not queue and alarm.is_set():
                    break
        return alarm.is_set()


class Mapped(NamedTuple):
    """For a device that shares the host's memory, where mapping its array costs nothing."""

    launch: Launch
    array: str
    span: Span

    def __call__(self, queue: Queue | None, memories: dict[str, Located], values: Sequence[Values]) -> bool:
        assert isinstance(queue, OpenClQueue)
        array = memories[self.array]
        start = Location(array.address + self.span.start, array.memory)
        mapping = (
            queue.mapped(start, self.span.length, writes=self.array == DST) if self.span else nullcontext(0)
        )
        with mapping as mapped:
            memories[self.array] = Location(mapped - self.span.start)
            cpu.run(self.launch, memories, values[0])
        return False
