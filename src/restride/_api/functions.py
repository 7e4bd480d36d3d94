"""`convert`, `permute` and `plan`."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from restride import _plan
from restride._api.indexed import convert_indexed
from restride._api.plans import Plan
from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentTypeError
from restride._base.modules import loaded
from restride._describe.nest import DST, SRC
from restride._format.formats import Format, as_format
from restride._interop import jax_integration
from restride._interop.arguments import operands_of, snapshot
from restride._interop.graph_breaks import ends_graph, outside_graph
from restride._plan import Compiled, Indexes, Options, convert_numpy, permutation, stream_or_queue
from restride._runtime.arrays import library_of
from restride._runtime.arrays.tracking import is_compiling, is_lazy, is_traced_by_jax, is_tracked

Rounding = Literal["nearest", "toward_zero"]
_SMALL_TYPES = {"int4": "int8", "uint4": "int8", "int2": "int8", "uint2": "int8", "float4_e2m1fn": "float16"}
"""Each with a type that DLPack has, and that holds all its values."""


def convert(
    x: Any,
    src: str | Format,
    dst: str | Format,
    *,
    dtype: Any = None,
    sizes: Mapping[str, int] | None = None,
    index: Mapping[str, Any] | None = None,
    out: Any = None,
    out_index: Mapping[str, Any] | None = None,
    device: Any = None,
    stream: Any = None,
    mean: Any = None,
    std: Any = None,
    rounding: Rounding = "nearest",
    saturate: bool = False,
    tune: str = "none",
) -> Any:
    """Convert a tensor from one format to another, in one pass.

    Args:
        x: A NumPy, PyTorch, CuPy, JAX or pyopencl array, or anything with DLPack,
            `__cuda_array_interface__` or the buffer protocol. Any strides will do. A tensor's gradient
            is carried, and a Dask array gives a lazy Dask array.
        src: The order of x's indices: a layout string, a preset's name or a `Format`.
        dst: The format of the result.
        dtype: The result's dtype. By default that of `dst`, `out` or x; float32 with `mean` or `std`.
        sizes: The logical extents that the arrays do not show, such as those of blocked axes.
        index: For some logical axes, the positions of x to read, as in `{"B": ids}`.
        out: Where to write the result. It is returned.
        out_index: Likewise, the positions of `out` to write. The others are left alone, and -1 is skipped.
        device: Where the result is to live: "cpu", "cuda[:n]", "opencl[:n]" or a pyopencl queue.
        stream: The CUDA stream or OpenCL queue for the work. By default the array library's current one.
        mean: Subtracted from each value; one number, or one for each index of C.
        std: Divides what is left; one number, or one for each index of C.
        rounding: "nearest", with ties to even, or "toward_zero".
        saturate: Whether overflow to a float type gives its largest finite value.
        tune: How hard to search for a faster schedule.

    Returns:
        `out`, or a new array of x's library if that has arrays on the device.
    """
    options = (dtype, sizes, mean, std, rounding, saturate, tune, True)
    if index is not None or out_index is not None:
        return convert_indexed(x, src, dst, Options(*options), Indexes(index, out_index), out, device, stream)
    # The first test only spares the usual call the time of the second.
    if hasattr(loaded, "torch") and is_compiling() and not is_tracked(x):
        return outside_graph(_convert_untracked, x, src, dst, Options(*options), out, device, stream)
    if type(x) is np.ndarray and stream is device is None:
        return convert_numpy(x, src, dst, options, out)
    if _is_jax_array(x) and is_traced_by_jax(x, *operands_of(src, dst, Options(*options))):
        return jax_integration().convert(x, src, dst, Options(*options), out, device, stream)
    return (_integration_for(x) or _plan).convert(x, src, dst, Options(*options), out, device, stream)


def _convert_untracked(x: Any, *arguments: Any) -> Any:
    return (_integration_for(x) or _plan).convert(x, *arguments)


@ends_graph
def plan(
    x: Any,
    src: str | Format,
    dst: str | Format,
    *,
    dtype: Any = None,
    sizes: Mapping[str, int] | None = None,
    index: Mapping[str, Any] | None = None,
    out: Any = None,
    out_index: Mapping[str, Any] | None = None,
    device: Any = None,
    stream: Any = None,
    mean: Any = None,
    std: Any = None,
    rounding: Rounding = "nearest",
    saturate: bool = False,
    tune: str = "none",
) -> Plan:
    """Compile what `convert` would do with the same arguments, and move nothing."""
    x = x.detach() if is_tracked(x) else x
    options = Options(dtype, sizes, mean, std, rounding, saturate, tune, checks_units=True)
    compiled = Compiled.for_arrays(x, src, dst, options, out, device, stream, Indexes(index, out_index))
    src_copy, dst_copy, options = snapshot(src, dst, options)
    # Scales that ids reach belong to a cache, which is written between the plan's calls.
    src = as_format(src) if compiled.operands.is_indexed(SRC) else src_copy
    dst = as_format(dst) if compiled.operands.is_indexed(DST) else dst_copy
    return Plan(compiled, src, dst, options)


def permute(x: Any, axes: Sequence[int], *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """A contiguous copy of `x.transpose(axes)`, in x's dtype. The other arguments are those of `convert`."""
    try:
        order = tuple(map(operator.index, axes))
    except TypeError:
        raise ArgumentTypeError(f"axes must be a sequence of whole numbers, not {axes!r}") from None
    if type(x) is not np.ndarray and is_tracked(x):
        return _integration_for(x).permute(x, order, out, device, stream)
    if hasattr(loaded, "torch") and is_compiling():
        return outside_graph(permute, x, order, out=out, device=device, stream=stream)
    if out is None and _has_small_values_in_bytes(x):
        moved = permute(x.view(np.uint8), order, device=device, stream=stream)
        return moved.view(x.dtype) if isinstance(moved, np.ndarray) or is_lazy(moved) else moved
    if out is None and has_small_jax_values(x):
        moved = permute(x.astype(_SMALL_TYPES[x.dtype.name]), order, device=device, stream=stream)
        return moved.astype(x.dtype) if _is_jax_array(moved) else moved
    if (
        type(x) is np.ndarray
        or is_lazy(x)
        or is_traced_by_jax(x)
        or (out is None and isinstance(getattr(x, "ndim", None), int))
    ):
        rank, dtype = x.ndim, None if out is None else x.dtype
    else:
        source = library_of(x).view(x, stream_or_queue(stream, device))
        spec = source.library.spec(source)
        rank, dtype = len(spec.shape), spec.dtype
    return convert(x, *permutation(order, rank), dtype=dtype, out=out, device=device, stream=stream)


def _has_small_values_in_bytes(x: Any) -> bool:
    """Whether x has one of ml_dtypes' 4- and 2-bit types, which `convert` would pack."""
    return (isinstance(x, np.ndarray) or is_lazy(x)) and x.dtype.kind == "V" and as_dtype(x.dtype).bits < 8


def has_small_jax_values(x: Any) -> bool:
    return _is_jax_array(x) and x.dtype.name in _SMALL_TYPES


def _is_jax_array(x: Any) -> bool:
    return type(x) is not np.ndarray and isinstance(x, getattr(getattr(loaded, "jax", None), "Array", ()))


def _integration_for(x: Any) -> Any:
    """The module that converts x within its library's graph, or None if x can simply be read."""
    if is_tracked(x):
        from restride._interop import pytorch

        return pytorch
    if is_lazy(x):
        from restride._interop import dask_arrays

        return dask_arrays
    return None
