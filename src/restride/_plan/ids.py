"""The ids of one call, from whatever the caller gave. Those on the host are copied and checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from restride._base.arguments import by_axis
from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._base.lazy import lazy
from restride._describe.indexes import ARGUMENTS, SKIPPED, IndexKind, IndexSpec
from restride._describe.nest import DST, SRC
from restride._plan.operands import host_array, host_values, is_plain_array
from restride._runtime.arrays import ArrayType, View, library_of


class Indexes(NamedTuple):
    """`index` and `out_index`, as the caller gave them."""

    read: Mapping[str, Any] | None = None
    written: Mapping[str, Any] | None = None

    def by_name(self) -> dict[str, Any]:
        """Unchecked, under the names that a job has for them."""
        sides = zip(ARGUMENTS.values(), self, strict=True)
        return {
            f"{side}_{axis.upper()}": ids
            for side, given in sides
            if given is not None
            for axis, ids in given.items()
        }


class CallIds:
    def __init__(self, indexes: Indexes, stream: object) -> None:
        self.views: dict[str, View] = {}
        self._on_host: dict[IndexKind, Any] = {}
        kinds = []
        for side, given in zip(ARGUMENTS, indexes, strict=True):
            for axis, ids in by_axis(ARGUMENTS[side], given).items() if given is not None else ():
                kinds.append(kind := IndexKind(side, axis))
                self.views[kind.name] = self._read(kind, ids, stream)
        self.kinds = tuple(kinds)

    def _read(self, kind: IndexKind, ids: Any, stream: object) -> View:
        if isinstance(ids, (list, tuple, range)):
            values = _from_list(kind, ids)
        elif ids is None or isinstance(ids, (int, float, str, slice, np.generic, Set, Iterator)):
            raise ArgumentTypeError(f"{kind} must be a list or an array of ids, not {repr(ids)[:80]}")
        else:
            view = library_of(ids).view(ids, stream)
            if view.memory is not None or view.library.device(view, None):
                return view
            view.library.check_readable(view.array)
            values = np.array(host_array(view))
        if values.dtype.kind != "i" or values.itemsize < 4:
            raise kind.dtype_error(values.dtype)
        self._on_host[kind] = values
        return host_values(_last_of_each(values) if kind.side == DST and values.ndim == 1 else values)

    @lazy
    def kept(self) -> tuple[dict[str, Any], ...]:
        """`index` and `out_index` again, with the copies in place of those on the host."""
        arrays = {kind: self._on_host.get(kind, self.views[kind.name].array) for kind in self.kinds}
        return tuple(
            {kind.axis: ids for kind, ids in arrays.items() if kind.side == side} for side in (SRC, DST)
        )

    @property
    def slots_on_host(self) -> dict[str, Any]:
        return {axis: ids for (side, axis), ids in self._on_host.items() if side == DST}

    @property
    def on_device(self) -> bool:
        return len(self._on_host) < len(self.kinds)

    def check(self, extents: Sequence[int]) -> None:
        """`extents` are those that the ids must stay below, in the order of their kinds."""
        for kind, extent in zip(self.kinds, extents, strict=True):
            ids, lowest = self._on_host.get(kind), SKIPPED if kind.side == DST else 0
            if ids is not None and ids.size and (ids.min() < lowest or ids.max() >= extent):
                first = int(np.argmax((ids < lowest) | (ids >= extent)))
                raise ArgumentError(kind.range_error(f"{kind}[{first}] is", ids[first], extent))


def spec_of(kind: IndexKind, type_: ArrayType) -> IndexSpec:
    if type_.device and not is_plain_array(type_):
        raise ArgumentTypeError(f"{kind} on a device must be a plain array, aligned and in native byte order")
    return IndexSpec(kind, type_.spec, is_on_host=type_.device is None)


def _from_list(kind: IndexKind, ids: Sequence[Any]) -> Any:
    try:
        values = np.array(ids) if len(ids) else np.empty(0, np.int64)
    except (TypeError, ValueError):
        values = np.array(None)
    if values.dtype.kind not in "iu" or values.dtype == np.uint64:
        raise ArgumentTypeError(f"{kind} must hold whole numbers within int64, not {str(ids)[:80]}")
    return values.astype(np.int64, copy=False)


def _last_of_each(slots: Any) -> Any:
    """With all but the last of equal slots skipped, so that threads never race for one."""
    ordered = np.sort(slots)
    if not (ordered[1:] == ordered[:-1]).any():
        return slots
    kept, last = np.full_like(slots, SKIPPED), len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]
    kept[last] = slots[last]
    return kept
