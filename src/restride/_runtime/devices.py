"""Naming devices, and listing those that there are."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from restride._base.errors import ArgumentError, DeviceError
from restride._runtime.cpu import device as cpu
from restride._runtime.cpu import jit, threads
from restride._runtime.cuda import device as cuda
from restride._runtime.cuda.driver import check_versions
from restride._runtime.gpu import Gpu
from restride._runtime.opencl import device as opencl
from restride._runtime.opencl.limits import CHANNEL_TYPES

_NAME = re.compile(r"(cpu|cuda|opencl)(?::([0-9]{1,4}))?")


@dataclass(frozen=True)
class Wanted:
    """The `device` argument. With no index, it takes any device of its kind."""

    kind: str
    index: int | None = None
    exact: Gpu | None = None

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    def takes(self, device: Gpu | None) -> bool:
        if self.exact or device is None:
            return device == self.exact and (device is not None or self.kind == "cpu")
        return device.kind == self.kind and self.index in (None, device.index)

    def open(self) -> Gpu | None:
        if self.exact or self.kind == "cpu":
            return self.exact
        if self.kind == "cuda":
            return cuda.cuda_device(self.index or 0)
        return opencl.default_device() if self.index is None else opencl.working_device(self.index)


def device_of_queue(queue: Any) -> Gpu | None:
    """The device of a pyopencl queue; None for anything else."""
    is_queue = type(queue).__name__ == "CommandQueue" and type(queue).__module__.startswith("pyopencl")
    return opencl.device_in(queue.context, queue.device) if is_queue else None


def read_device(given: object) -> Wanted:
    if device := device_of_queue(given):
        return Wanted(device.kind, device.index, device)
    match = _NAME.fullmatch(str(given).strip().lower())
    if match is None:
        raise ArgumentError(
            f'unknown device {given!r}; give "cpu", "cuda[:n]", "opencl[:n]" or a pyopencl queue'
        )
    return Wanted(match[1], int(match[2]) if match[2] else None)


@dataclass(frozen=True)
class DeviceInfo:
    """A device, or a back end that has none."""

    name: str
    """What to pass as `device`."""
    description: str = ""
    features: tuple[str, ...] = ()
    problem: str | None = None
    """Why it cannot be used, and what to install."""

    @property
    def available(self) -> bool:
        return self.problem is None


def devices() -> list[DeviceInfo]:
    """The devices of every back end. A back end that cannot be used has one entry that says why."""
    back_ends: dict[str, Callable[[], Iterator[DeviceInfo]]] = {
        "cpu": _cpus,
        "cuda": _cuda_gpus,
        "opencl": _opencl_devices,
    }
    found = []
    for kind, each_device in back_ends.items():
        try:
            found += list(each_device())
        except DeviceError as error:
            found.append(DeviceInfo(kind, problem=str(error)))
    return found


def _cpus() -> Iterator[DeviceInfo]:
    processor = jit.host_processor()
    features = (
        f"{threads.allowed_threads()} threads",
        f"{8 * cpu.target_of(processor).vector_bytes}-bit vectors",
    )
    yield DeviceInfo("cpu", processor.name, features)


def _cuda_gpus() -> Iterator[DeviceInfo]:
    for index in range(max(cuda.device_count(), 1)):
        gpu = cuda.cuda_device(index)
        check_versions(gpu.capability)
        yield DeviceInfo(str(gpu), gpu.name, (f"sm_{gpu.capability}", f"{gpu.memory_bytes >> 20:,} MiB"))


def _opencl_devices() -> Iterator[DeviceInfo]:
    for index, physical in enumerate(opencl.physical_devices()):
        description = f"{physical.name.strip()} ({physical.platform.name})"
        try:
            limits = opencl.working_device(index).limits
        except DeviceError as error:
            yield DeviceInfo(f"opencl:{index}", description, problem=str(error))
            continue
        missing = [name for channel, name in CHANNEL_TYPES.items() if channel not in limits.channels]
        images = "images to {} x {}".format(*limits.max_image) + (
            f" but for {' '.join(missing)}" if missing else ""
        )
        has = {
            "float64": limits.float64,
            "exact division": limits.exact_division,
            "subnormals": limits.subnormals,
        }
        features = (
            images if limits.max_image[0] else "no images",
            f"{limits.svm}-grained SVM" if limits.svm else "no SVM",
            *(name if present else f"no {name}" for name, present in has.items()),
            *["shares host memory"] * limits.shares_host_memory,
            f"work-groups to {limits.max_threads}",
        )
        yield DeviceInfo(f"opencl:{index}", description, features)
