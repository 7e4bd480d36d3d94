"""Arrays of any other library, through DLPack, `__cuda_array_interface__` or the buffer protocol."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentTypeError, DeviceError
from restride._describe.placement import ArraySpec
from restride._runtime.arrays import cuda_arrays, dlpack, numpy_arrays
from restride._runtime.arrays.cuda_arrays import DeviceArray
from restride._runtime.arrays.view import Device, Library, View
from restride._runtime.cuda.device import cuda_device, device_holding, stream_handle
from restride._runtime.host import array_at


class Foreign(Library):
    """Its views are those of a NumPy array or a `DeviceArray` over the same memory."""

    def view(self, array: Any, stream: object) -> View:
        if isinstance(array, DeviceArray):
            return cuda_arrays.LIBRARY.view(array, stream)
        if isinstance(array, np.generic):
            return numpy_arrays.LIBRARY.view(np.broadcast_to(array, ()), stream)
        if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
            return view_through_dlpack(array, stream)
        if interface := getattr(array, "__cuda_array_interface__", None):
            return cuda_arrays.LIBRARY.view(_from_cuda_interface(array, interface), stream)
        return numpy_arrays.LIBRARY.view(_from_host_buffer(array), stream)

    def has_arrays_on(self, device: Device) -> bool:
        return False


def view_through_dlpack(array: Any, stream: object) -> View:
    kind, index = array.__dlpack_device__()
    if kind in (dlpack.CPU, dlpack.CUDA_HOST):
        capsule, spec, address, is_writable = dlpack.borrow(array, None)
        raw = array_at(
            address, spec.shape, spec.strides, f"|V{spec.dtype.size}", capsule, writable=is_writable
        )
        return numpy_arrays.LIBRARY.view(raw.view(spec.dtype.to_numpy()), stream)
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise DeviceError(
            f"restride cannot reach DLPack device type {int(kind)}; move the array to the CPU or an NVIDIA GPU"
        )
    handle = stream_handle(stream)
    capsule, spec, address, is_writable = dlpack.borrow(array, handle)
    # DLPack gives all managed memory the index 0.
    device = device_holding(address) if kind == dlpack.CUDA_MANAGED else cuda_device(index)
    borrowed = DeviceArray(spec, address, device, handle, capsule, is_writable=is_writable)
    return cuda_arrays.LIBRARY.view(borrowed, stream)


def _from_cuda_interface(array: object, interface: dict[str, Any]) -> DeviceArray:
    try:
        spec = _spec_in(interface)
        address, is_read_only = interface["data"]
        if not address and spec.nbytes:
            raise ValueError("its data is null")
    except (KeyError, TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"cannot read the __cuda_array_interface__ of this {type(array).__name__}: {error!r}"
        ) from None
    device, stream = device_holding(address), interface.get("stream")
    return DeviceArray(spec, address or 0, device, stream, array, is_writable=not is_read_only)


def _spec_in(interface: dict[str, Any]) -> ArraySpec:
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    dtype, shape = np.dtype(interface["typestr"]), tuple(map(operator.index, interface["shape"]))
    spec = ArraySpec.dense(shape, as_dtype(dtype))
    strides = tuple(map(operator.index, interface.get("strides") or spec.strides))
    if len(strides) != len(shape) or min(shape, default=0) < 0:
        raise ValueError(f"it has shape {shape} and strides {strides}")
    return ArraySpec(shape, strides, spec.dtype, numpy_arrays.is_byte_swapped(dtype))


def _from_host_buffer(array: Any) -> Any:
    try:
        return np.asarray(array if hasattr(array, "__array_interface__") else memoryview(array))
    except BufferError as error:
        raise ArgumentTypeError(f"this {type(array).__name__} does not show its memory: {error}") from None
    except (TypeError, ValueError, NotImplementedError):
        raise ArgumentTypeError(
            f"expected an array, or an object with DLPack or the buffer protocol, not {type(array).__name__}"
        ) from None


LIBRARY = Foreign()
