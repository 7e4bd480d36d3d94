"""NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.placement import ArraySpec
from restride._runtime.arrays.view import Library, View
from restride._runtime.gpu import Queue
from restride._runtime.host import ALIGNED_FROM_BYTES, address_of, aligned_bytes

_MAX_RANK = 64 if int(np.__version__.partition(".")[0]) >= 2 else 32


def is_byte_swapped(dtype: np.dtype[Any]) -> bool:
    """A dtype that is not in our table keeps its byte order as part of its name."""
    return not dtype.isnative and as_dtype(dtype).numpy_dtype is None


class NumPy(Library):
    def view(self, array: NDArray[Any], stream: object) -> View:
        return View(array, self, (array.shape, array.strides, array.dtype), address_of(array))

    def spec(self, view: View) -> ArraySpec:
        array = view.array
        return ArraySpec(array.shape, array.strides, as_dtype(array.dtype), is_byte_swapped(array.dtype))

    def is_current(self, view: View) -> bool:
        array, _, signature, address, _ = view
        return (array.shape, array.strides, array.dtype) == signature and address_of(array) == address

    def check_writable(self, array: NDArray[Any]) -> None:
        if not array.flags.writeable:
            raise ArgumentError("out is read-only; pass a writable array")

    def check_holds(self, spec: ArraySpec) -> None:
        if len(spec.shape) > _MAX_RANK:
            raise ArgumentTypeError(
                f"NumPy has at most {_MAX_RANK} dimensions, not {len(spec.shape)}; pass a flat out"
            )

    def empty(self, spec: ArraySpec, queue: Queue | None, *, zeroed: bool) -> View:
        nbytes, dtype = spec.nbytes, spec.dtype.to_numpy()
        if nbytes < ALIGNED_FROM_BYTES and not zeroed:
            array = np.empty(spec.shape, dtype)
        else:
            array = np.ndarray(spec.shape, dtype, aligned_bytes(nbytes, zeroed=zeroed))
        return View(array, self, (), address_of(array))


def maker_of(spec: ArraySpec) -> Callable[[], Any]:
    """`empty`, with all that can be worked out beforehand."""
    if spec.nbytes < ALIGNED_FROM_BYTES:
        return partial(np.empty, spec.shape, spec.dtype.to_numpy())
    return lambda: LIBRARY.empty(spec, None, zeroed=False).array


LIBRARY = NumPy()
