"""`Plan`: a compiled conversion."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from restride._api.indexed import call_plan_anew
from restride._base.errors import ArgumentTypeError
from restride._base.modules import loaded
from restride._format.formats import Format, format_of
from restride._format.quant import Quant
from restride._interop.graph_breaks import outside_graph
from restride._plan import Compiled, Indexes, Options
from restride._runtime.arrays import ArrayType, Device, Library
from restride._runtime.arrays.tracking import is_compiling, is_tracked
from restride._runtime.devices import read_device


class Plan:
    """A conversion that is compiled and ready: call it with arrays like those that it was planned for.

    `restride.plan` makes these. A plan may be called from many threads at once, and pickled.
    """

    def __init__(self, compiled: Compiled, src: Format, dst: Format, options: Options) -> None:
        self._compiled, self._arguments = compiled, (src, dst, options)
        self._stream, self._shortcuts = compiled.stream, compiled.shortcuts
        self._has_ids = bool(compiled.ids.kinds)

    def __call__(
        self,
        x: Any,
        *,
        index: Mapping[str, Any] | None = None,
        out: Any = None,
        out_index: Mapping[str, Any] | None = None,
        src_quant: Quant | None = None,
        dst_quant: Quant | None = None,
        stream: Any = None,
    ) -> Any:
        """Convert `x`, into `out` or else into a new array, on `stream` or else the one that was planned.

        Any ids and quants take the place of the planned ones, for this call.
        """
        if stream is None:
            stream = self._stream
        if self._has_ids or not (index is out_index is None and src_quant is dst_quant is None):
            changes = Indexes(index, out_index), (src_quant, dst_quant)
            return call_plan_anew(self._compiled, self._arguments, x, *changes, out, stream)
        if type(x) is not np.ndarray and is_tracked(x):
            from restride._interop import pytorch

            return pytorch.call_plan(self._compiled, x, *self._arguments, out, stream)
        if hasattr(loaded, "torch") and is_compiling():
            return outside_graph(Compiled.__call__, self._compiled, x, out, stream)
        if stream is None and (result := self._shortcuts[out is None](x, out)) is not None:
            return result
        return self._compiled(x, out, stream)

    @property
    def source(self) -> str:
        """The source text of the plan's kernels: LLVM IR, CUDA or OpenCL C."""
        return self._compiled.source

    def explain(self) -> str:
        """What the plan does and how: formats, sizes, loops and schedule."""
        return self._compiled.explain()

    def __repr__(self) -> str:
        conversion, route = self._compiled.conversion, self._compiled.program.setting.summary
        return f"<Plan {format_of(conversion.src)!r} to {format_of(conversion.dst)!r}: {route}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code cannot be pickled, so a plan goes as its arguments and its arrays' types."""
        compiled = self._compiled
        if compiled.stream is not None:
            raise _unpicklable("a stream or queue of its own", "give that to each call instead")
        if compiled.operands.on_device or compiled.ids.on_device:
            raise _unpicklable("a mean, a std, scales or ids on a device", "pass them from the host")
        ends = {name: (end._replace(device=None), _name(end.device)) for name, end in compiled.ends.items()}
        return _plan_again, (
            self._arguments,
            ends,
            _name(compiled.device),
            compiled.library,
            compiled.ids.kept,
        )


def _plan_again(
    arguments: tuple[Format, Format, Options],
    ends: dict[str, tuple[ArrayType, str]],
    device: str,
    library: Library,
    ids: tuple[dict[str, Any], ...] = (),
) -> Plan:
    types = {name: end._replace(device=read_device(where).open()) for name, (end, where) in ends.items()}
    return Plan(
        Compiled(*arguments, types, read_device(device).open(), library, None, Indexes(*ids)), *arguments
    )


def _name(device: Device) -> str:
    name = str(device or "cpu")
    if read_device(name).open() != device:
        raise _unpicklable("arrays in an OpenCL context of the caller's", 'plan with device="opencl"')
    return name


def _unpicklable(what: str, remedy: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"this plan cannot be pickled, as it has {what}; {remedy}")
