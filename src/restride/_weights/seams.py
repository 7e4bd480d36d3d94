"""Where a layer can be cut along N or K, and what that means for each of its tensors.

It all follows from the scheme's declaration. Take awq along K, with groups of 128. `qweight` is [K, N/8], and can be
cut at any input. `scales` is [G, N], and can be cut at every 128th. So the layer's seams are 128 apart, and the part of
`scales` before input 256 is as long as the `scales` of a layer with K = 256.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._base.arithmetic import ceil_div
from restride._base.errors import ArgumentError
from restride._base.lazy import lazy
from restride._codegen.lower.records import EXPERT, GROUP, TABLE
from restride._describe.placement import ArraySpec
from restride._plan import host_values
from restride._runtime.arrays import View
from restride._weights.examining import Findings, examine, gather, looked_at, view_of
from restride._weights.layer import usual_order
from restride._weights.schemes.declaration import FLOAT, SCALE, WHOLE, ZERO, Layer, Scheme, Tensor, plain
from restride._weights.schemes.integers import G_IDX, NF4_OFFSET, NF4_STATE, nf4

BIAS = plain("bias", "addend", FLOAT, shape=lambda layer: (layer.n,))
"""No scheme declares it, but any layer may have it."""


@dataclass(frozen=True, eq=False)
class Seamed:
    """A layer, seen along one axis."""

    name: str
    axis: str
    found: Findings
    views: Mapping[str, View]
    others: Mapping[str, Any]
    """What else the caller's mapping holds."""
    shares_groups: bool = False
    """Every part along K has all the groups, which are whole rows, or scattered by a g_idx."""

    @classmethod
    def read(cls, name: str, tensors: Mapping[str, Any], scheme: Scheme, axis: str, k: int | None) -> Seamed:
        given = gather(tensors, scheme)
        if scheme.pads_k and k is None:
            k = _longest_k(given.views, scheme)
        # Zero points only move, so it does not matter what a stored 15 means.
        found, views = examine(given, k, 16), dict(given.views)
        others = {
            key: each for key, each in tensors.items() if key not in given.scheme.keys and each is not None
        }
        if BIAS.key in others:
            views[BIAS.key] = view_of(BIAS.key, others.pop(BIAS.key))
        layer = cls(name, axis, found, views, others)
        if BIAS.key in views and (shape := layer.spec(BIAS.key).shape) != found.shape[:-1]:
            raise ArgumentError(
                f"bias has shape {shape}, but a weight of {found.shape} needs {found.shape[:-1]}"
            )
        return layer

    @property
    def scheme(self) -> Scheme:
        return self.found.scheme

    @property
    def dimension(self) -> int:
        return len(self.found.shape) - 2 + "NK".index(self.axis)

    @property
    def extent(self) -> int:
        return self.found.shape[self.dimension]

    @property
    def is_flat(self) -> bool:
        """Its groups run on from one row into the next."""
        return NF4_STATE in self.scheme.keys

    @property
    def may_share_groups(self) -> bool:
        scheme, found = self.scheme, self.found
        is_free = (scheme.any_group and not scheme.pads_k) or scheme.groups == (WHOLE,)
        return self.axis == "K" and is_free and (found.order is not None or found.layer.groups == 1)

    def spec(self, key: str) -> ArraySpec:
        return self.views[key].library.spec(self.views[key])

    def weight_shape(self, extent: int) -> tuple[int, ...]:
        return (*self.found.shape[: self.dimension], extent, *self.found.shape[self.dimension + 1 :])

    def resized(self, extent: int) -> Layer:
        layer = self.found.layer
        if self.axis == "N" and not self.is_flat:
            return layer._replace(n=extent)
        k = math.prod(self.weight_shape(extent)) if self.is_flat else extent
        if self.shares_groups:
            return layer._replace(k=k, group=k if layer.groups == 1 else layer.group)
        return layer._replace(k=k, groups=ceil_div(k, layer.group))

    def shape(self, tensor: Tensor, extent: int) -> tuple[int, ...]:
        """Of a tensor, if the axis had this extent."""
        return (
            self.weight_shape(extent)[:-1]
            if tensor is BIAS
            else self.scheme.shape(tensor, self.resized(extent))
        )

    def rows(self, tensor: Tensor) -> int:
        """How often the axis runs through a tensor."""
        if self.is_flat or tensor is BIAS:
            return math.prod(self.found.shape[: self.dimension])
        outside = len(self.found.layer.stack) + tensor.layout.index(self.axis)
        return math.prod(self.shape(tensor, self.extent)[:outside])

    def column(self, tensor: Tensor, position: int) -> int:
        """Where a seam, or the end, lies in each of those runs."""
        if position == self.extent:
            return math.prod(self.spec(tensor.key).shape) // self.rows(tensor)
        return math.prod(self.shape(tensor, position)) // self.rows(tensor)

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether every part has all of it."""
        if tensor.field.per != GROUP:
            return tensor.field.per in (EXPERT, TABLE)
        return self.shares_groups if self.axis == "K" else self.scheme.block_rows == WHOLE

    def step(self, tensor: Tensor) -> int:
        """How far apart one tensor's seams are."""
        layer, field, along = self.found.layer, tensor.field, "K" if self.is_flat else self.axis
        if along == "K":
            step = field.record[0] or (layer.group if field.per == GROUP else field.per)
        else:
            step = self.scheme.rows_of_block(layer) if field.per == GROUP else 1
        if along == ("N" if "n" in tensor.layout else "K") and not field.record[0]:
            bits = tensor.element(layer).bits
            step *= math.lcm(bits, tensor.dtype(layer).bits) // bits
        return step // math.gcd(step, self.found.shape[-1]) if along != self.axis else step

    def has_seams_at(self, tensor: Tensor, positions: Iterable[int]) -> bool:
        ends = [self.extent] * (self.is_flat and self.rows(tensor) > 1)
        return all(each % self.step(tensor) == 0 for each in (*positions, *ends))

    @lazy
    def loose_zero_points(self) -> Tensor | None:
        """Those that are packed, where the scheme lets them end within a byte or a word."""
        zeros = self.scheme.holders.get(ZERO)
        return zeros if zeros and zeros.container and self.scheme.codes.lies_in_rows else None

    @property
    def binding(self) -> list[Tensor]:
        """The tensors that allow no cut between their seams. The others can be written anew."""
        return [
            tensor
            for tensor in self.scheme.present(self.found.layer)
            if tensor.fields
            and not self.is_shared(tensor)
            and tensor not in (self.loose_zero_points, self.scheme.holders.get("outer"))
        ]

    @lazy
    def spacing(self) -> int:
        """How far apart the layer's seams are."""
        return math.lcm(*map(self.step, self.binding))

    def obstacle(self, position: int) -> str:
        """What a position that is no seam lies within, for a message."""
        tensor = next(
            each
            for each in (self.scheme.scales, *self.binding)
            if each in self.binding and position % self.step(each)
        )
        step = self.step(tensor)
        if tensor.field.record[0]:
            return f"a record of {step} weights"
        if tensor is not self.scheme.scales:
            return f"{step} {'outputs' if self.axis == 'N' else 'inputs'} that are packed together in {tensor.key}"
        return (
            f"a group of {self.found.layer.group}"
            if self.axis == "K" or self.is_flat
            else f"a block of {step} rows"
        )

    def check_rows_end_at_seams(self) -> None:
        if not all(self.has_seams_at(tensor, ()) for tensor in self.binding):
            raise ArgumentError(
                f"{self.name} has {self.axis} = {self.extent}, so its groups of {self.found.layer.group} run on "
                f"into the next {'row' if self.axis == 'K' else 'expert'}, and it has no seams along {self.axis}"
            )

    def values(self, tensor: Tensor) -> NDArray[Any]:
        """On the host, and flat. A tensor that is left out counts as its default."""
        if tensor is self.loose_zero_points:
            return self.zero_points().reshape(-1)
        if tensor.key in self.found.layer.absent:
            return np.full(self.found.layer.experts, tensor.default, tensor.field.dtype.to_numpy())
        return np.asarray(looked_at(self.views[tensor.key]), self.spec(tensor.key).dtype.to_numpy()).reshape(
            -1
        )

    def zero_points(self) -> NDArray[Any]:
        """As [E, N, G]."""
        layer, found = self.found.layer, self.found.zero_points
        default = self.scheme.holders[ZERO].default
        return np.full((layer.experts, layer.n, layer.groups), default, np.uint16) if found is None else found

    def order(self) -> NDArray[Any]:
        """The group of each input, as [E, K]."""
        layer = self.found.layer
        return usual_order(layer).reshape(layer.experts, -1) if self.found.order is None else self.found.order

    def state(self) -> dict[str, Any]:
        """What nf4 says of itself."""
        state: dict[str, Any] = json.loads(looked_at(self.views[NF4_STATE]).tobytes())
        is_nested = NF4_OFFSET in self.views
        return {key: value for key, value in state.items() if is_nested or not key.startswith("nested_")}

    def with_plain_scales(self) -> Seamed:
        """Scales that were quantised in turn, as the float32 that they stand for."""
        if NF4_OFFSET not in self.views:
            return self
        holders, group = self.scheme.holders, self.found.layer.group
        codes, table, outer, offset = (
            self.values(holders[name]) for name in (SCALE, "inner", "outer", "offset")
        )
        with np.errstate(all="ignore"):
            scales = (
                table[codes.view(np.uint8)] * outer.repeat(holders["outer"].field.per // group)[: codes.size]
                + offset
            )
        scheme = nf4(group, 0)
        views = {key: view for key, view in self.views.items() if key in (*scheme.keys, BIAS.key)}
        return replace(
            self,
            found=self.found._replace(scheme=scheme),
            views=views | {scheme.scales.key: host_values(scales)},
        )


def _longest_k(views: Mapping[str, View], scheme: Scheme) -> int:
    """Of a scheme that pads K, if no g_idx tells."""
    codes, order = (views[key].signature[0] if key in views else () for key in (scheme.codes.key, G_IDX))
    return order[-1] if order and order[-1] else 2 * math.prod(codes[-2:])
