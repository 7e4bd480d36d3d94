"""A look on the host at what a layer's small tensors hold: its shape, and zero points or a g_idx that are unusual."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._base.dtypes import DTYPES
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._format.formats import Format
from restride._plan import Options, convert, host_array, host_values, permutation
from restride._runtime.arrays import View, library_of
from restride._weights.layer import first_place, measure, usual_order, variant
from restride._weights.limits import check_zero_points, repacked
from restride._weights.schemes.declaration import ZERO, Layer, Scheme
from restride._weights.schemes.integers import G_IDX, NF4_OFFSET, NF4_STATE, SHAPE, nf4

Stored15 = Literal[0, 16, "borrow"] | None
_NF4_GROUPS = tuple(1 << power for power in range(4, 13))


class Given(NamedTuple):
    """A layer's tensors, with what some of them say about the others."""

    scheme: Scheme
    views: dict[str, View]
    stated: tuple[int, ...] | None
    """The weight's shape."""

    @property
    def is_stated_on_device(self) -> bool:
        if not self.stated:
            return False
        view = self.views.get(SHAPE) or self.views[NF4_STATE]
        return view.library.device(view, None) is not None


class Findings(NamedTuple):
    scheme: Scheme
    """With this layer's bit width, or other particulars."""
    layer: Layer
    shape: tuple[int, ...]
    zero_points: NDArray[Any] | None
    """As [E, N, G] and as they are meant, if they are integers."""
    order: NDArray[Any] | None
    """The group of each input, where that is not k // group."""

    @property
    def is_symmetric(self) -> bool:
        if self.zero_points is None:
            return ZERO not in self.scheme.holders or self.scheme.holders[ZERO].key in self.layer.absent
        return bool((self.zero_points == 1 << self.scheme.code_bits - 1).all())

    def repacked(self, dst: Scheme, *, is_symmetric: bool) -> Layer:
        """Raises if `dst` cannot hold its shape or its zero points."""
        has_order = self.order is not None
        layer = repacked(self.layer, self.scheme, dst, has_zero_points=not is_symmetric, has_order=has_order)
        if self.zero_points is not None:
            check_zero_points(self.scheme.holders[ZERO].key, self.zero_points, layer, dst)
        return layer


def view_of(name: str, array: Any) -> View:
    """An array whose library restride only borrows from counts as what it was borrowed as."""
    try:
        array = array.detach() if getattr(array, "requires_grad", False) is True else array
        return library_of(array).view(array, None)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{name} cannot be read: {error}") from None


def on_host(view: View) -> NDArray[Any]:
    """A contiguous copy. It waits for the device."""
    spec = view.library.spec(view)
    plain = permutation(tuple(range(len(spec.shape))), len(spec.shape))
    copy = convert(view.array, *plain, Options(), device="cpu")
    values: NDArray[Any] = host_array(library_of(copy).view(copy, None))
    return values


def gather(tensors: Mapping[str, Any], scheme: Scheme) -> Given:
    stated = None
    offset: dict[str, View] = {}
    if NF4_STATE in scheme.keys and tensors.get(NF4_STATE) is not None:
        scheme, stated, offset = _nf4_state(view_of(NF4_STATE, tensors[NF4_STATE]))
    views = {}
    for tensor in scheme.tensors:
        if (key := tensor.key) in offset:
            views[key] = offset[key]
        elif (array := tensors.get(key)) is not None:
            views[key] = view_of(key, array)
        elif tensor.default is None:
            given = ", ".join(map(str, tensors)) or "nothing"
            raise ArgumentError(f"{key} is missing, and {scheme.name} needs it; given: {given}")
    if SHAPE in views:
        if tensors.get("weight_g_idx") is not None:
            raise ArgumentError(f"weight_g_idx gives an activation order, which is not read in {scheme.name}")
        stated = _stated_shape(views[SHAPE], views[scheme.scales.key])
    return Given(scheme, views, stated)


def _stated_shape(shape: View, scales: View) -> tuple[int, ...] | None:
    """With 8 groups or more, one K alone fits the other tensors, which spares a wait for the device."""
    spec = shape.library.spec(shape)
    if not spec.dtype.is_integer or spec.shape[-1:] != (2,) or 0 in spec.shape:
        raise ArgumentError(
            f"{SHAPE} has dtype {spec.dtype} and shape {spec.shape}, but must hold two integers"
        )
    if shape.library.device(shape, None) is not None and scales.signature[0][-1:] >= (8,):
        return None
    return tuple(looked_at(shape).reshape(-1, 2)[0].tolist())


