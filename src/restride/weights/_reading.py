"""From a scheme's tensors to a `Layer`, with every check of them. A message starts with a tensor's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from restride._api import convert
from restride._base.arithmetic import ceil_div
from restride._base.dtypes import FLOAT16, UINT8, DType
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._codegen.lower.scales import MIDDLE_CODE
from restride._describe.placement import ArraySpec
from restride._format.formats import storage_of
from restride.weights._layer import Layer, first_place, split_records
from restride.weights._schemes import BLOCKS, G_IDX, QWEIGHT, QZEROS, SCALES, Scheme, kept_format
from restride.weights._tensor import Tensor

_AMBIGUOUS = 16
"""The zero point that gptq's stored 15 stands for, unless it is a 0 that wrapped round."""


def read_layer(tensors: Mapping[str, Any], scheme: Scheme, k: int | None, stored_15: int | None) -> Layer:
    if scheme.records:
        return _read_records(tensors, scheme, k)
    qweight = _words(tensors, QWEIGHT, scheme)
    scales = _required(tensors, SCALES, scheme)
    if scales.dtype.kind != "float":
        raise ArgumentTypeError(f"scales has dtype {scales.dtype}, but must hold floats")
    is_implied = scheme.pads_k and tensors.get(QZEROS) is None
    qzeros = None if is_implied else _words(tensors, QZEROS, scheme)
    if scheme.pads_k:
        layer = _measure_padded(qweight, scales, scheme, k)
    else:
        layer = _measure(qweight, scales, qzeros, scheme, k)
    if qzeros:
        qzeros = _shaped(QZEROS, qzeros, layer.specs(scheme)[QZEROS].shape, scheme, layer)
    layer = _with_groups(layer, tensors.get(G_IDX), scheme)
    return replace(layer, zero_points=_zero_points(qzeros, layer, scheme, stored_15)) if qzeros else layer


