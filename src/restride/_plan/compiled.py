"""A conversion that is compiled for arrays of one type, and that takes no others. `Plan` is its public face."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.conversion import Conversion
from restride._describe.indexes import sizes_of
from restride._describe.nest import DST, SRC
from restride._describe.placement import spell_sizes
from restride._format.formats import Format
from restride._plan.conversions import Options, read_call, view_of_out
from restride._plan.devices import stream_or_queue, types_beside, types_of
from restride._plan.ids import CallIds, Indexes
from restride._plan.program import Program, build_program
from restride._plan.running import check_values, run
from restride._plan.shortcuts import Shortcut, no_shortcut, shortcut_for
from restride._plan.task import Types
from restride._runtime.arrays import ArrayType, Device, Library, View, library_of, line_offset
from restride._runtime.cpu.float_mode import in_default_float_mode
from restride._runtime.launch import Location


class Compiled:
    @in_default_float_mode
    def __init__(
        self,
        src: str | Format,
        dst: str | Format,
        options: Options,
        ends: Types,
        device: Device,
        library: Library,
        stream: object = None,
        indexes: Indexes = Indexes(),
    ) -> None:
        """`ends` has the types of the source and of any `out`; `device` and `library` are for a new result."""
        self.ids = CallIds(indexes, stream)
        task, self.operands, sizes = read_call(
            src, dst, options, stream, has_out=DST in ends, is_tensor=True, indexes=self.ids.kinds
        )
        self.ends, self.device, self.library, self.stream = ends, device, library, stream
        self._operand_types = self.operands.types(ends[SRC].device or device)
        types = {**ends, **self._operand_types, **types_beside(self.ids.views, ends[SRC].device or device)}
        job = task.describe(types, sizes)
        self.ids.check(job.id_extents)
        self.conversion: Conversion = job.about
        self.operands.check_reached(self.ids.slots_on_host, self.conversion.dst.element)
        self._values = self.operands.values_for(self.conversion)
        self._operand_views = self.operands.views_for(self.conversion)
        self.program = build_program(task, job, types, device, library)
        check_values(self.program.setting, self._values)

        # Calls may bring an out where the plan had none, or the reverse. What the plan found out holds for all.
        self._task = replace(task, dst=self.conversion.dst, axes=tuple(self.conversion.sizes), tune="none")
        indexed = {kind.axis for kind in self.ids.kinds}
        self.sizes = {axis: size for axis, size in self.conversion.sizes.items() if axis not in indexed}
        self.sizes |= zip(task.axes, sizes, strict=True)
        """As a call of `convert` would give them."""
        self._stored: dict[str, Location] = {}
        self._by_alignment = {self._alignments(self.program.setting.types, has_out=DST in ends): self.program}
        self._by_signature: dict[Hashable, Program] = {}
        self.identity = object()
        """Stands for it in caches, which must not keep its arrays alive."""
        self._checked: set[Hashable] = set()
        self.shortcuts: list[Shortcut] = [no_shortcut, no_shortcut]
        """With `out`, and without. Each is made for the first arrays that pass the checks."""
        self._store_operands(self.program)

    @classmethod
    def for_arrays(
        cls,
        x: Any,
        src: str | Format,
        dst: str | Format,
        options: Options,
        out: Any,
        device: Any,
        stream: Any,
        indexes: Indexes = Indexes(),
    ) -> Compiled:
        library, stream = library_of(x), stream_or_queue(stream, device)
        views = {SRC: library.view(x, stream)} | ({} if out is None else {DST: view_of_out(out, stream)})
        views[SRC].library.check_readable(views[SRC].array)
        return cls(src, dst, options, *types_of(views, device, stream), library, stream, indexes)

    def __call__(self, x: Any, out: Any, stream: Any) -> Any:
        views = {SRC: self.view(x, stream)} | ({} if out is None else {DST: view_of_out(out, stream)})
        key = (
            *[view.signature for view in views.values()],
            out is not None and line_offset(views[DST]),
        )
        program = self._by_signature.get(key) or self._by_signature.setdefault(key, self._program_for(views))
        if out is not None:
            self.operands.check_apart_from(views[DST], program.footprints[1])
        views |= self._operand_views
        results = run(program, views, (self._values,), stream, self._stored)
        if (
            self.shortcuts[out is None] is no_shortcut
            and views[SRC].array is x
            and not self.operands.on_device
        ):
            self.shortcuts[out is None] = shortcut_for(program, views, self._values, self._stored)
        return results[DST] if out is None else out

    def check_ends(self, x: Any, out: Any, stream: Any) -> None:
        """For a call that does not run this program, since it brings other scales or ids."""
        views = {SRC: self.view(x, stream)} | ({} if out is None else {DST: view_of_out(out, stream)})
        if (key := tuple(view.signature for view in views.values())) not in self._checked:
            for name, view in views.items():
                self.check(name, view)
            self._checked.add(key)

    def view(self, x: Any, stream: Any) -> View:
        if library_of(x) is not self.library:
            raise ArgumentTypeError(
                f"this plan was made for another library's arrays than this {type(x).__name__}, or another device's"
            )
        return self.library.view(x, stream)

    def check(self, name: str, view: View) -> ArrayType:
        """Raise unless it is of the planned type, at any alignment."""
        expected = self.program.setting.types[name]
        if image := expected.image:
            expected = expected._replace(spec=image.spec)
        given = ArrayType.of(view, view.library.device(view, expected.device))
        if _essentials(given) != _essentials(expected):
            error = ArgumentError if given.spec.dtype == expected.spec.dtype else ArgumentTypeError
            raise error(
                f"this plan takes {'x' if name == SRC else 'out'} as {expected}, not as {given}; "
                "make another plan, or call convert"
            )
        return given

    @in_default_float_mode
    def _program_for(self, views: Mapping[str, View]) -> Program:
        types = {name: self.check(name, view) for name, view in views.items()} | self._operand_types
        views[SRC].library.check_readable(views[SRC].array)
        key = self._alignments(types, has_out=DST in views)
        if key not in self._by_alignment:
            task = replace(self._task, written=(DST,) * (DST in views))
            job = task.describe(types, tuple(self.conversion.sizes.values()))
            program = build_program(task, job, types, self.device, self.library)
            self._store_operands(program)
            self._by_alignment[key] = program
        return self._by_alignment[key]

    def _alignments(self, types: Types, *, has_out: bool) -> Hashable:
        return types[SRC].device and types[SRC].misalignment, has_out, has_out and types[DST].misalignment

    def _store_operands(self, program: Program) -> None:
        for name in self._values.keys() & set(program.setting.uploads) - self._stored.keys():
            assert program.setting.gpu
            self._stored.setdefault(name, program.setting.gpu.store(self._values[name]))

    @property
    def source(self) -> str:
        return "\n".join(dict.fromkeys(each.binary.source for each in self.program.setting.loaded))

    def explain(self) -> str:
        conversion, setting = self.conversion, self.program.setting
        sizes, work = conversion.sizes, conversion.work
        src_sizes, dst_sizes = (sizes_of(side, sizes, conversion.indexes) for side in (SRC, DST))
        rows = {
            "from": f"{conversion.src}, {conversion.src.nbytes(src_sizes):,} bytes",
            "to": f"{conversion.dst}, {conversion.dst.nbytes(dst_sizes):,} bytes, shape {conversion.result.shape}",
            "sizes": spell_sizes(sizes),
            "values": str(work.rule),
            "loops": str(work.nest),
            "route": setting.summary,
            "schedule": "\n".join(dict.fromkeys(each.schedule.summary for each in setting.loaded)),
        }
        return "\n".join(
            f"{name:<10}" + text.replace("\n", "\n" + " " * 10) for name, text in rows.items() if text
        )


def _essentials(type_: ArrayType) -> tuple[object, ...]:
    shape, strides, *elements = type_.spec
    moving = [stride for extent, stride in zip(shape, strides, strict=True) if extent > 1 and 0 not in shape]
    return shape, moving, elements, type_.device, type_.channel, type_.is_open_to_host
