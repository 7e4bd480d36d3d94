"""`split` and `concat`, with every check of where they cut and of what they join."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from restride._base.arguments import read_integer, read_positive
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._interop.graph_breaks import ends_graph
from restride._runtime.cpu.float_mode import in_default_float_mode
from restride._weights.assembling import Stretch, assemble
from restride._weights.examining import on_host, view_of
from restride._weights.schemes import find_scheme
from restride._weights.schemes.declaration import WHOLE, ZERO, Scheme, Tensor
from restride._weights.schemes.integers import G_IDX, NF4_STATE, SHAPE
from restride._weights.seams import BIAS, Seamed
from restride._weights.splicing import Columns, Splice, splice

Axis = Literal["N", "K"]


@ends_graph
@in_default_float_mode
def split(
    tensors: Mapping[str, Any],
    scheme: str,
    parts: int | Sequence[int],
    axis: Axis = "N",
    *,
    k: int | None = None,
) -> list[dict[str, Any]]:
    """Cut a packed layer, or each of a stack of experts, into layers of the same scheme. Nothing is requantised.

    Args:
        tensors: One layer's tensors, with its `bias` if it has one. Other keys go to every part.
        scheme: The scheme that they are in.
        parts: How many equal parts to make, or the size of each.
        axis: "N" cuts the outputs, for column parallelism, and "K" the inputs.
        k: The number of inputs, if matmulnbits has padded them.
    """
    layer = _read("tensors", tensors, find_scheme(scheme), axis, k)
    layer = replace(layer, shares_groups=layer.may_share_groups)
    cuts = _cuts(layer, parts)
    if not _keeps_nested_scales(layer, cuts):
        layer = layer.with_plain_scales()
    shards = assemble([[Stretch(layer, *ends)] for ends in itertools.pairwise([0, *cuts, layer.extent])])
    return [shard | dict(layer.others) for shard in shards]


@ends_graph
@in_default_float_mode
def concat(
    layers: Sequence[Mapping[str, Any]],
    scheme: str,
    axis: Axis = "N",
    *,
    k: int | Sequence[int] | None = None,
) -> dict[str, Any]:
    """Join packed layers of one scheme into one. Nothing is requantised.

    Args:
        layers: Each layer's tensors, with its `bias` if it has one. Other keys must be alike in all.
        scheme: The scheme that they are in.
        axis: "N" joins the outputs, as for a fused QKV, and "K" the inputs.
        k: The number of inputs of each layer, or of all, if matmulnbits has padded them.
    """
    if not isinstance(layers, (list, tuple)) or not layers:
        given = "empty" if isinstance(layers, (list, tuple)) else f"a {type(layers).__name__}"
        raise ArgumentTypeError(f"layers is {given}, but must be a list with the tensors of each layer")
    ks = list(k) if isinstance(k, (list, tuple)) else [k] * len(layers)
    if len(ks) != len(layers):
        raise ArgumentError(
            f"k has {len(ks)} numbers, but there are {len(layers)} layers; give one, or one for each"
        )
    found = find_scheme(scheme)
    read = [_read(f"layers[{at}]", each, found, axis, ks[at]) for at, each in enumerate(layers)]
    read = _joinable(read)
    if found.pads_k and read[0].axis == "K" and k is None:
        for layer in read[:-1]:
            _check_not_padded(layer)
    return assemble([[Stretch(layer, 0, layer.extent) for layer in read]])[0] | dict(read[0].others)


def _read(name: str, tensors: object, scheme: Scheme, axis: object, k: Any) -> Seamed:
    if not isinstance(tensors, Mapping):
        raise ArgumentTypeError(
            f"{name} must map names such as {scheme.keys[0]!r} to arrays, not be a {type(tensors).__name__}"
        )
    if not isinstance(axis, str) or axis.upper() not in ("N", "K"):
        raise ArgumentError(f'axis is {axis!r}; choose "N" for the outputs or "K" for the inputs')
    try:
        layer = Seamed.read(name, tensors, scheme, axis.upper(), None if k is None else read_integer("k", k))
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"in {name}, {error}") from None
    for key, value in layer.others.items():
        if layer.extent > 1 and layer.extent in getattr(value, "shape", ()):
            raise ArgumentError(
                f"{key} of {name} is no tensor of {scheme.name}, but seems to run along {layer.axis}; "
                "take it out, and cut or join it yourself"
            )
    layer.check_rows_end_at_seams()
    return layer


def _cuts(layer: Seamed, parts: Any) -> list[int]:
    axis, extent, spacing = layer.axis, layer.extent, layer.spacing
    is_count = not (isinstance(parts, Sequence) or np.ndim(parts))
    count = read_positive("parts", parts) if is_count else len(parts)
    if count > extent:
        raise ArgumentError(f"parts asks for {count} parts, but {axis} is only {extent}")
    if is_count:
        cuts = [extent * each // count for each in range(1, count)]
    else:
        sizes = [read_positive(f"parts[{at}]", size) for at, size in enumerate(parts)]
        if sum(sizes) != extent:
            raise ArgumentError(f"parts adds up to {sum(sizes)}, but {axis} is {extent}")
        cuts = list(itertools.accumulate(sizes[:-1]))
    last = (extent - 1) // spacing * spacing
    nearest = [min(max((cut + spacing // 2) // spacing * spacing, spacing), last) for cut in cuts]
    fitting = np.diff([0, *nearest, extent]).tolist()
    advice = (
        f"give parts={fitting}"
        if all(fitting)
        else f"{axis} = {extent} has at most {last // spacing + 1} parts"
    )
    for cut, seam in zip(cuts, nearest, strict=True):
        if cut != seam:
            instead = (
                f"the nearest cut that works is {seam}; {advice}"
                if seam
                else f"no cut of {axis} = {extent} works"
            )
            raise ArgumentError(f"parts cuts {axis} at {cut}, inside {layer.obstacle(cut)}; {instead}")
    if is_count and extent % count:
        raise ArgumentError(f"{axis} = {extent} has no {count} equal parts; {advice}")
    if cuts and axis == "K" and layer.found.order is not None:
        if not layer.shares_groups:
            raise ArgumentError(
                f"g_idx has an activation order, so each part of K needs all the groups, which {layer.scheme.name} "
                "cannot hold; repack it to gptq_v2 first"
            )
        if min(fitting) < (groups := layer.found.layer.groups):
            raise ArgumentError(
                f"g_idx has an activation order, so each part of K keeps all {groups} groups, and needs at least "
                f"that many inputs, not {min(fitting)}"
            )
    return cuts


def _keeps_nested_scales(layer: Seamed, cuts: Sequence[int]) -> bool:
    outer = layer.scheme.holders.get("outer")
    return outer is not None and layer.has_seams_at(outer, cuts)


def _joinable(layers: list[Seamed]) -> list[Seamed]:
    """The layers in a form in which their tensors can lie end to end. Raises if there is none."""
    first, last = layers[0], layers[-1]
    if not all(
        _keeps_nested_scales(each, [each.extent] * (each is not last))
        and each.scheme is first.scheme
        and not _unlike(first, each)
        for each in layers
    ):
        layers = [each.with_plain_scales() for each in layers]
    for each in layers[1:]:
        _check_alike(layers[0], each)
    if all(each.may_share_groups for each in layers):
        sharing = [replace(each, shares_groups=True) for each in layers]
        if first.scheme.groups == (WHOLE,) or not any(_unlike(sharing[0], each) for each in sharing[1:]):
            layers = sharing
    first, last = layers[0], layers[-1]
    for each in layers[1:]:
        if tensor := _unlike(first, each):
            raise ArgumentError(
                f"{tensor.key} of {each.name} differs from that of {first.name}, but a layer of {first.scheme.name} "
                f"has one for all of {first.axis}; to requantise, dequantize them, join those and quantize"
            )
        _check_groups(first, each, is_last=each is last)
    for each in layers[:-1]:
        if each.extent % each.spacing and not _is_scattered(layers):
            raise ArgumentError(
                f"{each.name} ends at {each.axis} = {each.extent}, inside {each.obstacle(each.extent)}; "
                f"all layers but the last need a multiple of {each.spacing}"
            )
    return layers


def _is_scattered(layers: Sequence[Seamed]) -> bool:
    """Whether only the result's g_idx will say where its groups along K are, so that they may have any sizes."""
    is_free = layers[0].axis == "K" and not layers[0].scheme.pads_k
    return is_free and any(each.found.order is not None for each in layers)


