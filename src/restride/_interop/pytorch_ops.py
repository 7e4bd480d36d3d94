"""What the operators `restride::convert` and `restride::permute` do, with their shapes and gradients.

A conversion is linear in x, so its gradient is the conversion the other way, with the same std and no mean.
Padding in x had no effect on the result, and so gets zeros.
"""

from __future__ import annotations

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
        x = ArrayType(ArraySpec.dense(self.x.shape, as_dtype(self.x.dtype)))
        return resolve(task.request({SRC: x, **operands.types()}, self.extents))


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
    return call.x.new_empty(dst.shape(sizes), dtype=dtype, device=_destination(call.x, call.device))


def _destination(x: Tensor, device: str | None) -> Any:
    wanted = None if device is None else read_device(device)
    if wanted is None or (wanted.kind == x.device.type and wanted.index is None):
        return x.device
    return torch.device("cpu") if wanted.kind == "cpu" else torch.device(wanted.kind, wanted.index or 0)


def _note_conversion(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    call = Call(*inputs)
    if any(each is not None and each.requires_grad for each in (call.mean, call.std)):
        raise ArgumentError("mean or std needs a gradient, but only x can be given one; detach them")
    if Format(call.src).quant or Format(call.dst).quant:
        raise no_gradient("through quantised codes")
    if not (output.is_floating_point() or output.is_complex()):
        raise no_gradient(f"into {output.dtype}")
    if call.saturate:
        raise no_gradient("through saturate=True")
    src, dst, sizes = call.resolve()
    if call.x.ndim > 1:
        # Such an x has any gaps in its strides, and its gradient needs none.
        src = replace(src, align={}, strides={}, preset=None)
    ctx.save_for_backward(call.std)
    ctx.shape, ctx.needs_contiguous = call.x.shape, output.ndim == 1 or dst.is_texture
    ctx.reverse = Call(
        None, str(dst), str(replace(src, fill=0)), None, "".join(sizes), list(sizes.values()), str(call.x.device),
        None, None, None, call.std_values, "nearest", False, call.tune,
    )  # fmt: skip


def _conversion_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradient = gradient.contiguous() if ctx.needs_contiguous else gradient
    result = convert(*ctx.reverse._replace(x=gradient, std=ctx.saved_tensors[0]))
    if len(ctx.shape) == 1:
        # A flat buffer may be longer than its format, or end right after its last element.
        result = torch.nn.functional.pad(result.reshape(-1), (0, ctx.shape[0] - result.numel()))
    return result.reshape(ctx.shape), *[None] * (len(Call._fields) - 1)


def permute_now(x: Tensor, axes: Sequence[int], device: Any, out: Any = None, stream: Any = None) -> Any:
    return _plan.convert(x, *_plan.permutation(tuple(axes), x.ndim), Options(x.dtype), out, device, stream)


def _permuted_shape(x: Tensor, axes: Sequence[int], device: str | None) -> Tensor:
    _plan.permutation(tuple(axes), x.ndim)
    return x.new_empty([x.shape[axis] for axis in axes], device=_destination(x, device))


def _note_permutation(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, axes, _ = inputs
    ctx.reverse = sorted(range(x.ndim), key=lambda index: axes[index] % x.ndim), str(x.device)


def _permutation_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return permute(gradient, *ctx.reverse), None, None


class Implementation(NamedTuple):
    run: Callable[..., Any]
    shape: Callable[..., Tensor]
    note: Callable[..., None]
    gradient: Callable[..., Any]


IMPLEMENTATIONS = {
    "convert": Implementation(_convert, _converted_shape, _note_conversion, _conversion_gradient),
    "permute": Implementation(permute_now, _permuted_shape, _note_permutation, _permutation_gradient),
}
