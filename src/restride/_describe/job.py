"""`Job`: all the passes of one call, and the arrays that it makes for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from restride._describe.placement import ArraySpec, Placement
from restride._describe.work import Work
from restride._format.storage import Storage

ALARM = "alarm"
"""A byte that a kernel sets if it meets a value that the call must refuse. The call then waits to read it."""
BAD_ID = "bad_id"
"""Two int64 in which a kernel leaves a `BadId`. The call does not wait for them."""


class Within(NamedTuple):
    """A byte of one of the call's arrays."""

    array: str
    offset: int = 0


class Pass(NamedTuple):
    work: Work
    arrays: Mapping[str, Sequence[Within]] = {}
    """Where a kernel's memories start, or each of a list of them. By default, at the array of the same name."""
    values: int = 0
    """Which of the call's sets of values it reads."""


class NewArray(NamedTuple):
    spec: ArraySpec
    is_zeroed: bool = False
    texture: Storage | None = None
    """Its format, if it should be an image where there are any."""
    is_temporary: bool = False


class Job(NamedTuple):
    passes: Sequence[Pass]
    new: Mapping[str, NewArray] = {}
    constants: Mapping[str, bytes] = {}
    """Arrays that are the same in every call."""
    apart: Sequence[Placement] = ()
    """Those of the caller's arrays that must not overlap: the source's, then that of an `out`."""
    about: Any = None
    """Whatever the function that was called wants to know again at each call."""
    tables: Sequence[str] = ()
    """Arrays that come as bytes among each call's values."""
    id_extents: tuple[int, ...] = ()
    """What each of the call's tables of ids must stay below."""
