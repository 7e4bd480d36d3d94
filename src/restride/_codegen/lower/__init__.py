"""From Work and a Target to a schedule: a kernel's key, and its arguments as they follow from extents and strides.

A process's first call would take twice as long to import all schedules as to run, so most are imported when needed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from restride._base.setting_up import setting_up
from restride._codegen.lower.cpu.open_schedule import open_schedule
from restride._codegen.lower.cpu.schedule import CpuKnobs, cpu_schedule
from restride._codegen.lower.gather import gather_schedule
from restride._codegen.lower.schedule import (
    MEMMOVE,
    TABLES,
    KernelKey,
    NeedsExactSizesError,
    Schedule,
    SweepWork,
)
from restride._codegen.lower.surfaces import WORD_BYTES, Channel, Image, Surfaces
from restride._codegen.lower.teams import can_store_codes, team_schedule
from restride._codegen.target import CpuTarget, Target
from restride._describe.rule import FILL
from restride._describe.scaling import ScalingWork
from restride._describe.work import ListWork, Work
from restride._format.sampling import Resampling, Sampling

__all__ = [
    "MEMMOVE", "TABLES",
    "WORD_BYTES", "Channel", "CpuKnobs", "Image", "KernelKey", "NeedsExactSizesError",
    "Schedule", "Surfaces", "can_store_codes", "lower", "with_fill_bounds",
]  # fmt: skip

_GATHERING_THREADS, _WIDEST_VECTOR = 64, 64


def lower(
    work: Work, target: Target, surfaces: Surfaces = Surfaces(), knobs: Mapping[str, float] = {}
) -> Schedule:
    """`knobs` are those that the tuner would have otherwise than their defaults."""
    if isinstance(work, SweepWork):
        return work.sweep.schedule(
            work.extents, target, starts_on_line=surfaces.dst_into(_WIDEST_VECTOR) == 0
        )
    if isinstance(loader := work.rule.loader, (Sampling, Resampling)):
        with setting_up:
            from restride._codegen.lower.frames import schedules
        # Pictures with records are always described with a canvas as their destination.
        if loader.frames.has_records or (isinstance(target, CpuTarget) and schedules.suits_rows(work)):
            return schedules.canvas_schedule(work, surfaces, target)
    # Tiles are filled with one value, so only the gather can pad each block with its own.
    work = with_fill_bounds(work)
    if isinstance(work, (ScalingWork, ListWork)):
        teams = team_schedule(work, target, surfaces)
        assert teams, "work that teams cannot do is described as several passes"
        return teams
    if work.indexes:
        with setting_up:
            from restride._codegen.lower.indexed import indexed_schedule
        return indexed_schedule(work, target, surfaces)
    if work.rule.fill_bounds is not None:
        threads = 0 if isinstance(target, CpuTarget) else min(_GATHERING_THREADS, target.max_threads)
        return gather_schedule(work, target.native, surfaces, threads)
    if not isinstance(target, CpuTarget):
        with setting_up:
            from restride._codegen.lower.gpu.schedule import GpuKnobs, gpu_schedule
        schedule = gpu_schedule(work, surfaces, target, GpuKnobs.from_changes(knobs))
    elif work.nest.is_open:
        return replace(open_schedule(work, target), max_threads=CpuKnobs.from_changes(knobs).max_threads)
    else:
        schedule = cpu_schedule(
            work, target, CpuKnobs.from_changes(knobs), surfaces.dst_into(target.line_bytes)
        )
    return replace(schedule, summary=f"{schedule.summary}; tuned") if knobs else schedule


def with_fill_bounds(work: Work) -> Work:
    """The counters are known only now, as a chunk of the work may have less padding than the whole."""
    if work.rule.fill_bounds is None:
        return work
    return replace(work, rule=replace(work.rule, fill_bounds=work.valid_counters(work.inputs[FILL].axes)))
