"""NVIDIA GPUs through the driver API, in each GPU's primary context, which array libraries share."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import operator
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, Self

from restride._base.errors import ArgumentTypeError, DeviceError, OutOfMemoryError
from restride._codegen.ir import Kernel, Op
from restride._codegen.lower.schedule import KernelKey
from restride._codegen.render.c import render_c
from restride._codegen.render.dialects import CUDA
from restride._codegen.target import GpuTarget
from restride._runtime.bad_ids import REPORT, IdWatch
from restride._runtime.cuda.driver import cached_cubin, check_versions, checked, driver
from restride._runtime.cuda.memory import Allocation, Module, hold_until, outside_capture
from restride._runtime.gpu import Alarm, Gpu, PinnedMemory, Queue, Wait
from restride._runtime.launch import Binary, Launch, Location, Memories, Values

_LEGACY_STREAM = 1
_STATIC_SHARED_BYTES = 48 << 10
_POOL_KEEPS_BYTES = 1 << 30
"""Freed memory up to this much stays ours, since getting it again from the driver takes milliseconds."""


def target_for(capability: int) -> GpuTarget:
    native = {
        Op.DIVIDE,
        Op.MULTIPLY_ADD,
        Op.PREFETCH,
        Op.ROUND_TO_SHORT,
        Op.ROUND_TO_INT8,
        Op.ROUND_TO_UINT8,
        Op.HALF_TO_FLOAT,
        Op.FLOAT_TO_HALF,
        *([Op.FLOAT_TO_BFLOAT, Op.COPY_TO_SHARED, Op.COPY_AND_KEEP] if capability >= 80 else []),
        *([Op.FLOATS_TO_E4M3] if capability >= 89 else []),
    }
    return GpuTarget(frozenset(native), max_threads=1024, shared_bytes=_STATIC_SHARED_BYTES)


def device_count() -> int:
    return int(checked(driver().cuDeviceGetCount()))


def cuda_device(index: int) -> Cuda:
    device = _open_device(index)
    device.check_process()
    return device


@cache
def _open_device(index: int) -> Cuda:
    if index >= device_count():
        raise DeviceError(f"there is no cuda:{index}; the driver shows {device_count()} GPUs")
    return Cuda(index)


def device_holding(address: int | None) -> Cuda:
    if not address:
        return cuda_device(0)
    cu = driver()
    return cuda_device(
        checked(cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))
    )


def stream_handle(stream: Any) -> int:
    """A stream of any library as a number that is never 0, which is how DLPack wants it too."""
    if stream is None or type(stream) is int:
        return stream or _LEGACY_STREAM
    if not isinstance(stream, int):
        if hasattr(stream, "cuda_stream") or hasattr(stream, "ptr"):
            stream = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr
        elif hasattr(stream, "__cuda_stream__"):
            _, stream = stream.__cuda_stream__()
        elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
            stream = int(stream)
    try:
        return operator.index(stream) or _LEGACY_STREAM
    except TypeError:
        raise ArgumentTypeError(
            f"stream must be a CUDA stream or its handle, not {type(stream).__name__}"
        ) from None


class CudaFunction:
    """A loaded kernel, with the memory from which the driver copies its parameters."""

    def __init__(self, device: Cuda, kernel: Kernel, module: Module) -> None:
        self._device, self._module, self._threads = device, module, kernel.threads
        self._launch, self.handle = device.cu.cuLaunchKernel, int(module.function)
        counts = [memory.count or 1 for memory in kernel.parameters]
        blocks = [block.layout.size for block in (kernel.arguments, kernel.values)]
        layout = struct.Struct("={}Q{}s{}s".format(sum(counts), *blocks))
        self._pack, self._buffer = layout.pack_into, ctypes.create_string_buffer(layout.size)
        sizes = [*(8 * count for count in counts), *filter(None, blocks)]
        starts = itertools.accumulate(sizes[:-1], initial=ctypes.addressof(self._buffer))
        self._pointers = (ctypes.c_void_p * len(sizes))(*starts)
        self._parameters, self._lock = ctypes.addressof(self._pointers), threading.Lock()

    def __call__(
        self, stream: int, groups: int, parameters: Sequence[object], memories: Memories
    ) -> tuple[Any]:
        """The parameters are the addresses, and then the two blocks."""
        device = self._device
        if stream > _LEGACY_STREAM and device.cu.cuStreamIsCapturing(stream)[1]:
            device.captured.update((self._module, *(each.memory for each in memories.values())))
        with self._lock:
            self._pack(self._buffer, 0, *parameters)
            outcome: tuple[Any] = self._launch(
                self._module.function, groups, 1, 1, self._threads, 1, 1, 0, stream, self._parameters, 0
            )
        return outcome

    def start(self, stream: int, launch: Launch, memories: Memories, values: Values) -> tuple[Any]:
        """In the thread's current context. The outcome is the driver's."""
        loaded, groups, block, pointers, _ = launch
        parameters: list[object] = [memories[name].address + offset for name, offset in pointers]
        parameters += block, loaded.binary.kernel.values.pack(values)
        return self(stream, groups, parameters, memories)


class _CudaAlarm(Alarm):
    """In pinned host memory, which kernels reach directly. So reading it takes a wait, but no copy."""

    def __init__(self, device: Cuda) -> None:
        self._cu, self.stream = device.cu, _LEGACY_STREAM
        self.location = Location(device.pinned(1).address)
        self.byte = ctypes.c_uint8.from_address(self.location.address)
        self._event = checked(self._cu.cuEventCreate(self._cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._unused = device.unused_alarms

    def mark(self) -> None:
        checked(self._cu.cuEventRecord(self._event, self.stream))

    def is_set(self) -> bool:
        checked(self._cu.cuEventSynchronize(self._event))
        is_set = bool(self.byte.value)
        self._unused.append(self)
        return is_set


class _CudaIdWatch(IdWatch):
    """Also in pinned memory. There is one for good, so the kernels of a graph reach it at every replay."""

    device: Cuda

    def __init__(self, device: Cuda) -> None:
        self.location = Location(device.pinned(REPORT.size).address)
        self._report = (ctypes.c_int64 * 2).from_address(self.location.address)
        self._report[1] = 0
        super().__init__(device)

    def take(self, *, waits: bool) -> bytes | None:
        if not (waits or self._report[1]):
            return None
        # A kernel that is still running would report the same id again.
        with self.device.watch_lock, outside_capture(self.device.context) as cu:
            checked(cu.cuCtxSynchronize())
            report = bytes(self._report) if self._report[1] else None
            if report:
                self._report[1] = 0
        return report


class Cuda(Gpu):
    kind = "cuda"
    id_watch: _CudaIdWatch | None

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index, self.cu = index, driver()
        self._handle = checked(self.cu.cuDeviceGet(index))
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR") * 10 + self._attribute(
            "COMPUTE_CAPABILITY_MINOR"
        )
        self.target = target_for(self.capability)
        self.captured: set[object] = set()
        """The code and the memory of ours that graphs point at. Nothing tells us when a graph is gone."""
        self.unused_alarms: list[_CudaAlarm] = []

    @cached_property
    def context(self) -> Any:
        return checked(self.cu.cuDevicePrimaryCtxRetain(self._handle))

    @property
    def name(self) -> str:
        return str(checked(self.cu.cuDeviceGetName(256, self._handle)).partition(b"\0")[0].decode())

    @property
    def memory_bytes(self) -> int:
        return int(checked(self.cu.cuDeviceTotalMem(self._handle)))

    @cached_property
    def pool(self) -> Any:
        """Our own, so as to change no setting of the device's. None where the driver has no pools."""
        if not self._attribute("MEMORY_POOLS_SUPPORTED"):
            return None
        with outside_capture(self.context) as cu:
            properties = cu.CUmemPoolProps()
            properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            properties.location.id = self.index
            pool = checked(cu.cuMemPoolCreate(properties))
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            checked(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_POOL_KEEPS_BYTES)))
        return pool

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(self.cu.cuDeviceGetAttribute(attribute, self._handle)))

    def queue(self, stream: Any) -> CudaQueue:
        self.check_process()
        return CudaQueue(self, stream)

    def _compile(self, key: KernelKey) -> Binary:
        check_versions(self.capability)
        kernel = key.build()
        source = render_c(kernel, CUDA)
        cubin = cached_cubin(source, self.capability, self.identity)
        return Binary(kernel, source, CudaFunction(self, kernel, Module(cubin, kernel.name, self.context)))

    @cached_property
    def identity(self) -> str:
        return f"cuda: {self.name}, driver {checked(self.cu.cuDriverGetVersion())}"

    @contextlib.contextmanager
    def timed_queue(self) -> Iterator[CudaQueue]:
        with outside_capture(self.context) as cu:
            stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                with self.queue(stream) as queue:
                    yield queue
            finally:
                cu.cuStreamSynchronize(stream)
                cu.cuStreamDestroy(stream)

    def store(self, data: bytes) -> Location:
        with outside_capture(self.context) as cu:
            memory = Allocation(int(checked(cu.cuMemAlloc(max(len(data), 1)))), self.context, None)
            # A stream of its own, so that planning neither waits for other work nor joins a capture.
            stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                checked(cu.cuMemcpyHtoDAsync(memory.address, data, len(data), stream))
                checked(cu.cuStreamSynchronize(stream))
            finally:
                cu.cuStreamDestroy(stream)
        return Location(memory.address, memory)

    def pinned(self, nbytes: int) -> PinnedMemory:
        with outside_capture(self.context) as cu:
            return PinnedMemory(int(checked(cu.cuMemHostAlloc(nbytes, 0))), None)

    def is_pinned(self, array: Any, span: range) -> bool:
        # Asked for one attribute, the driver fails on pageable memory, and compute-sanitizer reports that.
        wanted = [self.cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID]
        first, last = (checked(self.cu.cuPointerGetAttributes(1, wanted, span[end]))[0] for end in (0, -1))
        return bool(first == last != 0)


