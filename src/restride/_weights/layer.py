"""What the shapes of a scheme's tensors say about their layer, with every check of them.

A message starts with a tensor's name.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._base.arithmetic import ceil_div, power_of_two_from
from restride._base.dtypes import FLOAT32, DType
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._codegen.lower.records import GROUP
from restride._describe.placement import ArraySpec
from restride._weights.schemes.declaration import FLOAT, WHOLE, ZERO, Layer, Scheme, Tensor, plain
from restride._weights.schemes.integers import G_IDX, NF4_STATE, SHAPE, gptq

Specs = Mapping[str, ArraySpec]
_MAX_EXTENT = (1 << 31) - (1 << 20)


def specs_of(layer: Layer, scheme: Scheme) -> dict[str, ArraySpec]:
    return {
        tensor.key: ArraySpec.dense(scheme.shape(tensor, layer), tensor.dtype(layer))
        for tensor in scheme.present(layer)
        if tensor.key != NF4_STATE
    }


def usual_order(layer: Layer) -> NDArray[np.int32]:
    """The g_idx of each expert."""
    return np.tile((np.arange(layer.k) // layer.group).astype(np.int32), (*layer.stack, 1))


def spell_place(layer: Layer, expert: int, output: int, group: int) -> str:
    return f"group {group} of output {output}" + f" of expert {expert}" * bool(layer.stack)


def first_place(is_chosen: NDArray[Any], layer: Layer) -> str:
    """Names a group in a message, from an array of [experts, N, G]."""
    return spell_place(layer, *map(int, np.unravel_index(np.argmax(is_chosen), is_chosen.shape)))


@cache
def with_rows_of(scheme: Scheme, name: str, dtype: DType) -> Scheme:
    """The scheme with a field of its groups as a plain [N, G] array, which holds zero points as they are meant."""
    old = scheme.holders[name]
    tensors = [plain(old.key, name, dtype, GROUP) if each is old else each for each in scheme.tensors]
    return replace(scheme, tensors=tensors, zero_offset=0 if name == ZERO else scheme.zero_offset)


def variant(specs: Specs, scheme: Scheme) -> Scheme:
    """The zero points tell GPTQ's bit width, and whether those of MatMulNBits are floats."""
    zeros = specs.get(scheme.holders[ZERO].key) if ZERO in scheme.holders else None
    if zeros and scheme.pads_k and zeros.dtype.kind == "float" and zeros.dtype.bits >= 16:
        return with_rows_of(scheme, ZERO, zeros.dtype)
    if zeros and scheme.method == "gptq" and zeros.shape and (outputs := specs[scheme.scales.key].shape[-1:]):
        width = zeros.shape[-1] * 32 / max(outputs[0], 1)
        return gptq(scheme.name, int(width)) if width in (2, 3, 8) else scheme
    return scheme


def measure(specs: Specs, scheme: Scheme, k: int | None, stated: tuple[int, ...] | None = None) -> Layer:
    """`stated` is the weight's shape, where one of its tensors says that."""
    absent = frozenset(
        key for key in scheme.keys if key not in specs or (key == G_IDX and specs[key].shape == (0,))
    )
    floats = [
        specs[tensor.key].dtype for tensor in scheme.tensors if tensor.fields and tensor.field.dtype is FLOAT
    ]
    scale_dtype = floats[0] if floats else scheme.own_scale_dtype
    layer = Layer((), 1, 1, 1, 1, scale_dtype if scale_dtype.kind == "float" else FLOAT32, absent)
    for tensor in scheme.present(layer):
        _check_dtype(tensor, specs[tensor.key].dtype, layer, scheme)
    if NF4_STATE in specs and stated:
        _checked_k(NF4_STATE, stated[-1], k)
        layer = layer._replace(k=math.prod(stated))
    else:
        layer = _with_extents(layer, specs[scheme.codes.key], scheme, k, stated)
    layer = _with_groups(layer, specs, scheme)
    check_extents(scheme.codes.key, layer)
    for key, wanted in specs_of(layer, scheme).items():
        _check_shape(key, specs, wanted.shape, layer, scheme)
    if (
        layer.k % layer.groups
        and scheme.any_group
        and not scheme.pads_k
        and G_IDX not in specs.keys() - absent
    ):
        raise ArgumentError(
            f"{scheme.scales.key} has {layer.groups} groups, which do not divide K = {layer.k}, "
            "and there is no g_idx to say where they end"
        )
    return layer


def check_extents(name: str, layer: Layer) -> None:
    if max(layer.experts * layer.n, layer.k) > _MAX_EXTENT:
        raise ArgumentError(f"{name} has more than {_MAX_EXTENT:,} rows, or weights in a row; split it")


