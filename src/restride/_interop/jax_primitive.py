"""Calls on values that JAX is tracing, turned into one primitive with a rule for each transformation."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError, DeviceError
from restride._describe.placement import ArraySpec
from restride._format.formats import Format, as_format, format_of, storage_of
from restride._interop.arguments import Hole, snapshot, with_operands
from restride._interop.gradients import gradient_storage, obstacle_to_gradient
from restride._interop.xla import XlaCall, custom_call
from restride._plan import Options
from restride._runtime.arrays.jax_arrays import LIBRARY

_primitive = Primitive("restride_convert")


def convert(
    x: Any, src: str | Format, dst: str | Format, options: Options, out: Any, device: Any, stream: Any
) -> Any:
    for name, given in {"out": out, "device": device, "stream": stream}.items():
        if given is not None:
            raise ArgumentError(f"under JAX's transformations, JAX places the result; leave out {name}")
    arrays = []

    def taken_out(operand: Any) -> Any:
        if isinstance(operand, (list, tuple)) and any(isinstance(each, jax.Array) for each in operand):
            operand = jax.numpy.asarray(operand)
        if not isinstance(operand, jax.Array):
            return operand
        arrays.append(operand)
        return Hole(_spec_of(operand))

    arguments = snapshot(*with_operands(as_format(src), as_format(dst), options, taken_out))
    return _bind(x, *arrays, call=XlaCall(_spec_of(x), *arguments))


def _spec_of(array: Any) -> ArraySpec:
    if not all(isinstance(extent, int) for extent in array.shape):
        raise ArgumentError(f"JAX's symbolic shapes are not supported, but an array has shape {array.shape}")
    if (dtype := as_dtype(array.dtype)).bits < 8:
        wider = "int8" if dtype.is_integer else "float16"
        raise ArgumentTypeError(f"JAX cannot lend {dtype} under a transformation; pass its astype({wider!r})")
    return ArraySpec.dense(array.shape, dtype)


def _bind(x: Any, *operands: Any, call: XlaCall) -> Any:
    LIBRARY.check_holds(call.result)
    return _primitive.bind(x, *operands, call=call)


_compiled = jax.jit(_primitive.bind, static_argnames="call")


@_primitive.def_impl  # type: ignore[untyped-decorator]
def _run(*arrays: Any, call: XlaCall) -> Any:
    with jax.disable_jit(False):
        return _compiled(*arrays, call=call)


@_primitive.def_abstract_eval  # type: ignore[untyped-decorator]
def _result_type(x: Any, *operands: Any, call: XlaCall) -> Any:
    if any(axis is not None for each in (x, *operands) for axis in each.sharding.spec):
        raise ArgumentError("an array is sharded over an explicit mesh axis; convert inside jax.shard_map")
    if any(_varying_axes(each) - _varying_axes(x) for each in operands):
        raise ArgumentError("in this shard_map an operand varies where x does not; use jax.lax.pcast on x")
    shape, _, dtype, _ = call.result
    sharding = x.sharding.update(spec=jax.sharding.PartitionSpec(*[None] * len(shape)))
    return x.update(shape=shape, dtype=dtype.to_numpy(), weak_type=False, sharding=sharding)


def _varying_axes(type_: Any) -> Any:
    return type_.mat.varying if hasattr(type_, "mat") else type_.vma


def _batched(arrays: Any, dimensions: Any, *, call: XlaCall) -> tuple[Any, int]:
    mapped = {
        index: jax.numpy.moveaxis(array, dimension, 0)
        for index, (array, dimension) in enumerate(zip(arrays, dimensions, strict=True))
        if dimension is not None
    }
    if mapped.keys() == {0}:
        x = mapped[0]
        return _bind(x, *arrays[1:], call=replace(call, x=_spec_of(x), depth=call.depth + 1)), 0
    # Each item has a mean, a std or scales of its own, and so a launch of its own.
    return jax.lax.map(lambda item: _bind(*(dict(enumerate(arrays)) | item).values(), call=call), mapped), 0


def _tangent(arrays: Any, tangents: Any, *, call: XlaCall) -> tuple[Any, Any]:
    result = _bind(*arrays, call=call)
    moves = [type(each) is not ad.Zero and each.dtype != jax.dtypes.float0 for each in tangents]
    if any(moves[1:]):
        raise ArgumentError(
            "a mean, a std or a scale needs a gradient, but only x can be given one; "
            "pass it through jax.lax.stop_gradient"
        )
    element, options = call.conversion.dst.element, call.options
    if obstacle := obstacle_to_gradient(call.src, call.dst, element, saturate=options.saturate):
        raise ArgumentError(
            f"x needs a gradient, which cannot be carried {obstacle}; pass jax.lax.stop_gradient(x)"
        )
    if not moves[0]:
        return result, jax.numpy.zeros_like(result)
    linear = replace(
        call,
        dst=format_of(replace(storage_of(call.dst), fill=0)),
        options=options._replace(dtype=element, mean=None, rounding="nearest"),
    )
    std = arrays[-1:] if isinstance(options.std, Hole) else ()
    return result, _bind(tangents[0], *std, call=linear)


def _gradient(cotangent: Any, x: Any, *std: Any, call: XlaCall) -> list[Any]:
    """Of a call that `_tangent` has made, or that `jax.linear_transpose` takes to be linear."""
    if call.options.mean is not None or call.src.quant or call.dst.quant or not ad.is_undefined_primal(x):
        raise ArgumentError("a conversion is linear only in x, and only with no mean or quant; use jax.vjp")
    if type(cotangent) is ad.Zero:
        return [None] * (1 + len(std))
    conversion, shape = call.conversion, call.x.shape
    rank = len(shape) - call.depth
    src, dst = format_of(conversion.dst), format_of(gradient_storage(conversion.src, rank))
    options = call.options._replace(dtype=None, sizes=conversion.sizes)
    result = _bind(cotangent, *std, call=XlaCall(call.result, src, dst, options, call.depth))
    if rank == 1:
        # A flat buffer may be longer than its format, or end right after its last element.
        length = math.prod(result.shape[call.depth :])
        sides = [(0, 0, 0)] * call.depth + [(0, shape[-1] - length, 0)]
        result = jax.lax.pad(result.reshape(*shape[:-1], length), result.dtype.type(0), sides)
    return [result.reshape(shape), *[None] * len(std)]


def _refuse_platform(context: Any, *arrays: Any, call: XlaCall) -> Any:
    platforms = ", ".join(context.module_context.platforms)
    raise DeviceError(f"restride has kernels for JAX on the CPU and on CUDA, but not on {platforms}")


batching.primitive_batchers[_primitive] = _batched
ad.primitive_jvps[_primitive] = _tangent
ad.primitive_transposes[_primitive] = _gradient
mlir.register_lowering(_primitive, _refuse_platform)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_primitive, partial(custom_call, _platform), platform=_platform)
