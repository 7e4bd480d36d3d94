"""Calls with ids or with scales to find. They are no operators of any framework, and run as they come."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from restride import _plan
from restride._base.arguments import by_axis
from restride._base.errors import ArgumentError
from restride._format.formats import Format, declared_quant
from restride._format.quant import Quant
from restride._interop.graph_breaks import ends_graph
from restride._plan import Compiled, Indexes, Options, QuantizeOptions

convert_indexed = ends_graph(_plan.convert_indexed)


@ends_graph
def call_plan_anew(
    plan: Compiled,
    arguments: tuple[Format, Format, Options],
    x: Any,
    indexes: Indexes,
    quants: tuple[Quant | None, Quant | None],
    out: Any,
    stream: Any,
) -> Any:
    """With new ids or quants. Those of the planned kinds find the plan's kernel in the cache."""
    src, dst = map(_with_quant, ("src", "dst"), arguments[:2], quants)
    indexes = Indexes(*map(_with_ids, ("index", "out_index"), plan.ids.kept, indexes))
    options = arguments[2]._replace(dtype=plan.conversion.dst.element, sizes=plan.sizes, tune="none")
    device = None if out is not None or plan.device == plan.ends["src"].device else str(plan.device or "cpu")
    return _plan.convert_indexed(x, src, dst, options, indexes, out, device, stream, plan)


def _with_quant(side: str, planned: Format, quant: Quant | None) -> Format:
    if quant is None:
        return planned
    if declared_quant(planned) is None:
        raise ArgumentError(f"{side}_quant was given, but this plan's {side} has no quant; plan with one")
    return Format(planned, quant=quant)


def _with_ids(
    argument: str, planned: Mapping[str, Any], given: Mapping[str, Any] | None
) -> Mapping[str, Any]:
    if given is None:
        return planned
    ids = by_axis(argument, given)
    if unplanned := ids.keys() - planned.keys():
        raise ArgumentError(
            f"{argument} names {', '.join(sorted(unplanned))}, for which this plan has none; plan with it"
        )
    return {**planned, **ids}


@ends_graph
def quantize(
    x: Any,
    src: str | Format,
    dst: str | Format,
    *,
    dtype: Any = None,
    block: Mapping[str, int] | None = None,
    symmetric: bool = True,
    sizes: Mapping[str, int] | None = None,
    out: Any = None,
    scales: Any = None,
    zero_points: Any = None,
    out_index: Mapping[str, Any] | None = None,
    stream: Any = None,
) -> tuple[Any, Quant]:
    """Find each block's scale in the data, and convert to codes with it.

    Args:
        x: An array of any library, as for `convert`. The results are on its device.
        src: The format of x.
        dst: The format of the codes, without a quant.
        dtype: That of the codes: a float8, float4 or integer type. By default that of `dst` or `out`.
        block: The extent of a block along each axis, as in `Quant`. By default the whole tensor has one scale.
        symmetric: The scale is the block's largest magnitude over the largest code. If False, the codes span the
            block's own range and 0, and each block has a zero point too.
        sizes: As for `convert`.
        out: Where to write the codes.
        scales: Where to write the scales: float32, with a dimension for each axis of `block`.
        zero_points: Likewise, in the codes' dtype, or in bytes for smaller codes.
        out_index: The positions to write along some axes, in `out` and in those two arrays.
        stream: As for `convert`.

    Returns:
        The codes, and the `Quant` that says what they stand for.
    """
    options = QuantizeOptions(dtype, block, symmetric, sizes)
    return _plan.quantize(x, src, dst, options, (out, scales, zero_points), Indexes(None, out_index), stream)
