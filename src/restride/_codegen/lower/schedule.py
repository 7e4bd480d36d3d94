"""What a lowering hands to a runtime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from restride._codegen.ir import Kernel


class KernelKey(Protocol):
    """All that shapes a kernel's code, and nothing else. Equal keys share one binary."""

    def __hash__(self) -> int: ...

    def build(self) -> Kernel: ...


@dataclass(frozen=True)
class Schedule:
    key: KernelKey
    arguments: Mapping[str, int]
    units: int
    """How many units of work there are: tiles, or for a gather, elements. They may run in any order."""
    summary: str
    tables: Mapping[str, bytes] = field(default_factory=dict)
    """Memory that the kernel reads, by name."""
    max_threads: int = 0
    """On a CPU, if fewer than all."""
    dst_alignment: int = 1
    """On a CPU, what must divide the destination's address."""
    runs: tuple[int, int] = (0, 0)
    """On a GPU, the length of a tile's runs in the source and in the destination."""
