"""`DeviceArray`: CUDA memory for callers who have no GPU array library."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._codegen.lower import WORD_BYTES
from restride._describe.placement import ArraySpec
from restride._runtime.arrays import dlpack
from restride._runtime.arrays.view import Device, Library, View
from restride._runtime.cuda.device import Cuda, CudaQueue
from restride._runtime.cuda.memory import Allocation
from restride._runtime.gpu import Gpu, Queue

_NO_SYNCHRONISATION = -1


class DeviceArray:
    """A result on a CUDA device, which other libraries take through DLPack or `__cuda_array_interface__`.

    Results make these; there is no need to construct one. `restride.convert(a, ..., device="cpu")` reads one back.
    """

    def __init__(
        self,
        spec: ArraySpec,
        address: int,
        device: Cuda,
        stream: int | None,
        owner: object,
        *,
        is_writable: bool = True,
    ) -> None:
        self._spec, self._address, self._device, self._stream = spec, address, device, stream
        self._owner, self._is_writable = owner, is_writable

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._spec.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype.to_numpy()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    @property
    def device(self) -> str:
        return str(self._device)

    def synchronize(self) -> None:
        """Wait until all work queued on the array is done."""
        with self._device.queue(self._stream) as queue:
            queue.finish()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # Nothing tells us on which streams the taker will work.
        if isinstance(self._owner, Allocation):
            self._owner.has_unknown_users = True
        return {
            "version": 3,
            "shape": self.shape,
            # The interface has no names for bfloat16 and float8, so they go as bytes that nobody takes for numbers.
            "typestr": f"<V{self._spec.dtype.size}" if self._spec.dtype.needs_ml_dtypes else self.dtype.str,
            "data": (self._address, not self._is_writable),
            "strides": None if self._spec.is_dense else self.strides,
            "stream": self._stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(
                "a DeviceArray exports only its own memory; use restride.convert to copy or move it"
            )
        if stream != _NO_SYNCHRONISATION:
            with self._device.queue(stream) as queue:
                queue.wait_for(self._stream)
                if isinstance(self._owner, Allocation) and not queue.is_on(self._stream):
                    self._owner.has_unknown_users = True
        return dlpack.lend(self, self._spec, self._address, self.__dlpack_device__(), max_version)

    def __array__(self, *_: object, **__: object) -> Any:
        raise ArgumentTypeError(
            'a DeviceArray is not in host memory; restride.convert(..., device="cpu") reads it back'
        )

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self._spec.dtype}, device={self.device!r})"


class DeviceArrays(Library):
    def view(self, array: DeviceArray, stream: object) -> View:
        return View(array, self, (*array._spec, array._device, array._address % WORD_BYTES), array._address)

    def spec(self, view: View) -> ArraySpec:
        spec: ArraySpec = view.array._spec
        return spec

    def device(self, view: View, near: Device) -> Device:
        device: Cuda = view.array._device
        return device

    def check_writable(self, array: DeviceArray) -> None:
        if not array._is_writable:
            raise ArgumentError("out is read-only; pass a writable array")

    def has_arrays_on(self, device: Device) -> bool:
        return isinstance(device, Cuda)

    def empty(self, spec: ArraySpec, queue: Queue | None, *, zeroed: bool) -> View:
        assert isinstance(queue, CudaQueue)
        memory = queue.allocate(spec.nbytes)
        if zeroed:
            queue.clear(memory.address, spec.nbytes)
        return self.view(DeviceArray(spec, memory.address, queue.device, queue.stream, memory), None)

    def stream(self, view: View | None, device: Gpu) -> object:
        return view and view.array._stream

    def join(self, view: View, queue: Queue, *, is_callers_stream: bool, is_written: bool) -> None:
        assert isinstance(queue, CudaQueue)
        queue.interlock(view.array._stream)
        if not isinstance(view.array._owner, Allocation | None):
            queue.keep_alive(view.array)


LIBRARY = DeviceArrays()
