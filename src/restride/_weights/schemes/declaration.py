"""What a scheme declares. A weight has N outputs by K inputs, with G groups along K.

This is all that the engine needs to read GGUF's q4_1, whose records of 32 weights hold two halves and then the codes:

    Scheme(
        "q4_1",
        [records(32, Field("scale", FLOAT16, 32), Field("bias", FLOAT16, 32), Field("q", UINT4, run=16))],
        terms=lambda f: Terms(f.scale, bias=f.bias),
    )
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from restride._base.arithmetic import ceil_div
from restride._base.dtypes import DTYPES, FLOAT16, FLOAT32, UINT8, DType
from restride._base.lazy import lazy
from restride._codegen.ir import Expr
from restride._codegen.lower.records import (
    CODE_FIELDS,
    EXPERT,
    GROUP,
    TABLE,
    Fields,
    Levels,
    Rounding,
    Slot,
    Terms,
)

Field = Slot
WHOLE = -1
"""As a group's size, a whole row; as a block's height, all rows."""
FLOAT = DType("float", 0, "float")
"""For a field: the model's own float type."""
UINT4, INT32 = DTYPES["uint4"], DTYPES["int32"]
SCALE, ZERO = "scale", "zero"
MIDDLE_CODE = 8
"""The zero point of symmetric 4-bit codes."""


def bits(count: int) -> DType:
    return DTYPES.get(f"uint{count}") or DType(f"uint{count}", count, "uint")


class Layer(NamedTuple):
    stack: tuple[int, ...]
    """The number of experts, if it is a stack of them."""
    n: int
    k: int
    group: int
    """Where there is a g_idx, only what it is likely to say."""
    groups: int
    scale_dtype: DType
    absent: frozenset[str] = frozenset()
    """The optional tensors that it lacks."""

    @property
    def experts(self) -> int:
        return self.stack[0] if self.stack else 1


class Tensor(NamedTuple):
    key: str
    fields: Sequence[Field] = ()
    """None for one that only tells of the layer, such as its shape."""
    container: DType | None = None
    """What it is an array of, if not of its field."""
    layout: str = "NK"
    """K counts whatever its field has one value for, and {group} is the group size."""
    shape: Callable[[Layer], tuple[int, ...]] | None = None
    """If that is not the two axes of its layout."""
    default: float | None = None
    """If it may be missing, what that means."""

    @property
    def field(self) -> Field:
        return self.fields[0]

    @property
    def lies_in_rows(self) -> bool:
        """Kernels reach it as it is. Other layouts, and packed zero points, take a pass of their own."""
        is_packed_zero = self.container is not None and any(each.name == ZERO for each in self.fields)
        return self.layout.startswith("NK") and not is_packed_zero

    def element(self, layer: Layer) -> DType:
        return layer.scale_dtype if self.field.dtype is FLOAT else self.field.dtype

    def dtype(self, layer: Layer) -> DType:
        return self.container or self.element(layer)


def plain(key: str, name: str, dtype: DType, per: int = 1, **options: Any) -> Tensor:
    """A tensor with one field."""
    return Tensor(key, [Field(name, dtype, per)], **options)