def _unlike(first: Seamed, other: Seamed) -> Tensor | None:
    """A tensor that the two would have to share, but in which they differ."""
    shared = (each for each in first.scheme.tensors if each.fields and first.is_shared(each))
    return next(
        (each for each in shared if first.values(each).tobytes() != other.values(each).tobytes()), None
    )


def _check_alike(first: Seamed, other: Seamed) -> None:
    def facts(layer: Seamed) -> dict[str, object]:
        stack, (n, k) = layer.found.shape[:-2], layer.found.shape[-2:]
        moved = layer.views.keys() & first.views.keys() & other.views.keys() - {G_IDX, SHAPE, NF4_STATE}
        return {
            "the number of experts": stack[0] if stack else "none",
            **({"K": k} if layer.axis == "N" else {"N": n}),
            "the bit width": layer.scheme.code_bits,
            **{f"the dtype of {key}": layer.spec(key).dtype for key in sorted(moved)},
            "the kind of zero points": "whole" if layer.loose_zero_points else "float",
            "the weight's dtype": layer.is_flat and layer.state().get("dtype"),
            "the list of other keys": sorted(map(str, layer.others)),
            "the bias": "given" if BIAS.key in layer.views and layer.axis == "N" else "missing",
        }

    for (name, expected), given in zip(facts(first).items(), facts(other).values(), strict=True):
        if given != expected:
            raise ArgumentError(
                f"{name} is {given} in {other.name}, but {expected} in {first.name}; they must be alike"
            )
    if first.axis == "K" and BIAS.key in other.views:
        raise ArgumentError(
            f"{other.name} has a bias, but along K only the first layer may; add it to that one's"
        )
    for key, value in first.others.items():
        if not _are_same(key, value, other.others[key]):
            raise ArgumentError(
                f"{key} of {other.name} differs from that of {first.name}; take it out, and join it yourself"
            )


