"""Who frees CUDA memory, and when."""

from __future__ import annotations

import collections
import contextlib
import os
import queue
import sys
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from restride._runtime.cuda.driver import checked, driver

_PER_THREAD_STREAM = 2
"""Another stream in each thread, and so perhaps in the one that frees the memory."""


@contextlib.contextmanager
def outside_capture(context: Any) -> Iterator[Any]:
    """For calls that are no part of a graph, but that would spoil one that some thread is capturing."""
    cu = driver()
    checked(cu.cuCtxPushCurrent(context))
    mode = checked(
        cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    )
    try:
        yield cu
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
        cu.cuCtxPopCurrent()


def _wait_for_all_streams(cu: Any) -> None:
    """Freeing plain memory does that. `cuCtxSynchronize` would also spoil a graph that any stream is capturing."""
    status, address = cu.cuMemAlloc(1)
    if status:
        cu.cuCtxSynchronize()
    else:
        cu.cuMemFree(address)


class Allocation:
    """Device memory. It is freed in the order of its stream; with no stream, once the device is idle."""

    def __init__(self, address: int, context: Any, stream: int | None, stream_owner: object = None) -> None:
        self.address, self._context, self._stream, self._stream_owner = address, context, stream, stream_owner
        self._process = os.getpid()
        self.has_unknown_users = stream == _PER_THREAD_STREAM
        """It was lent for work on another stream, which may no longer exist by the time it is freed."""

    def __del__(self) -> None:
        if not self.address or sys.is_finalizing() or self._process != os.getpid():
            return
        _unfreed.append(
            _Freed(self.address, self._context, self._stream, self._stream_owner, self.has_unknown_users)
        )
        for _ in range(len(_unfreed)):
            with contextlib.suppress(IndexError):
                _unfreed.popleft().release()


class _Freed(NamedTuple):
    address: int
    context: Any
    stream: int | None
    stream_owner: object
    has_unknown_users: bool

    def release(self) -> None:
        with outside_capture(self.context) as cu:
            if self.stream is not None and any(cu.cuStreamIsCapturing(self.stream)):
                # A stream that is capturing frees only its graph's own memory, so this waits for a later turn.
                _unfreed.append(self)
            elif self.stream is None or self.has_unknown_users:
                if self.has_unknown_users:
                    _wait_for_all_streams(cu)
                cu.cuMemFree(self.address)
            else:
                cu.cuMemFreeAsync(self.address, self.stream)


_unfreed: collections.deque[_Freed] = collections.deque()


class Module:
    """Loaded code with one kernel. It is unloaded when it has been out of use for a thousand other kernels."""

    def __init__(self, cubin: bytes, name: str, context: Any) -> None:
        self._handle, self._context, self._process = None, context, os.getpid()
        with outside_capture(context) as cu:
            self._handle = checked(cu.cuModuleLoadData(cubin))
            self.function = checked(cu.cuModuleGetFunction(self._handle, name.encode()))

    def __del__(self) -> None:
        if self._handle is not None and not sys.is_finalizing() and self._process == os.getpid():
            with outside_capture(self._context) as cu:
                _wait_for_all_streams(cu)
                cu.cuModuleUnload(self._handle)


@cache
def _pending() -> queue.SimpleQueue[tuple[Any, Any, list[object]]]:
    pending: queue.SimpleQueue[tuple[Any, Any, list[object]]] = queue.SimpleQueue()

    def release_each() -> None:
        while True:
            context, event, arrays = pending.get()
            with outside_capture(context) as cu:
                cu.cuEventSynchronize(event)
                cu.cuEventDestroy(event)
                arrays.clear()

    threading.Thread(target=release_each, name="restride-release", daemon=True).start()
    return pending


def hold_until(context: Any, event: Any, arrays: list[object]) -> None:
    """Keep arrays alive until an event, as their libraries do not know of our work on them."""
    _pending().put((context, event, arrays))
