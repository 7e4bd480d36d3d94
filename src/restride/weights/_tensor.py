"""The little that schemes need of an array besides `convert`, for every library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._api import permute
from restride._arrays import library_of
from restride._arrays.cuda_arrays import DeviceArray
from restride._dtypes import DType
from restride._errors import ArgumentTypeError
from restride._operands import host_array
from restride._placement import ArraySpec
from restride._routes.ordering import queue_for


class Tensor:
    """An array of any library. One whose library restride only borrows from counts as what it was borrowed as."""

    def __init__(self, array: Any) -> None:
        if getattr(array, "requires_grad", False):
            array = array.detach()
        self.view = library_of(array).view(array, None)
        self.array, self.library = self.view.array, self.view.library
        self.spec, self.device = self.library.spec(self.view), self.library.device(self.view, None)
        self.shape, self.dtype = self.spec.shape, self.spec.dtype

    @classmethod
    def named(cls, name: str, array: Any) -> Tensor:
        try:
            return cls(array)
        except ArgumentTypeError as error:
            raise ArgumentTypeError(f"{name} cannot be read: {error}") from None

    def new(self, shape: Sequence[int], dtype: DType, *, zeroed: bool = False) -> Tensor:
        """An array of the same library, on the same device."""
        library, spec = self.library, ArraySpec.dense(shape, dtype)
        library.check_holds(spec)
        if self.device is None:
            return Tensor(library.finished(library.empty(spec, None, zeroed=zeroed)))
        with queue_for(self.device, None, [self.view], library) as queue:
            view = library.empty(spec, queue, zeroed=zeroed)
        return Tensor(library.finished(view))

    def dense(self, alignment: int = 1) -> Tensor:
        """The array itself, or a copy if it is strided, misaligned or in the other byte order."""
        if self.spec.is_dense and not self.spec.byte_swapped and self.view.address % alignment == 0:
            return self
        copy = self.new(self.shape, self.dtype)
        permute(self.array, range(len(self.shape)), out=copy.array)
        return copy

    def window(self, spec: ArraySpec, offset: int = 0) -> Tensor:
        """Some of a dense array's bytes, as another array."""
        array = self.array
        shape, strides, dtype, _ = spec
        if isinstance(array, np.ndarray):
            memory = np.asarray(array).reshape(-1).view(np.uint8)
            return Tensor(np.ndarray(shape, dtype.to_numpy(), memory, offset, strides))
        if isinstance(array, DeviceArray):
            return Tensor(
                DeviceArray(spec, array._address + offset, array._device, array._stream, array._owner)
            )
        return Tensor(_WINDOWS[type(self.library).__name__](array, spec, offset))

    def on_host(self) -> NDArray[Any]:
        """Waits for the device."""
        here = Tensor(permute(self.array, range(len(self.shape)), device="cpu")) if self.device else self
        values: NDArray[Any] = host_array(here.view)
        return values


def _torch_window(array: Any, spec: ArraySpec, offset: int) -> Any:
    import torch

    size, start = spec.dtype.size, array.storage_offset() * array.element_size() + offset
    window = torch.empty(0, dtype=getattr(torch, spec.dtype.name), device=array.device)
    return window.set_(
        array.untyped_storage(), start // size, spec.shape, [step // size for step in spec.strides]
    )


def _cupy_window(array: Any, spec: ArraySpec, offset: int) -> Any:
    import cupy

    return cupy.ndarray(spec.shape, spec.dtype.to_numpy(), array.data + offset, spec.strides)


def _opencl_window(array: Any, spec: ArraySpec, offset: int) -> Any:
    import pyopencl.array

    # With one list of events between them, work on either array waits for work on the other.
    return pyopencl.array.Array(
        array.queue or array.context, spec.shape, spec.dtype.to_numpy(),
        data=array.base_data, offset=array.offset + offset, strides=spec.strides, events=array.events,
    )  # fmt: skip


_WINDOWS = {"PyTorch": _torch_window, "CuPy": _cupy_window, "PyOpenCl": _opencl_window}
