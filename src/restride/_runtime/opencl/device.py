"""OpenCL devices, through pyopencl."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Mapping
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from restride._base.arithmetic import round_down
from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError
from restride._base.lazy import lazy
from restride._codegen.ir import Op
from restride._codegen.lower.schedule import KernelKey
from restride._codegen.lower.surfaces import Image
from restride._codegen.render.c import render_c
from restride._codegen.render.dialects import OPENCL
from restride._codegen.target import GpuTarget
from restride._describe.rule import Rule
from restride._runtime import disk
from restride._runtime.gpu import Gpu, PinnedMemory, TooManyArgumentsError
from restride._runtime.host import address_of
from restride._runtime.launch import Binary, Location
from restride._runtime.opencl.driver import as_our_errors, pyopencl, translated
from restride._runtime.opencl.limits import Limits
from restride._runtime.opencl.queue import OpenClQueue

_PARAMETER_BYTES = 16
"""A pointer and its offset."""


def physical_devices() -> list[Any]:
    """The devices of all platforms, GPUs first."""
    return _devices_of(pyopencl())


@cache
def _devices_of(cl: Any) -> list[Any]:
    found = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    if not found:
        raise DeviceError(
            "OpenCL has no device; install your GPU's OpenCL driver, or for the CPU pyopencl[pocl]"
        )
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def opencl_device(index: int) -> OpenCl:
    """A device in restride's own context for it."""
    if index >= len(physical_devices()):
        raise DeviceError(f"there is no opencl:{index}; there are {len(physical_devices())} OpenCL devices")
    return _own_device(index)


def default_device() -> OpenCl:
    """The first that works. A driver may list a device for which it can build nothing."""
    problems = []
    for index in range(len(physical_devices())):
        try:
            return working_device(index)
        except DeviceError as error:
            problems.append(error)
    raise problems[0]


def working_device(index: int) -> OpenCl:
    device = opencl_device(index)
    device.check_can_build()
    return device


@cache
def _own_device(index: int) -> OpenCl:
    with as_our_errors():
        device = physical_devices()[index]
        return OpenCl(pyopencl().Context([device]), device, is_ours=True)


def device_in(context: Any, device: Any) -> OpenCl:
    pyopencl()
    return OpenCl.OURS.get(context) or _callers_device(context, device)


@lru_cache(maxsize=8)
def _callers_device(context: Any, device: Any) -> OpenCl:
    return OpenCl(context, device)


class _OpenClFunction:
    """A built kernel, with an OpenCL kernel object for each way of passing it shared virtual memory.

    So an argument only ever holds one kind of memory. NVIDIA's driver remembers an SVM pointer after a buffer
    has taken its place, and refuses to launch once that pointer is freed.
    """

    def __init__(self, cl: Any, program: Any, name: str) -> None:
        self.taking = cache(lambda svm_arguments: cl.Kernel(program, name))
        self.plain = self.taking(())
        self.lock = threading.Lock()
        """A kernel's arguments are state that all threads share."""


