"""What a lowering hands to a runtime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from restride._codegen.ir import Kernel
from restride._describe.work import Work

if TYPE_CHECKING:
    from restride._codegen.lower.records.sweep import Extents, Sweep

TABLES, MEMMOVE = "tables_address", "memmove_address"
"""Arguments that the CPU's runtime adds."""


class NeedsExactSizesError(Exception):
    """Raised for open extents, if searching for a schedule of the exact ones takes less time than doing without."""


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
    tables: bytes = b""
    """On a CPU, memory whose address the kernel finds in the field `TABLES`."""
    max_threads: int = 0
    """On a CPU, if fewer than all."""
    runs: tuple[int, int] = (0, 0)
    """On a GPU, the length of a tile's runs in the source and in the destination."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SweepWork(Work):
    """A pass that is no nest of loops. Its placements are of one element, and its rule only names its dtypes."""

    sweep: Sweep
    extents: Extents
