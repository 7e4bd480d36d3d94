"""For OpenCL: waiting for results, the queue that restride uses when given none, and tuning your own kernels."""

from __future__ import annotations

from typing import Any

from restride._base.errors import ArgumentError
from restride._runtime.devices import read_device
from restride._runtime.opencl.device import OpenCl
from restride._runtime.opencl.driver import pyopencl
from restride._runtime.tuning.work_groups import WorkGroup, tune_work_group

__all__ = ["WorkGroup", "default_queue", "events", "tune_work_group", "wait"]


def default_queue(device: str = "opencl") -> Any:
    """The pyopencl queue, in restride's own context, that `device="opencl[:n]"` stands for."""
    wanted = read_device(device)
    opened = wanted.open() if wanted.kind == "opencl" else None
    if not isinstance(opened, OpenCl):
        raise ArgumentError(f'{device!r} is not an OpenCL device; give "opencl[:n]"')
    return opened.default_queue


def events(result: Any) -> list[Any]:
    """The events after which an Array, Buffer, Image or SVM result is complete, for use as `wait_for`."""
    pyopencl()
    from restride._runtime.arrays.opencl_arrays import events_of

    return events_of(result)


def wait(result: Any) -> Any:
    """Wait until a result is complete, and return it."""
    for event in events(result):
        event.wait()
    return result


def __dir__() -> list[str]:
    return __all__
