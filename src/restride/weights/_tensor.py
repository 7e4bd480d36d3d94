"""The little that schemes need of an array besides `convert`, for every library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from restride._api import permute
from restride._base.dtypes import DType
from restride._base.errors import ArgumentTypeError
from restride._describe.placement import ArraySpec
from restride._plan.operands import host_array
from restride._plan.routes.ordering import queue_for
from restride._runtime.arrays import library_of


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
        return Tensor(self.library.window(self.array, spec, offset))

    def on_host(self) -> NDArray[Any]:
        """Waits for the device."""
        here = Tensor(permute(self.array, range(len(self.shape)), device="cpu")) if self.device else self
        values: NDArray[Any] = host_array(here.view)
        return values
