"""NVIDIA GPUs through the driver API, in each GPU's primary context, which array libraries share."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any, Self

from restride._base.errors import ArgumentTypeError, DeviceError, OutOfMemoryError
from restride._codegen.ir import Op
from restride._codegen.lower.schedule import KernelKey
from restride._codegen.render.c import render_c
from restride._codegen.render.dialects import CUDA
from restride._codegen.target import GpuTarget
from restride._runtime.cuda.driver import cached_cubin, checked, driver
from restride._runtime.cuda.memory import Allocation, Module, hold_until, outside_capture
from restride._runtime.gpu import Binary, Gpu, Location, Queue, Slot, Wait, parameters

_LEGACY_STREAM = 1
_STATIC_SHARED_BYTES = 48 << 10
_POOL_KEEPS_BYTES = 1 << 30
"""Freed memory up to this much stays ours, since getting it again from the driver takes milliseconds."""


def target_for(capability: int) -> GpuTarget:
    native = {
        Op.DIVIDE,
        Op.ROUND_TO_SHORT,
        Op.HALF_TO_FLOAT,
        Op.FLOAT_TO_HALF,
        *([Op.FLOAT_TO_BFLOAT, Op.COPY_TO_SHARED] if capability >= 80 else []),
    }
    return GpuTarget(frozenset(native), max_threads=1024, shared_bytes=_STATIC_SHARED_BYTES)


def device_count() -> int:
    return int(checked(driver().cuDeviceGetCount()))


def cuda_device(index: int) -> Cuda:
    driver()
    return _open_device(index)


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
    if stream is None:
        return _LEGACY_STREAM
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


class _BoundKernel:
    def __init__(
        self, device: Cuda, binary: Binary, groups: int, block: bytes, memories: Mapping[str, Location]
    ) -> None:
        self._device = device
        self.module: Module = binary.function
        self.groups, self.threads, self.memories = groups, binary.kernel.threads, memories
        names = parameters(binary.kernel)
        self._block = ctypes.create_string_buffer(block, len(block))
        self.addresses = (ctypes.c_uint64 * len(names))(0, 0, *(memories[name].address for name in names[2:]))
        slots = (ctypes.addressof(self.addresses) + 8 * index for index in range(len(names)))
        self._pointers = (ctypes.c_void_p * (len(names) + 1))(*slots, ctypes.addressof(self._block))
        self.parameters = ctypes.addressof(self._pointers)
        self._lock = threading.Lock()

    def launch(self, src: int, dst: int, stream: int) -> tuple[Any]:
        cu = self._device.cu
        if stream > _LEGACY_STREAM and cu.cuStreamIsCapturing(stream)[1]:
            self._device.captured.update((self.module, *(each.memory for each in self.memories.values())))
        with self._lock:
            self.addresses[0], self.addresses[1] = src, dst
            outcome: tuple[Any] = cu.cuLaunchKernel(
                self.module.function, self.groups, 1, 1, self.threads, 1, 1, 0, stream, self.parameters, 0
            )
        return outcome

    def launch_if_current(self, src: int, dst: int, stream: int) -> bool:
        """Without entering the device's context, and so without success if this thread is in another."""
        return self._device.is_in_this_process and not self.launch(src, dst, stream)[0]


class Cuda(Gpu):
    kind = "cuda"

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
        kernel = key.build()
        source = render_c(kernel, CUDA)
        cubin = cached_cubin(source, self.capability, self.identity)
        return Binary(kernel, source, Module(cubin, kernel.name, self.context))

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

    def bind(
        self, binary: Binary, groups: int, block: bytes, memories: Mapping[str, Location]
    ) -> _BoundKernel:
        return _BoundKernel(self, binary, groups, block, memories)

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

    def _pinned(self, nbytes: int) -> Slot:
        with outside_capture(self.context) as cu:
            return Slot(int(checked(cu.cuMemHostAlloc(nbytes, 0))), None)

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
        self._temporaries: list[Allocation] = []

    def __enter__(self) -> Self:
        checked(self._cu.cuCtxPushCurrent(self.device.context))
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._temporaries.clear()
            for follower in self._followers:
                self._order(self.stream, follower)
            if self._borrowed and not self._is_capturing:
                hold_until(self.device.context, self._record(self.stream, sleeps=True), self._borrowed)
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

    def launch(self, bound: _BoundKernel, src: Location, dst: Location) -> None:
        checked(bound.launch(src.address, dst.address, self.stream))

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

    def _record(self, stream: int, *, sleeps: bool = False) -> Any:
        flags = self._cu.CUevent_flags
        event = checked(
            self._cu.cuEventCreate(
                flags.CU_EVENT_DISABLE_TIMING | (flags.CU_EVENT_BLOCKING_SYNC if sleeps else 0)
            )
        )
        checked(self._cu.cuEventRecord(event, stream))
        return event

    def _order(self, earlier: int, later: int) -> None:
        event = self._record(earlier)
        checked(self._cu.cuStreamWaitEvent(later, event, 0))
        self._cu.cuEventDestroy(event)


class _Event:
    def __init__(self, queue: CudaQueue) -> None:
        self._cu, self._event = queue.device.cu, queue._record(queue.stream)

    def wait(self) -> None:
        checked(self._cu.cuEventSynchronize(self._event))

    def __del__(self) -> None:
        self._cu.cuEventDestroy(self._event)
