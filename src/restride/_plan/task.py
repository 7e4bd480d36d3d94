"""`Task`: what a call wants done, apart from its arrays, their extents and any values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from restride._describe.job import Job
from restride._runtime.arrays import ArrayType

Types = Mapping[str, ArrayType]


class Task(ABC):
    """Programs are kept under a task's identity, so calls that are alike must get theirs from a cache."""

    arrays: tuple[str, ...]
    """The names of the arrays on which the job depends. The first is its source, and `DST` an `out`."""
    written: tuple[str, ...] = ()
    """Those of the caller's arrays that it writes."""
    tune: str = "none"
    is_exact: bool = False
    """Its calls come in so few shapes that each should have a program of its own."""

    @abstractmethod
    def describe(self, types: Types, sizes: Sequence[int]) -> Job:
        """Every check of shapes is made here. Extents, strides and sizes may be symbols."""
