"""A look on the host at a layer's zero points and g_idx, for those that are out of the ordinary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._base.dtypes import FLOAT16, UINT8
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._format.formats import format_of
from restride._format.groups import MIDDLE_CODE
from restride._plan import Options, convert, host_array, permutation
from restride._runtime.arrays import View, library_of
from restride._weights.layer import Layer, first_place, measure
from restride._weights.limits import check_holds, check_scales_are_halves, check_zero_points
from restride._weights.reading import AMBIGUOUS
from restride._weights.schemes import G_IDX, QZEROS, SCALES, Scheme


class Findings(NamedTuple):
    layer: Layer
    zero_points: NDArray[Any]
    """As they are meant, in the order of the scales."""
    order: NDArray[Any] | None
    """The group of each input, where that is not k // group."""


def view_of(name: str, array: Any) -> View:
    """An array whose library restride only borrows from counts as what it was borrowed as."""
    try:
        array = array.detach() if getattr(array, "requires_grad", False) is True else array
        return library_of(array).view(array, None)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{name} cannot be read: {error}") from None


def views_of(tensors: Mapping[str, Any], scheme: Scheme) -> dict[str, View]:
    views = {key: view_of(key, array) for key in scheme.keys if (array := tensors.get(key)) is not None}
    for key in scheme.keys:
        if key not in views and key != G_IDX and not (key == QZEROS and scheme.pads_k):
            given = ", ".join(map(str, tensors)) or "nothing"
            raise ArgumentError(f"{key} is missing, and {scheme.name} needs it; given: {given}")
    return views


def on_host(view: View) -> NDArray[Any]:
    """A contiguous copy. It waits for the device."""
    spec = view.library.spec(view)
    plain = permutation(tuple(range(len(spec.shape))), len(spec.shape))
    copy = convert(view.array, *plain, Options(), device="cpu")
    values: NDArray[Any] = host_array(library_of(copy).view(copy, None))
    return values


def zero_points_of(qzeros: View, layer: Layer, scheme: Scheme) -> NDArray[Any]:
    src, options = format_of(scheme.zero_points_storage), Options(UINT8, layer.group_sizes)
    meant: NDArray[Any] = convert(on_host(qzeros), src, scheme.scales, options) + np.uint8(scheme.zero_offset)
    return meant


def examine(
    tensors: Mapping[str, Any], src: Scheme, dst: Scheme | None, k: int | None, stored_15: int | None
) -> Findings:
    """Raises if the layer is at fault, or if `dst` cannot hold it."""
    views = views_of(tensors, src)
    layer, order = measure({key: view.library.spec(view) for key, view in views.items()}, src, k), None
    if layer.has_g_idx:
        layer, order = _grouped(layer, on_host(views[G_IDX]).astype(np.int64), src)
    shape = layer.per_group(src, UINT8).shape
    if QZEROS in views:
        zero_points = _unambiguous(zero_points_of(views[QZEROS], layer, src), src, stored_15)
    else:
        zero_points = np.broadcast_to(np.uint8(src.records.zero_point if src.records else MIDDLE_CODE), shape)
    if dst:
        check_holds(layer, src, dst, has_order=order is not None)
        check_zero_points(QZEROS, zero_points, src, dst)
        if dst.records and layer.scale_dtype != FLOAT16:
            check_scales_are_halves(on_host(views[SCALES]).reshape(shape), src, dst)
    return Findings(layer, zero_points, order)


def _grouped(layer: Layer, order: NDArray[Any], scheme: Scheme) -> tuple[Layer, NDArray[Any] | None]:
    if order.min() < 0 or order.max() >= layer.groups:
        raise ArgumentError(
            f"g_idx runs from {order.min()} to {order.max()}, but scales has {layer.groups} groups"
        )
    counted = layer if scheme.pads_k else layer._replace(group=int(np.count_nonzero(order == 0)))
    if counted.group and order[-1] == layer.groups - 1 and np.array_equal(order, counted.usual_order()):
        return counted, None
    return layer, order


def _unambiguous(values: NDArray[Any], scheme: Scheme, stored_15: int | None) -> NDArray[Any]:
    if stored_15 is None and values.max() == AMBIGUOUS:
        raise ArgumentError(
            f"qzeros stores 15 for {first_place(values == AMBIGUOUS, scheme)}, which some {scheme.name} "
            "loaders read as a zero point of 16 and others as 0; choose with stored_15 (--stored-15 in the command)"
        )
    return values % AMBIGUOUS if stored_15 == 0 else values
