"""Arrays of any other library, through DLPack, `__cuda_array_interface__` or the buffer protocol."""

from __future__ import annotations

from typing import Any

import numpy as np

from restride._arrays import cuda_arrays, dlpack, numpy_arrays
from restride._arrays.cuda_arrays import DeviceArray
from restride._arrays.view import Device, Library, View
from restride._dtypes import as_dtype
from restride._errors import ArgumentTypeError, DeviceError
from restride._placement import ArraySpec
from restride._runtime.cuda import cuda_device, device_holding, stream_handle
from restride._runtime.host import array_at


class Foreign(Library):
    """Its views are those of a NumPy array or a `DeviceArray` over the same memory."""

    def view(self, array: Any, stream: object) -> View:
        if isinstance(array, DeviceArray):
            return cuda_arrays.LIBRARY.view(array, stream)
        if hasattr(array, "__dlpack__") and not isinstance(array, np.generic):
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
    borrowed = DeviceArray(spec, address, cuda_device(index), handle, capsule, is_writable=is_writable)
    return cuda_arrays.LIBRARY.view(borrowed, stream)


def _from_cuda_interface(array: object, interface: dict[str, Any]) -> DeviceArray:
    if interface.get("mask") is not None:
        raise ArgumentTypeError("masked CUDA arrays are not supported")
    dtype = np.dtype(interface["typestr"])
    spec = ArraySpec.dense(interface["shape"], as_dtype(dtype))._replace(byte_swapped=not dtype.isnative)
    if interface.get("strides") is not None:
        spec = spec._replace(strides=tuple(interface["strides"]))
    address, is_read_only = interface["data"]
    return DeviceArray(
        spec,
        address or 0,
        device_holding(address),
        interface.get("stream"),
        array,
        is_writable=not is_read_only,
    )


def _from_host_buffer(array: Any) -> Any:
    if hasattr(array, "__array_interface__"):
        return np.asarray(array)
    try:
        return np.asarray(memoryview(array))
    except (TypeError, ValueError, NotImplementedError):
        raise ArgumentTypeError(
            f"expected an array, or an object with DLPack or the buffer protocol, not {type(array).__name__}"
        ) from None


LIBRARY = Foreign()