def _are_same(key: str, left: Any, right: Any) -> bool:
    if all(hasattr(each, "shape") and not isinstance(each, np.generic) for each in (left, right)):
        left, right = (on_host(view_of(key, each)) for each in (left, right))
    return left is right or np.array_equal(left, right)


def _check_groups(first: Seamed, other: Seamed, *, is_last: bool) -> None:
    mine, theirs = first.found.layer, other.found.layer
    if first.axis == "K":
        is_short_end = (
            is_last and G_IDX in first.scheme.keys and theirs.groups == 1 and theirs.group < mine.group
        )
        if first.shares_groups or _is_scattered([first, other]) or (is_short_end and not first.scheme.pads_k):
            return
    if mine.group != theirs.group or (
        first.axis == "N" and not first.is_flat and mine.groups != theirs.groups
    ):
        raise ArgumentError(
            f"{other.name} has groups of {theirs.group}, but {first.name} of {mine.group}; a layer has one size"
        )
    has_order = first.found.order is not None or other.found.order is not None
    if first.axis == "N" and has_order and not np.array_equal(first.order(), other.order()):
        raise ArgumentError(
            f"g_idx of {other.name} differs from that of {first.name}, but a layer has one activation order for all "
            "of N; keep them apart"
        )


def _check_not_padded(layer: Seamed) -> None:
    """Writers pad with 0 or with the zero point, and real weights would hardly do so in every row."""
    codes, shape = layer.scheme.codes, layer.found.layer
    if G_IDX not in shape.absent:
        return
    rows, end = layer.rows(codes), layer.column(codes, layer.extent)
    last = Splice(
        (shape.experts, shape.n), layer.spec(codes.key).dtype, rows, (Columns(codes.key, end - 1, end),)
    )
    nibbles = on_host(view_of(codes.key, splice([last], layer.views)[0])).view(np.uint8) >> 4
    zeros = layer.scheme.holders[ZERO]
    zero_points = np.rint(layer.values(zeros).astype(np.float32)).reshape(*nibbles.shape, -1)[..., -1]
    if ((nibbles == 0) | (nibbles == zero_points)).all():
        raise ArgumentError(
            f"{layer.name} seems to end in padding, which would come between the layers; give k"
        )
