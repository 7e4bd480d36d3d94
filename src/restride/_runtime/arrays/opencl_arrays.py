"""pyopencl's arrays, buffers, images and shared virtual memory."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

import pyopencl as cl
import pyopencl.array as cl_array

from restride._base.dtypes import UINT8, as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError
from restride._codegen.lower import Channel
from restride._codegen.lower.surfaces import Image
from restride._describe.placement import ArraySpec
from restride._format.storage import Storage
from restride._runtime.arrays import numpy_arrays
from restride._runtime.arrays.view import Device, Library, View
from restride._runtime.gpu import Gpu, Queue
from restride._runtime.opencl.device import OpenCl, device_in
from restride._runtime.opencl.driver import host_address, is_svm, misalignment
from restride._runtime.opencl.limits import CHANNEL_TYPES, channel_for
from restride._runtime.opencl.queue import OpenClQueue

_CHANNELS = {getattr(cl.channel_type, name): channel for channel, name in CHANNEL_TYPES.items()}
_HIDDEN_FROM_HOST = cl.mem_flags.HOST_NO_ACCESS | cl.mem_flags.HOST_READ_ONLY | cl.mem_flags.HOST_WRITE_ONLY


class _Unfinished:
    """The last command on each memory that has no list of events of its own. Holding it also keeps it alive."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._commands: dict[Hashable, tuple[Any, object]] = {}

    def events(self, array: Any) -> list[Any]:
        command = self._commands.get(_identity(array))
        # A finished command may be that of freed memory, in another context, whose address has been reused.
        return [command[0]] if command and _is_pending(command[0]) else []

    def record(self, key: Hashable, event: Any, array: object) -> None:
        with self._lock:
            self._commands.pop(key, None)
            self._commands[key] = (event, array)

    def release_finished(self) -> None:
        """Oldest first and no further than the first that is pending, so a deep queue does not slow a call."""
        with self._lock:
            while self._commands:
                oldest, (event, _) = next(iter(self._commands.items()))
                if _is_pending(event):
                    return
                del self._commands[oldest]


def _is_pending(event: Any) -> bool:
    return bool(event.command_execution_status > cl.command_execution_status.COMPLETE)


def _submit(events: list[Any]) -> None:
    """A command may wait for one in another queue only once that queue has been flushed."""
    for event in events:
        if event.command_execution_status == cl.command_execution_status.QUEUED:
            event.command_queue.flush()


_unfinished = _Unfinished()


def _identity(memory: Any) -> Hashable:
    return ("svm", memory.svm_ptr) if is_svm(memory) else ("object", memory.int_ptr)


def events_of(array: Any) -> list[Any]:
    _unfinished.release_finished()
    if isinstance(array, cl_array.Array):
        _submit(array.events)
        return list(array.events)
    if isinstance(array, cl.MemoryObjectHolder) or is_svm(array):
        return _unfinished.events(array)
    raise ArgumentTypeError(
        f"expected a pyopencl Array, Buffer, Image or SVM allocation, not {type(array).__name__}"
    )