def _read_records(tensors: Mapping[str, Any], scheme: Scheme, k: int | None) -> Layer:
    assert scheme.records
    blocks = _words(tensors, BLOCKS, scheme)
    _check_rank(BLOCKS, blocks, 2, scheme)
    n, row = blocks.shape
    if row % scheme.record_bytes:
        raise ArgumentError(
            f"blocks has rows of {row} bytes, but {scheme.name} has records of {scheme.record_bytes}; "
            "is it of another type or bit width?"
        )
    scales, codes = split_records(blocks.dense(FLOAT16.size), scheme)
    k = _checked_k(BLOCKS, row // scheme.record_bytes * scheme.group, k)
    fmt = scheme.codes_format(scheme.group)
    return Layer(n, k, scheme.group, codes, fmt, scheme.scales, scales, scheme.records.zero_point)


def _measure(qweight: Tensor, scales: Tensor, qzeros: Tensor | None, scheme: Scheme, k: int | None) -> Layer:
    """The group size is for now the one that the count of groups suggests."""
    _check_rank(QWEIGHT, qweight, 2, scheme)
    _check_rank(SCALES, scales, 2, scheme)
    fmt = scheme.codes_format(scheme.group)
    sizes = {
        piece.axis: piece.step * extent
        for piece, extent in zip(storage_of(fmt).layout.pieces, qweight.shape, strict=False)
    }
    groups, n = scales.shape
    if qzeros and len(qzeros.shape) == 2 and (bits := qzeros.shape[1] * scheme.word.bits / n) in (2, 3, 8):
        raise ArgumentError(
            f"qzeros has shape {qzeros.shape} beside scales of shape {scales.shape}, as for {bits:g}-bit codes; "
            f"restride reads {scheme.name} only with 4 bits"
        )
    if n != sizes["N"] or groups > sizes["K"]:
        raise ArgumentError(
            f"scales has shape {scales.shape}, but a 4-bit {scheme.name} qweight of shape {qweight.shape} "
            f"needs (groups, {sizes['N']})"
        )
    k = _checked_k(QWEIGHT, sizes["K"], k)
    return Layer(n, k, ceil_div(k, groups), qweight.dense(), fmt, scheme.scales, scales, MIDDLE_CODE)


def _measure_padded(qweight: Tensor, scales: Tensor, scheme: Scheme, k: int | None) -> Layer:
    _check_rank(QWEIGHT, qweight, 3, scheme)
    n, groups, group_bytes = qweight.shape
    group = group_bytes * scheme.code_dtype.per_byte
    span = f"from {(groups - 1) * group + 1} to {groups * group}"
    if k is None:
        raise ArgumentError(f"qweight of {scheme.name} pads K to whole groups, so give k; it is {span}")
    if ceil_div(k, group) != groups:
        raise ArgumentError(
            f"qweight has shape {qweight.shape}, so with 4 bits k is {span}, not {k}; is it of another bit width?"
        )
    scales = _shaped(SCALES, scales, (n, groups), scheme, None)
    return Layer(n, k, group, qweight.dense(), scheme.codes_format(group), scheme.scales, scales, MIDDLE_CODE)


def _with_groups(layer: Layer, g_idx: Any, scheme: Scheme) -> Layer:
    given = None if g_idx is None else Tensor.named(G_IDX, g_idx)
    # Some loaders mark a weight that has no activation order with an empty g_idx.
    if given is None or given.shape == (0,):
        if layer.k % layer.groups and not scheme.pads_k:
            raise ArgumentError(
                f"scales has {layer.groups} groups, which do not divide K = {layer.k}, "
                "and there is no g_idx to say where they end"
            )
        return layer
    if not given.dtype.is_integer:
        raise ArgumentTypeError(f"g_idx has dtype {given.dtype}, but must hold integers")
    if given.shape != (layer.k,):
        raise ArgumentError(f"g_idx has shape {given.shape}, but a 4-bit qweight has K = {layer.k}")
    order = given.on_host().astype(np.int64)
    if order.min() < 0 or order.max() >= layer.groups:
        raise ArgumentError(
            f"g_idx runs from {order.min()} to {order.max()}, but scales has {layer.groups} groups"
        )
    group = layer.group if scheme.pads_k else int(np.count_nonzero(order == 0))
    if group and order[-1] == layer.groups - 1 and np.array_equal(order, np.arange(layer.k) // group):
        return replace(layer, group=group)
    return replace(layer, order=order)


def _zero_points(qzeros: Tensor, layer: Layer, scheme: Scheme, stored_15: int | None) -> Tensor:
    src = scheme.zero_points_format(as_meant=True)
    zero_points = Tensor(
        convert(qzeros.dense().array, src, kept_format(layer.axes, UINT8), sizes=layer.group_sizes)
    )
    if not scheme.zero_offset or stored_15 == _AMBIGUOUS:
        return zero_points
    values = zero_points.on_host()
    if values.max() < _AMBIGUOUS:
        return zero_points
    if stored_15 is None:
        raise ArgumentError(
            f"qzeros stores 15 for {first_place(values == _AMBIGUOUS, layer.axes)}, which some {scheme.name} "
            "loaders read as a zero point of 16 and others as 0; choose with stored_15 (--stored-15 in the command)"
        )
    return Tensor(values % _AMBIGUOUS)


def _required(tensors: Mapping[str, Any], key: str, scheme: Scheme) -> Tensor:
    if tensors.get(key) is None:
        raise ArgumentError(
            f"{key} is missing, and {scheme.name} needs it; given: {', '.join(map(str, tensors)) or 'nothing'}"
        )
    return Tensor.named(key, tensors[key])


def _words(tensors: Mapping[str, Any], key: str, scheme: Scheme) -> Tensor:
    tensor = _required(tensors, key, scheme)
    if not _is_like(tensor.dtype, scheme.word):
        raise ArgumentTypeError(
            f"{key} has dtype {tensor.dtype}, but {scheme.name} stores it as {scheme.word}"
        )
    return tensor


def _is_like(given: DType, word: DType) -> bool:
    return given.is_integer and given.bits == word.bits


def _check_rank(key: str, tensor: Tensor, rank: int, scheme: Scheme) -> None:
    if len(tensor.shape) != rank or 0 in tensor.shape:
        raise ArgumentError(
            f"{key} has shape {tensor.shape}, but in {scheme.name} it has {rank} dimensions, none of them 0"
        )


def _shaped(key: str, tensor: Tensor, shape: tuple[int, ...], scheme: Scheme, layer: Layer | None) -> Tensor:
    if tensor.shape == shape:
        return tensor
    # ONNX Runtime also writes these flat.
    if scheme.pads_k and tensor.shape == (shape[0] * shape[1],):
        return tensor.dense(tensor.dtype.size).window(ArraySpec.dense(shape, tensor.dtype))
    beside = f"scales of shape {layer.scales.shape}" if layer else "this qweight"
    raise ArgumentError(
        f"{key} has shape {tensor.shape}, but 4-bit {scheme.name} with {beside} needs {shape}"
    )


def _checked_k(key: str, stored: int, given: int | None) -> int:
    if given not in (None, stored):
        raise ArgumentError(
            f"{key} holds K = {stored}, but k is {given}; this scheme does not pad, so leave k out"
        )
    return stored
