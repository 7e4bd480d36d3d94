"""Calls on tensors that PyTorch is differentiating or tracing, turned into calls of restride's operators.

torch.compile traces through this module, so it keeps to plain Python and leaves parsing to the operators.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from restride import _plan
from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.nest import SRC
from restride._format.formats import Format, as_format, declared_quant, read_sizes
from restride._format.patterns import Pattern, read_pattern
from restride._format.quant import has_arrays
from restride._interop import pytorch_ops
from restride._interop.arguments import copied
from restride._interop.pytorch_func import call_operator
from restride._plan import Compiled, Options, rearranging
from restride._runtime.arrays import ArrayType
from restride._runtime.arrays.tracking import is_stand_in, recorder

_OUTSIDE_GRAPH = "restride's operators take no out, stream, OpenCL device, plan or Quant with arrays"


def convert(
    x: Any, src: str | Format, dst: str | Format, options: Options, out: Any, device: Any, stream: Any
) -> Any:
    if obstacle := _obstacle(out, device, stream) or _scales_obstacle(src, dst):
        return _outside_graph(obstacle, _plan.convert, x, src, dst, options, out, device, stream)
    sizes = options.sizes or {}
    if not (torch.compiler.is_dynamo_compiling() or is_stand_in(x)):
        # PyTorch's own complaints about an operator's arguments would name none of the caller's.
        src, dst, sizes = as_format(src), as_format(dst), read_sizes(options.sizes)
        _check_letters(sizes)
        if not recorder(torch):
            _check_numbers(options)
    return call_operator(
        "convert", x, str(src), str(dst), _dtype_name(options.dtype), "".join(sizes), list(sizes.values()),
        _name(device), *_tensor_or_numbers(options.mean), *_tensor_or_numbers(options.std),
        str(options.rounding), bool(options.saturate), str(options.tune),
    )  # fmt: skip


def permute(x: Any, axes: Sequence[int], out: Any, device: Any, stream: Any) -> Any:
    if obstacle := _obstacle(out, device, stream):
        return _outside_graph(obstacle, pytorch_ops.permute_now, x, axes, device, None, out, stream)
    return call_operator("permute", x, list(axes), _name(device))


def rearrange(x: Any, text: str, dtype: Any, out: Any, given: Mapping[str, Any]) -> Any:
    """To split x's dimensions and to merge the result's are views, so only the permutation needs an operator."""
    if isinstance(x, (list, tuple)):
        if not all(isinstance(each, torch.Tensor) for each in x):
            raise ArgumentTypeError(
                "PyTorch is tracking a tensor of this list, so all of them must be tensors"
            )
        rearranging.check_alike([(tuple(each.shape), each.dtype) for each in x])
        x = torch.stack(x)
    if obstacle := _obstacle(out, None, None):
        return _outside_graph(obstacle, rearranging.rearrange, x, text, dtype, out, given, None)
    pattern, name = Pattern(text, *_sides_of(text, x.ndim)), _dtype_name(dtype)
    if name is not None:
        _check_cast(str(x.dtype).removeprefix("torch."), name)
    # Under a tracer, a length that came from a shape may be a symbol or a tensor.
    known = {
        axis: each
        if isinstance(each, (torch.SymInt, torch.Tensor)) or (isinstance(each, int) and each >= 0)
        else rearranging.read_length(axis, each)
        for axis, each in given.items()
    }
    lengths = pattern.lengths(x.shape, known)
    moved = call_operator("permute", x.reshape(list(lengths.values())), pattern.order, None, name)
    return moved.reshape(pattern.result_shape(lengths))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _sides_of(text: str, rank: int) -> Any:
    return tuple(read_pattern(text, rank)[1:])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _check_cast(given: str, wanted: str) -> None:
    rearranging.check_is_not_packed(as_dtype(given), as_dtype(wanted))


def call_plan(
    plan: Compiled, x: Any, src: Format, dst: Format, options: Options, out: Any, stream: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling() or is_stand_in(x):
        return _outside_graph("through a plan", Compiled.__call__, plan, x, out, stream)
    if not recorder(torch):
        plan.check(SRC, plan.view(x.detach(), stream))
    options = options._replace(dtype=plan.conversion.dst.element.name, sizes=plan.conversion.sizes)
    return convert(x, src, dst, options, out, str(plan.device or "cpu"), stream)


def _check_numbers(options: Options) -> None:
    mean, std = map(_stacked, (options.mean, options.std))
    operands = _plan.Operands(None, None, mean, std, None, denormalises=False, is_tensor=True)
    for kind, view in zip(operands.kinds, operands.views.values(), strict=True):
        kind.spec(ArrayType(view.library.spec(view)))


def _obstacle(out: Any, device: Any, stream: Any) -> str | None:
    """What keeps a call from being an operator's."""
    if out is not None:
        return "into out"
    if stream is not None:
        return "with stream= (use `with torch.cuda.stream(...)`)"
    if device is not None and "opencl" in str(device).lower():
        return "to OpenCL, where PyTorch has no tensors"
    return None


def _scales_obstacle(*formats: str | Format) -> str | None:
    for fmt in formats:
        if isinstance(fmt, Format) and declared_quant(fmt) is not None and has_arrays(fmt.quant):
            return "through a Quant that has arrays"
    return None


@torch.compiler.disable(reason=_OUTSIDE_GRAPH)  # type: ignore[untyped-decorator]
def _outside_graph(obstacle: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """torch.compile ends its graph here. Other tracers cannot, and autograd must not."""
    x = next(each for each in arguments if isinstance(each, torch.Tensor))
    if x.requires_grad and torch.is_grad_enabled():
        raise pytorch_ops.no_gradient(obstacle)
    if is_stand_in(x) or recorder(torch):
        raise ArgumentError(f"PyTorch cannot trace a conversion {obstacle}")
    return function(*arguments)


@torch.compiler.disable(
    reason="restride has operators only for convert, permute and rearrange of tensors, without ids"
)  # type: ignore[untyped-decorator]
def call_outside_graph(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    return function(*arguments, **named)


def _check_letters(sizes: dict[str, int]) -> None:
    if any(len(axis) != 1 for axis in sizes):
        raise ArgumentError(f"sizes names {', '.join(sizes)}, but an axis is one letter")


def _name(device: Any) -> str | None:
    return None if device is None else str(device)


def _dtype_name(dtype: Any) -> str | None:
    if dtype is None or isinstance(dtype, str):
        return dtype
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else _other_dtype_name(dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _other_dtype_name(dtype: Any) -> str:
    return as_dtype(dtype).name


def _stacked(values: Any) -> Any:
    is_list = isinstance(values, (list, tuple)) and len(values) > 0
    return (
        torch.stack(values)
        if is_list and all(isinstance(each, torch.Tensor) and each.ndim == 0 for each in values)
        else values
    )


def _tensor_or_numbers(values: Any) -> tuple[Any, list[float] | None]:
    values = _stacked(values)
    if values is None or isinstance(values, torch.Tensor):
        return values, None
    if isinstance(values, (int, float)):
        return None, [float(values)]
    if isinstance(values, (list, tuple)) and all(isinstance(value, (int, float)) for value in values):
        return None, [float(value) for value in values]
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(values), None
    values = copied(values)
    if not isinstance(values, (np.ndarray, np.generic, numbers.Number)):
        return torch.from_dlpack(values), None
    return None, np.asarray(values, np.float64).ravel().tolist()
