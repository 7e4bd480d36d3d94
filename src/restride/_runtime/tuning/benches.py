"""Memory of the tuner's own on each kind of device, and a clock there. The caller's arrays are never touched."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._codegen.lower.surfaces import Image
from restride._runtime.gpu import Queue
from restride._runtime.host import address_of, aligned_bytes
from restride._runtime.launch import Location
from restride._runtime.opencl.queue import OpenClQueue

Bytes = NDArray[np.uint8]

_SHORTEST_TIMING = 2e-4
_PATTERN_BYTES = 1_000_003
_NEVER_NAN = 0xBF
"""With this bit of each byte clear, every float is finite."""


def random_bytes(count: int) -> Bytes:
    memory = aligned_bytes(count)
    pattern = np.random.default_rng(0).integers(0, 256, min(count, _PATTERN_BYTES), np.uint8) & _NEVER_NAN
    for start in range(0, count, _PATTERN_BYTES):
        memory[start : start + _PATTERN_BYTES] = pattern[: count - start]
    return memory


def host_seconds(run: Callable[[], object]) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _SHORTEST_TIMING or not count:
        run()
        count += 1
    return elapsed / count


class HostMemory:
    def __init__(self, contents: Bytes) -> None:
        self._contents, self.start = contents, Location(address_of(contents))

    def reset(self) -> None:
        self._contents[:] = 0xA5

    def read(self) -> Bytes:
        return self._contents


class DeviceMemory:
    """A buffer or an image, which starts as a copy of some bytes."""

    def __init__(self, queue: Queue, contents: Bytes, image: Image | None) -> None:
        self._queue, self._image, self._initial = queue, image, contents
        if image:
            assert isinstance(queue, OpenClQueue)
            self.start = Location(0, queue.new_image(image))
        else:
            self.start = queue.temporary(len(contents))
        self.reset()

    def reset(self) -> None:
        if self._image:
            self._copy_image(self.start.memory, self._initial)
        else:
            self._queue.upload(self.start, address_of(self._initial), len(self._initial))()

    def read(self) -> Bytes:
        contents = np.empty_like(self._initial)
        if self._image:
            self._copy_image(contents, self.start.memory)
        else:
            self._queue.download(address_of(contents), self.start, len(contents))()
        return contents

    def _copy_image(self, target: Any, source: Any) -> None:
        queue = self._queue
        assert self._image
        assert isinstance(queue, OpenClQueue)
        region = (self._image.width, self._image.height)
        queue.device.cl.enqueue_copy(
            queue.queue, target, source, origin=(0, 0), region=region, wait_for=queue.events
        )
