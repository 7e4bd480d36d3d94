"""Arrays whose library must be told of a conversion, since it records operations or runs them later.

torch.compile traces through these functions, so they use nothing that it cannot follow. A module that
another thread is still importing may lack its classes.
"""

from __future__ import annotations

from typing import Any

from restride._base.modules import loaded


def is_tracked(x: Any) -> bool:
    """Whether x is a tensor that PyTorch is differentiating or tracing."""
    torch = getattr(loaded, "torch", None)
    tensor_type: Any = getattr(torch, "Tensor", ())
    if torch is None or not isinstance(x, tensor_type):
        return False
    return bool(
        is_compiling() or (x.requires_grad and torch.is_grad_enabled()) or recorder(torch) or is_stand_in(x)
    )


def is_compiling() -> bool:
    """Whether torch.compile is following this code."""
    try:
        is_followed: bool = loaded.torch.compiler.is_dynamo_compiling()
    except AttributeError:
        return False
    return is_followed


def recorder(torch: Any) -> str | None:
    """What is watching this thread's operations on tensors, and would not see a kernel of ours."""
    state = torch._C
    if state._is_tracing():
        return "torch.jit.trace"
    if state._are_functorch_transforms_active():
        return "torch.func or torch.vmap"
    # Tracing before dispatch has a stack of its own, but also enters a function mode, which is quicker to ask about.
    if state._len_torch_dispatch_stack() or (
        state._is_torch_function_mode_enabled()
        and state._dispatch_tls_is_dispatch_key_included(state.DispatchKey.PreDispatch)
    ):
        return "a dispatch mode, as in make_fx and torch.export"
    return None


def is_watched(torch: Any) -> bool:
    """Whether there is a recorder, or tensors may carry tangents."""
    return bool(recorder(torch)) or torch.autograd.forward_ad._current_level >= 0


def is_stand_in(tensor: Any) -> bool:
    """Whether it is one of the tensors without data that torch.export passes through a model."""
    return bool(type(tensor).__module__.startswith("torch._subclasses"))


def is_lazy(x: Any) -> bool:
    """Whether x is a Dask array."""
    arrays = getattr(getattr(loaded, "dask", None), "array", None)
    return isinstance(x, getattr(arrays, "Array", ()))


def is_traced_by_jax(*values: Any) -> bool:
    """Whether any of them is a value of jit, vmap, grad or the like."""
    core = getattr(getattr(loaded, "jax", None), "core", None)
    tracer: Any = getattr(core, "Tracer", ())
    return any(isinstance(each, tracer) for each in values)
