"""Host memory."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._base.errors import OutOfMemoryError

LINE_BYTES = 64
ALIGNED_FROM_BYTES = 16 << 10
"""A result of this size starts on a line, whichever library's it is."""
DATA_FIELD = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address_of(array: NDArray[Any]) -> int:
    """`array.ctypes.data` in a tenth of the time: NumPy's ABI has it as the first field after the header."""
    return _pointer_at(id(array) + DATA_FIELD).value


def address_of_bytes(data: bytes) -> int:
    return address_of(np.frombuffer(data, np.uint8))


def aligned_bytes(count: int, *, zeroed: bool = False) -> NDArray[np.uint8]:
    """New memory that starts on a cache line, which NumPy's own arrays do not."""
    try:
        memory = (np.zeros if zeroed else np.empty)(count + LINE_BYTES, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"cannot allocate {count:,} bytes of host memory") from None
    start = -address_of(memory) % LINE_BYTES
    return memory[start : start + count]


class _ArrayInterface:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def array_at(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    typestr: str,
    owner: object = None,
    *,
    writable: bool = True,
) -> NDArray[Any]:
    """A NumPy array over memory that `owner` keeps alive. NumPy itself does not touch the memory."""
    # NumPy takes a null address for no memory at all, even where there are no elements.
    data = (address or LINE_BYTES, not writable)
    return np.asarray(
        _ArrayInterface(
            {"version": 3, "data": data, "shape": shape, "strides": strides, "typestr": typestr}, owner
        )
    )