def _with_extents(layer: Layer, codes: ArraySpec, scheme: Scheme, k: int | None, stated: Any) -> Layer:
    tensor, rank = scheme.codes, 3 if scheme.codes.shape else 2
    if len(codes.shape) - rank not in (0, 1) or 0 in codes.shape:
        raise ArgumentError(
            f"{tensor.key} has shape {codes.shape}, but in {scheme.name} it has {rank} dimensions, "
            "or one more for a stack of experts, none of them 0"
        )
    down, *across = codes.shape[-rank:]
    extents = dict(zip(tensor.layout[:2], (down, math.prod(across)), strict=True))
    packed, (weights, nbytes) = "N" if "n" in tensor.layout else "K", tensor.field.record
    if weights and extents["K"] % nbytes:
        raise ArgumentError(
            f"{tensor.key} has rows of {extents['K']} bytes, but {scheme.name} has records of {nbytes}; "
            "is it of another type or bit width?"
        )
    stored_bits = extents[packed] * codes.dtype.bits
    extents[packed] = extents["K"] // nbytes * weights if weights else stored_bits // scheme.code_bits
    layer = layer._replace(stack=codes.shape[:-rank], n=extents["N"])
    if scheme.pads_k:
        return _padded(layer, codes, scheme, k)
    if stated and (stated[0], ceil_div(stated[1], 8) * 8) != (layer.n, extents["K"]):
        raise ArgumentError(f"{SHAPE} is {stated}, which does not fit {tensor.key} of shape {codes.shape}")
    return layer._replace(k=_checked_k(tensor.key, stated[1] if stated else extents["K"], k))


def _padded(layer: Layer, codes: ArraySpec, scheme: Scheme, k: int | None) -> Layer:
    groups, group = codes.shape[-2], codes.shape[-1] * 2
    span = f"from {(groups - 1) * group + 1} to {groups * group}"
    if k is None:
        raise ArgumentError(f"qweight of {scheme.name} pads K to whole groups, so give k; it is {span}")
    if ceil_div(k, group) != groups:
        raise ArgumentError(
            f"qweight has shape {codes.shape}, so with 4 bits k is {span}, not {k}; is it of another bit width?"
        )
    return layer._replace(k=k, group=group)


def _with_groups(layer: Layer, specs: Specs, scheme: Scheme) -> Layer:
    k, group, scales = layer.k, layer.group if scheme.pads_k else scheme.groups[0], specs[scheme.scales.key]
    if (scheme.any_group or scheme.groups[1:]) and not scheme.pads_k:
        extents = dict(zip(scheme.scales.layout, scales.shape[len(layer.stack) :], strict=False))
        if len(scales.shape) != len(layer.stack) + 2 or extents["N"] != layer.n or not 0 < extents["K"] <= k:
            wanted = ", ".join({"N": str(layer.n), "K": "groups"}[axis] for axis in scheme.scales.layout)
            raise ArgumentError(
                f"{scheme.scales.key} has shape {scales.shape}, but a {scheme.code_bits}-bit {scheme.name} "
                f"{scheme.codes.key} of shape {specs[scheme.codes.key].shape} needs ({wanted})"
            )
        groups, found = extents["K"], ceil_div(k, extents["K"])
        if k % groups and ceil_div(k, power_of_two_from(found)) == groups:
            found = power_of_two_from(found)
        if scheme.any_group:
            return layer._replace(group=found, groups=groups)
        group = found if found in scheme.groups else group
    group = k if group == WHOLE else group
    return layer._replace(group=group, groups=ceil_div(k, group))


def _check_dtype(tensor: Tensor, given: DType, layer: Layer, scheme: Scheme) -> None:
    wanted = tensor.dtype(layer)
    if not tensor.fields:
        fits, kind = given.is_integer, "must hold integers"
    elif tensor.field.dtype is FLOAT:
        fits = given == wanted and (given.bits >= 16 or not given.has_sign)
        kind = "must hold floats of 16 bits or more, like any others of the layer"
    else:
        # Codes and 8-bit floats may come as integers of their size, which is how some files hold them.
        is_raw = given.is_integer and given.bits == wanted.bits and (wanted.is_integer or wanted.bits == 8)
        fits, kind = is_raw or given in (wanted, tensor.field.dtype), f"{scheme.name} stores it as {wanted}"
    if not fits or given.bits < 8:
        raise ArgumentTypeError(f"{tensor.key} has dtype {given}, but {kind}")


def _check_shape(key: str, specs: Specs, wanted: tuple[int, ...], layer: Layer, scheme: Scheme) -> None:
    given, count = specs[key].shape, math.prod(wanted)
    # ONNX Runtime also writes its tensors flat, and libraries differ on the shape of a single number.
    may_be_reshaped = count == layer.experts or (scheme.pads_k and len(given) == 1)
    if given != wanted and not (may_be_reshaped and math.prod(given) == count):
        other = scheme.codes.key if key in (scheme.scales.key, G_IDX) else scheme.scales.key
        raise ArgumentError(
            f"{key} has shape {given}, but {scheme.code_bits}-bit {scheme.name} "
            f"with {other} of shape {specs[other].shape} needs {wanted}"
        )


def _checked_k(key: str, stored: int, given: int | None) -> int:
    if given not in (None, stored):
        raise ArgumentError(
            f"{key} holds K = {stored}, but k is {given}; this scheme does not pad, so leave k out"
        )
    return stored
