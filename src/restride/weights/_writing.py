"""From a `Layer` to a scheme's tensors, if the scheme can hold it. A message starts with a tensor's name."""

from __future__ import annotations

from typing import Any

import numpy as np

from restride._api import convert
from restride._base.dtypes import FLOAT16, UINT8
from restride._base.errors import ArgumentError
from restride._format.quant import Quant
from restride.weights._layer import Layer, first_place, split_records
from restride.weights._schemes import BLOCKS, G_IDX, QWEIGHT, QZEROS, SCALES, Scheme, kept_format
from restride.weights._tensor import Tensor

_CODES_PER_WORD = 8
_SMALLEST_PADDED_GROUP = 16


def check_sizes(name: str, n: int, k: int, group: int, scheme: Scheme, *, may_be_ragged: bool) -> None:
    if scheme.records and group != scheme.group:
        raise ArgumentError(
            f"{name} cannot have groups of {group} in {scheme.name}, whose group size is {scheme.group}"
        )
    if scheme.pads_k and (group < _SMALLEST_PADDED_GROUP or group.bit_count() > 1):
        raise ArgumentError(
            f"{name} cannot have groups of {group} in {scheme.name}, "
            f"whose group size is a power of two from {_SMALLEST_PADDED_GROUP} up"
        )
    if scheme.word != UINT8:
        for axis, extent in (("N", n), ("K", k)):
            if extent % _CODES_PER_WORD and (axis == "N" or "k" in scheme.codes):
                raise ArgumentError(
                    f"{name} has {axis} = {extent}, but {scheme.name} needs a multiple of {_CODES_PER_WORD}"
                )
    if k % group and not (scheme.pads_k or may_be_ragged):
        raise ArgumentError(
            f"{name} has K = {k}, which {scheme.name} cannot divide into groups of {group}; matmulnbits pads K"
        )


def check_holds(layer: Layer, src: Scheme, dst: Scheme) -> None:
    """Raise unless `dst` can hold all of a layer that was read from `src`."""
    name = src.keys[0]
    if src.code_dtype.bits != dst.code_dtype.bits:
        raise ArgumentError(
            f"{name} has {src.code_dtype.bits}-bit codes, but the bit width of {dst.name} is {dst.code_dtype.bits}; "
            "to requantise, dequantize and then quantize"
        )
    if layer.order is not None and not dst.has_g_idx:
        raise ArgumentError(
            f"g_idx has an activation order, which {dst.name} cannot hold; gptq and gptq_v2 can"
        )
    check_sizes(name, layer.n, layer.k, layer.group, dst, may_be_ragged=dst.has_g_idx)
    if dst.records or src.zero_offset or dst.zero_offset:
        check_zero_points(QZEROS, layer, dst)
    if dst.records and layer.scales.dtype != FLOAT16:
        _check_scales_are_halves(layer, dst)


def check_zero_points(name: str, layer: Layer, scheme: Scheme) -> None:
    if scheme.records:
        lowest = highest = scheme.records.zero_point
        reason = f"its zero point is always {lowest}"
    else:
        lowest, highest = scheme.zero_offset, scheme.zero_offset + scheme.code_dtype.highest
        reason = "it stores each less 1; use gptq_v2" if scheme.zero_offset else f"its largest is {highest}"
    if isinstance(layer.zero_points, int) and lowest <= layer.zero_points <= highest:
        return
    values = layer.zero_points_on_host()
    if values.min() < lowest or values.max() > highest:
        is_outside = (values < lowest) | (values > highest)
        raise ArgumentError(
            f"{name} has a zero point of {values[is_outside][0]} for {first_place(is_outside, layer.axes)}, "
            f"which {scheme.name} cannot hold: {reason}"
        )


def _check_scales_are_halves(layer: Layer, scheme: Scheme) -> None:
    values = layer.scales.on_host().astype(np.float64)
    with np.errstate(over="ignore"):
        is_rounded = values.astype(np.float16) != values
    if is_rounded.any():
        raise ArgumentError(
            f"scales has a {layer.scales.dtype} value for {first_place(is_rounded, layer.axes)} "
            f"that {scheme.name} cannot hold: it stores float16"
        )


def write_layer(layer: Layer, scheme: Scheme, quant: Quant | None = None) -> dict[str, Any]:
    """New tensors, beside the layer's values. With `quant`, those are floats."""
    tensors = {key: layer.values.new(spec.shape, spec.dtype) for key, spec in layer.specs(scheme).items()}
    if scheme.records:
        scales, codes = split_records(tensors[BLOCKS], scheme)
    else:
        scales, codes = tensors[SCALES], tensors[QWEIGHT]
        _write_zero_points(layer, scheme, tensors[QZEROS])
    if scheme.has_g_idx:
        order = np.arange(layer.k) // layer.group if layer.order is None else layer.order
        convert(order.astype(np.int32), "K", "K", out=tensors[G_IDX].array)
    convert(layer.scales.array, layer.axes, scheme.scales, out=scales.array)
    dst = scheme.codes_format(layer.group, quant)
    convert(layer.values.array, layer.format, dst, sizes=layer.sizes, out=codes.array)
    return {key: tensor.array for key, tensor in tensors.items()}


def _write_zero_points(layer: Layer, scheme: Scheme, qzeros: Tensor) -> None:
    values = layer.zero_points.array if isinstance(layer.zero_points, Tensor) else layer.zero_points_on_host()
    src = kept_format(layer.axes, UINT8, zero_point=scheme.zero_offset)
    convert(values, src, scheme.zero_points_format(), sizes=layer.group_sizes, out=qzeros.array)
