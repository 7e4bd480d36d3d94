"""Targets: all that lowering knows about a device. They are plain data, so any machine can lower for any other."""

from __future__ import annotations

from collections.abc import Set as AbstractSet
from typing import NamedTuple

from restride._codegen.ir import Op

Native = AbstractSet[Op]
"""The operations for which a device has an exact instruction. Each is tested equal to the rule that it replaces."""


class CpuTarget(NamedTuple):
    vector_bytes: int
    native: Native
    streams_quickly: bool = True
    """If not, plain stores into prefetched lines are faster, unless those are scattered."""
    dst_is_aligned: bool = False
    """The destination starts on a line."""
    line_bytes: int = 64
    """Of the cache: a power of two, and at least a vector."""


class GpuTarget(NamedTuple):
    native: Native
    max_threads: int
    shared_bytes: int


Target = CpuTarget | GpuTarget
