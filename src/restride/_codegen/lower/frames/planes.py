"""The planes of a list of frames, and the values that say how they lie. All are given anew with each call."""

from __future__ import annotations

from restride._codegen.ir import F32, I32, I64, Builder, Expr, Memory, Type, maximum, minimum
from restride._codegen.lower.frames.records import RECORDS, parts_of, record_bytes
from restride._codegen.lower.indexing import Divisor
from restride._format.sampling import Drawing, Resampling, Sampling

PATCHES_PER_ROW = Divisor("patches_per_row", is_value=True)
ROWS_PER_FRAME = Divisor("rows_per_frame", is_value=True)
STACK_STRIDE = "stack_stride"
"""From one picture to the next, if all are in one array."""


def frames_memory(array: int) -> str:
    """The list that has one array of each frame."""
    return f"frames{array}"


class Planes:
    """Those of the frame that `locate` has found, or that `choose` was given."""

    def __init__(self, code: Builder, key: Sampling | Resampling | Drawing) -> None:
        self._code, self._key, self._frames = code, key, key.frames
        self._memories: dict[int, Memory] = {}
        self._recorded: dict[str, Expr] = {}

    def number(self, name: str, type_: Type = I32) -> Expr:
        return self._recorded[name] if name in self._recorded else self._code.value(name, type_)

    def real(self, name: str) -> Expr:
        return self.number(name, F32)

    def locate(self, offset: Expr, patch_bytes: int) -> tuple[Expr, Expr]:
        """A patch's row of patches in its frame, and its place in that row."""
        rows, column = PATCHES_PER_ROW.divmod(self._code, (offset >> patch_bytes.bit_length() - 1).to(I32))
        self.frame, row = ROWS_PER_FRAME.divmod(self._code, rows)
        return row, column

    def choose(self, frame: Expr) -> None:
        self.frame, key = frame, self._key
        if isinstance(key, Drawing) or not key.frames.has_records:
            return
        records, start = (
            self._code.memory(RECORDS, "input"),
            self._code.let(frame.to(I64) * record_bytes(key)),
        )
        for part in parts_of(key):
            for name, type_, *_ in part.fields:
                self._recorded[name] = records.load(start + part.offsets[name], type_)
            start += part.layout.size
        for plane in key.pixels.planes:
            self._recorded[f"offset{plane}"] += frame.to(I64) * self._code.value(STACK_STRIDE, I64)

    def hold(self, *names: str) -> None:
        """Read the planes' numbers and some others now, before a loop that needs them."""
        planes = sorted({component.plane for component in self._key.pixels.components})
        for name in (*names, *(f"{each}{plane}" for each in ("offset", "stride") for plane in planes)):
            if name in self._recorded:
                self._code.let(self._recorded[name])

    def memory(self, plane: int) -> Memory:
        array, count = 0 if self._frames.has_one_array else plane, self._frames.room
        if array not in self._memories:
            every = self._code.memory(
                frames_memory(array),
                "output" if isinstance(self._key, Drawing) else "input",
                count if count > 1 else 0,
            )
            self._memories[array] = every[self.frame] if count > 1 else every
        return self._memories[array]

    def row(self, plane: int, row: Expr) -> Expr:
        """Its offset in the plane's memory."""
        return row.to(I64) * self.number(f"stride{plane}", I64) + self.number(f"offset{plane}", I64)


def chroma_row(y: Expr, *, has_fields: bool) -> Expr:
    """The row of 4:2:0 chroma that belongs to row y."""
    return y >> 2 << 1 | y & 1 if has_fields else y >> 1


def clamped(value: Expr, highest: Expr | float) -> Expr:
    """NaN gives 0."""
    return minimum(maximum(value, 0), highest)
