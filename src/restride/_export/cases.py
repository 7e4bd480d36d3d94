"""Lowering a subject into cases: kernels with their guards, of which a call takes the first that holds."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from restride._base.errors import ArgumentError
from restride._base.symbols import Guard, Trace, hint, is_open
from restride._codegen.ir import F32, I64, Field, Kernel, Op, Type, const
from restride._codegen.lower import Channel, Image, KernelKey, Schedule, Surfaces, with_fill_bounds
from restride._codegen.lower.cpu.blocks import block_schedule
from restride._codegen.lower.cpu.streams import Destination
from restride._codegen.lower.frames.canvas import is_canvas
from restride._codegen.lower.frames.schedules import canvas_schedule
from restride._codegen.lower.gather import gather_schedule
from restride._codegen.lower.gpu.schedule import lasting_schedule
from restride._codegen.render.host_c import c_type, literal
from restride._codegen.target import CpuTarget, GpuTarget
from restride._describe.conversion import Conversion
from restride._export.arithmetic import CArithmetic
from restride._export.subject import Described, Quotient, Sample, Subject
from restride._format.storage import Storage
from restride._runtime.opencl.limits import channel_for

_CPU_NATIVE = frozenset([Op.DIVIDE, Op.HALF_TO_FLOAT, Op.FLOAT_TO_HALF])
_VECTOR_BYTES = (64, 32, 16)
_LONG_LOOPS, _SHORT_INDICES = 1 << 44, 1 << 25
"""The elements of a sample: so many that no loop seems short, or so few that 32 bits count them."""
_GPU_THREADS = 256
_LONGEST_SIDES = (1024, 64, 32, 16)
"""A GPU's tile needs loops of over half its sides, so smaller tiles stand behind the best."""


class Case(NamedTuple):
    name: str
    about: str
    described: Described
    schedule: Schedule
    kernel: Kernel
    guards: list[Guard]
    vector_bytes: int = 0
    is_for_wider: bool = False
    """It is also compiled where vectors are wider than its own."""
    is_aligned: bool = False
    """Both buffers must start on a GPU's word."""

    def bind(self, refusal: str) -> CArithmetic:
        writer = CArithmetic(self.described.trace, refusal)
        writer.check(self.guards)
        return writer


def cpu_cases(subject: Subject) -> list[Case]:
    samples = subject.samples(on_gpu=False)
    has_loader = bool(subject.describe(samples[-1], _SHORT_INDICES, on_gpu=False).work.rule.loader)
    cases = (_row_cases if has_loader else _block_cases)(subject, samples)

    def gather(name: str, index_type: Type | None) -> Iterator[Case]:
        def lowered(described: Described) -> Schedule:
            return gather_schedule(with_fill_bounds(described.work), _CPU_NATIVE, index_type=index_type)

        return _case(subject, name, samples[-1], _SHORT_INDICES, lowered)

    if all(case.vector_bytes for case in cases):
        cases += [*gather("gather", None), *gather("long_gather", I64)]
    return _complete(subject, cases)


def _row_cases(subject: Subject, samples: Sequence[Sample]) -> list[Case]:
    """For frames whose pixels can be stored as they are made."""

    def rows(sample: Sample, size: int) -> Iterator[Case]:
        def lowered(described: Described) -> Schedule | None:
            work = with_fill_bounds(described.work)
            for number in described.vectors_need if size else ():
                described.trace.require_at_least(number, 0)
            target = CpuTarget(size or F32.size, _CPU_NATIVE)
            return canvas_schedule(work, Surfaces(), target) if is_canvas(work) else None

        name = f"rows{sample.name}_{size}" if size else "plain"
        for case in _case(subject, name, sample, _SHORT_INDICES, lowered):
            yield case._replace(vector_bytes=size)

    vectors = [case for sample in samples for size in _VECTOR_BYTES for case in rows(sample, size)]
    return [*vectors, *rows(samples[-1], 0)]


def _block_cases(subject: Subject, samples: Sequence[Sample]) -> list[Case]:
    """The commonest sample has a kernel for each width of vectors. The others make do with the narrowest."""
    commonest = next((each for each in samples if not each.pinned), samples[0])

    def tiles(sample: Sample, size: int, *, is_narrow: bool = False) -> Iterator[Case]:
        name = f"narrow{sample.name}" if is_narrow else f"tiles{sample.name}_{size}"
        target = CpuTarget(size, _CPU_NATIVE)

        def lowered(described: Described) -> Schedule | None:
            destination = Destination(
                described.trace.apply(f"(int64_t)((uintptr_t)dst % {target.line_bytes})", (), 0, lowest=0),
                described.trace.apply("(int64_t)STREAM_FROM_BYTES", (), 1, lowest=1),
            )
            return block_schedule(described.work, target, destination, is_narrow=is_narrow)

        for case in _case(subject, name, sample, _LONG_LOOPS, lowered):
            yield case._replace(vector_bytes=size, is_for_wider=is_narrow)

    cases: list[Case] = []
    for sample in samples:
        narrow = (
            list(tiles(sample, 16, is_narrow=True))
            if sample is not commonest or sample is samples[-1]
            else []
        )
        for size in _VECTOR_BYTES if sample is commonest else ():
            cases += (
                case
                for case in tiles(sample, size)
                if case.schedule.key not in [each.schedule.key for each in narrow]
            )
        cases += narrow

    def plain(described: Described) -> Schedule | None:
        return block_schedule(described.work, CpuTarget(0, _CPU_NATIVE))

    return [*cases, *_case(subject, "plain", samples[-1], _LONG_LOOPS, plain)]