def records(weights: int, *fields: Field) -> Tensor:
    """The fields of so many weights end to end, and then those of the next."""
    placed, offset = [], 0
    for each in fields:
        placed.append(each._replace(offset=offset))
        offset += (each.distinct or weights // each.per) * each.dtype.bits // 8
    return Tensor("blocks", [each._replace(record=(weights, offset)) for each in placed], UINT8)


def affine(f: Fields) -> Terms:
    return Terms(f.scale, f.zero)


def scaled(f: Fields) -> Terms:
    return Terms(f.scale)


def hold_scale(terms: Terms, f: Fields) -> Mapping[str, Expr]:
    return {SCALE: terms.scale}


@dataclass(frozen=True, eq=False)
class Scheme:
    name: str
    tensors: Sequence[Tensor]
    """The one with the codes comes first."""
    terms: Callable[[Fields], Terms] = scaled
    table: tuple[float, ...] | None = None
    """What its 16 codes stand for, if not themselves. An empty one is the layer's field `levels`."""
    groups: tuple[int, ...] = (32,)
    """The default first."""
    any_group: bool = False
    block_rows: int = 1
    rounding: Rounding | None = None
    """How `quantize` writes it."""
    asymmetric: Rounding | None = None
    """The same with `symmetric=False`."""
    hold: Callable[[Terms, Fields], Mapping[str, Expr]] | None = None
    """Its fields for another scheme's terms, if `repack` can write it."""
    keeps: str = ""
    """What limits that, for a message."""
    scale_dtype: DType | None = None
    """Of the scales that `quantize` finds, if they do not follow the weight."""
    zero_offset: int = 0
    """What is taken from a zero point before it is stored."""
    rounds_products: bool = False
    """Its library rounds code x scale to the scales' dtype before it adds the bias."""
    method: str = "restride"
    """The quant_method of its checkpoints. Where no library has one, the configuration just names the scheme."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What tells it from that method's other schemes."""
    ggml_type: int | None = None
    """Its number in a GGUF file."""

    @lazy
    def keys(self) -> tuple[str, ...]:
        return tuple(tensor.key for tensor in self.tensors)

    @lazy
    def holders(self) -> dict[str, Tensor]:
        """The tensor of each field."""
        return {each.name: tensor for tensor in self.tensors for each in tensor.fields}

    @property
    def codes(self) -> Tensor:
        return self.tensors[0]

    @property
    def scales(self) -> Tensor:
        return self.holders[SCALE]

    @lazy
    def levels(self) -> Levels:
        parts = [each.dtype for each in self.codes.fields if each.name in CODE_FIELDS]
        if self.table is not None:
            return self.table
        return bits(sum(part.bits for part in parts)) if parts[1:] else parts[0]

    @lazy
    def code_bits(self) -> int:
        return self.levels.bits if isinstance(self.levels, DType) else 4

    @property
    def pads_k(self) -> bool:
        return "{group}" in self.codes.layout

    @property
    def zero_point_range(self) -> tuple[int, int]:
        """Those that it can hold."""
        if ZERO not in self.holders:
            return MIDDLE_CODE, MIDDLE_CODE
        return self.zero_offset, self.zero_offset + (1 << self.code_bits) - 1

    @lazy
    def own_scale_dtype(self) -> DType:
        """The narrowest that is sure to hold its scales, if those are no tensor of floats."""
        shared = [each for tensor in self.tensors for each in tensor.fields if each.name not in CODE_FIELDS]
        return FLOAT16 if all(each.dtype == FLOAT16 for each in shared) else FLOAT32

    def present(self, layer: Layer) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.key not in layer.absent]

    def rows_of_block(self, layer: Layer) -> int:
        return layer.n if self.block_rows == WHOLE else self.block_rows

    def extents(self, tensor: Tensor, layer: Layer) -> tuple[int, int]:
        """How many values its field has for each expert, down and across."""
        per = tensor.field.per
        if per == GROUP:
            return ceil_div(layer.n, self.rows_of_block(layer)), layer.groups
        return (1, 1) if per in (EXPERT, TABLE) else (layer.n, ceil_div(layer.k, per))

    def shape(self, tensor: Tensor, layer: Layer) -> tuple[int, ...]:
        if tensor.shape:
            return (*layer.stack, *tensor.shape(layer))
        weights, nbytes = tensor.field.record
        if weights:
            return (*layer.stack, layer.n, layer.k // weights * nbytes)
        extents = dict(zip("NK", self.extents(tensor, layer), strict=True))
        packed = "N" if "n" in tensor.layout else "K"
        extents[packed] = ceil_div(extents[packed] * tensor.element(layer).bits, tensor.dtype(layer).bits)
        return (*layer.stack, *(extents[axis] for axis in tensor.layout[:2]))
