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
from restride._runtime.host import address_of, aligned_bytes

_MAX_RANK = 64 if int(np.__version__.partition(".")[0]) >= 2 else 32
_WORTH_ALIGNING = 16 << 10


def is_byte_swapped(dtype: np.dtype[Any]) -> bool:
    """A dtype that is not in our table keeps its byte order as part of its name."""
    return not dtype.isnative and as_dtype(dtype).numpy_dtype is None


class NumPy(Library):
    def view(self, array: NDArray[Any], stream: object) -> View:
        return View(array, self, (array.shape, array.strides, array.dtype), address_of(array))

    def spec(self, view: View) -> ArraySpec:
        array = view.array
        return ArraySpec(array.shape, array.strides, as_dtype(array.dtype), is_byte_swapped(array.dtype))

    def check_writable(self, array: NDArray[Any]) -> None:
        if not array.flags.writeable:
            raise ArgumentError("out is read-only; pass a writable array")

    def check_holds(self, spec: ArraySpec) -> None:
        if len(spec.shape) > _MAX_RANK:
            raise ArgumentTypeError(
                f"NumPy has at most {_MAX_RANK} dimensions, not {len(spec.shape)}; pass a flat out"
            )

    def empty(self, spec: ArraySpec, queue: Queue | None, *, zeroed: bool) -> View:
        if spec.nbytes < _WORTH_ALIGNING and not zeroed:
            array = np.empty(spec.shape, spec.dtype.to_numpy())
        else:
            array = aligned_bytes(spec.nbytes, zeroed=zeroed).view(spec.dtype.to_numpy()).reshape(spec.shape)
        return View(array, self, None, address_of(array))

    def window(self, array: NDArray[Any], spec: ArraySpec, offset: int) -> NDArray[Any]:
        memory = np.asarray(array).reshape(-1).view(np.uint8)
        return np.ndarray(spec.shape, spec.dtype.to_numpy(), memory, offset, spec.strides)


def maker_of(spec: ArraySpec) -> Callable[[], Any]:
    """`empty`, with all that can be worked out beforehand."""
    if spec.nbytes < _WORTH_ALIGNING:
        return partial(np.empty, spec.shape, spec.dtype.to_numpy())
    return lambda: LIBRARY.empty(spec, None, zeroed=False).array


LIBRARY = NumPy()
