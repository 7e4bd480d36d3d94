"""What the operators `restride::convert` and `restride::permute` do: their shapes, gradients and vmap rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from restride import _plan
from restride._base.dtypes import as_dtype
from restride._base.errors import ArgumentError
from restride._describe.conversion import resolve
from restride._describe.nest import SRC
from restride._describe.placement import ArraySpec
from restride._format.formats import Format
from restride._format.storage import Sizes, Storage
from restride._interop.gradients import gradient_storage, obstacle_to_gradient
from restride._interop.pytorch_func import call_operator
from restride._interop.pytorch_schemas import convert, permute
from restride._plan import Options
from restride._runtime.arrays import ArrayType
from restride._runtime.devices import read_device


class Call(NamedTuple):
    """The arguments of `restride::convert`. Formats go as their text, and sizes as letters and numbers."""

    x: Tensor
    src: str
    dst: str
    dtype: str | None
    axes: str
    extents: Sequence[int]
    device: str | None
    mean: Tensor | None
    mean_values: Sequence[float] | None
    std: Tensor | None
    std_values: Sequence[float] | None
    rounding: Any
    saturate: bool
    tune: str
    depth: int = 0
    """How many dimensions vmap has put first."""

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes.upper(), self.extents, strict=True))

    def resolve(self) -> tuple[Storage, Storage, Sizes]:
        """Both formats with their dtypes, and all extents, which under torch.compile may be symbols."""
        normalises = any(
            each is not None for each in (self.mean, self.mean_values, self.std, self.std_values)
        )
        options = Options(self.dtype, dict.fromkeys(self.axes, 1), mean=0 if normalises else None)
        task, operands, _ = _plan.read_call(self.src, self.dst, options, None, has_out=False)
        x = ArrayType(ArraySpec.dense(self.x.shape[self.depth :], as_dtype(self.x.dtype)))
        return resolve(task.request({SRC: x, **operands.types()}, self.extents))

    def resolve_for_gradient(self) -> tuple[Storage, Storage, Sizes]:
        src, dst, sizes = self.resolve()
        if obstacle := obstacle_to_gradient(
            Format(self.src), Format(self.dst), dst.element, saturate=self.saturate
        ):
            raise no_gradient(obstacle)
        return src, dst, sizes


def no_gradient(reason: str) -> ArgumentError:
    return ArgumentError(
        f"x needs a gradient, which cannot be carried {reason}; pass x.detach(), or use torch.no_grad()"
    )


def _convert(*arguments: Any) -> Any:
    call = Call(*arguments)
    mean, std = _operand(call.mean, call.mean_values), _operand(call.std, call.std_values)
    options = Options(
        call.dtype, call.sizes, mean, std, call.rounding, call.saturate, call.tune, checks_units=True
    )
    if call.depth:
        return _plan.convert_vmapped(call.x, call.src, call.dst, options, call.depth, call.device)
    return _plan.convert(call.x, call.src, call.dst, options, device=call.device)


def _operand(tensor: Tensor | None, values: Sequence[float] | None) -> Any:
    """Numbers, unlike a tensor, are read only once."""
    if tensor is None:
        return values
    return tensor.tolist() if tensor.is_cpu and tensor.ndim < 2 else tensor


def _converted_shape(*arguments: Any) -> Tensor:
    call = Call(*arguments)
    _, dst, sizes = call.resolve()
    dtype = getattr(torch, dst.array_dtype.name)
    shape = (*call.x.shape[: call.depth], *dst.shape(sizes))
    return call.x.new_empty(shape, dtype=dtype, device=_destination(call.x, call.device))


def _destination(x: Tensor, device: str | None) -> Any:
    wanted = None if device is None else read_device(device)
    if wanted is None or (wanted.kind == x.device.type and wanted.index is None):
        return x.device
    return torch.device("cpu") if wanted.kind == "cpu" else torch.device(wanted.kind, wanted.index or 0)


def _note_conversion(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    call = Call(*inputs)
    if any(each is not None and each.requires_grad for each in (call.mean, call.std)):
        raise ArgumentError("mean or std needs a gradient, but only x can be given one; detach them")
    src, dst, sizes = call.resolve_for_gradient()
    ctx.save_for_backward(call.std)
    ctx.shape, ctx.needs_contiguous = call.x.shape, output.ndim - call.depth == 1 or dst.is_texture
    ctx.reverse = Call(
        None, str(dst), str(gradient_storage(src, call.x.ndim - call.depth)), None, "".join(sizes),
        list(sizes.values()), str(call.x.device), None, None, None, call.std_values, "nearest", False, call.tune,
        call.depth,
    )  # fmt: skip


def _conversion_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradient, depth = gradient.contiguous() if ctx.needs_contiguous else gradient, ctx.reverse.depth
    result = call_operator("convert", *ctx.reverse._replace(x=gradient, std=ctx.saved_tensors[0]))
    if len(ctx.shape) - depth == 1:
        # A flat buffer may be longer than its format, or end right after its last element.
        length = math.prod(result.shape[depth:])
        result = torch.nn.functional.pad(result.reshape(*ctx.shape[:-1], length), (0, ctx.shape[-1] - length))
    return _only_for_x(ctx, result.reshape(ctx.shape))


def _conversion_tangent(tangent: Tensor, *arguments: Any) -> Tensor:
    call = Call(*arguments)
    _, dst, _ = call.resolve_for_gradient()
    linear = call._replace(dst=str(replace(dst, fill=0)), mean=None, mean_values=None, rounding="nearest")
    return call_operator("convert", *linear._replace(x=tangent.contiguous()))


def _only_for_x(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """PyTorch leaves out last arguments that have their defaults, so the count varies."""
    return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


def _vmapped_conversion(info: Any, dimensions: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
    call = Call(*arguments)
    mapped = {
        name: tensor.movedim(dimension, 0)
        for name, tensor, dimension in zip(Call._fields, arguments, dimensions, strict=False)
        if isinstance(dimension, int)
    }
    if "x" in mapped and (mapped["x"].ndim - call.depth == 2 or Format(call.src).is_texture):
        # Flat buffers and packed texels must be contiguous, as they would be outside vmap.
        mapped["x"] = mapped["x"].contiguous()
    if mapped.keys() == {"x"}:
        return convert(*call._replace(x=mapped["x"], depth=call.depth + 1)), 0
    # Each item has a mean or a std of its own, and so a launch of its own.
    items = ({name: each[index] for name, each in mapped.items()} for index in range(info.batch_size))
    return torch.stack([convert(*call._replace(**item)) for item in items]), 0


def permute_now(
    x: Tensor, axes: Sequence[int], device: Any, dtype: Any = None, out: Any = None, stream: Any = None
) -> Any:
    src, dst = _plan.permutation(tuple(axes), x.ndim)
    return _plan.convert(x, src, dst, Options(dtype or x.dtype), out, device, stream)


def _permuted_shape(x: Tensor, axes: Sequence[int], device: str | None, dtype: str | None = None) -> Tensor:
    _plan.permutation(tuple(axes), x.ndim)
    wanted = getattr(torch, as_dtype(dtype).name) if dtype else x.dtype
    return x.new_empty([x.shape[axis] for axis in axes], dtype=wanted, device=_destination(x, device))


def _note_permutation(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, axes, *_ = inputs
    _checked_for_gradient(output)
    order = sorted(range(x.ndim), key=lambda index: axes[index] % x.ndim)
    ctx.reverse = order, str(x.device), None if output.dtype == x.dtype else as_dtype(x.dtype).name


def _permutation_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _only_for_x(ctx, call_operator("permute", gradient, *ctx.reverse))


def _permutation_tangent(tangent: Tensor, x: Tensor, *others: Any) -> Tensor:
    return _checked_for_gradient(call_operator("permute", tangent, *others))


def _checked_for_gradient(result: Tensor) -> Tensor:
    if not (result.is_floating_point() or result.is_complex()):
        raise no_gradient(f"into {as_dtype(result.dtype)}")
    return result


def _vmapped_permutation(
    info: Any, dimensions: Sequence[Any], x: Tensor, axes: Sequence[int], *others: Any
) -> tuple[Tensor, int]:
    _plan.permutation(tuple(axes), rank := x.ndim - 1)
    return permute(x.movedim(dimensions[0], 0), [0, *(axis % rank + 1 for axis in axes)], *others), 0


class Implementation(NamedTuple):
    run: Callable[..., Any]
    shape: Callable[..., Tensor]
    note: Callable[..., None]
    gradient: Callable[..., Any]
    tangent: Callable[..., Tensor]
    vmapped: Callable[..., tuple[Tensor, int]]


IMPLEMENTATIONS = {
    "convert": Implementation(
        _convert,
        _converted_shape,
        _note_conversion,
        _conversion_gradient,
        _conversion_tangent,
        _vmapped_conversion,
    ),
    "permute": Implementation(
        permute_now,
        _permuted_shape,
        _note_permutation,
        _permutation_gradient,
        _permutation_tangent,
        _vmapped_permutation,
    ),
}
