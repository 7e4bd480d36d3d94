"""Tables of ids, through which a conversion reaches some positions of an axis.

Write 3 tokens to the slots [35, -1, 2] of a cache in TH16tD that has room for 4096. The work has T=3, and its
loop over T moves the source as ever. It does not move the destination, but counts through the ids:

    for 3: src+2048 out_index_T+1
    for 8: dst+4096 src+256
    for 128: dst+2 src+2
    dst += digits of the id at out_index_T, if that is below 4096

The id 35 has the digits 2 and 3, and so finds page 2 and the fourth token there. A side's scales belong to that
side's positions, so the same id moves them too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restride._base.errors import ArgumentError, ArgumentTypeError
from restride._describe.nest import DST, SRC, Index
from restride._describe.placement import ArraySpec, Placement
from restride._describe.rule import FILL, SIDES
from restride._format.storage import Sizes

ARGUMENTS = {SRC: "index", DST: "out_index"}
"""By the side that they reach."""
SKIPPED = -1


class IndexKind(NamedTuple):
    side: str
    axis: str

    @property
    def name(self) -> str:
        """Of its array, and of the track that counts through that."""
        return f"{ARGUMENTS[self.side]}_{self.axis}"

    def __str__(self) -> str:
        return f"{ARGUMENTS[self.side]}[{self.axis!r}]"

    def dtype_error(self, dtype: object) -> ArgumentTypeError:
        return ArgumentTypeError(f"{self} has dtype {dtype}, but ids must be int32 or int64")

    def range_error(self, subject: str, value: int, extent: int) -> str:
        array, skips = ("x", "") if self.side == SRC else ("out", f", or {SKIPPED} to skip")
        allowed = f"give ids from 0 to {extent - 1}" if extent else "give no ids"
        return f"{subject} {value}, but {array} has {self.axis}={extent}; {allowed}{skips}"


class BadId(NamedTuple):
    """As a kernel reports it."""

    value: int
    code: int

    @staticmethod
    def code_for(index: Index) -> int:
        """Never 0. It holds all that the message needs."""
        return index.extent * 256 + (index.side == DST) * 128 + ord(index.axis)

    def __str__(self) -> str:
        kind = IndexKind(DST if self.code & 128 else SRC, chr(self.code & 127))
        return kind.range_error(f"{kind} held", self.value, self.code >> 8)


class IndexSpec(NamedTuple):
    kind: IndexKind
    ids: ArraySpec
    is_on_host: bool
    extent: int = 0
    """Of the axis in the array that it reaches, once that is known."""


def name_on_host(name: str) -> str:
    """Under which a CPU's pass finds ids, as their own may stand for a copy on the GPU."""
    return f"{name} on the host"


def counts_of(indexes: Sequence[IndexSpec], axes: Sequence[str]) -> dict[str, int]:
    """How many positions of each indexed axis are converted. `axes` are those that both formats have."""
    counts: dict[str, int] = {}
    for kind, ids, *_ in indexes:
        if kind.axis not in axes:
            raise ArgumentError(f"{kind} needs an axis that both formats have: one of {', '.join(axes)}")
        if ids.dtype.name not in ("int32", "int64") or ids.byte_swapped:
            raise kind.dtype_error(ids.dtype)
        if len(ids.shape) != 1:
            raise ArgumentError(f"{kind} has shape {ids.shape}, but ids have one dimension; flatten them")
        if counts.setdefault(kind.axis, ids.shape[0]) != ids.shape[0]:
            raise ArgumentError(
                f"index has {counts[kind.axis]} ids for {kind.axis} and out_index has {ids.shape[0]}; "
                "give both as many"
            )
    return counts


def sizes_of(side: str | None, sizes: Sizes, indexes: Sequence[IndexSpec]) -> Sizes:
    """The extents of one side's whole array, where `sizes` are those of what is converted."""
    return {**sizes, **{each.kind.axis: each.extent for each in indexes if each.kind.side == side}}


def described(indexes: Sequence[IndexSpec]) -> tuple[Index, ...]:
    """With no ids, nothing is read."""
    return tuple(
        Index(kind.name, kind.side, kind.axis, ids.dtype, ids.shape[0], ids.strides[0], extent, is_on_host)
        for kind, ids, is_on_host, extent in indexes
        if kind.side == DST or ids.shape[0] != 0
    )


def moved_by(index: Index, arrays: Mapping[str, Placement]) -> list[str]:
    sides = {index.side: index.moves_array and index.side, FILL: DST, **SIDES}
    return [
        name for name, each in arrays.items() if sides.get(name) == index.side and index.axis in each.axes
    ]


def check_words_are_apart(index: Index, target: Placement, word: int, what: str) -> None:
    """`word` is the least of the destination that can be written, as its offsets count."""
    if any(digit.stride % word and digit.extent != 1 for digit in target.axes[index.axis].digits):
        raise ArgumentError(
            f"{IndexKind(index.side, index.axis)} cannot write one position of {index.axis} alone, "
            f"as neighbours share {what} of out; index an axis that lies further out"
        )
