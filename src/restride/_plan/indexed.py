"""The call that converts through ids."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._base.modules import loaded
from restride._describe.indexes import name_on_host
from restride._describe.nest import DST, SRC
from restride._format.formats import Format, format_key
from restride._format.quant import is_array
from restride._plan.cache import find_program
from restride._plan.compiled import Compiled
from restride._plan.conversions import Options, read_call, view_of_out
from restride._plan.devices import stream_or_queue
from restride._plan.ids import CallIds, Indexes
from restride._plan.operands import quant_values
from restride._plan.repeats import RepeatableCall
from restride._plan.running import run
from restride._runtime.arrays import library_of
from restride._runtime.arrays.tracking import is_lazy, is_traced_by_jax, is_tracked, recorder
from restride._runtime.cpu.float_mode import in_default_float_mode


def convert_indexed(
    x: Any,
    src: str | Format,
    dst: str | Format,
    options: Options,
    indexes: Indexes,
    out: Any,
    device: Any,
    stream: Any,
    plan: Compiled | None = None,
) -> Any:
    """As `convert`. With a plan, x and out must be of the types that it was made for."""
    call = None
    if stream is device is options.mean is options.std is None:
        call = _repeatable(x, src, dst, options, indexes, out, plan and plan.identity)
        if call and (results := call.repeated()) is not None:
            return results.get(DST, out)
    check_is_plain(x, "a plan with ids or new quants" if plan else "a call with index or out_index")
    if plan:
        plan.check_ends(x, out, stream)
    return _convert(x, src, dst, options, indexes, out, device, stream_or_queue(stream, device), call)


def _repeatable(
    x: Any, src: str | Format, dst: str | Format, options: Options, indexes: Indexes, out: Any, plan: Hashable
) -> RepeatableCall | None:
    if not getattr(x, "is_cuda", False):
        return None
    quants = quant_values(src, dst)
    arrays = {name: each for name, each in quants.items() if is_array(each)}
    if arrays and len(quants) > 2:
        # Whether two quants are the same depends on their addresses.
        return None
    dtype, sizes, _, _, *rules = options
    try:
        key = format_key(src), format_key(dst), dtype, tuple((sizes or {}).items()), plan, *rules
        return RepeatableCall.of_step(key, {SRC: x, DST: out, **arrays, **indexes.by_name()})
    except (AttributeError, TypeError):
        return None


@in_default_float_mode
def _convert(
    x: Any,
    src: str | Format,
    dst: str | Format,
    options: Options,
    indexes: Indexes,
    out: Any,
    device: Any,
    stream: Any,
    call: RepeatableCall | None,
) -> Any:
    library, ids = library_of(x), CallIds(indexes, stream)
    views = {SRC: library.view(x, stream)}
    if out is not None:
        views[DST] = view_of_out(out, stream)
    task, operands, sizes = read_call(
        src, dst, options, stream, has_out=out is not None, is_tensor=True, indexes=ids.kinds
    )
    views |= operands.views | ids.views
    program = find_program(task, list(views.values()), sizes, library, device, stream)
    conversion = program.setting.job.about
    ids.check(program.id_extents)
    operands.check_reached(ids.slots_on_host, conversion.dst.element)
    if out is not None:
        operands.check_apart_from(views[DST], program.footprints[1])
    values = (operands.values_for(conversion),)
    views |= operands.views_for(conversion)
    views |= {name_on_host(name): view for name, view in ids.views.items() if name in program.setting.on_host}
    results = run(program, views, values, stream)
    if call:
        call.note(program, views, values, {name: name for name in results})
    return results.get(DST, out)


def check_is_plain(x: Any, what: str) -> None:
    if is_lazy(x):
        raise ArgumentTypeError(f"{what} cannot take a Dask array; compute it first, or use map_blocks")
    if is_traced_by_jax(x):
        raise ArgumentTypeError(f"{what} cannot be traced by JAX; make it outside jit, vmap and grad")
    if is_tracked(x):
        if watching := recorder(loaded.torch):
            raise ArgumentError(f"{what} cannot be recorded or batched by {watching}; make it outside")
        raise ArgumentError(
            f"{what} has no gradient, and only torch.compile can trace around it; detach x, or make it outside"
        )