def looked_at(view: View) -> NDArray[Any]:
    """Copied only if it is on a device."""
    return host_array(view) if view.library.device(view, None) is None else on_host(view)


def _nf4_state(view: View) -> tuple[Scheme, tuple[int, ...], dict[str, View]]:
    try:
        state = json.loads(looked_at(view).tobytes())
    except (ValueError, RecursionError):
        state = None
    match state:
        case {"quant_type": "nf4", "blocksize": int(group), "shape": [*shape]} if (
            group in _NF4_GROUPS
            and len(shape) in (2, 3)
            and all(type(each) is int and each > 0 for each in shape)
        ):
            match state.get("nested_blocksize"), state.get(NF4_OFFSET):
                case None, None:
                    return nf4(group, 0), tuple(shape), {}
                case int(nested), int(offset) | float(offset) if nested in _NF4_GROUPS:
                    return nf4(group, nested), tuple(shape), {NF4_OFFSET: host_values(np.float32(offset))}
    raise ArgumentError(
        f"{NF4_STATE} must be JSON with nf4's quant_type, blocksize and shape, as bitsandbytes writes it"
    )


def examine(given: Given, k: int | None, stored_15: Stored15) -> Findings:
    """Raises if the layer is at fault."""
    specs = {key: view.library.spec(view) for key, view in given.views.items()}
    scheme = variant(specs, given.scheme)
    layer, order, zero_points = measure(specs, scheme, k, given.stated), None, None
    if G_IDX in scheme.keys and G_IDX not in layer.absent:
        order = on_host(given.views[G_IDX]).astype(np.int64).reshape(layer.experts, layer.k)
        layer, order = _grouped(layer, order, scheme)
    if (zeros := scheme.holders.get(ZERO)) and zeros.container and zeros.key not in layer.absent:
        zero_points = _zero_points(on_host(given.views[zeros.key]), layer, scheme, stored_15)
    shape = given.stated if given.stated and NF4_STATE in specs else (*layer.stack, layer.n, layer.k)
    return Findings(scheme, layer, shape, zero_points, order)


def _grouped(layer: Layer, order: NDArray[Any], scheme: Scheme) -> tuple[Layer, NDArray[Any] | None]:
    if order.min() < 0 or order.max() >= layer.groups:
        raise ArgumentError(
            f"g_idx runs from {order.min()} to {order.max()}, but scales has {layer.groups} groups"
        )
    counted = layer if scheme.pads_k else layer._replace(group=int(np.count_nonzero(order[0] == 0)))
    if counted.group and order[0, -1] == layer.groups - 1 and (order == usual_order(counted)).all():
        return counted, None
    return layer, order


def _zero_points(stored: NDArray[Any], layer: Layer, scheme: Scheme, stored_15: Stored15) -> NDArray[Any]:
    width, tensor, offset = scheme.code_bits, scheme.holders[ZERO], scheme.zero_offset
    highest = (1 << width) - 1
    if offset and stored_15 == "borrow" and width != 3:
        # A 1 was taken from all the fields of an int32 at once, and so it is given back.
        stored, offset = stored.view(np.uint32) + np.uint32(0xFFFFFFFF // highest), 0
    sizes = {"E": layer.experts, "N": layer.n, "K": layer.groups}
    if width == 3:
        triples = np.unpackbits(stored.view(np.uint8), bitorder="little").reshape(-1, 3)
        fields = triples[:, 0] | triples[:, 1] << 1 | triples[:, 2] << 2
        flat, fmt = fields, Format("EKN", "uint8")
    else:
        flat, fmt = stored.reshape(-1).view(np.uint8), Format("E" + tensor.layout, tensor.field.dtype)
    values: NDArray[Any] = convert(flat, fmt, "ENK", Options(DTYPES["uint16"], sizes)) + np.uint16(offset)
    if stored_15 in (None, "borrow") and (is_unclear := values > highest).any():
        raise ArgumentError(
            f"{tensor.key} stores {highest} for {first_place(is_unclear, layer)}, which some {scheme.name} loaders "
            f"read as a zero point of {highest + 1} and others as 0; choose with stored_15 (--stored-15 in the command)"
        )
    return values & highest if stored_15 == 0 else values