class PyOpenCl(Library):
    def view(self, array: Any, stream: object) -> View:
        memory, offset = (array.base_data, array.offset) if isinstance(array, cl_array.Array) else (array, 0)
        is_object = isinstance(memory, cl.MemoryObjectHolder)
        home = (memory.context, memory.flags) if is_object else getattr(array, "context", None)
        kind = is_svm(memory), _channel(array), home, misalignment(memory, offset)
        return View(array, self, (*_spec(array), *kind), offset, memory)

    def spec(self, view: View) -> ArraySpec:
        return _spec(view.array)

    def channel(self, view: View) -> Channel | None:
        return _channel(view.array)

    def misalignment(self, view: View) -> int | None:
        return misalignment(view.memory, view.address)

    def device(self, view: View, near: Device) -> Device:
        context, queue = getattr(view.array, "context", None), getattr(view.array, "queue", None)
        if isinstance(near, OpenCl) and context in (None, near.context):
            device = near
        elif context is None:
            raise ArgumentError(
                "shared virtual memory does not say which context it is in; pass a queue as stream"
            )
        else:
            device = device_in(context, queue.device if queue else context.devices[0])
        if is_svm(view.memory) and not device.limits.svm:
            raise DeviceError(f"{device.limits.name} has no shared virtual memory; use a Buffer or an Array")
        return device

    def check_readable(self, array: Any) -> None:
        if _flags(array) & cl.mem_flags.WRITE_ONLY:
            raise ArgumentError("x was created WRITE_ONLY, so a kernel may not read it")

    def check_writable(self, array: Any) -> None:
        if _flags(array) & cl.mem_flags.READ_ONLY:
            raise ArgumentError("out was created READ_ONLY, so a kernel may not write it")

    def is_open_to_host(self, view: View) -> bool:
        return not (_channel(view.array) or _flags(view.array) & _HIDDEN_FROM_HOST)

    def place_in_memory(self, view: View) -> tuple[Hashable, int]:
        memory, offset = view.memory, view.address
        if is_svm(memory):
            return None, memory.svm_ptr + offset
        while memory is not None and (parent := memory.associated_memobject) is not None:
            memory, offset = parent, offset + memory.offset
        if _flags(memory) & cl.mem_flags.USE_HOST_PTR:
            return None, host_address(memory) + offset
        return memory and _identity(memory), offset

    def has_arrays_on(self, device: Device) -> bool:
        return isinstance(device, OpenCl)

    def for_texture(self, fmt: Storage, spec: ArraySpec, device: Device) -> tuple[Library, Channel | None]:
        assert isinstance(device, OpenCl)
        channel = channel_for(fmt.element, fmt.texel)
        device.limits.check_image(fmt, spec.shape, channel)
        return _Images(channel), channel

    def empty(self, spec: ArraySpec, queue: Queue | None, *, zeroed: bool) -> View:
        assert isinstance(queue, OpenClQueue)
        memory = queue.temporary(spec.nbytes).memory
        if zeroed and spec.nbytes:
            queue.clear(memory, spec.nbytes)
        array = cl_array.Array(queue.queue, spec.shape, spec.dtype.to_numpy(), data=memory)
        queue.when_queued.append(array.add_event)
        return View(array, self, (), 0, memory)

    def stream(self, view: View | None, device: Gpu) -> object:
        queue = view and getattr(view.array, "queue", None)
        return queue if isinstance(device, OpenCl) and queue and queue.device == device.device else None

    def join(self, view: View, queue: Queue, *, is_callers_stream: bool, is_written: bool) -> None:
        assert isinstance(queue, OpenClQueue)
        array, device = view.array, queue.device
        is_guessed = not is_callers_stream and queue.queue is device.default_queue
        is_bare = isinstance(array, cl.MemoryObjectHolder) and not hasattr(array, "queue")
        if is_guessed and is_bare and device.context not in OpenCl.OURS:
            raise ArgumentError(
                f"a pyopencl {type(array).__name__} does not say which queue is working on it; pass that as stream"
            )
        queue.events += events_of(array)
        if is_written and isinstance(array, cl_array.Array):
            queue.when_queued.append(array.add_event)
        elif is_written:
            queue.when_queued.append(lambda event: _unfinished.record(_identity(array), event, None))
        # OpenCL keeps a plain buffer for the commands that use it, but not shared, pooled or host memory.
        if type(view.memory) not in (cl.Buffer, cl.Image) or _flags(array) & cl.mem_flags.USE_HOST_PTR:
            queue.when_queued.append(lambda event: _unfinished.record(object(), event, array))


class _Images(PyOpenCl):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def empty(self, spec: ArraySpec, queue: Queue | None, *, zeroed: bool) -> View:
        assert isinstance(queue, OpenClQueue)
        image = queue.new_image(Image(self._channel, spec.shape[1], spec.shape[0]))
        # As an Array does, so that later calls need no stream.
        image.queue = queue.queue
        view = View(image, self, (), 0, image)
        self.join(view, queue, is_callers_stream=False, is_written=True)
        return view


def _flags(array: Any) -> int:
    memory = array.base_data if isinstance(array, cl_array.Array) else array
    return int(memory.flags) if isinstance(memory, cl.MemoryObjectHolder) else 0


def _channel(array: Any) -> Channel | None:
    if not isinstance(array, cl.Image):
        return None
    channel = _CHANNELS.get(array.format.channel_data_type)
    if (
        array.type != cl.mem_object_type.IMAGE2D
        or array.format.channel_order != cl.channel_order.RGBA
        or channel is None
    ):
        raise ArgumentTypeError(
            f"an image must be 2-D and RGBA, with channels of {', '.join(CHANNEL_TYPES.values())}; "
            f"this one is {array.format}"
        )
    return channel


def _spec(array: Any) -> ArraySpec:
    if isinstance(array, cl_array.Array):
        swapped = numpy_arrays.is_byte_swapped(array.dtype)
        return ArraySpec(array.shape, array.strides, as_dtype(array.dtype), swapped)
    if channel := _channel(array):
        return Image(channel, array.width, array.height).spec
    if is_svm(array) and isinstance(array, cl.SVM) and hasattr(array.mem, "dtype"):
        return numpy_arrays.LIBRARY.spec(numpy_arrays.LIBRARY.view(array.mem, None))
    return ArraySpec.dense((array.size,), UINT8)


LIBRARY = PyOpenCl()