class OpenCl(Gpu):
    kind = "opencl"
    OURS: dict[Any, OpenCl] = {}  # noqa: RUF012
    """Restride's own contexts."""

    def __init__(self, context: Any, device: Any, *, is_ours: bool = False) -> None:
        super().__init__()
        self.cl, self.context, self.device = pyopencl(), context, device
        self.index = physical_devices().index(device) if device in physical_devices() else 0
        self.limits = Limits.of(self.cl, context, device)
        self.shares_host_memory, self.minds_values = (
            self.limits.shares_host_memory,
            not self.limits.subnormals,
        )
        self.max_parameter_bytes = self.limits.max_parameter_bytes
        halves = [Op.HALF_TO_FLOAT, Op.FLOAT_TO_HALF] * self.limits.half_subnormals
        fused = [Op.MULTIPLY_ADD] * (self.limits.fused_multiply_add and self.limits.subnormals)
        self.target = GpuTarget(
            frozenset([*halves, *fused, *[Op.DIVIDE] * self.limits.exact_division]),
            self.limits.max_threads,
            self.limits.shared_bytes,
        )
        if is_ours:
            self.OURS[context] = self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenCl) and (self.context, self.device) == (other.context, other.device)

    def __hash__(self) -> int:
        return hash(self.context)

    @cached_property
    def default_queue(self) -> Any:
        return self.cl.CommandQueue(self.context, self.device)

    def queue(self, stream: Any) -> OpenClQueue:
        self.check_process()
        if stream is None:
            return OpenClQueue(self, self.default_queue)
        if not isinstance(stream, self.cl.CommandQueue):
            raise ArgumentTypeError(
                f"on OpenCL, stream must be a pyopencl CommandQueue, not {type(stream).__name__}"
            )
        if (stream.context, stream.device) != (self.context, self.device):
            raise ArgumentError("stream is a queue of another context or device than the arrays'")
        return OpenClQueue(self, stream)

    def check_can_run(self, rule: Rule, operands: Mapping[str, object] | None = None) -> None:
        self.limits.check_rule(rule, operands)

    def keeps_bits_of(self, image: Image) -> bool:
        return image.channel.kind != "float" or (self.limits.subnormals and self.limits.half_subnormals)

    def threads_allowed(self, binary: Binary) -> int:
        """The most, up to what the kernel asks for, that fill whole waves."""
        kernel, info = binary.function.plain, self.cl.kernel_work_group_info
        limit, multiple = (
            int(kernel.get_work_group_info(name, self.device))
            for name in (info.WORK_GROUP_SIZE, info.PREFERRED_WORK_GROUP_SIZE_MULTIPLE)
        )
        allowed = min(limit, binary.kernel.threads)
        # For some kernels, PoCL 7 gives a multiple of 0.
        return round_down(allowed, multiple or 1) or allowed

    @cached_property
    def identity(self) -> str:
        platform = self.device.platform.version.strip()
        return f"opencl: {self.limits.name}, {platform}, driver {self.device.driver_version}"

    def timed_queue(self) -> OpenClQueue:
        with as_our_errors():
            profiling = self.cl.command_queue_properties.PROFILING_ENABLE
            return self.queue(self.cl.CommandQueue(self.context, self.device, profiling))

    def _compile(self, key: KernelKey) -> Binary:
        kernel = key.build()
        source = render_c(kernel, OPENCL)
        needed = kernel.arguments.layout.size + kernel.values.layout.size
        needed += _PARAMETER_BYTES * sum(memory.count or 1 for memory in kernel.parameters)
        if needed > self.limits.max_parameter_bytes:
            raise TooManyArgumentsError(
                f"this conversion has so many dimensions that its kernel needs {needed} bytes of arguments, "
                f"but {self.limits.name} takes {self.limits.max_parameter_bytes}; convert on the CPU instead"
            )
        try:
            return Binary(kernel, source, _OpenClFunction(self.cl, self._build(source), kernel.name))
        except self.cl.Error as error:
            self.check_can_build()
            raise translated(error) from error

    def check_can_build(self) -> None:
        if self._build_failure:
            raise DeviceError(
                f"the OpenCL driver of {self.limits.name} can build nothing ({self._build_failure}); "
                "install a newer one, such as your system's own PoCL"
            )

    @lazy
    def _build_failure(self) -> str:
        try:
            self._build("__kernel void nothing() {}")
        except self.cl.Error as error:
            lines = str(error).splitlines()
            return next((line.strip() for line in lines[1:] if "error" in line.lower()), lines[0])
        return ""

    def _build(self, source: str) -> Any:
        # No version of the language is named: with one, some drivers lose the functions that write images.
        cl, options = (
            self.cl,
            ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * self.limits.exact_division],
        )
        name = disk.digest(self.identity, *options, os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), source)
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            if binary := disk.read(disk.KERNELS, name):
                with contextlib.suppress(cl.Error):
                    return cl.Program(self.context, [self.device], [binary]).build(options, [self.device])
            program = cl.Program(self.context, source).build(options, [self.device], cache_dir=False)
        if binary := self._binary_of(program):
            disk.write(disk.KERNELS, name, binary)
        return program

    def _binary_of(self, program: Any) -> bytes:
        """Empty if the driver gives none."""
        with contextlib.suppress(self.cl.Error):
            return bytes(dict(zip(program.devices, program.binaries, strict=False)).get(self.device, b""))
        return b""

    def store(self, data: bytes) -> Location:
        flags = self.cl.mem_flags.READ_ONLY | self.cl.mem_flags.COPY_HOST_PTR
        with as_our_errors():
            return Location(0, self.cl.Buffer(self.context, flags, hostbuf=data or b"\0"))

    def pinned(self, nbytes: int) -> PinnedMemory:
        cl = self.cl
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        mapped, _ = cl.enqueue_map_buffer(
            self.default_queue, buffer, cl.map_flags.READ | cl.map_flags.WRITE, 0, (nbytes,), np.uint8
        )
        return PinnedMemory(address_of(mapped), mapped)

    def is_pinned(self, array: Any, span: range) -> bool:
        while isinstance(array, np.ndarray):
            array = array.base
        return isinstance(array, self.cl.MemoryMap)