class CudaQueue(Queue):
    device: Cuda

    def __init__(self, device: Cuda, stream: Any) -> None:
        self.device, self._cu = device, device.cu
        self.stream, self._stream_owner = stream_handle(stream), stream
        self._followers: list[int] = []
        self._borrowed: list[object] = []
        self._temporaries: list[Any] = []
        self.in_order = set()

    def __enter__(self) -> Self:
        if (outcome := self._cu.cuCtxPushCurrent(self.device.context))[0]:
            checked(outcome)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            while self._temporaries:
                if type(temporary := self._temporaries.pop()) is int:
                    self._cu.cuMemFreeAsync(temporary, self.stream)
            for follower in self._followers:
                self._order(self.stream, follower)
            if self._borrowed and not self._is_capturing:
                hold_until(self.device.context, self.record(self.stream, sleeps=True), self._borrowed)
        finally:
            self._cu.cuCtxPopCurrent()

    def is_on(self, stream: int | None) -> bool:
        return self.stream == (stream or _LEGACY_STREAM)

    def wait_for(self, stream: int | None) -> None:
        """A graph cannot wait for work outside it: whoever captures one has waited for that already."""
        if stream is not None and not self.is_on(stream) and not self._is_capturing:
            self._order(stream, self.stream)

    def interlock(self, stream: int | None) -> None:
        """Make this call's work part of another stream's order too."""
        if stream is not None and not self.is_on(stream) and not self._is_capturing:
            self._order(stream, self.stream)
            self._followers.append(stream)

    def keep_alive(self, array: object) -> None:
        self._borrowed.append(array)

    def launch(self, launch: Launch, memories: Memories, values: Values) -> None:
        if (outcome := launch.loaded.binary.function.start(self.stream, launch, memories, values))[0]:
            checked(outcome)

    def alarm(self) -> Alarm:
        if self.stream != _LEGACY_STREAM:
            self.check_host_can_take_part()
        try:
            alarm = self.device.unused_alarms.pop()
        except IndexError:
            alarm = _CudaAlarm(self.device)
        alarm.stream, alarm.byte.value = self.stream, 0
        return alarm

    def watch_ids(self) -> Location:
        device = self.device
        if device.id_watch is None:
            with device.watch_lock:
                device.id_watch = device.id_watch or _CudaIdWatch(device)
        return device.id_watch.location

    def _copy_of(self, data: bytes) -> Location:
        if self._is_capturing:
            return self.device.store(data)
        # The driver has taken its own copy of pageable memory by the time it returns.
        copy = self.temporary(len(data))
        checked(self._cu.cuMemcpyHtoDAsync(copy.address, data, len(data), self.stream))
        return copy

    def allocate(self, nbytes: int) -> Allocation:
        cu, device = self._cu, self.device
        if not nbytes:
            return Allocation(0, device.context, None)
        if self._is_capturing:
            raise DeviceError(
                "a DeviceArray cannot be allocated while a CUDA graph is being captured; pass out"
            )
        try:
            if device.pool is None:
                return Allocation(int(checked(cu.cuMemAlloc(nbytes))), device.context, None)
            address = int(checked(cu.cuMemAllocFromPoolAsync(nbytes, device.pool, self.stream)))
        except DeviceError as error:
            raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes on {device}: {error}") from None
        return Allocation(address, device.context, self.stream, self._stream_owner)

    def temporary(self, nbytes: int) -> Location:
        """From the pool it comes as a bare address, since an `Allocation` takes several times as long to free."""
        if nbytes and self.device.pool is not None and not self._is_capturing:
            status, address = self._cu.cuMemAllocFromPoolAsync(nbytes, self.device.pool, self.stream)
            if not status:
                self._temporaries.append(int(address))
                return Location(self._temporaries[-1])
        self._temporaries.append(self.allocate(nbytes))
        return Location(self._temporaries[-1].address)

    def clear(self, address: int, nbytes: int) -> None:
        if nbytes:
            checked(self._cu.cuMemsetD8Async(address, 0, nbytes, self.stream))

    def upload(self, target: Location, host_address: int, nbytes: int) -> Wait:
        checked(self._cu.cuMemcpyHtoDAsync(target.address, host_address, nbytes, self.stream))
        return _Event(self).wait

    def download(self, host_address: int, source: Location, nbytes: int) -> Wait:
        checked(self._cu.cuMemcpyDtoHAsync(host_address, source.address, nbytes, self.stream))
        return _Event(self).wait

    def seconds(self, run: Callable[[], object]) -> float:
        start, stop = (checked(self._cu.cuEventCreate(0)) for _ in range(2))
        try:
            # The first run keeps the device busy while the timed one is queued.
            for event in (start, stop):
                run()
                checked(self._cu.cuEventRecord(event, self.stream))
            checked(self._cu.cuEventSynchronize(stop))
            return float(checked(self._cu.cuEventElapsedTime(start, stop))) / 1e3
        finally:
            for event in (start, stop):
                self._cu.cuEventDestroy(event)

    def finish(self) -> None:
        checked(self._cu.cuStreamSynchronize(self.stream))

    def check_host_can_take_part(self) -> None:
        if self._is_capturing:
            raise DeviceError(
                "a CUDA graph cannot capture a conversion to or from host memory; keep both arrays on the GPU"
            )

    @property
    def _is_capturing(self) -> bool:
        return bool(checked(self._cu.cuStreamIsCapturing(self.stream)))

    def record(self, stream: int, *, sleeps: bool = False) -> Any:
        flags = self._cu.CUevent_flags
        event = checked(
            self._cu.cuEventCreate(
                flags.CU_EVENT_DISABLE_TIMING | (flags.CU_EVENT_BLOCKING_SYNC if sleeps else 0)
            )
        )
        checked(self._cu.cuEventRecord(event, stream))
        return event

    def _order(self, earlier: int, later: int) -> None:
        event = self.record(earlier)
        checked(self._cu.cuStreamWaitEvent(later, event, 0))
        self._cu.cuEventDestroy(event)


class _Event:
    def __init__(self, queue: CudaQueue) -> None:
        self._cu, self._event = queue.device.cu, queue.record(queue.stream)

    def wait(self) -> None:
        checked(self._cu.cuEventSynchronize(self._event))

    def __del__(self) -> None:
        self._cu.cuEventDestroy(self._event)
