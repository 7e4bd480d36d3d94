"""One conversion for each index of an array's leading dimensions, as `vmap` asks for.

A format has no room for another axis: a texture, a flat buffer or packed bytes would change their shape with it.
So one item is described, and its work then gains a loop for each of those dimensions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from restride._base.lazy import lazy
from restride._describe.job import Job
from restride._describe.nest import DST, SRC
from restride._describe.placement import ArraySpec, AxisPlacement, Digit, Placement
from restride._format.formats import Format
from restride._plan.cache import find_program
from restride._plan.conversions import ConvertTask, Options, read_call
from restride._plan.direct import Direct
from restride._plan.program import Program
from restride._plan.running import run
from restride._plan.task import Task, Types
from restride._runtime.arrays import View, library_of
from restride._runtime.cpu.float_mode import in_default_float_mode
from restride._runtime.launch import Launch, Values


@dataclass(frozen=True, eq=False)
class VmapTask(Task):
    item: ConvertTask
    depth: int
    """How many dimensions lead."""
    is_exact: bool

    @lazy
    def arrays(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.item.arrays

    @lazy
    def written(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.item.written

    @lazy
    def tune(self) -> str:  # type: ignore[override]
        return self.item.tune

    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        ends = {name: types[name].spec for name in (SRC, *self.written)}
        items = {name: types[name]._replace(spec=self._item_of(spec)) for name, spec in ends.items()}
        job = self.item.describe({**types, **items}, sizes)
        extents = {f"vmap {index}": extent for index, extent in enumerate(ends[SRC].shape[: self.depth])}
        if new := job.new.get(DST):
            ends[DST] = ArraySpec.dense((*extents.values(), *new.spec.shape), new.spec.dtype)
            job = job._replace(new={DST: new._replace(spec=ends[DST], texture=None)})

        def repeated(item: Placement, array: ArraySpec) -> Placement:
            axes = {
                axis: AxisPlacement((Digit(1, extent, stride * item.per_byte),))
                for (axis, extent), stride in zip(extents.items(), array.strides, strict=False)
            }
            return replace(item, axes={**axes, **item.axes})

        (only,) = job.passes
        source, target = repeated(only.work.source, ends[SRC]), repeated(only.work.target, ends[DST])
        work = replace(
            only.work,
            sizes={**extents, **only.work.sizes},
            target=target,
            inputs={**only.work.inputs, SRC: source},
        )
        return job._replace(passes=[only._replace(work=work)], apart=job.apart and [source, target])

    def _item_of(self, spec: ArraySpec) -> ArraySpec:
        return spec._replace(shape=spec.shape[self.depth :], strides=spec.strides[self.depth :])


_vmap_task = lru_cache(maxsize=256)(VmapTask)


class Prepared(NamedTuple):
    """A call that has passed its checks, with the arguments of `run`."""

    program: Program
    views: dict[str, View]
    values: tuple[Values]
    stream: object

    @property
    def only_launch(self) -> Launch | None:
        route = self.program.route
        return route.launches[0] if isinstance(route, Direct) and len(route.launches) == 1 else None


def prepare_vmapped(
    x: Any,
    src: str | Format,
    dst: str | Format,
    options: Options,
    depth: int,
    *,
    out: Any = None,
    device: Any = None,
    stream: object = None,
    is_exact: bool = False,
) -> Prepared:
    """Any `out` leads with the same dimensions as x."""
    ends = {SRC: x} if out is None else {SRC: x, DST: out}
    views = {name: library_of(array).view(array, stream) for name, array in ends.items()}
    task, operands, sizes = read_call(src, dst, options, stream, has_out=out is not None, is_tensor=True)
    arrays = [*views.values(), *operands.views.values()]
    program = find_program(_vmap_task(task, depth, is_exact), arrays, sizes, library_of(x), device, stream)
    conversion = program.setting.job.about
    return Prepared(
        program, views | operands.views_for(conversion), (operands.values_for(conversion),), stream
    )


@in_default_float_mode
def convert_vmapped(x: Any, src: str, dst: str, options: Options, depth: int, device: Any) -> Any:
    return run(*prepare_vmapped(x, src, dst, options, depth, device=device))[DST]