def gpu_cases(subject: Subject, target: GpuTarget, *, has_images: bool) -> list[Case]:
    """Where there are no images, as on CUDA, pointers may have any alignment."""
    samples = subject.samples(on_gpu=True)

    def surfaces(conversion: Conversion) -> Surfaces:
        if not has_images:
            return Surfaces()
        return Surfaces(image_of(conversion.src, conversion), image_of(conversion.dst, conversion))

    def tiles(longest: int, described: Described) -> Schedule | None:
        work = with_fill_bounds(described.work)
        if work.rule.fill_bounds is not None:
            return None
        return lasting_schedule(work, surfaces(described.conversion), target, longest)

    def gather(described: Described, *, is_last: bool = False) -> Schedule:
        placed = surfaces(described.conversion)
        return gather_schedule(
            with_fill_bounds(described.work),
            target.native,
            placed._replace(misalignments=None) if is_last and not has_images else placed,
            _GPU_THREADS,
            driver_chooses=has_images,
            index_type=I64 if is_last else None,
        )

    def case(name: str, sample: Sample, lowered: Callable[[Described], Schedule | None]) -> Iterator[Case]:
        return _case(subject, name, sample, _SHORT_INDICES, lowered, on_gpu=True)

    def precedence(pair: tuple[int, Sample]) -> tuple[bool, ...]:
        """Whole words count for more than a large tile, unless they need the smallest."""
        longest, sample = pair
        return not sample.pinned, longest == _LONGEST_SIDES[-1], not sample.multiples

    shapes: dict[str, Case] = {}
    for longest, sample in sorted(itertools.product(_LONGEST_SIDES, samples), key=precedence):
        if longest == _LONGEST_SIDES[0] or not sample.pinned:
            for each in case(f"tiles{sample.name}_{longest}", sample, functools.partial(tiles, longest)):
                shapes.setdefault(each.about, each)
    kernels: dict[KernelKey, Kernel] = {}
    cases = [
        each._replace(kernel=kernels.setdefault(each.schedule.key, each.kernel)) for each in shapes.values()
    ]
    cases += case("gather", samples[-1], gather)
    cases = [each._replace(is_aligned=not has_images) for each in cases]
    return _complete(
        subject, [*cases, *case("long_gather", samples[-1], lambda each: gather(each, is_last=True))]
    )


def channel_of(side: Storage) -> Channel | None:
    return channel_for(side.element, side.texel) if side.is_texture and not side.has_gaps else None


def image_of(side: Storage, conversion: Conversion) -> Image | None:
    if not (channel := channel_of(side)):
        return None
    height, width, _ = side.shape(conversion.sizes)
    return Image(channel, width, height)


def field_value(field: Field, value: Any, writer: CArithmetic) -> str:
    """A number, a symbol or a quotient, as the field's type."""
    if isinstance(value, Quotient):
        return f"({c_type(field.type)})({value.dividend} / (double){writer.number(value.divisor)})"
    if field.type.kind == "float":
        return literal(value, field.type)
    if not is_open(value):
        return literal(const(hint(value), field.type).detail, field.type)
    text = writer.number(value)
    return text if field.type == I64 else f"({c_type(field.type)}){text}"


def _case(
    subject: Subject,
    name: str,
    sample: Sample,
    elements: int,
    lowered: Callable[[Described], Schedule | None],
    *,
    on_gpu: bool = False,
) -> Iterator[Case]:
    described = subject.describe(sample, elements, on_gpu=on_gpu)
    if 0 in map(hint, described.conversion.result.shape) or not (schedule := lowered(described)):
        return
    trace = described.trace
    # An empty result never gets as far as a case, so most extents are known to be positive.
    guards = [guard for guard in trace.guards if _positive(trace, guard) in (None, *subject.may_be_empty)]
    about = f"For {sample.about}: {_without_count(schedule.summary)}."
    yield Case(name, about, described, schedule, replace(schedule.key.build(), name=name), guards)


def _without_count(summary: str) -> str:
    return (
        summary[summary.index("tiles of") :]
        if "tiles of" in summary
        else summary[max(summary.find("cells of"), 0) :]
    )


def _positive(trace: Trace, guard: Guard) -> str | None:
    """The variable of which a guard says only that it is at least 1."""
    match guard:
        case Guard((((), -1), ((atom,), 1)), ">=") if not trace.atoms[atom].arguments:
            return trace.atoms[atom].spelling
    return None


def _complete(subject: Subject, cases: list[Case]) -> list[Case]:
    """Up to the first that takes every call which the subject allows."""
    for index, case in enumerate(cases):
        trace = case.described.trace
        own = [
            guard
            for guard in case.guards
            if _positive(trace, guard) is None and guard not in case.described.given
        ]
        # An OpenCL device may refuse a tile's work-group.
        has_other_needs = case.vector_bytes or case.is_aligned or case.kernel.shared_bytes
        if not (own or has_other_needs):
            return [*cases[:index], case._replace(guards=[])]
    if cases:
        raise ArgumentError(
            "these layouts cannot be exported for all extents; give those of their blocked axes in sizes"
        )
    return []
