"""Sources that are computed a patch at a time, behind one interface for all schedules."""

from __future__ import annotations

from typing import TYPE_CHECKING

from restride._base.setting_up import setting_up
from restride._codegen.ir import Builder
from restride._codegen.target import Native
from restride._describe.rule import Grouping, Loader
from restride._format.sampling import Sampling

if TYPE_CHECKING:
    from restride._codegen.lower.frames.sampler import Sampler
    from restride._codegen.lower.records.loader import GroupLoader


def loader_for(code: Builder, key: Loader, native: Native, vector_bytes: int = 0) -> Sampler | GroupLoader:
    """Each has `element` for the gather, and `patches` for a CPU's tile."""
    if isinstance(key, Grouping):
        with setting_up:
            from restride._codegen.lower.records.loader import GroupLoader
        return GroupLoader(code, key, native, vector_bytes)
    assert isinstance(key, Sampling), "a resampler has schedules of its own"
    with setting_up:
        from restride._codegen.lower.frames.strip_sampler import sampler_for
    return sampler_for(code, key, native, max(vector_bytes // 4, 1))
