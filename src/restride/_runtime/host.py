"""Host memory."""

from __future__ import annotations

import ctypes
from collections import deque
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from restride._base.errors import OutOfMemoryError

LINE_BYTES = 64
ALIGNED_FROM_BYTES = 16 << 10
"""A result of this size starts on a line, whichever library's it is."""
_REUSED_BYTES = range(16 << 20, (256 << 20) + 1)
"""The system zeroes new pages, which takes as long as a copy into them. Smaller blocks `malloc` reuses itself."""
DATA_FIELD = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address_of(array: NDArray[Any]) -> int:
    """`array.ctypes.data` in a tenth of the time: NumPy's ABI has it as the first field after the header."""
    return _pointer_at(id(array) + DATA_FIELD).value


def address_of_bytes(data: bytes) -> int:
    return address_of(np.frombuffer(data, np.uint8))


def address_of_function(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def aligned_bytes(count: int, *, zeroed: bool = False) -> NDArray[np.uint8]:
    """New memory that starts on a cache line, which NumPy's own arrays do not."""
    if count < _REUSED_BYTES.start:
        return fresh_bytes(count, zeroed=zeroed)
    # A spare block that does not serve goes first, so that it never adds to the peak.
    with suppress(IndexError):
        spare = _Loan.spare.pop()
        if not zeroed and count <= len(spare) <= count + count // 8:
            return np.asarray(_Loan(spare, count))
        del spare
    memory = fresh_bytes(count, zeroed=zeroed)
    return np.asarray(_Loan(memory, count)) if count in _REUSED_BYTES else memory


class _Loan:
    """The base of a large array. Once no view of that is left, its memory becomes the one spare block."""

    spare: ClassVar[deque[NDArray[np.uint8]]] = deque(maxlen=1)

    def __init__(self, memory: NDArray[np.uint8], count: int) -> None:
        self._memory, self.__array_interface__ = memory, memory[:count].__array_interface__

    def __del__(self) -> None:
        self.spare.append(self._memory)


def fresh_bytes(count: int, *, zeroed: bool = False) -> NDArray[np.uint8]:
    """The same, but it leaves the spare block alone. A temporary would throw away the one that its result is to get."""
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
