"""What the shapes of a scheme's tensors say about their layer, with every check of them.

A message starts with a tensor's name.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._base.arithmetic import ceil_div, power_of_two_from
from restride._base.dtypes import FLOAT16, DType
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.placement import ArraySpec
from restride._weights.schemes import BLOCKS, G_IDX, QWEIGHT, QZEROS, SCALES, Scheme

Specs = Mapping[str, ArraySpec]


class Layer(NamedTuple):
    n: int
    k: int
    group: int
    """Where there is a g_idx, only what it is likely to say."""
    groups: int
    scale_dtype: DType
    has_g_idx: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        return {"N": self.n, "K": self.k}

    @property
    def group_sizes(self) -> dict[str, int]:
        return {"N": self.n, "G": self.groups}

    def specs(self, scheme: Scheme) -> dict[str, ArraySpec]:
        return scheme.specs(self.n, self.k, self.group, self.groups, self.scale_dtype)

    def per_group(self, scheme: Scheme, dtype: DType) -> ArraySpec:
        """An array with one value for each group, in the order of a scheme's scales."""
        return ArraySpec.dense([self.group_sizes[axis] for axis in scheme.scales], dtype)

    def usual_order(self) -> NDArray[np.int32]:
        return (np.arange(self.k) // self.group).astype(np.int32)


def block_of(scheme: Scheme, along_k: int) -> dict[str, int]:
    return dict(("K", along_k) if axis == "G" else ("N", 1) for axis in scheme.scales)


def first_place(is_chosen: NDArray[Any], scheme: Scheme) -> str:
    """Names a group in a message."""
    index = dict(zip(scheme.scales, np.unravel_index(np.argmax(is_chosen), is_chosen.shape), strict=True))
    return f"group {index['G']} of output {index['N']}"


def measure(specs: Specs, scheme: Scheme, k: int | None) -> Layer:
    if scheme.records:
        return _measure_records(_containers(specs, BLOCKS, scheme), scheme, k)
    qweight, scales = _containers(specs, QWEIGHT, scheme), specs[SCALES]
    if scales.dtype.kind != "float":
        raise ArgumentTypeError(f"scales has dtype {scales.dtype}, but must hold floats")
    qzeros = _containers(specs, QZEROS, scheme) if QZEROS in specs else None
    layer = (
        _measure_padded(qweight, scales, scheme, k)
        if scheme.pads_k
        else _measure(qweight, scales, qzeros, scheme, k)
    )
    if qzeros:
        beside = f"scales of shape {layer.per_group(scheme, scales.dtype).shape}"
        _check_shape(QZEROS, qzeros, layer.specs(scheme)[QZEROS].shape, scheme, beside)
    return _with_g_idx(layer, specs.get(G_IDX), scheme)


def _measure_records(blocks: ArraySpec, scheme: Scheme, k: int | None) -> Layer:
    _check_rank(BLOCKS, blocks, 2, scheme)
    n, row = blocks.shape
    if row % scheme.record_bytes:
        raise ArgumentError(
            f"blocks has rows of {row} bytes, but {scheme.name} has records of {scheme.record_bytes}; "
            "is it of another type or bit width?"
        )
    groups = row // scheme.record_bytes
    return Layer(n, _checked_k(BLOCKS, groups * scheme.group, k), scheme.group, groups, FLOAT16)


def _measure(
    qweight: ArraySpec, scales: ArraySpec, qzeros: ArraySpec | None, scheme: Scheme, k: int | None
) -> Layer:
    _check_rank(QWEIGHT, qweight, 2, scheme)
    _check_rank(SCALES, scales, 2, scheme)
    pieces = scheme.codes_storage(scheme.group).layout.pieces
    sizes = {piece.axis: piece.step * extent for piece, extent in zip(pieces, qweight.shape, strict=False)}
    groups, n = scales.shape
    if (
        qzeros
        and len(qzeros.shape) == 2
        and (bits := qzeros.shape[1] * scheme.container.bits / n) in (2, 3, 8)
    ):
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
    group = ceil_div(k, groups)
    if k % groups and ceil_div(k, power_of_two_from(group)) == groups:
        group = power_of_two_from(group)
    return Layer(n, k, group, groups, scales.dtype)


def _measure_padded(qweight: ArraySpec, scales: ArraySpec, scheme: Scheme, k: int | None) -> Layer:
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
    _check_shape(SCALES, scales, (n, groups), scheme, "this qweight")
    return Layer(n, k, group, groups, scales.dtype)


def _with_g_idx(layer: Layer, g_idx: ArraySpec | None, scheme: Scheme) -> Layer:
    # Some loaders mark a weight that has no activation order with an empty g_idx.
    if g_idx is None or g_idx.shape == (0,):
        if layer.k % layer.groups and not scheme.pads_k:
            raise ArgumentError(
                f"scales has {layer.groups} groups, which do not divide K = {layer.k}, "
                "and there is no g_idx to say where they end"
            )
        return layer
    if not g_idx.dtype.is_integer:
        raise ArgumentTypeError(f"g_idx has dtype {g_idx.dtype}, but must hold integers")
    if g_idx.shape != (layer.k,):
        raise ArgumentError(f"g_idx has shape {g_idx.shape}, but a 4-bit qweight has K = {layer.k}")
    return layer._replace(has_g_idx=True)


def _containers(specs: Specs, key: str, scheme: Scheme) -> ArraySpec:
    dtype = specs[key].dtype
    if not dtype.is_integer or dtype.bits != scheme.container.bits:
        raise ArgumentTypeError(f"{key} has dtype {dtype}, but {scheme.name} stores it as {scheme.container}")
    return specs[key]


def _check_rank(key: str, spec: ArraySpec, rank: int, scheme: Scheme) -> None:
    if len(spec.shape) != rank or 0 in spec.shape:
        raise ArgumentError(
            f"{key} has shape {spec.shape}, but in {scheme.name} it has {rank} dimensions, none of them 0"
        )


def _check_shape(key: str, spec: ArraySpec, shape: tuple[int, ...], scheme: Scheme, beside: str) -> None:
    # ONNX Runtime also writes these flat.
    if spec.shape != shape and not (scheme.pads_k and spec.shape == (shape[0] * shape[1],)):
        raise ArgumentError(
            f"{key} has shape {spec.shape}, but 4-bit {scheme.name} with {beside} needs {shape}"
        )


def _checked_k(key: str, stored: int, given: int | None) -> int:
    if given not in (None, stored):
        raise ArgumentError(
            f"{key} holds K = {stored}, but k is {given}; this scheme does not pad, so leave k out"
        )
    return stored
