"""New layers from stretches of others, whose ends are known to lie at seams.

Codes and scales are copied on their device, in one job. What only tells of a layer, such as its shape or its g_idx, is
worked out on the host, and so are zero points that a cut moves within their bytes.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._format.formats import Format
from restride._plan import Options, convert, host_values
from restride._runtime.arrays import View
from restride._weights.layer import check_extents
from restride._weights.schemes.declaration import Tensor
from restride._weights.schemes.integers import G_IDX, NF4_OFFSET, NF4_STATE, SHAPE
from restride._weights.seams import BIAS, Seamed
from restride._weights.splicing import Columns, Splice, splice


class Stretch(NamedTuple):
    layer: Seamed
    start: int
    stop: int

    @property
    def groups(self) -> slice:
        """Those that it takes along K."""
        layer = self.layer
        if layer.axis == "N" or layer.shares_groups:
            return slice(0, layer.found.layer.groups)
        end = layer.found.layer.groups if self.stop == layer.extent else layer.resized(self.stop).groups
        return slice(layer.resized(self.start).groups, end)


def assemble(results: Sequence[Sequence[Stretch]]) -> list[dict[str, Any]]:
    """One layer for each list of stretches."""
    views: dict[str, View] = {}
    layers = [dict(_Assembly(stretches, views).splices()) for stretches in results]
    made = iter(splice([each for layer in layers for each in layer.values()], views))
    return [{key: next(made) for key in layer} for layer in layers]


class _Assembly:
    """Of one layer. It adds what it reads to `views`."""

    def __init__(self, stretches: Sequence[Stretch], views: dict[str, View]) -> None:
        self._stretches, self._views, self._first = stretches, views, stretches[0].layer
        self._extent = sum(stop - start for _, start, stop in stretches)
        self._layer = self._first.resized(self._extent)
        self._appends_groups = self._first.axis == "K" and not (
            self._first.shares_groups or self._first.is_flat
        )
        if self._appends_groups:
            self._layer = self._layer._replace(
                groups=sum(each.groups.stop - each.groups.start for each in stretches)
            )
        check_extents("the result", self._layer)

    def splices(self) -> Iterator[tuple[str, Splice]]:
        first = self._first
        for tensor in first.scheme.tensors:
            having = [
                each.layer for each in self._stretches if tensor.key not in each.layer.found.layer.absent
            ]
            needs_order = (
                tensor.key == G_IDX and self._layer.k % self._layer.group and not first.scheme.pads_k
            )
            if tensor.key == NF4_OFFSET or not (having or needs_order):
                continue
            if not tensor.fields:
                yield tensor.key, self._from_host(self._fact(tensor, having))
            elif first.is_shared(tensor):
                yield tensor.key, self._copy(having[0], tensor)
            elif tensor is first.loose_zero_points and not self._has_seams(tensor):
                yield (
                    tensor.key,
                    self._from_host(
                        self._zero_points(tensor).view(having[0].spec(tensor.key).dtype.to_numpy())
                    ),
                )
            else:
                yield tensor.key, self._joined(tensor, first.scheme.shape(tensor, self._layer))
        if BIAS.key in first.views and first.axis == "N":
            yield BIAS.key, self._joined(BIAS, first.shape(BIAS, self._extent))
        elif BIAS.key in first.views and self._stretches[0].start == 0:
            # The parts' outputs are summed, so only one may add it.
            yield BIAS.key, self._copy(first, BIAS)

    def _has_seams(self, tensor: Tensor) -> bool:
        ends = [stop for _, _, stop in self._stretches[:-1]] + [start for _, start, _ in self._stretches]
        ends += [stop for layer, _, stop in self._stretches if stop != layer.extent]
        is_in_all = all(tensor.key in layer.views for layer, _, _ in self._stretches)
        return is_in_all and self._first.has_seams_at(tensor, ends)

    def _source(self, layer: Seamed, tensor: Tensor) -> str:
        self._views[name := f"{tensor.key} of {layer.name}"] = layer.views[tensor.key]
        return name

    def _copy(self, layer: Seamed, tensor: Tensor) -> Splice:
        return Splice.copy_of(self._source(layer, tensor), layer.spec(tensor.key))

    def _from_host(self, values: NDArray[Any]) -> Splice:
        view = self._views[name := f"values {len(self._views)}"] = host_values(values)
        return Splice.copy_of(name, view.library.spec(view))

    def _joined(self, tensor: Tensor, shape: tuple[int, ...]) -> Splice:
        columns = tuple(
            Columns(self._source(layer, tensor), layer.column(tensor, start), layer.column(tensor, stop))
            for layer, start, stop in self._stretches
        )
        return Splice(shape, self._first.spec(tensor.key).dtype, self._first.rows(tensor), columns)

    def _fact(self, tensor: Tensor, having: Sequence[Seamed]) -> NDArray[Any]:
        layer, first = self._layer, self._first
        if tensor.key == NF4_STATE:
            state = first.state() | {"shape": first.weight_shape(self._extent)}
            return np.frombuffer(json.dumps(state).encode(), np.uint8)
        values = np.tile([layer.n, layer.k], layer.experts) if tensor.key == SHAPE else self._order()
        dtype = having[0].spec(tensor.key).dtype if having else tensor.dtype(layer)
        dtype = dtype if values.max() <= dtype.highest else tensor.dtype(layer)
        return values.astype(dtype.to_numpy()).reshape(first.scheme.shape(tensor, layer))

    def _order(self) -> NDArray[Any]:
        if self._first.axis == "N":
            return self._first.order()
        orders, before = [], 0
        for each in self._stretches:
            orders.append(each.layer.order()[:, each.start : each.stop] - each.groups.start + before)
            before += (each.groups.stop - each.groups.start) * self._appends_groups
        return np.concatenate(orders, axis=1)

    def _zero_points(self, tensor: Tensor) -> NDArray[Any]:
        first, layer = self._first, self._layer
        parts = [
            each.layer.zero_points()[
                :, slice(each.start, each.stop) if first.axis == "N" else slice(None), each.groups
            ]
            for each in self._stretches
        ]
        values = np.concatenate(parts, axis="ENK".index(first.axis))
        packed = convert(values, "ENK", Format("E" + tensor.layout, tensor.field.dtype), Options())
        words: NDArray[Any] = packed.reshape(-1).view(tensor.dtype(layer).to_numpy())
        return words.reshape(first.scheme.shape(tensor, layer))
