"""JAX arrays, which come and go through DLPack."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.dlpack
import numpy as np

from restride._base.dtypes import DTYPES
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.placement import ArraySpec
from restride._runtime.arrays import cuda_arrays, dlpack, numpy_arrays
from restride._runtime.arrays.foreign_arrays import view_through_dlpack
from restride._runtime.arrays.view import Device, Library, View
from restride._runtime.gpu import Queue
from restride._runtime.host import address_of, aligned_bytes


class _HostResult(NamedTuple):
    memory: Any
    spec: ArraySpec

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: object) -> object:
        return dlpack.lend(
            self.memory, self.spec, address_of(self.memory), self.__dlpack_device__(), max_version
        )


_SMALL_TYPES = frozenset(dtype.to_numpy() for dtype in DTYPES.values() if dtype.bits < 8)
"""DLPack has no types for these."""


class Jax(Library):
    """JAX may count the host as several devices, which DLPack cannot tell apart. Each has one of these."""

    def __init__(self, host_id: int) -> None:
        self._host_id = host_id

    def __reduce__(self) -> Any:
        return _library_on, (self._host_id,)

    def view(self, array: Any, stream: object) -> View:
        if isinstance(array, jax.core.Tracer):
            raise ArgumentTypeError(
                "a traced JAX value has no memory yet, and only convert, permute and rearrange of a JAX array "
                "take one; make this call outside jit"
            )
        if array.is_deleted():
            raise ArgumentError("this JAX array has been deleted or donated")
        if len(array.devices()) > 1:
            raise ArgumentError("this JAX array is spread over several devices; convert each of its shards")
        if array.dtype not in _SMALL_TYPES:
            return view_through_dlpack(array, stream)
        if array.device.platform != "cpu":
            wider = "int8" if "int" in array.dtype.name else "float16"
            raise ArgumentTypeError(f"JAX cannot lend {array.dtype} on a GPU; pass its astype({wider!r})")
        return numpy_arrays.LIBRARY.view(np.asarray(array), stream)

    def check_writable(self, array: Any) -> None:
        raise ArgumentError("out is a JAX array, and those are read-only; leave out out")

    def has_arrays_on(self, device: Device) -> bool:
        return device is None or (device.kind == "cuda" and jax.default_backend() == "gpu")

    def check_holds(self, spec: ArraySpec) -> None:
        narrowed = jax.dtypes.canonicalize_dtype(spec.dtype.to_numpy())
        if narrowed != spec.dtype.to_numpy():
            raise ArgumentTypeError(
                f"JAX would narrow a result of {spec.dtype} to {narrowed}; set jax_enable_x64"
            )

    def empty(self, spec: ArraySpec, queue: Queue | None, *, zeroed: bool) -> View:
        # The setting for 64-bit types may have changed since planning.
        self.check_holds(spec)
        if queue is not None:
            return cuda_arrays.LIBRARY.empty(spec, queue, zeroed=zeroed)
        # JAX copies host memory that does not start on a cache line.
        memory = aligned_bytes(spec.nbytes, zeroed=zeroed)
        return View(_HostResult(memory, spec), self, (), address_of(memory))

    def finished(self, view: View) -> Any:
        result = jax.dlpack.from_dlpack(view.array)
        if not (self._host_id and isinstance(view.array, _HostResult)):
            return result
        return jax.device_put(result, next(each for each in jax.devices("cpu") if each.id == self._host_id))


@cache
def _library_on(host_id: int) -> Jax:
    return Jax(host_id)


LIBRARY = _library_on(0)


def library_for(array: Any) -> Library:
    """The one whose results on the host lie where the array does."""
    if isinstance(array, jax.core.Tracer) or array.is_deleted():
        return LIBRARY
    device = next(iter(array.devices()))
    return _library_on(device.id if device.platform == "cpu" else 0)
