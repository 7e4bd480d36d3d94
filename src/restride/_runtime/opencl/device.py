"""OpenCL devices, through pyopencl."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from restride._base.arithmetic import round_down
from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError, OutOfMemoryError
from restride._base.setting_up import imported
from restride._codegen.ir import Op
from restride._codegen.lower.schedule import KernelKey
from restride._codegen.lower.surfaces import WORD_BYTES, Image
from restride._codegen.render.c import render_c
from restride._codegen.render.dialects import OPENCL
from restride._codegen.target import GpuTarget
from restride._describe.rule import Rule
from restride._runtime import disk
from restride._runtime.gpu import Alarm, Gpu, Queue, Slot, TooManyArgumentsError, Wait, forked_error
from restride._runtime.host import address_of, array_at
from restride._runtime.launch import Binary, Launch, Location, Memories, Values
from restride._runtime.opencl.limits import CHANNEL_TYPES, Limits

_OUT_OF_MEMORY = (-4, -5, -6)
_PARAMETER_BYTES = 16
"""A pointer and its offset."""


@cache
def _imported() -> tuple[Any, int]:
    try:
        return imported("pyopencl"), os.getpid()
    except ImportError:
        raise DeviceError("OpenCL needs pyopencl; install restride's opencl extra") from None


def pyopencl() -> Any:
    module, process = _imported()
    if process != os.getpid():
        raise forked_error("opencl")
    return module


@contextlib.contextmanager
def as_our_errors() -> Iterator[None]:
    try:
        yield
    except pyopencl().Error as error:
        raise _translated(error) from error


def _translated(error: Any) -> DeviceError:
    if getattr(error.args[0], "code", lambda: 0)() in _OUT_OF_MEMORY:
        return OutOfMemoryError(f"the OpenCL device ran out of memory or resources: {error}")
    return DeviceError(f"OpenCL failed: {error}")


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


class _OpenClAlarm(Alarm):
    def __init__(self, queue: OpenClQueue) -> None:
        self._queue, self._byte = queue, np.zeros(1, np.uint8)
        cl, context = queue.device.cl, queue.device.context
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self.location = Location(0, cl.Buffer(context, flags, hostbuf=self._byte))

    def mark(self) -> None:
        # The event keeps the byte alive, even if the call fails before it waits.
        cl, queue = self._queue.device.cl, self._queue
        self._read = cl.enqueue_copy(
            queue.queue, self._byte, self.location.memory, is_blocking=False, wait_for=queue.events
        )

    def is_set(self) -> bool:
        self._queue.queue.flush()
        self._read.wait()
        return bool(self._byte[0])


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
        self.target = GpuTarget(
            frozenset([Op.HALF_TO_FLOAT, Op.FLOAT_TO_HALF, *[Op.DIVIDE] * self.limits.exact_division]),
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

    def threads_allowed(self, binary: Binary) -> int:
        """The most, up to what the kernel asks for, that fill whole waves."""
        kernel, info = binary.function.plain, self.cl.kernel_work_group_info
        limit, multiple = (
            int(kernel.get_work_group_info(name, self.device))
            for name in (info.WORK_GROUP_SIZE, info.PREFERRED_WORK_GROUP_SIZE_MULTIPLE)
        )
        allowed = min(limit, binary.kernel.threads)
        return round_down(allowed, multiple) or allowed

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
        options = [
            "-cl-std=CL1.2",
            "-w",
            *["-cl-fp32-correctly-rounded-divide-sqrt"] * self.limits.exact_division,
        ]
        with as_our_errors(), warnings.catch_warnings():
            warnings.simplefilter("ignore", self.cl.CompilerWarning)
            return Binary(kernel, source, _OpenClFunction(self.cl, self._build(source, options), kernel.name))

    def _build(self, source: str, options: list[str]) -> Any:
        cl, name = (
            self.cl,
            disk.digest(self.identity, *options, os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), source),
        )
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

    def pinned(self, nbytes: int) -> Slot:
        cl = self.cl
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        mapped, _ = cl.enqueue_map_buffer(
            self.default_queue, buffer, cl.map_flags.READ | cl.map_flags.WRITE, 0, (nbytes,), np.uint8
        )
        return Slot(address_of(mapped), mapped)

    def is_pinned(self, array: Any, span: range) -> bool:
        while isinstance(array, np.ndarray):
            array = array.base
        return isinstance(array, self.cl.MemoryMap)


def misalignment(memory: Any, offset: int) -> int | None:
    """How far an offset lies into a word, or None if that cannot be known."""
    cl = pyopencl()
    if isinstance(memory, cl.SVMPointer):
        return int(memory.svm_ptr + offset) % WORD_BYTES
    # A driver may use the caller's pointer as it is, or an aligned copy.
    is_buffer = memory is not None and not isinstance(memory, cl.Image)
    is_callers = is_buffer and memory.flags & cl.mem_flags.USE_HOST_PTR
    return None if is_callers and host_address(memory) % WORD_BYTES else offset % WORD_BYTES


def host_address(buffer: Any) -> int:
    return address_of(buffer.get_host_array((buffer.size,), np.uint8))


class OpenClQueue(Queue):
    """Each command waits for the one before, so an out-of-order queue serves as well."""

    device: OpenCl

    def __init__(self, device: OpenCl, queue: Any) -> None:
        self.device, self.queue, self._cl = device, queue, device.cl
        self.in_order = set()
        self.events: list[Any] = []
        """What the next command waits for."""
        self.when_queued: list[Callable[[Any], object]] = []
        """Each is given the event of the call's last command."""

    def __exit__(self, *exception: object) -> None:
        if self.events:
            last = (
                self.events[0] if len(self.events) == 1 else self._cl.enqueue_marker(self.queue, self.events)
            )
            for callback in self.when_queued:
                callback(last)
            self.queue.flush()
        if isinstance(exception[1], self._cl.Error):
            raise _translated(exception[1]) from exception[1]

    def _then(self, event: Any) -> Wait:
        self.events = [event]
        self.queue.flush()
        wait: Wait = event.wait
        return wait

    def launch(self, launch: Launch, memories: Memories, values: Values) -> None:
        kernel, _, function = launch.loaded.binary
        arguments: list[Any] = []
        for name, offset in launch.memories:
            start = memories[name]
            arguments += [start.memory, (start.address + offset).to_bytes(8, "little", signed=True)]
        svm = tuple(index for index, each in enumerate(arguments) if isinstance(each, self._cl.SVMPointer))
        arguments += filter(None, (launch.block, kernel.values.pack(values)))
        with function.lock:
            taking = function.taking(svm)
            for index, argument in enumerate(arguments):
                taking.set_arg(index, argument)
            self.run(
                taking, (launch.width * kernel.threads,), None if kernel.driver_chooses else (kernel.threads,)
            )

    def alarm(self) -> Alarm:
        return _OpenClAlarm(self)

    def run(self, kernel: Any, global_size: tuple[int, ...], local_size: tuple[int, ...] | None) -> None:
        self.events = [
            self._cl.enqueue_nd_range_kernel(self.queue, kernel, global_size, local_size, None, self.events)
        ]

    def seconds(self, run: Callable[[], object]) -> float:
        try:
            run()
            (event,) = self.events
            event.wait()
        except self._cl.Error as error:
            self.events = []
            raise _translated(error) from error
        return float(event.profile.end - event.profile.start) / 1e9

    def new_image(self, image: Image) -> Any:
        cl = self._cl
        self.device.limits.check_allocation(image.spec.nbytes)
        texels = cl.ImageFormat(cl.channel_order.RGBA, getattr(cl.channel_type, CHANNEL_TYPES[image.channel]))
        return cl.create_image(
            self.device.context, cl.mem_flags.READ_WRITE, texels, shape=(image.width, image.height)
        )

    def temporary(self, nbytes: int) -> Location:
        self.device.limits.check_allocation(nbytes)
        return Location(
            0, self._cl.Buffer(self.device.context, self._cl.mem_flags.READ_WRITE, max(nbytes, 1))
        )

    def clear(self, buffer: Any, nbytes: int) -> None:
        self._then(
            self._cl.enqueue_fill_buffer(self.queue, buffer, np.uint8(0), 0, nbytes, wait_for=self.events)
        )

    def upload(self, target: Location, host_address: int, nbytes: int) -> Wait:
        memory, offset = self._copyable(target, nbytes, "dst_offset")
        return self._copy(memory, _host_bytes(host_address, nbytes), offset)

    def download(self, host_address: int, source: Location, nbytes: int) -> Wait:
        memory, offset = self._copyable(source, nbytes, "src_offset")
        return self._copy(_host_bytes(host_address, nbytes), memory, offset)

    def _copyable(self, location: Location, nbytes: int, offset_name: str) -> tuple[Any, dict[str, int]]:
        if isinstance(location.memory, self._cl.SVMPointer):
            return self._cl.SVM(_host_bytes(location.memory.svm_ptr + location.address, nbytes)), {}
        return location.memory, {offset_name: location.address}

    def _copy(self, target: Any, source: Any, offset: dict[str, int]) -> Wait:
        return self._then(
            self._cl.enqueue_copy(
                self.queue, target, source, is_blocking=False, wait_for=self.events, **offset
            )
        )

    @contextlib.contextmanager
    def mapped(self, start: Location, nbytes: int, *, writes: bool) -> Iterator[int]:
        """The host address of device memory, once earlier work on it is done."""
        cl = self._cl
        flags = cl.map_flags.WRITE if writes else cl.map_flags.READ
        if isinstance(start.memory, cl.SVMPointer):
            address = start.memory.svm_ptr + start.address
            mapping = cl.SVM(_host_bytes(address, nbytes)).map(self.queue, flags=flags, wait_for=self.events)
        else:
            array, _ = cl.enqueue_map_buffer(
                self.queue, start.memory, flags, start.address, (nbytes,), np.uint8, wait_for=self.events
            )
            address, mapping = address_of(array), array.base
        try:
            yield address
        finally:
            self._then(mapping.release(self.queue))


def _host_bytes(address: int, nbytes: int) -> Any:
    return array_at(address, (nbytes,), (1,), "|u1")
