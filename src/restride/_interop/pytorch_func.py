"""The operators under `torch.func.grad`, `jvp` and their kin, which do not use an operator's own gradient.

They want an `autograd.Function`. This one follows the same rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from restride._base.errors import ArgumentError
from restride._interop import pytorch_schemas


def call_operator(name: str, *arguments: Any) -> Any:
    if _is_differentiated_by_func():
        return _call_function(name, arguments)
    return getattr(pytorch_schemas, name)(*arguments)


@torch.compiler.disable(reason="restride's operators cannot be compiled inside torch.func.grad or jvp")  # type: ignore[untyped-decorator]
def _call_function(name: str, arguments: Sequence[Any]) -> Any:
    tensors = {at: each for at, each in enumerate(arguments) if isinstance(each, torch.Tensor)}
    others = [None if at in tensors else each for at, each in enumerate(arguments)]
    return _Function.apply(*tensors.values(), _Others(name, others, list(tensors)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_differentiated_by_func() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return any(each.key().name in ("Grad", "Jvp") for each in transforms)


@dataclass(frozen=True)
class _Others:
    """The arguments that are no tensors, as one object, since torch.func would take a list apart."""

    operator: str
    arguments: Sequence[Any]
    holes: Sequence[int]

    @property
    def rules(self) -> Any:
        return pytorch_schemas.implementations()[self.operator]

    def filled(self, tensors: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.holes, tensors, strict=True))
        return [given.get(at, each) for at, each in enumerate(self.arguments)]


class _Function(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        *tensors, others = inputs
        return getattr(pytorch_schemas, others.operator)(*others.filled(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        *tensors, ctx.others = inputs
        ctx.set_materialize_grads(False)
        if any(ctx.needs_input_grad):
            ctx.others.rules.note(ctx, ctx.others.filled(tensors), output)
        else:
            ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        return ctx.others.rules.gradient(ctx, gradient)

    @staticmethod
    def jvp(ctx: Any, tangent: Any, *operands: Any) -> Any:
        if any(each is not None for each in operands):
            raise ArgumentError("mean or std has a tangent, but only x can be given one; detach them")
        return ctx.others.rules.tangent(tangent, *ctx.others.filled(ctx.saved_tensors))
