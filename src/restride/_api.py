"""`convert`, `permute` and `plan`."""

from __future__ import annotations

import array
import operator
import string
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from restride._arrays import library_of
from restride._arrays.tracking import is_lazy, is_tracked
from restride._errors import ArgumentError, ArgumentTypeError
from restride._formats import Format
from restride._integrations.arguments import Options, snapshot
from restride._integrations.recipe import Recipe
from restride._notation import Layout, Piece
from restride._plan import Plan, view_of_out
from restride._planning import make_plan

Rounding = Literal["nearest", "toward_zero"]

_MAX_PLANS = 256
_MAX_KEYED_VALUES = 4096
_plans: dict[Hashable, Plan] = {}


def convert(
    x: Any,
    src: str | Format,
    dst: str | Format,
    *,
    dtype: Any = None,
    sizes: Mapping[str, int] | None = None,
    out: Any = None,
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
        out: Where to write the result. It is returned.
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
    if type(x) is not np.ndarray and (integration := _integration_for(x)):
        options = {
            "dtype": dtype, "sizes": sizes, "mean": mean, "std": std,
            "rounding": rounding, "saturate": saturate, "tune": tune,
        }  # fmt: skip
        return integration.convert(x, src, dst, options, out=out, device=device, stream=stream)
    library = library_of(x)
    stream_or_queue = _stream_or_queue(stream, device)
    source = library.view(x, stream_or_queue)
    target = None if out is None else view_of_out(out, stream_or_queue)
    try:
        key: Hashable = (
            library,
            source.signature,
            target and target.signature,
            src,
            dst,
            dtype,
            sizes and tuple(sizes.items()),
            device,
            _queue_only(stream),
            None if mean is None else _values_key(mean),
            None if std is None else _values_key(std),
            rounding,
            saturate,
            tune,
        )
        known = _plans.get(key)
    except (TypeError, AttributeError):
        key = known = None
    if known is None:
        known = make_plan(
            source, target, src, dst, dtype=dtype, sizes=sizes, device=device, stream=stream_or_queue,
            mean=mean, std=std, rounding=rounding, saturate=saturate, tune=tune, library=library,
        )  # fmt: skip
        _remember(key, known)
    return known._run(source, target, out, stream_or_queue)


def plan(
    x: Any,
    src: str | Format,
    dst: str | Format,
    *,
    dtype: Any = None,
    sizes: Mapping[str, int] | None = None,
    out: Any = None,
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
    library = library_of(x)
    stream = _stream_or_queue(stream, device)
    options = Options(
        dtype=dtype, sizes=sizes, mean=mean, std=std, rounding=rounding, saturate=saturate, tune=tune
    )
    made = make_plan(
        library.view(x, stream), None if out is None else view_of_out(out, stream), src, dst,
        device=device, stream=stream, library=library, **options,
    )  # fmt: skip
    made._recipe = Recipe(*snapshot(src, dst, options), has_out=out is not None)
    return made


def permute(x: Any, axes: Sequence[int], *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """A contiguous copy of `x.transpose(axes)`. The other arguments are those of `convert`."""
    try:
        order = tuple(map(operator.index, axes))
    except TypeError:
        raise ArgumentTypeError(f"axes must be a sequence of whole numbers, not {axes!r}") from None
    if type(x) is not np.ndarray and is_tracked(x):
        return _integration_for(x).permute(x, order, out=out, device=device, stream=stream)
    source = library_of(x).view(x, stream) if not hasattr(x, "ndim") else None
    rank = len(source.library.spec(source).shape) if source else x.ndim
    return convert(x, *permutation(order, rank), out=out, device=device, stream=stream)


@lru_cache(maxsize=256)
def permutation(order: tuple[int, ...], rank: int) -> tuple[Format, Format]:
    if sorted(axis + rank if axis < 0 else axis for axis in order) != list(range(rank)):
        raise ArgumentError(f"axes is {order}, but x has {rank} dimensions; name each of them once")
    pieces = [Piece(string.ascii_uppercase[axis % 26] + "'" * (axis // 26), None, 1) for axis in range(rank)]
    return Format._of(Layout(tuple(pieces))), Format._of(Layout(tuple(pieces[axis] for axis in order)))


def _integration_for(x: Any) -> Any:
    """The module that converts x within its library's graph, or None if x can simply be read."""
    if is_tracked(x):
        from restride._integrations import pytorch

        return pytorch
    if is_lazy(x):
        from restride._integrations import dask_arrays

        return dask_arrays
    return None


def _queue_only(stream: Any) -> Any:
    """An OpenCL queue brings its context, and so shapes a plan. A CUDA stream does not."""
    return stream if hasattr(stream, "flush") else None


def _stream_or_queue(stream: Any, device: Any) -> Any:
    return _queue_only(device) if stream is None and device is not None else stream


def _values_key(values: Any) -> Hashable:
    """Raises TypeError for values that cannot be part of a key, such as those on a device."""
    if isinstance(values, (int, float)):
        values = (values,)
    if isinstance(values, (list, tuple)):
        return array.array("d", values).tobytes()
    if isinstance(values, (np.ndarray, np.generic)) and values.size <= _MAX_KEYED_VALUES:
        return values.dtype, values.shape, values.tobytes()
    raise TypeError


def _remember(key: Hashable, made: Plan) -> None:
    if key is None or not made._is_reusable:
        return
    # Each call brings its own stream, which the cache must not keep alive.
    made._stream = None
    _plans[key] = made
    for oldest in list(_plans)[:-_MAX_PLANS]:
        _plans.pop(oldest, None)
