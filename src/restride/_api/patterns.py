"""`rearrange`."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from restride._api.functions import convert, has_small_jax_values, permute
from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._base.modules import loaded
from restride._format.patterns import read_pattern
from restride._interop.graph_breaks import outside_graph
from restride._plan import permutation, rearranging
from restride._runtime import tuned
from restride._runtime.arrays.tracking import is_compiling, is_lazy, is_traced_by_jax, is_tracked


def rearrange(x: Any, /, pattern: str, *, dtype: Any = None, out: Any = None, **lengths: int) -> Any:
    """Split, reorder and merge axes as an einops pattern says, in one pass.

    Args:
        x: Any array that `convert` takes, or a list of arrays that are alike, which then is the first axis.
        pattern: The axes of x and of the result, as in "b c (h p) (w q) -> b (h w) (p q c)".
        dtype: The result's dtype. By default that of `out` or x.
        out: Where to write the result. It is returned.
        **lengths: Those of the axes that x's shape does not show, as in p=16, q=16.

    Returns:
        `out`, or a new contiguous array of x's library. It is never a view of x.
    """
    key: Hashable = None
    if type(x) is np.ndarray:
        if hasattr(loaded, "torch") and is_compiling():
            return outside_graph(rearrange, x, pattern, dtype=dtype, out=out, **lengths)
    elif is_tracked(x) or not _is_tensor(x):
        return _rearrange_other(x, pattern, dtype, out, lengths)
    try:
        key = tuned.generation, pattern, x.shape, x.dtype, dtype, out is None
        if lengths:
            # 2.0 equals 2, but is refused.
            key = key, *lengths.items(), *map(type, lengths.values())
        shortcut = rearranging.shortcuts.get(key)
    except TypeError:
        key = shortcut = None
    if shortcut and (result := shortcut(x, out)) is not None:
        return result
    _check_is_text(pattern)
    return rearranging.rearrange(x, pattern, dtype, out, lengths, key)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(getattr(loaded, "torch", None), "Tensor", ()))


def _check_is_text(pattern: object) -> None:
    if not isinstance(pattern, str):
        raise ArgumentTypeError(
            f"pattern must be a string such as 'h w c -> c h w', not {type(pattern).__name__}"
        )


def _rearrange_other(x: Any, pattern: str, dtype: Any, out: Any, lengths: Mapping[str, Any]) -> Any:
    _check_is_text(pattern)
    arrays = x if isinstance(x, (list, tuple)) else [x]
    if not arrays:
        raise ArgumentError("x is an empty list, which has no shape or dtype; pass an array")
    if any(is_tracked(each) for each in arrays):
        from restride._interop import pytorch

        return pytorch.rearrange(x, pattern, dtype, out, lengths)
    if is_compiling():
        return outside_graph(rearrange, x, pattern, dtype=dtype, out=out, **lengths)
    if is_traced_by_jax(*arrays) or (out is None and has_small_jax_values(arrays[0])):
        return _in_graph(loaded.jax.numpy, x, pattern, dtype, out, lengths)
    if any(map(is_lazy, arrays)):
        return _in_graph(loaded.dask.array, x, pattern, dtype, out, lengths)
    return rearranging.rearrange(x, pattern, dtype, out, lengths, None)


def _in_graph(library: Any, x: Any, text: str, dtype: Any, out: Any, given: Mapping[str, Any]) -> Any:
    """The library splits and merges the dimensions, and only the permutation is ours."""
    if isinstance(x, (list, tuple)):
        rearranging.check_alike([(np.shape(each), getattr(each, "dtype", type(each))) for each in x])
        x = library.stack(x)
    if not all(isinstance(extent, numbers.Integral) for extent in x.shape):
        raise ArgumentError(f"x has shape {x.shape}, but rearrange takes no symbolic or unknown extents")
    pattern = read_pattern(text, x.ndim)
    lengths = pattern.lengths(
        x.shape, {axis: rearranging.read_length(axis, each) for axis, each in given.items()}
    )
    split, order = x.reshape(tuple(lengths.values())), tuple(pattern.order)
    if dtype is None or as_dtype(dtype) == as_dtype(x.dtype):
        moved = permute(split, order, out=out)
    else:
        rearranging.check_is_not_packed(as_dtype(x.dtype), as_dtype(dtype))
        moved = convert(split, *permutation(order, len(order)), dtype=dtype, out=out)
    return moved.reshape(tuple(pattern.result_shape(lengths)))
