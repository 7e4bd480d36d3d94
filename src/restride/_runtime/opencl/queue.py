"""An OpenCL command queue, for the length of one call."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from restride._codegen.lower.surfaces import Image
from restride._runtime.bad_ids import REPORT, IdWatch
from restride._runtime.gpu import Alarm, Queue, Wait
from restride._runtime.host import address_of, array_at
from restride._runtime.launch import Launch, Location, Memories, Values
from restride._runtime.opencl.driver import as_our_errors, is_svm, translated
from restride._runtime.opencl.limits import CHANNEL_TYPES

if TYPE_CHECKING:
    from restride._runtime.opencl.device import OpenCl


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


class _OpenClIdWatch(IdWatch):
    """Each call reads its own report back after its kernel, and nobody waits for that."""

    def __init__(self, device: OpenCl) -> None:
        self.reads: collections.deque[tuple[Any, Any]] = collections.deque()
        """Each event, with the array that it fills."""
        super().__init__(device)

    def take(self, *, waits: bool) -> bytes | None:
        with self.device.watch_lock, as_our_errors():
            # The status counts down to 0, and an error is below that.
            while self.reads and (waits or self.reads[0][0].command_execution_status <= 0):
                event, report = self.reads.popleft()
                event.wait()
                if report[1]:
                    return bytes(report)
        return None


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
            raise translated(exception[1]) from exception[1]

    def _then(self, event: Any) -> Wait:
        self.events = [event]
        self.queue.flush()
        wait: Wait = event.wait
        return wait

    def launch(self, launch: Launch, memories: Memories, values: Values) -> None:
        kernel, _, function = launch.loaded.binary
        starts = [
            (memories[name].memory, memories[name].address + offset) for name, offset in launch.memories
        ]
        spaces = [memory.space for memory in kernel.parameters for _ in range(memory.count or 1)]
        arguments: list[Any] = []
        to_write_back = []
        for (memory, offset), space in zip(starts, spaces, strict=True):
            if type(memory) is self._cl.Image and space in ("input", "output"):
                image, memory = memory, self._bytes_of(memory)
                to_write_back += [(image, memory)] * (space == "output")
            arguments += [memory, offset.to_bytes(8, "little", signed=True)]
        svm = tuple(index for index, each in enumerate(arguments) if is_svm(each))
        arguments += filter(None, (launch.block, kernel.values.pack(values)))
        with function.lock:
            taking = function.taking(svm)
            for index, argument in enumerate(arguments):
                taking.set_arg(index, argument)
            self.run(
                taking, (launch.width * kernel.threads,), None if kernel.driver_chooses else (kernel.threads,)
            )
        for image, memory in to_write_back:
            self._copy(image, memory, {"offset": 0, "origin": (0, 0), "region": image.shape})

    def _bytes_of(self, image: Any) -> Any:
        """For an image whose values a kernel would alter. A copy to or from a buffer keeps every bit."""
        buffer = self.temporary(image.width * image.height * image.element_size).memory
        self._copy(buffer, image, {"offset": 0, "origin": (0, 0), "region": image.shape})
        return buffer

    def alarm(self) -> Alarm:
        return _OpenClAlarm(self)

    def watch_ids(self) -> Location:
        cl, device, report = self._cl, self.device, np.zeros(REPORT.size // 8, np.int64)
        with device.watch_lock:
            watch = device.id_watch = device.id_watch or _OpenClIdWatch(device)
        assert isinstance(watch, _OpenClIdWatch)
        buffer = cl.Buffer(
            device.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=report
        )

        def read_back(last: Any) -> None:
            watch.reads.append(
                (cl.enqueue_copy(self.queue, report, buffer, is_blocking=False, wait_for=[last]), report)
            )

        self.when_queued.append(read_back)
        return Location(0, buffer)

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
            raise translated(error) from error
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
        if is_svm(location.memory):
            return self._cl.SVM(_host_bytes(location.memory.svm_ptr + location.address, nbytes)), {
                "is_blocking": False
            }
        return location.memory, {offset_name: location.address, "is_blocking": False}

    def _copy(self, target: Any, source: Any, options: Mapping[str, Any]) -> Wait:
        return self._then(self._cl.enqueue_copy(self.queue, target, source, wait_for=self.events, **options))

    @contextlib.contextmanager
    def mapped(self, start: Location, nbytes: int, *, writes: bool) -> Iterator[int]:
        """The host address of device memory, once earlier work on it is done."""
        cl = self._cl
        flags = cl.map_flags.WRITE if writes else cl.map_flags.READ
        if is_svm(start.memory):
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
