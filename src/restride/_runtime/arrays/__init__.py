"""Other libraries' arrays, read in place. A library is touched only once the caller has imported it."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from restride._base.errors import ArgumentTypeError
from restride._base.setting_up import imported
from restride._runtime.arrays.view import ArrayType, Device, Library, View, line_offset

__all__ = ["ArrayType", "Device", "Library", "View", "default_library", "library_of", "line_offset"]

_BY_PACKAGE = {
    "numpy": "numpy_arrays",
    "torch": "torch_arrays",
    "cupy": "cupy_arrays",
    "jax": "jax_arrays",
    "jaxlib": "jax_arrays",
    "pyopencl": "opencl_arrays",
}
_ARRAY_TYPES = {"ndarray", "Tensor", "Array", "ArrayImpl", "Tracer", "MemoryObjectHolder", "SVMPointer"}
_REFUSED = {
    ("numpy", "MaskedArray"): "a masked array would lose its mask; pass its filled() or its data",
    ("dask", "Array"): "a Dask array can only be the x of convert, permute or rearrange; compute it first",
    ("torch", "Proxy"): "torch.fx.symbolic_trace cannot record this call; use torch.export or make_fx",
}


def library_of(array: object) -> Library:
    found = _library_of_type(type(array))  # type: ignore[arg-type]
    return found(array) if callable(found) else found


@lru_cache(maxsize=64)
def _library_of_type(array_type: type) -> Library | Callable[[object], Library]:
    """Or a function of the array, where its type does not say all."""
    for base in array_type.__mro__:
        package = base.__module__.partition(".")[0]
        if problem := _REFUSED.get((package, base.__name__)):
            raise ArgumentTypeError(problem)
        module = _BY_PACKAGE.get(package)
        if module and base.__name__ in _ARRAY_TYPES:
            found: Library | Callable[[object], Library] = getattr(
                imported(f"{__name__}.{module}"), "library_for", None
            ) or _load(module)
            return found
    return _load("foreign_arrays")


def default_library(device: Device) -> Library:
    """For a result where the source's library has no arrays."""
    return _load("numpy_arrays" if device is None else f"{device.kind}_arrays")


def _load(module: str) -> Library:
    library: Library = imported(f"{__name__}.{module}").LIBRARY
    return library
