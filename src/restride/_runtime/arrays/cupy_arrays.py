"""CuPy arrays."""

from __future__ import annotations

from typing import Any

import cupy

from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentTypeError, OutOfMemoryError
from restride._codegen.lower import WORD_BYTES
from restride._describe.placement import ArraySpec
from restride._runtime.arrays.view import Device, Library, View
from restride._runtime.cuda.device import CudaQueue, cuda_device
from restride._runtime.gpu import Gpu, Queue


class CuPy(Library):
    def view(self, array: Any, stream: object) -> View:
        memory = array.data
        signature = array.shape, array.strides, array.dtype, memory.device_id, memory.ptr % WORD_BYTES
        return View(array, self, signature, memory.ptr)

    def spec(self, view: View) -> ArraySpec:
        return ArraySpec(view.array.shape, view.array.strides, as_dtype(view.array.dtype))

    def device(self, view: View, near: Device) -> Device:
        return cuda_device(view.array.device.id)

    def has_arrays_on(self, device: Device) -> bool:
        return device is not None and device.kind == "cuda"

    def check_holds(self, spec: ArraySpec) -> None:
        try:
            cupy.empty(0, spec.dtype.to_numpy())
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"CuPy {cupy.__version__} has no {spec.dtype}; pass unsigned integers of its width as out"
            ) from None

    def empty(self, spec: ArraySpec, queue: Queue | None, *, zeroed: bool) -> View:
        assert isinstance(queue, CudaQueue)
        # CuPy's pool orders memory on the current stream, so ours waits for that one.
        try:
            with cupy.cuda.Device(queue.device.index):
                array = cupy.empty(spec.shape, spec.dtype.to_numpy())
        except MemoryError as error:
            raise OutOfMemoryError(f"cannot allocate {spec.nbytes:,} bytes on {queue.device}") from error
        view = self.view(array, None)
        queue.wait_for(self.stream(view, queue.device))
        if zeroed:
            queue.clear(view.address, spec.nbytes)
        self.join(view, queue, is_callers_stream=True, is_written=True)
        return view

    def stream(self, view: View | None, device: Gpu) -> int:
        return int(cupy.cuda.get_current_stream(device.index).ptr)

    def join(self, view: View, queue: Queue, *, is_callers_stream: bool, is_written: bool) -> None:
        assert isinstance(queue, CudaQueue)
        current = self.stream(view, queue.device)
        if queue.is_on(current):
            queue.in_order.add(self)
        elif is_callers_stream:
            queue.keep_alive(view.array)
        else:
            queue.interlock(current)


LIBRARY = CuPy()
